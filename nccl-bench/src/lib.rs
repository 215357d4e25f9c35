//! Measures and diagnoses NCCL clusters.

pub mod bind;
mod check;
pub mod cli;
pub mod cluster;
pub mod data;
pub mod exit;
pub mod gradients;
pub mod launch;
mod links;
pub mod plan;
mod record;
mod render;
pub mod review;
mod run;
mod sweep;
