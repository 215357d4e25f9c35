//! Memory from NCCL's own allocator.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};
use nccl_sys::Library;

use super::{Region, View, ViewMut, region};
use crate::cuda::{self, Backoff, BesideCapture};
use crate::error::warn;
use crate::library::outcome;
use crate::{Element, Error, Result, comm, graph, library};

/// `CU_STREAM_PER_THREAD`, which names a different stream on every thread.
const PER_THREAD_STREAM: usize = 2;

/// Device memory from `ncclMemAlloc`: the cheapest kind to pass to an operation, and the only kind
/// that can be registered or captured in a [`Graph`](crate::Graph). All its methods are local.
///
/// It has no events. Instead it belongs to the stream that it was made on: an operation on another
/// stream waits for that one, which then waits for the operation. cudarc's copies, fills and cuBLAS
/// calls accept it, though on another stream they block until done. It is a kernel argument too;
/// ordering such a launch with the buffer's stream is up to the launcher.
///
/// Dropping it waits for its stream, as `cudaFree` does. If the default deadline passes first, or
/// the stream is being captured, it leaks the memory and says so on standard error.
#[derive(Debug)]
#[doc(alias = "ncclMemAlloc", alias = "ncclMemFree")]
pub struct Buffer<T> {
    pub(crate) allocation: Arc<Allocation>,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `len` zeros that belong to `stream`. NCCL rounds the allocation up, typically to 2 MiB.
    ///
    /// # Errors
    /// If memory runs out, or `stream` is the per-thread stream or is being captured.
    pub fn zeros(stream: &Arc<CudaStream>, len: usize) -> Result<Self> {
        let bytes = len
            .checked_mul(size_of::<T>())
            .filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| {
            Error::invalid(
                "Buffer",
                format!("{len} elements of {} overflow an address", T::TYPE),
            )
        })?;
        let mut buffer = Self {
            allocation: Arc::new(Allocation::new(stream, bytes)?),
            element: PhantomData,
        };
        if len > 0 {
            stream.memset_zeros(&mut buffer)?;
        }
        Ok(buffer)
    }

    /// A copy of `values` that belongs to `stream`.
    ///
    /// # Errors
    /// As [`zeros`](Self::zeros).
    pub fn from_slice(stream: &Arc<CudaStream>, values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeros(stream, values.len())?;
        if !values.is_empty() {
            stream.memcpy_htod(values, &mut buffer)?;
        }
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.allocation.bytes / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.allocation.bytes == 0
    }

    /// The stream that the buffer belongs to.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.allocation.home
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.allocation.address
    }

    /// Some of the elements, for reading.
    ///
    /// # Errors
    /// If `range` is not inside the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).slice(range)
    }

    /// Some of the elements, for writing.
    ///
    /// # Errors
    /// If `range` is not inside the buffer.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::from(self).slice(range)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for View<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self::new(Region::ours(&buffer.allocation))
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self::new(Region::ours(&buffer.allocation))
    }
}

impl<T: Element> DeviceSlice<T> for Buffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }
}

impl<T: Element> DevicePtr<T> for Buffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address(), self.allocation.lend(stream))
    }
}

impl<T: Element> DevicePtrMut<T> for Buffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        Self::device_ptr(self, stream)
    }
}

// SAFETY: the kernel gets the address of memory that stays borrowed until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b Buffer<T>) -> &mut Self {
        graph::keep_memory(&buffer.allocation);
        self.arg(&buffer.allocation.address)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Buffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut Buffer<T>) -> &mut Self {
        self.arg(&*buffer)
    }
}

/// The memory of a [`Buffer`], shared with the graphs and registrations that use it.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    pub(crate) home: Arc<CudaStream>,
    library: &'static Library,
}

impl Allocation {
    fn new(home: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        let library = library()?;
        cuda::bind(home.context())?;
        if home.cu_stream().addr() == PER_THREAD_STREAM {
            return Err(Error::invalid(
                "Buffer",
                "the per-thread stream cannot own memory; use another",
            ));
        }
        if cuda::is_capturing(home)? {
            return Err(Error::invalid(
                "Buffer",
                "its stream is being captured; allocate beforehand",
            ));
        }
        let mut pointer = null_mut();
        if bytes > 0 {
            // SAFETY: `pointer` is writable.
            let status = unsafe { (library.functions().ncclMemAlloc)(&mut pointer, bytes) };
            outcome(
                library,
                status,
                format_args!("allocating {bytes} bytes"),
                None,
            )?;
        }
        Ok(Self {
            address: pointer as u64,
            bytes,
            home: home.clone(),
            library,
        })
    }

    pub(super) fn lend<'b>(self: &Arc<Self>, stream: &'b CudaStream) -> SyncOnDrop<'b> {
        graph::keep_memory(self);
        region::lend(&self.home, stream)
    }

    fn free(&self) -> Result<()> {
        cuda::bind(self.home.context())?;
        if cuda::is_capturing(&self.home)? {
            return Err(Error::invalid(
                "drop",
                "its stream is being captured; drop it afterwards",
            ));
        }
        let _beside = BesideCapture::new();
        let (used, backoff) = (self.home.record_event(None)?, Backoff::new());
        while !used.try_is_complete()? {
            if backoff.waited() > comm::drop_limit() {
                return Err(Error::invalid(
                    "drop",
                    "its stream is still busy at the deadline",
                ));
            }
            backoff.pause();
        }
        // SAFETY: the memory came from `ncclMemAlloc`, and every use was ordered before `used`.
        let status = unsafe { (self.library.functions().ncclMemFree)(self.address as *mut _) };
        outcome(self.library, status, "ncclMemFree", None)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes > 0
            && let Err(error) = self.free()
        {
            warn(format_args!(
                "leaked a buffer of {} bytes: {error}",
                self.bytes
            ));
        }
    }
}
