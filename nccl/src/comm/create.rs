//! Getting a handle from NCCL within the deadline.
//!
//! A blocking creation waits for every rank, so it runs on a thread of its own. NCCL hands out the
//! handle before it starts to wait, which lets another thread abort it.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::thread::{JoinHandle, sleep};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use nccl_sys::{Functions, Library, ncclComm, ncclComm_t, ncclConfig_t, ncclResult_t};

use super::settings::variable;
use super::shared::Parts;
use super::stragglers::join_within;
use super::{Communicator, Shared, UniqueId};
use crate::config::RawConfig;
use crate::cuda;
use crate::error::warn;
use crate::handle::{Handle, is_failure};
use crate::job::PeerState;
use crate::job::name_ranks;
use crate::library::outcome;
use crate::peers::{Peers, Topic};
use crate::sync::lock;
use crate::watch::{Failure, Status, Survey};
use crate::{Error, Result, library};

const STEP: Duration = Duration::from_millis(2);
/// How long an abandoned creation may take to unwind before it is left behind.
const GRACE: Duration = Duration::from_millis(1500);

/// Given how long a wait has lasted, a reason to end it.
pub(super) type GiveUp<'a> = &'a dyn Fn(Duration) -> Option<Error>;

/// Makes one rank of a communicator whose peers are known. `roots` of them make ids.
pub(super) fn connect(mut parts: Parts, roots: usize) -> Result<Communicator> {
    let Some(peers) = parts.peers.take() else {
        return Err(Error::invalid(
            "shrink",
            "NCCL cannot shrink this communicator, and it has no job; build one from a new id",
        ));
    };
    let (rank, size, timeout) = (parts.rank, parts.size, parts.timeout);
    let create = || {
        let roots = roots.clamp(1, size);
        let own = if rank * roots % size < roots {
            UniqueId::new()?.to_bytes().to_vec()
        } else {
            Vec::new()
        };
        let start = Instant::now();
        let late = |from| trouble(&peers, "joining", Some(from), timeout, start.elapsed());
        let ids = peers.exchange(&peers.all(), Topic::Membership, &own, late)?;
        let ids = ids
            .into_iter()
            .filter_map(|id| id.try_into().ok())
            .map(UniqueId::from_bytes)
            .collect();
        initialise(&parts, ids, &|waited| {
            trouble(&peers, "init", None, timeout, waited)
        })
    };
    let (creation, handle) = create().inspect_err(|error| announce(&peers, error))?;
    creation.finish(
        Parts {
            peers: Some(peers),
            ..parts
        },
        handle,
    )
}

pub(super) fn from_ids(
    parts: Parts,
    ids: Vec<UniqueId>,
    give_up: GiveUp<'_>,
) -> Result<Communicator> {
    let (creation, handle) = initialise(&parts, ids, give_up)?;
    creation.finish(parts, handle)
}

fn initialise(
    parts: &Parts,
    ids: Vec<UniqueId>,
    give_up: GiveUp<'_>,
) -> Result<(Creation, Option<Handle>)> {
    let (rank, size) = (parts.rank as c_int, parts.size as c_int);
    let creation = Creation::new("init", parts, None)?;
    let handle = creation.run(give_up, move |functions, handle, config| {
        let mut ids: Vec<_> = ids.into_iter().map(UniqueId::raw).collect();
        match ids[..] {
            // SAFETY: the handle's slot and the options are valid.
            [id] => unsafe { (functions.ncclCommInitRankConfig)(handle, size, id, rank, config) },
            // SAFETY: as above, and NCCL copies the ids before it returns.
            _ => unsafe {
                (functions.ncclCommInitRankScalable)(
                    handle,
                    size,
                    rank,
                    ids.len() as c_int,
                    ids.as_mut_ptr(),
                    config,
                )
            },
        }
    })?;
    Ok((creation, handle))
}

/// Tells the ranks of a communicator that could not be made why not.
pub(super) fn announce(peers: &Peers, error: &Error) {
    peers.publish(&Status {
        failure: Some(Failure::new(peers.rank, error)),
        ..Status::default()
    });
}

/// A reason to stop waiting for `peers` in `step`: a failure, a death, or the deadline.
pub(super) fn trouble(
    peers: &Peers,
    step: &str,
    awaited: Option<usize>,
    timeout: Option<Duration>,
    waited: Duration,
) -> Option<Error> {
    let (survey, rank) = (Survey::take(peers), peers.rank);
    let gone: Vec<_> = survey
        .absent()
        .into_iter()
        .filter(|&other| matches!(peers.state(other), PeerState::Dead))
        .collect();
    if let Some(announced) = survey.announced() {
        return Some(announced);
    }
    if !gone.is_empty() {
        return Some(Error::PeerLost {
            rank,
            report: format!("{} died during {step}", name_ranks(&gone)),
            ranks: gone,
        });
    }
    let after = timeout.filter(|&timeout| waited >= timeout)?;
    let mut ranks = survey.absent();
    ranks.extend(awaited.filter(|_| ranks.is_empty()));
    let report = match ranks.is_empty() {
        false => format!("{} did not get through {step}", name_ranks(&ranks)),
        true => format!(
            "every rank is alive, but NCCL did not finish {step}. Set NCCL_SOCKET_IFNAME to an \
             interface on which all hosts reach each other, or run `nccl-bench check`"
        ),
    };
    Some(Error::Deadline {
        rank,
        after,
        ranks,
        report,
    })
}

/// One call that makes a handle.
pub(super) struct Creation {
    operation: &'static str,
    rank: usize,
    context: Arc<CudaContext>,
    timeout: Option<Duration>,
    require_rdma: bool,
    library: &'static Library,
    config: Arc<RawConfig>,
    parent: Option<Arc<Shared>>,
}

#[derive(Default)]
struct Slot {
    handle: AtomicPtr<ncclComm>,
    abandoned: AtomicBool,
    non_blocking: AtomicBool,
}

impl Creation {
    pub(super) fn new(
        operation: &'static str,
        parts: &Parts,
        parent: Option<&Arc<Shared>>,
    ) -> Result<Self> {
        let Parts {
            rank,
            context,
            policy,
            timeout,
            ..
        } = parts;
        if !context.is_primary() {
            return Err(Error::invalid(
                operation,
                "NCCL works in a GPU's primary context; use CudaContext::new",
            ));
        }
        let shares = |name: &&str| variable(name).is_some_and(|text| text != "0");
        let sharing = [
            "NCCL_COMM_SPLIT_SHARE_RESOURCES",
            "NCCL_COMM_SHRINK_SHARE_RESOURCES",
        ];
        if let Some(name) = sharing
            .into_iter()
            .find(shares)
            .filter(|_| parent.is_some())
        {
            let reason = format!(
                "with {name}, one communicator's failure would silently spoil another's results; unset it"
            );
            return Err(Error::invalid(operation, reason));
        }
        let (library, mut config) = (library()?, policy.config.clone());
        if policy.require_rdma {
            refuse_other_network("Config::network", config.network.replace("IB".to_owned()))?;
            refuse_other_network("NCCL_NET", variable("NCCL_NET"))?;
        }
        Ok(Self {
            operation,
            rank: *rank,
            context: context.clone(),
            timeout: *timeout,
            require_rdma: policy.require_rdma,
            library,
            config: Arc::new(config.lower(library.version())?),
            parent: parent.cloned(),
        })
    }

    /// Makes `call`, which gets a slot for the handle and the options. With a parent, it holds the
    /// parent's lock and the parent's handle is alive.
    pub(super) fn run(
        &self,
        give_up: GiveUp<'_>,
        call: impl FnOnce(&Functions, *mut ncclComm_t, *mut ncclConfig_t) -> ncclResult_t
        + Send
        + 'static,
    ) -> Result<Option<Handle>> {
        let Self {
            operation,
            rank,
            library,
            ..
        } = *self;
        let slot = Arc::new(Slot::default());
        let (theirs, config, parent) = (slot.clone(), self.config.clone(), self.parent.clone());
        let thread = cuda::spawn("nccl-init", &self.context, move || {
            let _calls = parent.as_ref().map(|parent| lock(&parent.calls));
            if parent
                .as_ref()
                .is_some_and(|parent| !parent.handle.is_alive())
            {
                return Err(Error::Aborted { rank });
            }
            let status = call(
                library.functions(),
                theirs.handle.as_ptr(),
                &mut config.get(),
            );
            let status = parent
                .as_ref()
                .map_or(status, |parent| parent.handle.settle(status));
            outcome(
                library,
                theirs.settle(library, status),
                operation,
                Some(rank),
            )
        })?;

        let start = Instant::now();
        let (mut looked, mut reason) = (start, None);
        while !thread.is_finished() && reason.is_none() {
            sleep(STEP);
            if looked.elapsed() > 20 * STEP {
                looked = Instant::now();
                reason = give_up(start.elapsed()).or_else(|| self.overdue(start.elapsed()));
            }
        }
        let (error, thread) = match reason {
            Some(error) => (error, Some(thread)),
            None => match thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                .and_then(|()| self.audit())
            {
                Ok(()) => return Ok(slot.take(library)),
                Err(error) => (self.explain(error, give_up), None),
            },
        };
        if let Some(parent) = &self.parent {
            // Only the parent's flags can release a child that has no handle yet.
            parent.control.escalate.store(thread.is_some(), SeqCst);
            parent.fail(error.clone());
        }
        self.abandon(slot, thread);
        Err(error)
    }

    fn overdue(&self, waited: Duration) -> Option<Error> {
        let after = self.timeout.filter(|&timeout| waited >= timeout)?;
        let report = format!(
            "not every rank reached {}; see that all were started, and can reach each other",
            self.operation
        );
        Some(Error::Deadline {
            rank: self.rank,
            after,
            ranks: Vec::new(),
            report,
        })
    }

    /// NCCL has now copied `nccl.conf` into the environment, where it overrides our choice.
    fn audit(&self) -> Result<()> {
        refuse_other_network(
            "NCCL_NET",
            variable("NCCL_NET").filter(|_| self.require_rdma),
        )
    }

    fn explain(&self, mut error: Error, give_up: GiveUp<'_>) -> Error {
        match &mut error {
            Error::Nccl {
                status: ncclResult_t::ncclInvalidUsage,
                message,
                ..
            } if self.require_rdma => {
                *message += ". RDMA was required: see that /dev/infiniband exists and NCCL_IB_DISABLE \
                             is unset, or run `nccl-bench doctor`";
            }
            Error::Nccl {
                status: ncclResult_t::ncclRemoteError | ncclResult_t::ncclSystemError,
                ..
            } => {
                sleep(100 * STEP);
                return give_up(Duration::ZERO).unwrap_or(error);
            }
            _ => {}
        }
        error
    }

    /// Aborts whatever handle there is or will be, without waiting long for it.
    fn abandon(&self, slot: Arc<Slot>, thread: Option<JoinHandle<Result<()>>>) {
        slot.abandoned.store(true, SeqCst);
        let (library, config) = (self.library, self.config.clone());
        // A grown communicator has flags of its own.
        let parent = self.parent.clone().filter(|_| self.operation != "grow");
        let cleaner = cuda::spawn("nccl-abandon", &self.context, move || {
            let running = || thread.as_ref().is_some_and(|thread| !thread.is_finished());
            while running() && (parent.is_some() || slot.handle.load(SeqCst).is_null()) {
                sleep(STEP);
            }
            if running() {
                // Lets NCCL finish filling the handle in, and a thread that only polls leave.
                sleep(50 * STEP);
            }
            match (slot.take(library), parent) {
                (Some(handle), Some(parent)) => lock(&parent.control.orphans).push(handle),
                (Some(handle), None) => drop(handle.abort(|| thread.map(JoinHandle::join))),
                (None, _) => {}
            }
            drop(config);
        });
        if !cleaner.is_ok_and(|cleaner| join_within(cleaner, GRACE)) {
            warn(format_args!(
                "rank {}: left NCCL's {} behind on a thread: it is stuck",
                self.rank, self.operation
            ));
        }
    }

    pub(super) fn finish(self, parts: Parts, handle: Option<Handle>) -> Result<Communicator> {
        let handle = handle
            .ok_or_else(|| Error::invalid(self.operation, "NCCL returned no communicator"))?;
        Communicator::start(Shared::new(parts, handle, self.config)?)
    }
}

impl Slot {
    /// Waits for a non-blocking creation.
    fn settle(&self, library: &Library, mut status: ncclResult_t) -> ncclResult_t {
        // NCCL reads integers as C does, so anything but a nonzero number is zero.
        let forced =
            variable("NCCL_COMM_BLOCKING").is_some_and(|text| text.parse().unwrap_or(0) == 0);
        let non_blocking = forced || status == ncclResult_t::ncclInProgress;
        self.non_blocking.store(non_blocking, SeqCst);
        let handle = self.handle.load(SeqCst);
        while non_blocking
            && !is_failure(status)
            && !handle.is_null()
            && !self.abandoned.load(SeqCst)
        {
            // SAFETY: the handle is not freed before this thread has been joined.
            unsafe { (library.functions().ncclCommGetAsyncError)(handle, &mut status) };
            if status != ncclResult_t::ncclInProgress {
                break;
            }
            sleep(STEP);
        }
        status
    }

    fn take(&self, library: &'static Library) -> Option<Handle> {
        let raw = Some(self.handle.load(SeqCst)).filter(|raw| !raw.is_null())?;
        // SAFETY: NCCL put it there, and each slot is taken once.
        Some(unsafe { Handle::new(library, raw, self.non_blocking.load(SeqCst)) })
    }
}

fn refuse_other_network(source: &str, network: Option<String>) -> Result<()> {
    match network.filter(|network| !network.eq_ignore_ascii_case("IB")) {
        Some(network) => Err(Error::invalid(
            "require_rdma",
            format!("{source} chooses {network:?} instead; unset it"),
        )),
        None => Ok(()),
    }
}
