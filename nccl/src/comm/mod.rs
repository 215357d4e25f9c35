//! Communicators.

mod builder;
mod create;
mod id;
mod lifecycle;
mod resize;
mod settings;
mod shared;
mod stragglers;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaContext, CudaStream, DriverError};
use nccl_sys::{Library, ncclComm_t};

pub use builder::Builder;
pub use id::UniqueId;
pub use lifecycle::MemoryStats;
pub(crate) use settings::{Policy, drop_limit, variable};
pub(crate) use shared::Shared;

use crate::cuda::{self, Backoff};
use crate::job::Job;
use crate::launch::{Lane, Mode, direct, launch};
use crate::memory::Claim;
use crate::op::{Call, Signature};
use crate::watch::Survey;
use crate::{Error, FlightRecord, Op, Operation, Result};

/// One rank's membership of a set of GPUs that run collectives together.
///
/// It is `Send + Sync`, and clones share it. Calls from several threads take turns; it is up to the
/// program that all ranks make their collective calls in the same order.
///
/// A watchdog thread ends any operation that waits longer than the [deadline](Self::timeout), or
/// whose peer dies. That also releases a program blocked in its own stream synchronisation, which
/// CUDA then reports as a success: after one, call [`check`](Self::check). A failed communicator
/// stays failed, on every rank, but can still [`shrink`](Self::shrink).
///
/// Dropping the last clone [closes](Self::close) it. That never panics; if it is still stuck at the
/// deadline, it leaks and says so on standard error.
#[derive(Clone)]
#[doc(alias = "ncclComm_t")]
pub struct Communicator(Arc<lifecycle::Owner>);

impl Communicator {
    /// Joins the job that the launcher's variables describe, on this rank's GPU. With no launcher,
    /// makes a communicator of one rank. Collective. Short for [`Builder::join`] with no options.
    ///
    /// # Errors
    /// As [`Builder::join`].
    pub fn from_env() -> Result<Self> {
        Self::builder().join()
    }

    /// Starts describing a communicator. Local.
    pub fn builder() -> Builder {
        Builder::default()
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    pub(crate) fn shared_arc(&self) -> &Arc<Shared> {
        &self.0.shared
    }

    /// This rank, from 0. Local.
    #[doc(alias = "ncclCommUserRank")]
    pub fn rank(&self) -> usize {
        self.shared().rank
    }

    /// The number of ranks. Local.
    #[doc(alias = "ncclCommCount", alias = "world_size")]
    pub fn size(&self) -> usize {
        self.shared().size
    }

    /// This rank's GPU. Local.
    #[doc(alias = "ncclCommCuDevice")]
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.shared().context
    }

    /// The NCCL in use. Local.
    pub fn library(&self) -> &'static Library {
        self.shared().handle.library
    }

    /// The job beneath the communicator, unless it was built from a bare id or grown. Local.
    pub fn job(&self) -> Option<&Job> {
        self.shared().peers.as_ref().map(|peers| &peers.job)
    }

    /// How long an operation may wait for its peers, from the moment that the GPU reaches it. Local.
    ///
    /// Time that this rank's GPU spends in earlier kernels does not count. Nor, for up to an hour,
    /// does time that a peer which has made the call spends in its own.
    pub fn timeout(&self) -> Option<Duration> {
        self.shared().timeout()
    }

    /// Changes the [deadline](Self::timeout), for operations under way too. `None` lifts it, but a
    /// dead peer is still an error. Local.
    pub fn set_timeout(&self, timeout: Option<Duration>) {
        self.shared().set_timeout(timeout);
    }

    /// Checks `op` and queues it on `stream`. Collective or paired as `op` is.
    ///
    /// The memory may be dropped or reused as soon as this returns: its own stream waits for the
    /// operation. To overlap with that stream's work, use [`spawn`](Self::spawn).
    ///
    /// # Errors
    /// [`Error::Invalid`] for a wrong length, root or GPU; nothing is launched. Otherwise the
    /// communicator's failure, if it has failed by now. A later one shows in a later call or wait.
    #[inline(always)]
    pub fn run(&self, stream: &CudaStream, mut op: Op<'_>) -> Result<()> {
        if let Some(call) = op.only()
            && let Some(result) = direct(self.shared(), stream, call)
        {
            return result;
        }
        // The move keeps `op`'s address, and so its constants, private to the lines above.
        let mut moved = op;
        self.run_calls(stream, moved.calls()?)
    }

    fn run_calls(&self, stream: &CudaStream, calls: &mut [Call<'_>]) -> Result<()> {
        launch(&mut [Lane::new(self, stream, calls)], Mode::Plain)
    }

    /// Blocks until `stream` has finished all its work. Local.
    ///
    /// # Errors
    /// The communicator's failure, as soon as there is one.
    pub fn synchronize(&self, stream: &CudaStream) -> Result<()> {
        cuda::bind(stream.context())?;
        if cuda::is_capturing(stream)? {
            return Err(self
                .shared()
                .invalid("synchronize", "the stream is being captured"));
        }
        let backoff = Backoff::new();
        while !self.after(cuda::is_idle(stream))? {
            backoff.pause();
        }
        Ok(())
    }

    /// Judges one look at a stream or event: work that has finished is not yet work that succeeded.
    pub(crate) fn after(&self, finished: Result<bool, DriverError>) -> Result<bool> {
        match finished {
            Ok(true) => self.check().map(|()| true),
            Ok(false) => self.shared().unfailed().map(|()| false),
            Err(cause) => Err(self
                .shared()
                .fail_unless_refused(Error::cuda("waiting for the GPU", cause))),
        }
    }

    /// Whether the communicator is healthy, so that operations which have finished are right. Local.
    ///
    /// # Errors
    /// Its failure.
    #[doc(alias = "ncclCommGetAsyncError")]
    pub fn check(&self) -> Result<()> {
        let shared = self.shared();
        shared.catch_up();
        shared.unfailed()?;
        shared.poll().unwrap_or_else(|error| shared.fail(error));
        shared.unfailed()
    }

    /// Blocks until every rank's `stream` has reached this call. Collective. A thread that drives
    /// several ranks cannot use it, since it would wait for itself.
    ///
    /// # Errors
    /// The communicator's failure.
    pub fn barrier(&self, stream: &CudaStream) -> Result<()> {
        let claims = [Claim::at(self.shared().scratch); 2];
        self.run_calls(
            stream,
            &mut [Call {
                claims,
                ..Call::plain(Operation::Barrier, 4)
            }],
        )?;
        self.synchronize(stream)
    }

    /// Gives every rank all ranks' `bytes`, in rank order, through the job and not the GPU. Lengths
    /// may differ, up to [`MAX_MESSAGE`](crate::job::MAX_MESSAGE). Collective.
    ///
    /// # Errors
    /// If the communicator has no [job](Self::job), or fails.
    pub fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let shared = self.shared();
        if bytes.len() > crate::job::MAX_MESSAGE {
            return Err(crate::job::JobError::TooLarge { bytes: bytes.len() }.into());
        }
        shared.together(Signature::plain(Operation::Exchange, 0), |_| {
            match shared.exchange(bytes)? {
                Some(heard) => Ok(heard),
                None if shared.size == 1 => Ok(vec![bytes.to_vec()]),
                None => Err(shared.invalid(
                    "exchange",
                    "it needs a communicator that was built from a job",
                )),
            }
        })
    }

    /// The ranks that have died, gone silent or closed their communicator, as far as this one can
    /// tell: the ones to [`shrink`](Self::shrink) away. Empty without a [job](Self::job). Local.
    pub fn lost_ranks(&self) -> Vec<usize> {
        self.shared()
            .peers
            .as_ref()
            .map_or_else(Vec::new, |peers| Survey::take(peers).absent())
    }

    /// This rank's latest operations. It works from any thread, while a call is stuck and after a
    /// failure. Local.
    pub fn flight_record(&self) -> FlightRecord {
        let shared = self.shared();
        let unfinished = shared
            .last_launch
            .get()
            .copied()
            .unwrap_or_else(|| shared.progress.activity().launch());
        FlightRecord {
            schema: 1,
            rank: shared.rank,
            size: shared.size,
            entered: shared.recorder.entered(),
            unfinished: unfinished.map(|launch| launch.to_string()),
            failure: shared.failure.get().map(Error::to_string),
            operations: shared.recorder.operations(),
        }
    }

    /// Lends NCCL's handle to `call`, for functions of [`sys`](crate::sys) that have no safe form.
    /// Such calls have no deadline of their own, but [`abort`](Self::abort) releases them. Local.
    ///
    /// `call` must not use this communicator, or it waits for itself.
    ///
    /// # Errors
    /// If the communicator has failed.
    pub fn with_raw<R>(&self, call: impl FnOnce(ncclComm_t) -> R) -> Result<R> {
        let shared = self.shared();
        let _calls = shared.enter()?;
        cuda::bind(&shared.context)?;
        Ok(call(shared.handle.raw))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared {
            rank,
            size,
            context,
            failure,
            ..
        } = self.shared();
        f.debug_struct("Communicator")
            .field("rank", rank)
            .field("size", size)
            .field("gpu", &context.ordinal())
            .field("failure", &failure.get())
            .finish_non_exhaustive()
    }
}
