//! Data-parallel gradient exchange over NCCL, with compression.
