//! Safe NVIDIA NCCL collectives with deadlines.

pub mod job;
