//! Opening GPUs, and waiting for them without blocking in the driver.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use crate::{Error, Result};

/// How many GPUs this process sees. Local.
///
/// # Errors
/// [`Error::NoDriver`] where cudarc would panic, or the driver's own error.
pub fn device_count() -> Result<usize> {
    // cudarc's own test exists only when it loads the driver itself, and an application may link it.
    let load = |name| {
        // SAFETY: this only tries to load NVIDIA's driver, which cudarc is about to do anyway.
        unsafe { libloading::Library::new(name) }
            .map(std::mem::forget)
            .is_ok()
    };
    if !["libcuda.so", "libcuda.so.1"].into_iter().any(load) {
        return Err(Error::NoDriver);
    }
    match CudaContext::device_count() {
        Ok(count) => Ok(count.max(0) as usize),
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        Err(cause) => Err(Error::cuda("starting the driver", cause)),
    }
}

/// The primary context of GPU `ordinal`. Local.
///
/// # Errors
/// As [`device_count`], and [`Error::TooFewGpus`].
pub fn device(ordinal: usize) -> Result<Arc<CudaContext>> {
    let found = device_count()?;
    if ordinal >= found {
        return Err(Error::TooFewGpus {
            wanted: ordinal,
            found,
        });
    }
    CudaContext::new(ordinal).map_err(|cause| Error::cuda(format!("opening GPU {ordinal}"), cause))
}

/// Makes `context` current. Unlike cudarc's method, it leaves the context's stored error alone.
#[inline]
pub(crate) fn bind(context: &CudaContext) -> Result<(), DriverError> {
    let mut current = std::ptr::null_mut();
    // SAFETY: `current` is writable.
    unsafe { sys::cuCtxGetCurrent(&mut current) }.result()?;
    if current == context.cu_ctx() {
        return Ok(());
    }
    // SAFETY: the context is retained for as long as it is borrowed.
    unsafe { sys::cuCtxSetCurrent(context.cu_ctx()) }.result()
}

/// Whether `stream` is one of the default streams, which belong to whatever context is current.
#[inline]
pub(crate) fn is_default(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() <= 2
}

/// Whether `stream` is being captured into a graph.
#[inline]
pub(crate) fn is_capturing(stream: &CudaStream) -> Result<bool, DriverError> {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the stream is alive and `status` is writable.
    let mut ask = || unsafe { sys::cuStreamIsCapturing(stream.cu_stream(), &mut status) }.result();
    if is_default(stream) || ask().is_err() {
        bind(stream.context()).and_then(|()| ask())?;
    }
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// Whether `stream`, whose context is current, has finished all its work.
pub(crate) fn is_idle(stream: &CudaStream) -> Result<bool, DriverError> {
    // SAFETY: the stream is alive.
    match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        status => status.result().map(|()| true),
    }
}

/// Makes `waiter` wait for what `other`, on the same GPU, has queued. Unlike cudarc's `join`, it is
/// not put off by an error that the context has stored.
pub(crate) fn join(waiter: &CudaStream, other: &CudaStream) -> Result<(), DriverError> {
    bind(other.context())?;
    let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
    // SAFETY: the event and the stream are alive.
    let recorded = unsafe { result::event::record(event, other.cu_stream()) };
    let joined = recorded.and_then(|()| wait(waiter, event));
    // SAFETY: the event is ours, and a queued wait does not need it any more.
    joined.and(unsafe { result::event::destroy(event) })
}

/// Makes `waiter` wait for `event`, which the caller keeps alive.
pub(crate) fn wait(waiter: &CudaStream, event: sys::CUevent) -> Result<(), DriverError> {
    bind(waiter.context())?;
    // SAFETY: the stream and the event are alive.
    unsafe { sys::cuStreamWaitEvent(waiter.cu_stream(), event, 0) }.result()
}

/// While it lives, this thread's driver calls do not disturb a capture on another stream.
pub(crate) struct BesideCapture(CUstreamCaptureMode);

impl BesideCapture {
    pub(crate) fn new() -> Self {
        let mut guard = Self(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.exchange();
        guard
    }

    fn exchange(&mut self) {
        // SAFETY: the mode is valid and writable.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for BesideCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}

/// Starts a thread that works in `context`, beside any capture.
pub(crate) fn spawn<T: Send + 'static>(
    name: &str,
    context: &Arc<CudaContext>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let context = context.clone();
    let thread = std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(move || {
            // A broken context makes the work's own first call fail, with a better message.
            let _ = bind(&context);
            let _beside = BesideCapture::new();
            work()
        });
    thread.map_err(|error| Error::Thread(error.to_string()))
}

/// Paces a polling loop: it spins at first, then oversleeps by at most half a percent.
pub(crate) struct Backoff(Instant);

impl Backoff {
    pub(crate) fn new() -> Self {
        Self(Instant::now())
    }

    pub(crate) fn waited(&self) -> Duration {
        self.0.elapsed()
    }

    pub(crate) fn pause(&self) {
        match self.waited() {
            waited if waited < Duration::from_millis(20) => std::thread::yield_now(),
            waited => std::thread::sleep((waited / 400).min(Duration::from_millis(1))),
        }
    }
}
