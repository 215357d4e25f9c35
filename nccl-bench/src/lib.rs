//! Measures and diagnoses NCCL clusters.

pub mod cli;
pub mod cluster;
pub mod exit;
pub mod gradients;
pub mod launch;
pub mod review;
