//! A communicator's state, shared by its clones and its watchdog.

use std::fmt::Display;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::thread::Thread;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaStream, result};
use nccl_sys::{Functions, ncclComm_t, ncclResult_t};

use super::Policy;
use crate::config::RawConfig;
use crate::cuda::{self, Backoff};
use crate::error::warn;
use crate::handle::{Handle, is_failure};
use crate::launch::{Batches, compare_one};
use crate::library::outcome;
use crate::memory::Allocation;
use crate::op::{Signature, Target};
use crate::peers::{Peers, Topic};
use crate::pending::Side;
use crate::registration::Registry;
use crate::sync::lock;
use crate::watch::{Control, Launch, Progress, Recorder, Survey};
use crate::{Error, Operation, Result};

/// How long NCCL's complaint about a connection waits for the job to say whose end broke.
const INQUEST: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Ready,
    Suspended,
    Finalized,
}

/// Invariant: a thread calls NCCL only while it holds `calls` and has seen no failure since taking
/// it. The watchdog frees the handle only after a failure, and only once it has held `calls` itself.
pub(crate) struct Shared {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) context: Arc<CudaContext>,
    pub(crate) handle: Handle,
    pub(crate) calls: Mutex<()>,
    pub(crate) failure: OnceLock<Error>,
    pub(crate) policy: Policy,
    pub(crate) peers: Option<Peers>,
    pub(crate) recorder: Recorder,
    pub(crate) progress: Progress,
    pub(crate) batches: Batches,
    pub(crate) registry: Registry,
    pub(crate) side: Side,
    /// Each graph that uses the communicator holds a clone.
    pub(crate) graphs: Arc<()>,
    pub(crate) control: Control,
    pub(super) watchdog: OnceLock<Thread>,
    /// Four bytes on the GPU for barriers.
    pub(super) scratch: u64,
    /// The launch that was unfinished at the failure.
    pub(super) last_launch: OnceLock<Option<Launch>>,
    /// Whether a caller has been given the failure.
    pub(super) reported: AtomicBool,
    /// Nanoseconds, or `u64::MAX` for none.
    timeout: AtomicU64,
    phase: AtomicU8,
    kept: Mutex<Vec<Arc<Allocation>>>,
    _config: Arc<RawConfig>,
}

/// What a communicator is made of, apart from NCCL's handle.
pub(super) struct Parts {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) context: Arc<CudaContext>,
    pub(super) policy: Policy,
    pub(super) peers: Option<Peers>,
    pub(super) timeout: Option<Duration>,
}

impl Shared {
    pub(super) fn new(parts: Parts, handle: Handle, config: Arc<RawConfig>) -> Result<Self> {
        let Parts {
            rank,
            size,
            context,
            policy,
            peers,
            timeout,
        } = parts;
        cuda::bind(&context)?;
        // SAFETY: nothing depends on the bytes; a barrier only combines them.
        let scratch = unsafe { result::malloc_sync(4) }?;
        let shared = Self {
            rank,
            size,
            context,
            handle,
            calls: Mutex::new(()),
            failure: OnceLock::new(),
            policy,
            peers,
            recorder: Recorder::new(),
            progress: Progress::new()?,
            batches: Batches::default(),
            registry: Registry::default(),
            side: Side::default(),
            graphs: Arc::default(),
            control: Control {
                surveyed: crate::watch::now().into(),
                ..Control::default()
            },
            watchdog: OnceLock::new(),
            scratch,
            last_launch: OnceLock::new(),
            reported: AtomicBool::new(false),
            timeout: AtomicU64::new(0),
            phase: AtomicU8::new(Phase::Ready as u8),
            kept: Mutex::default(),
            _config: config,
        };
        shared.set_timeout(timeout);
        Ok(shared)
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        Some(self.timeout.load(Relaxed))
            .filter(|&nanos| nanos != u64::MAX)
            .map(Duration::from_nanos)
    }

    pub(super) fn set_timeout(&self, timeout: Option<Duration>) {
        let nanos = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.timeout.store(nanos.unwrap_or(u64::MAX), Relaxed);
    }

    #[inline]
    pub(super) fn is(&self, phase: Phase) -> bool {
        self.phase.load(Acquire) == phase as u8
    }

    pub(super) fn set_phase(&self, phase: Phase) {
        self.phase.store(phase as u8, Release);
    }

    pub(super) fn wake_watchdog(&self) {
        self.watchdog.get().inspect(|thread| thread.unpark());
    }

    #[cold]
    pub(crate) fn invalid(&self, operation: &'static str, reason: impl Into<String>) -> Error {
        Error::Invalid {
            operation,
            rank: Some(self.rank),
            reason: reason.into(),
        }
    }

    #[inline]
    pub(crate) fn on_device(
        &self,
        operation: &'static str,
        what: &str,
        context: &CudaContext,
    ) -> Result<()> {
        if context.cu_ctx() == self.context.cu_ctx() {
            return Ok(());
        }
        Err(self.elsewhere(operation, what, context))
    }

    #[cold]
    fn elsewhere(&self, operation: &'static str, what: &str, context: &CudaContext) -> Error {
        self.invalid(
            operation,
            match (context.ordinal(), self.context.ordinal()) {
                (theirs, ours) if theirs == ours => {
                    format!("{what} is in another context of GPU {ours}")
                }
                (theirs, ours) => {
                    format!("{what} is on GPU {theirs}, but the communicator is on GPU {ours}")
                }
            },
        )
    }

    /// The failure so far, for a caller.
    #[inline]
    pub(crate) fn unfailed(&self) -> Result<()> {
        self.failure
            .get()
            .map_or(Ok(()), |failure| Err(self.hand_out(failure)))
    }

    #[cold]
    fn hand_out(&self, failure: &Error) -> Error {
        self.reported.store(true, Relaxed);
        failure.clone()
    }

    /// Takes `calls`, unless the communicator has failed: then its holder may never return.
    #[inline]
    pub(crate) fn enter(&self) -> Result<MutexGuard<'_, ()>> {
        let calls = self
            .calls
            .try_lock()
            .ok()
            .map_or_else(|| self.queue(), Ok)?;
        self.unfailed().map(|()| calls)
    }

    #[cold]
    fn queue(&self) -> Result<MutexGuard<'_, ()>> {
        let backoff = Backoff::new();
        loop {
            match self.calls.try_lock() {
                Ok(calls) => return Ok(calls),
                Err(TryLockError::Poisoned(poisoned)) => return Ok(poisoned.into_inner()),
                Err(TryLockError::WouldBlock) => self.unfailed()?,
            }
            backoff.pause();
        }
    }

    #[inline]
    pub(crate) fn target<'a>(&self, stream: &'a CudaStream) -> Target<'a> {
        Target {
            library: self.handle.library,
            comm: self.handle.raw,
            stream,
            rank: self.rank,
            size: self.size,
            detour: self.handle.detour,
        }
    }

    #[inline]
    pub(crate) fn is_ready(&self) -> bool {
        self.failure.get().is_none() && self.is(Phase::Ready)
    }

    /// Whether an operation may start. The caller holds `calls`.
    #[inline]
    pub(crate) fn ready(&self, operation: &'static str) -> Result<()> {
        match self.is(Phase::Ready) {
            true => Ok(()),
            false if self.is(Phase::Suspended) => {
                Err(self.invalid(operation, "the communicator is suspended; resume it first"))
            }
            false => Err(self.invalid(operation, "the communicator has been finalized")),
        }
    }

    /// Fails the communicator for good, unless it has failed already.
    pub(crate) fn fail(&self, error: Error) {
        self.last_launch
            .get_or_init(|| self.progress.activity().launch());
        let _ = self.failure.set(error);
        self.wake_watchdog();
    }

    /// The error to give the caller of a call that ended in `error`.
    pub(crate) fn fail_unless_refused(&self, error: Error) -> Error {
        let refused = match &error {
            Error::Nccl { status, .. } => *status == ncclResult_t::ncclInvalidArgument,
            error => matches!(error, Error::Invalid { .. } | Error::Unsupported { .. }),
        };
        if !refused {
            self.fail_with_cause(error.clone());
        }
        self.unfailed().err().unwrap_or(error)
    }

    /// As [`fail`](Self::fail), with the root cause if the job knows one.
    pub(crate) fn fail_with_cause(&self, error: Error) {
        if self.failure.get().is_none() {
            self.fail(self.explain(error));
        }
    }

    /// Puts the root cause in front of a broken connection.
    fn explain(&self, error: Error) -> Error {
        let (
            Some(peers),
            Error::Nccl {
                status, message, ..
            },
        ) = (&self.peers, &error)
        else {
            return error;
        };
        let start = Instant::now();
        while *status != ncclResult_t::ncclUnhandledCudaError && start.elapsed() < INQUEST {
            let survey = Survey::take(peers);
            if let Some(announced) = survey.announced() {
                return announced;
            }
            let ours = self.progress.activity().launch();
            let lost = survey
                .deaths(ours)
                .or_else(|| survey.desertions(self.recorder.entered(), ours));
            if let Some(Error::PeerLost {
                rank,
                ranks,
                report,
            }) = lost
            {
                return Error::PeerLost {
                    rank,
                    ranks,
                    report: format!("{report}. NCCL says: {message}"),
                };
            }
            std::thread::sleep(INQUEST / 50);
        }
        error
    }

    /// NCCL's asynchronous error, if it has one.
    pub(crate) fn poll(&self) -> Result<()> {
        let status = match self.handle.non_blocking {
            // Polling also reaps a finished call, which its caller may be doing just now.
            true => self
                .calls
                .try_lock()
                .ok()
                .and_then(|_calls| self.handle.poll()),
            false => self.handle.poll(),
        };
        let Some(status) = status.filter(|&status| is_failure(status)) else {
            return Ok(());
        };
        let operation = self
            .progress
            .activity()
            .launch()
            .map_or("the last operation".to_owned(), |launch| launch.to_string());
        outcome(self.handle.library, status, operation, Some(self.rank))
            .map_err(|error| self.explain(error))
    }

    pub(crate) fn settle(&self, operation: impl Display, status: ncclResult_t) -> Result<()> {
        outcome(
            self.handle.library,
            self.handle.settle(status),
            operation,
            Some(self.rank),
        )
    }

    /// Makes a call that concerns no other rank.
    pub(crate) fn call(
        &self,
        operation: &'static str,
        call: impl FnOnce(&Functions, ncclComm_t) -> ncclResult_t,
    ) -> Result<()> {
        let _calls = self.enter()?;
        cuda::bind(&self.context)?;
        self.settle(
            operation,
            call(self.handle.library.functions(), self.handle.raw),
        )
    }

    /// Runs a collective step that blocks on the host: recorded, compared, and under the deadline.
    /// `step` gets the step's number, and may call NCCL.
    pub(crate) fn together<R>(
        &self,
        signature: Signature,
        step: impl FnOnce(u64) -> Result<R>,
    ) -> Result<R> {
        let (calls, operation) = (self.enter()?, signature.operation());
        match operation {
            Operation::Resume if !self.is(Phase::Suspended) => {
                return Err(self.invalid("resume", "the communicator is not suspended"));
            }
            Operation::Resume => {}
            _ => self.ready(operation.name())?,
        }
        cuda::bind(&self.context)?;
        // Ranks finalize one after another where a single thread drives them.
        let in_step = operation != Operation::Finalize;
        let number = self.recorder.record(signature, in_step);
        let result = self.progress.on_host(
            Launch {
                number,
                signature,
                more: 0,
                replay: false,
            },
            || {
                if in_step {
                    compare_one(self, signature)?;
                }
                step(number)
            },
        );
        drop(calls);
        let value = result.map_err(|error| self.fail_unless_refused(error))?;
        self.unfailed().map(|()| value)
    }

    /// Inside [`together`](Self::together): all ranks' `bytes`, or nothing without a job.
    pub(super) fn exchange(&self, bytes: &[u8]) -> Result<Option<Vec<Vec<u8>>>> {
        let exchange = |peers: &Peers| {
            peers.exchange(&peers.all(), Topic::Collective, bytes, |_| {
                self.failure.get().cloned()
            })
        };
        self.peers.as_ref().map(exchange).transpose()
    }

    /// Waits for the launches so far, or for a failure.
    pub(super) fn drain(&self) -> Result<()> {
        let (begun, backoff) = (self.progress.begun(), Backoff::new());
        while !self.progress.finished(begun) {
            self.unfailed()?;
            backoff.pause();
        }
        self.unfailed()
    }

    /// Keeps memory that NCCL still knows about for as long as the handle lives.
    pub(crate) fn keep_until_closed(&self, memory: Arc<Allocation>) {
        lock(&self.kept).push(memory);
    }

    /// # Safety
    /// The handle is gone and no call can follow.
    pub(crate) unsafe fn free_memory(&self) {
        // NCCL waited for its last kernel, but not for the mark behind it.
        let (begun, backoff) = (self.progress.begun(), Backoff::new());
        while !self.progress.finished(begun) && backoff.waited() < Duration::from_secs(1) {
            backoff.pause();
        }
        // SAFETY: the caller's promise.
        if cuda::bind(&self.context).is_ok() && unsafe { self.progress.free() } {
            // SAFETY: it came from `malloc_sync`, and every barrier is over.
            let _ = unsafe { result::free_sync(self.scratch) };
        } else {
            warn(format_args!(
                "rank {}: leaked the watchdog's 32 KiB: a stream is still busy",
                self.rank
            ));
        }
        drop(std::mem::take(&mut *lock(&self.kept)));
    }
}
