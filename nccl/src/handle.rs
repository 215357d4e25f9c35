//! NCCL's communicator handle, and the ways it ends.
//!
//! Revoke and abort raise flags that release blocked calls and stuck kernels, and then tear the
//! communicator down under any thread that is still leaving it. Inside a group they raise the flags
//! at once and leave the rest to `ncclGroupEnd`. Waiting for other threads in between removes the race.

use std::sync::Mutex;

use nccl_sys::{Library, NCCL_REVOKE_DEFAULT, Version, ncclComm_t, ncclResult_t};

use crate::comm::variable;
use crate::cuda::Backoff;
use crate::op::Detour;
use crate::sync::lock;

/// The first release with `ncclCommRevoke`.
pub(crate) const REVOKE: Version = Version::new(2, 28, 7);

/// Invariant: `raw` is valid while `alive` holds true. Only one thread ever ends it.
#[derive(Debug)]
pub(crate) struct Handle {
    pub(crate) raw: ncclComm_t,
    pub(crate) library: &'static Library,
    /// `NCCL_COMM_BLOCKING=0` overrides the configuration; then calls finish on NCCL's own thread.
    pub(crate) non_blocking: bool,
    pub(crate) detour: Option<Detour>,
    alive: Mutex<bool>,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which its owner's lock ensures.
unsafe impl Send for Handle {}
// SAFETY: as above; only polling and raising the flags happen beside another call.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// `raw` is a communicator of `library` that nothing else will free.
    pub(crate) unsafe fn new(
        library: &'static Library,
        raw: ncclComm_t,
        non_blocking: bool,
    ) -> Self {
        Self {
            raw,
            library,
            non_blocking,
            detour: Detour::choose(library.version(), variable),
            alive: Mutex::new(true),
        }
    }

    pub(crate) fn is_alive(&self) -> bool {
        *lock(&self.alive)
    }

    /// The asynchronous status, or `None` once the handle is gone.
    pub(crate) fn poll(&self) -> Option<ncclResult_t> {
        let alive = lock(&self.alive);
        alive.then(|| {
            let mut state = ncclResult_t::ncclSuccess;
            // SAFETY: the lock keeps the handle alive, and `state` is writable.
            let status =
                unsafe { (self.library.functions().ncclCommGetAsyncError)(self.raw, &mut state) };
            if status == ncclResult_t::ncclSuccess {
                state
            } else {
                status
            }
        })
    }

    /// The final status of a call that returned `status`. The watchdog ends a wait that is too long.
    #[inline]
    pub(crate) fn settle(&self, status: ncclResult_t) -> ncclResult_t {
        // Some non-blocking calls return success while their work goes on.
        let unfinished = status == ncclResult_t::ncclInProgress
            || (self.non_blocking && status == ncclResult_t::ncclSuccess);
        if unfinished { self.wait() } else { status }
    }

    #[cold]
    fn wait(&self) -> ncclResult_t {
        let backoff = Backoff::new();
        loop {
            match self.poll() {
                Some(ncclResult_t::ncclInProgress) => backoff.pause(),
                status => return status.unwrap_or(ncclResult_t::ncclInvalidUsage),
            }
        }
    }

    /// Stops all work but keeps the handle, if NCCL can. `others_leave` returns once no other thread
    /// is inside a call; its result is held until the end.
    pub(crate) fn revoke<G>(&self, others_leave: impl FnOnce() -> G) -> bool {
        let revoke = self
            .library
            .functions()
            .ncclCommRevoke
            .filter(|_| self.library.version() >= REVOKE);
        // Revoking a non-blocking call that is in progress leaves a dangling job behind in NCCL.
        let Some(revoke) = revoke.filter(|_| !self.non_blocking && self.is_alive()) else {
            return false;
        };
        let mut left = None;
        let status = grouped(self.library, || {
            // SAFETY: the handle is alive, and only this thread could end it.
            let status = unsafe { revoke(self.raw, NCCL_REVOKE_DEFAULT) };
            left = (status == ncclResult_t::ncclSuccess).then(others_leave);
            status
        });
        status == ncclResult_t::ncclSuccess
    }

    /// Stops all work and frees the handle, once its graphs are destroyed.
    pub(crate) fn abort<G>(&self, others_leave: impl FnOnce() -> G) -> ncclResult_t {
        grouped(self.library, || {
            let mut alive = lock(&self.alive);
            if !std::mem::take(&mut *alive) {
                return ncclResult_t::ncclSuccess;
            }
            // SAFETY: the handle was alive, and is freed only when the group ends.
            let status = unsafe { (self.library.functions().ncclCommAbort)(self.raw) };
            drop(alive);
            others_leave();
            status
        })
    }

    /// Frees a healthy handle that no other thread can reach any more.
    pub(crate) fn destroy(&self) -> ncclResult_t {
        if !std::mem::take(&mut *lock(&self.alive)) {
            return ncclResult_t::ncclSuccess;
        }
        // SAFETY: the handle was alive, and is never used again.
        unsafe { (self.library.functions().ncclCommDestroy)(self.raw) }
    }
}

/// Makes `calls` inside one NCCL group, and returns the first failure.
#[inline]
pub(crate) fn grouped(library: &Library, calls: impl FnOnce() -> ncclResult_t) -> ncclResult_t {
    // SAFETY: it takes nothing, and is always matched below.
    let started = unsafe { (library.functions().ncclGroupStart)() };
    if started != ncclResult_t::ncclSuccess {
        return started;
    }
    let status = calls();
    // SAFETY: this thread opened the group.
    let ended = unsafe { (library.functions().ncclGroupEnd)() };
    if is_failure(status) { status } else { ended }
}

#[inline]
pub(crate) fn is_failure(status: ncclResult_t) -> bool {
    status != ncclResult_t::ncclSuccess && status != ncclResult_t::ncclInProgress
}
