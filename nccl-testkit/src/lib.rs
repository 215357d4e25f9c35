//! Host-memory stand-ins for libcuda and libnccl, for tests without a GPU.
