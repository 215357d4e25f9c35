//! A tensor's memory as a cudarc view, for as long as a closure runs.

use std::cell::Cell;

use anyhow::{Context, Result, bail};
use candle_core::{
    CpuStorage, CudaStorage, InplaceOp1, Layout, Storage, Tensor,
    cuda::{
        CudaDType,
        cudarc::driver::{CudaView, CudaViewMut},
    },
};

/// Lends a CUDA tensor's elements to a closure, under candle's own lock on them. cudarc's events
/// order the closure's GPU work with candle's, on any stream.
///
/// The closure must not use the tensor, or one that shares its storage: it would wait for the lock.
///
/// ```no_run
/// # use nccl_gpt::OnGpu;
/// # fn sum(comm: &nccl::Communicator, stream: &nccl::cudarc::driver::CudaStream, tensor: &candle_core::Tensor) -> anyhow::Result<()> {
/// tensor.with_view_mut::<f32, _>(|view| comm.all_reduce_in_place(stream, view, nccl::ReduceOp::Sum))?;
/// # Ok(()) }
/// ```
pub trait OnGpu {
    /// Lends the elements for reading, from a contiguous copy if they are strided.
    /// Fails unless the tensor is on a GPU and holds `T`.
    fn with_view<T: CudaDType, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce(&CudaView<T>) -> Result<(), E>,
    ) -> Result<()>;

    /// Lends the elements for changing in place.
    /// Fails unless the tensor is on a GPU, is contiguous and holds `T`.
    fn with_view_mut<T: CudaDType, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce(&mut CudaViewMut<T>) -> Result<(), E>,
    ) -> Result<()>;
}

const NOT_ON_GPU: &str = "the tensor is not on a CUDA device; move it there with `to_device`";
const STRIDED: &str = "a strided tensor cannot be changed in place; call `contiguous` first";

impl OnGpu for Tensor {
    fn with_view<T: CudaDType, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce(&CudaView<T>) -> Result<(), E>,
    ) -> Result<()> {
        let tensor = self.contiguous()?;
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else {
            bail!(NOT_ON_GPU);
        };
        let (start, end) = layout.contiguous_offsets().context(STRIDED)?;
        work(&storage.as_cuda_slice()?.slice(start..end)).map_err(Into::into)
    }

    fn with_view_mut<T: CudaDType, E: Into<anyhow::Error>>(
        &self,
        work: impl FnOnce(&mut CudaViewMut<T>) -> Result<(), E>,
    ) -> Result<()> {
        let outcome = Cell::new(None);
        self.inplace_op1(&Lend(Cell::new(Some(
            |storage: &mut CudaStorage, layout: &Layout| {
                let Some((start, end)) = layout.contiguous_offsets() else {
                    candle_core::bail!("{STRIDED}");
                };
                outcome.set(Some(work(
                    &mut storage.as_cuda_slice_mut()?.slice_mut(start..end),
                )));
                Ok(())
            },
        ))))?;
        outcome.take().context(NOT_ON_GPU)?.map_err(Into::into)
    }
}

/// An in-place operation is candle's only way to mutable storage.
struct Lend<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut CudaStorage, &Layout) -> candle_core::Result<()>> InplaceOp1 for Lend<F> {
    fn name(&self) -> &'static str {
        "with_view_mut"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        candle_core::bail!("{NOT_ON_GPU}")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> candle_core::Result<()> {
        self.0.take().map_or(Ok(()), |work| work(storage, layout))
    }
}
