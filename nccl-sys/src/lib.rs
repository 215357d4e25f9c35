//! Bindings to NVIDIA NCCL, found and loaded at run time.
