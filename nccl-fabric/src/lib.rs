//! Turns hosts, NCCL logs and benchmark results into findings.

#![forbid(unsafe_code)]

pub mod logs;
pub mod results;
