//! Starting, pausing and ending a communicator.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use nccl_sys::{NCCL_SUSPEND_MEM, Version, ncclCommMemStat_t, ncclResult_t};

use super::shared::Phase;
use super::stragglers::join_within;
use super::{Communicator, Shared, drop_limit};
use crate::error::warn;
use crate::handle::REVOKE;
use crate::job::name_ranks;
use crate::library::newer;
use crate::op::Signature;
use crate::watch::Survey;
use crate::{Error, Operation, Result, cuda, watch};

const SUSPEND: Version = Version::new(2, 29, 7);

/// Time past the deadline for the watchdog to release what is stuck.
const GRACE: Duration = Duration::from_millis(1800);
/// The least that teardown gets, however short the deadline, and the most after a failure.
const TEARDOWN: Duration = Duration::from_secs(5);

/// What the clones of a communicator share. The watchdog does not, so its drop means that no call
/// can follow.
pub(super) struct Owner {
    pub(super) shared: Arc<Shared>,
    watchdog: Option<JoinHandle<()>>,
}

/// NCCL's own GPU memory for one communicator, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// All of it.
    pub total: u64,
    /// The part that [`Communicator::suspend`] releases.
    pub suspendable: u64,
    /// The part that it does not.
    pub persistent: u64,
    /// Whether it is suspended now.
    pub suspended: bool,
}

impl Communicator {
    pub(super) fn start(shared: Shared) -> Result<Self> {
        let shared = Arc::new(shared);
        let watched = shared.clone();
        let watchdog = cuda::spawn("nccl-watchdog", &shared.context, move || {
            watch::watch(&watched)
        })?;
        shared.watchdog.get_or_init(|| watchdog.thread().clone());
        Ok(Self(Arc::new(Owner {
            shared,
            watchdog: Some(watchdog),
        })))
    }

    /// Fails the communicator on every rank, which releases all that waits on it. It returns at once,
    /// from any thread, any number of times. Local.
    ///
    /// Where NCCL can, and no graph has used it, it is revoked and not yet aborted; either way it can still
    /// [`shrink`](Self::shrink).
    #[doc(alias = "ncclCommAbort")]
    pub fn abort(&self) {
        let shared = self.shared();
        shared.reported.store(true, Relaxed);
        shared.fail(Error::Aborted { rank: shared.rank });
    }

    /// [`abort`](Self::abort)s, then waits until NCCL has been stopped.
    /// Local. Needs NCCL 2.28.7.
    ///
    /// # Errors
    /// If it is not quiet by the deadline.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        newer(
            self.library(),
            self.library().functions().ncclCommRevoke,
            "revoke",
            REVOKE,
        )?;
        self.quiesce().map(drop)
    }

    /// Fails the communicator and waits for the watchdog to release it. Returns whether NCCL
    /// can still shrink it.
    pub(super) fn quiesce(&self) -> Result<bool> {
        let (shared, start) = (self.shared(), Instant::now());
        self.abort();
        while !shared.control.released.load(SeqCst) {
            if let Some(after) = shared
                .timeout()
                .map(|timeout| timeout.max(TEARDOWN))
                .filter(|&limit| start.elapsed() > limit)
            {
                let report =
                    "NCCL did not stop its work; a kernel ahead of it may still be running"
                        .to_owned();
                return Err(Error::Deadline {
                    rank: shared.rank,
                    after,
                    ranks: Vec::new(),
                    report,
                });
            }
            sleep(Duration::from_millis(2));
        }
        // NCCL never forgets a network error, and refuses to shrink a communicator that has had one.
        Ok(shared.handle.poll() == Some(ncclResult_t::ncclSuccess))
    }

    /// Waits for this rank's operations and stops NCCL's threads. No operation can follow. Every rank
    /// should call it, or none; [`close`](Self::close) and dropping include it.
    ///
    /// # Errors
    /// If a graph still uses the communicator, or it has failed.
    #[doc(alias = "ncclCommFinalize")]
    pub fn finalize(&self) -> Result<()> {
        let shared = self.shared();
        shared.drain()?;
        shared.together(Signature::plain(Operation::Finalize, 0), |_| {
            if Arc::strong_count(&shared.graphs) > 1 {
                return Err(shared.invalid(
                    "finalize",
                    "NCCL would wait for ever for its graphs; drop them first",
                ));
            }
            shared.set_phase(Phase::Finalized);
            // SAFETY: the communicator is alive and locked.
            shared.settle("finalize", unsafe {
                (self.library().functions().ncclCommFinalize)(shared.handle.raw)
            })
        })
    }

    /// Waits for this rank's operations and frees the communicator, as dropping does, but reports
    /// how it went. Every rank should close or drop its own. While a clone, graph, handle or
    /// registration is left, it only waits; the last of them frees.
    ///
    /// # Errors
    /// The communicator's failure, or [`Error::Deadline`] if teardown is stuck and was left behind.
    #[doc(alias = "ncclCommDestroy")]
    pub fn close(self) -> Result<()> {
        let finished = self.shared().drain().and_then(|()| self.check());
        let closed = Arc::into_inner(self.0).map_or(Ok(()), |mut owner| owner.close());
        finished.and(closed)
    }

    /// Releases NCCL's GPU memory until [`resume`](Self::resume); operations are refused meanwhile.
    /// It first waits for the whole GPU. Collective. Needs NCCL 2.29.7.
    ///
    /// # Errors
    /// The communicator's failure.
    #[doc(alias = "ncclCommSuspend")]
    pub fn suspend(&self) -> Result<()> {
        let shared = self.shared();
        let suspend = newer(
            self.library(),
            self.library().functions().ncclCommSuspend,
            "suspend",
            SUSPEND,
        )?;
        // NCCL would wait for the GPU itself, but under the deadline.
        shared.context.synchronize()?;
        shared.together(Signature::plain(Operation::Suspend, 0), |_| {
            // SAFETY: the communicator is alive and locked.
            shared.settle("suspend", unsafe {
                suspend(shared.handle.raw, NCCL_SUSPEND_MEM)
            })?;
            shared.set_phase(Phase::Suspended);
            Ok(())
        })
    }

    /// Undoes [`suspend`](Self::suspend). Collective.
    ///
    /// # Errors
    /// If the communicator is not suspended, or fails.
    #[doc(alias = "ncclCommResume")]
    pub fn resume(&self) -> Result<()> {
        let shared = self.shared();
        let resume = newer(
            self.library(),
            self.library().functions().ncclCommResume,
            "resume",
            SUSPEND,
        )?;
        shared.context.synchronize()?;
        shared.together(Signature::plain(Operation::Resume, 0), |_| {
            // SAFETY: the communicator is alive and locked.
            shared.settle("resume", unsafe { resume(shared.handle.raw) })?;
            shared.set_phase(Phase::Ready);
            Ok(())
        })
    }

    /// How much GPU memory NCCL holds for this communicator. Local. Needs NCCL 2.29.7.
    ///
    /// # Errors
    /// The communicator's failure.
    #[doc(alias = "ncclCommMemStats")]
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let query = newer(
            self.library(),
            self.library().functions().ncclCommMemStats,
            "memory_stats",
            SUSPEND,
        )?;
        let read = |stat| {
            let mut value = 0;
            // SAFETY: the communicator is alive and locked, and `value` is writable.
            self.shared().call("memory_stats", |_, comm| unsafe {
                query(comm, stat, &mut value)
            })?;
            Ok::<_, Error>(value)
        };
        Ok(MemoryStats {
            total: read(ncclCommMemStat_t::ncclStatGpuMemTotal)?,
            suspendable: read(ncclCommMemStat_t::ncclStatGpuMemSuspend)?,
            persistent: read(ncclCommMemStat_t::ncclStatGpuMemPersist)?,
            suspended: read(ncclCommMemStat_t::ncclStatGpuMemSuspended)? != 0,
        })
    }
}

impl Owner {
    /// Has the watchdog tear down, and waits for it within a limit.
    fn close(&mut self) -> Result<()> {
        let Some(watchdog) = self.watchdog.take() else {
            return Ok(());
        };
        let shared = &*self.shared;
        shared.control.closing.store(true, SeqCst);
        shared.wake_watchdog();
        let after = shared.timeout().unwrap_or_else(drop_limit);
        let (start, mut limit) = (Instant::now(), after.saturating_add(GRACE).max(TEARDOWN));
        let mut failed = false;
        while !watchdog.is_finished() {
            if !failed && shared.failure.get().is_some() {
                (failed, limit) = (true, start.elapsed() + TEARDOWN);
            }
            if start.elapsed() > limit {
                let ranks = shared
                    .peers
                    .as_ref()
                    .map_or_else(Vec::new, |peers| Survey::take(peers).silent());
                let cause = if ranks.is_empty() {
                    "the GPU or another rank".to_owned()
                } else {
                    name_ranks(&ranks)
                };
                join_within(watchdog, Duration::ZERO);
                let report =
                    format!("leaked the communicator, whose teardown still waits for {cause}");
                return Err(Error::Deadline {
                    rank: shared.rank,
                    after,
                    ranks,
                    report,
                });
            }
            sleep(Duration::from_millis(1));
        }
        let _ = watchdog.join();
        let closed = shared.control.closed.get().cloned().unwrap_or(Ok(()));
        // A failure is said once.
        if shared.reported.load(Relaxed) {
            Ok(())
        } else {
            closed
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.close().unwrap_or_else(warn);
    }
}
