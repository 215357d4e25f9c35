//! Passes candle's CUDA tensors to `nccl` and `nccl-train`, with no `unsafe`.
//!
//! Copy `src/tensor.rs` into your own trainer. The GPT in `src/main.rs` shows it in use.

#[cfg(feature = "cuda")]
mod tensor;

#[cfg(feature = "cuda")]
pub use tensor::OnGpu;
