//! The thread that watches a communicator, releases it when it fails, and tears it down.
//!
//! It is the only thread that ever revokes, aborts or destroys the handle.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, Mutex, OnceLock};
use std::thread::{park_timeout, sleep};
use std::time::{Duration, Instant};

use super::{Activity, Failure, Launch, Status, Survey};
use crate::comm::Shared;
use crate::cuda::Backoff;
use crate::handle::Handle;
use crate::library::outcome;
use crate::sync::lock;
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(25);
/// A gap between ticks this long means that the process was stopped. The gap is not held against
/// the peers, and what they sent meanwhile gets time to be read.
const STOPPED: Duration = Duration::from_secs(1);
/// Time for news to cross the job.
const NEWS: Duration = Duration::from_millis(200);
/// A rank may exit without closing as soon as its own part is done; the others are then done too.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The longest that a peer's own kernels may hold the deadline back.
const PATIENCE: Duration = Duration::from_secs(3600);

/// A launch may be queued behind another communicator's, which waits for a rank that is queued in
/// its turn. A chain that ends in a kernel is short; in a deadlock it grows with every tick.
const LONGEST_CHAIN: u8 = 8;

/// For each communicator that waits: its address, its GPU and the length of its chain.
static CHAINS: Mutex<Vec<(usize, usize, u8)>> = Mutex::new(Vec::new());

/// Milliseconds since the first call.
pub(crate) fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as u64
}

/// What other threads ask of the watchdog, and learn from it.
#[derive(Debug, Default)]
pub(crate) struct Control {
    /// No call will follow: tear down once the launches have finished.
    pub(crate) closing: AtomicBool,
    /// Abort the handle even though it was revoked.
    pub(crate) escalate: AtomicBool,
    /// After a failure: the handle is quiet or gone.
    pub(crate) released: AtomicBool,
    /// When the peers were last surveyed, by [`now`].
    pub(crate) surveyed: AtomicU64,
    /// Children whose creation failed. NCCL still writes to their flags when the parent aborts.
    pub(crate) orphans: Mutex<Vec<Handle>>,
    pub(crate) closed: OnceLock<Result<()>>,
}

impl Shared {
    /// Hears of a failure that a peer has announced, where the watchdog may not have yet. That
    /// peer's released kernel may be what finished ours.
    pub(crate) fn catch_up(&self) {
        let Some(peers) = &self.peers else { return };
        let age =
            || Duration::from_millis(now().saturating_sub(self.control.surveyed.load(Relaxed)));
        if age() > STOPPED {
            // The process was stopped, and the news has yet to be read.
            let backoff = Backoff::new();
            while age() > STOPPED && self.failure.get().is_none() && backoff.waited() < 2 * STOPPED
            {
                backoff.pause();
            }
        }
        if age() > NEWS / 2 && self.failure.get().is_none() {
            Survey::take(peers)
                .announced()
                .inspect(|error| self.fail(error.clone()));
        }
    }
}

pub(crate) fn watch(shared: &Shared) {
    let mut watchdog = Watchdog {
        shared,
        ticked: now(),
        activity: Activity::Idle,
        unchanged: Duration::ZERO,
        waited: Duration::ZERO,
        mourned: Duration::ZERO,
        status: Status::default(),
    };
    watchdog.supervise();
    watchdog.link(None);
    let result = match shared.failure.get() {
        Some(failure) => watchdog.release(failure),
        None => watchdog.destroy(),
    };
    // SAFETY: the handle is gone, which NCCL allows only once its graphs are, and no call can follow.
    unsafe { shared.free_memory() };
    let _ = shared.control.closed.set(result);
}

struct Watchdog<'a> {
    shared: &'a Shared,
    /// When this tick began, by [`now`].
    ticked: u64,
    activity: Activity,
    /// How long `activity` has stayed the same.
    unchanged: Duration,
    /// The part of that which counts towards the deadline.
    waited: Duration,
    /// How long a peer has been dead.
    mourned: Duration,
    status: Status,
}

impl Watchdog<'_> {
    /// Returns when the communicator has failed, or is closing and idle.
    fn supervise(&mut self) {
        let shared = self.shared;
        while shared.failure.get().is_none() {
            let closing = shared.control.closing.load(SeqCst);
            let elapsed = self.tick();
            if let Some(error) = self.judge(elapsed) {
                shared.fail(error);
            } else if closing && self.activity == Activity::Idle {
                return;
            } else {
                // Status goes to every peer, so large communicators look less often.
                park_timeout(TICK * (1 + shared.size as u32 / 32).min(20));
            }
        }
    }

    /// Looks at the GPU, and returns the time that has passed.
    fn tick(&mut self) -> Duration {
        let mut began = now();
        let mut elapsed = Duration::from_millis(began - self.ticked);
        if elapsed > STOPPED {
            sleep(NEWS);
            (began, elapsed) = (now(), STOPPED);
        }
        self.ticked = began;
        self.shared.recorder.tick();
        let activity = self.shared.progress.activity();
        if std::mem::replace(&mut self.activity, activity) == activity {
            self.unchanged += elapsed;
            self.waited += elapsed;
        } else {
            (self.unchanged, self.waited) = (Duration::ZERO, Duration::ZERO);
        }
        elapsed
    }

    fn waiting(&self) -> Option<Launch> {
        self.activity
            .launch()
            .filter(|_| matches!(self.activity, Activity::Waiting(..)))
    }

    fn judge(&mut self, elapsed: Duration) -> Option<Error> {
        let shared = self.shared;
        let waiting = self.waiting();
        let survey = shared.peers.as_ref().map(Survey::take);
        let excuse = waiting
            .zip(survey.as_ref())
            .and_then(|(ours, survey)| survey.behind_compute(ours));
        if excuse.is_some() && self.unchanged < PATIENCE {
            self.waited = Duration::ZERO;
        }
        let chain = waiting.map(|_| excuse.map_or(LONGEST_CHAIN, |chain| chain.saturating_add(1)));
        let chain = self.link(chain);
        let computing = (matches!(self.activity, Activity::Queued(_)) && chain < LONGEST_CHAIN)
            .then_some(chain);
        let (entered, text) = (
            shared.recorder.entered(),
            waiting.map(|launch| launch.to_string()),
        );
        self.publish(Status {
            entered,
            waiting: text,
            computing,
            ..Status::default()
        });

        if let Some(survey) = &survey {
            let deaths = survey.deaths(waiting);
            self.mourned = if deaths.is_some() {
                self.mourned + elapsed
            } else {
                Duration::ZERO
            };
            let deserted = waiting
                .filter(|_| self.unchanged > Duration::ZERO)
                .and_then(|ours| survey.desertions(ours.needs(), Some(ours)));
            let lost = survey
                .announced()
                .or(deaths.filter(|_| self.mourned >= LAST_WORDS))
                .or(deserted);
            if lost.is_some() {
                return lost;
            }
        }
        // The process may have been stopped since the tick began.
        shared.control.surveyed.store(self.ticked, Relaxed);
        if let Err(error) = shared.poll() {
            return Some(error);
        }
        let (ours, after) =
            waiting.zip(shared.timeout().filter(|&timeout| self.waited >= timeout))?;
        Some(survey.map_or_else(
            || {
                let report = format!(
                    "rank {} waits in {ours}; with no job, the others cannot be asked",
                    shared.rank
                );
                Error::Deadline {
                    rank: shared.rank,
                    after,
                    ranks: Vec::new(),
                    report,
                }
            },
            |survey| survey.deadline(after, ours),
        ))
    }

    /// Notes this communicator's chain, and returns the longest on its GPU.
    fn link(&self, chain: Option<u8>) -> u8 {
        let (id, gpu) = (
            std::ptr::from_ref(self.shared).addr(),
            self.shared.context.ordinal(),
        );
        let mut chains = lock(&CHAINS);
        chains.retain(|entry| entry.0 != id);
        chains.extend(chain.map(|chain| (id, gpu, chain)));
        chains
            .iter()
            .filter(|entry| entry.1 == gpu)
            .map(|entry| entry.2)
            .max()
            .unwrap_or(0)
    }

    fn publish(&mut self, status: Status) {
        if let Some(peers) = self.shared.peers.as_ref().filter(|_| status != self.status) {
            peers.publish(&status);
        }
        self.status = status;
    }

    fn destroy(&mut self) -> Result<()> {
        let shared = self.shared;
        self.publish(Status {
            entered: shared.recorder.entered(),
            closed: true,
            ..Status::default()
        });
        outcome(
            shared.handle.library,
            shared.handle.destroy(),
            "ncclCommDestroy",
            Some(shared.rank),
        )
    }

    /// Frees whatever is stuck, keeps the handle for shrinking while it may, then aborts it.
    fn release(&mut self, failure: &Error) -> Result<()> {
        let shared = self.shared;
        let (control, others_leave) = (&shared.control, || lock(&shared.calls));
        self.publish(Status {
            failure: Some(Failure::new(shared.rank, failure)),
            ..self.status.clone()
        });
        if shared.peers.is_some() {
            // A released kernel sends whatever it has, so a peer must hear of the failure before
            // its own kernel can finish with that.
            sleep(NEWS);
        }
        // Revoking stops NCCL's threads at once, and a graph that is replayed after that crashes.
        // Aborting keeps them, with the flags up, until the graphs are gone.
        if !shared.progress.has_captured() && shared.handle.revoke(others_leave) {
            control.released.store(true, SeqCst);
            while !(control.closing.load(SeqCst) || control.escalate.load(SeqCst)) {
                std::thread::park();
            }
        }
        shared.handle.abort(|| {
            drop(others_leave());
            control.released.store(true, SeqCst);
        });
        while !control.closing.load(SeqCst) {
            std::thread::park();
        }
        for orphan in std::mem::take(&mut *lock(&control.orphans)) {
            orphan.abort(|| ());
        }
        Err(failure.clone())
    }
}
