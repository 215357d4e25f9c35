//! The code of the `nccl-bench` program, which measures and diagnoses NCCL clusters.
//!
//! This library exists for the workspace's own benchmarks and tests, and has no stable API. What
//! is stable is the program's flags, exit statuses and stored results.

#[doc(hidden)]
pub mod bind;
mod check;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod cluster;
#[doc(hidden)]
pub mod data;
#[doc(hidden)]
pub mod exit;
#[doc(hidden)]
pub mod gradients;
#[doc(hidden)]
pub mod launch;
mod links;
#[doc(hidden)]
pub mod plan;
mod record;
mod render;
#[doc(hidden)]
pub mod review;
mod run;
mod sweep;
