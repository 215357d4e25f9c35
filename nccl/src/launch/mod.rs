//! How operations reach NCCL: check, lock, record, compare, order, mark, issue.

mod batch;
mod compare;
mod direct;
mod group;
mod rounds;

use std::sync::MutexGuard;

use cudarc::driver::{CudaStream, DriverError};
use nccl_sys::{Library, ncclResult_t};

pub(crate) use batch::Batches;
pub(crate) use compare::compare_one;
pub(crate) use direct::direct;
pub use group::Group;

use crate::comm::Shared;
use crate::cuda::{self, Backoff};
use crate::handle::{grouped, is_failure};
use crate::library::{newer, outcome};
use crate::op::{Call, Form, ONE_SIDED};
use crate::watch::{Launch, Mark};
use crate::{Communicator, Error, Operation, Result, graph};

/// Consecutive calls on one communicator and one stream.
pub(crate) struct Lane<'a, 'op> {
    comm: &'a Communicator,
    shared: &'a Shared,
    stream: &'a CudaStream,
    calls: &'a mut [Call<'op>],
    capturing: bool,
    /// Held by the first lane of each communicator.
    lock: Option<MutexGuard<'a, ()>>,
    launch: Option<Launch>,
    mark: Option<Mark>,
}

#[derive(Clone, Copy)]
pub(crate) enum Mode<'a> {
    Plain,
    /// The caller owns the memory, and will make its home streams wait before giving it up.
    Owned,
    /// The calls describe a graph, which the closure launches.
    Replay(&'a dyn Fn() -> Result<(), DriverError>),
}

/// Launches `lanes` as one group. Whatever the outcome, no memory is left in use unprotected.
pub(crate) fn launch(lanes: &mut [Lane<'_, '_>], mode: Mode<'_>) -> Result<()> {
    for lane in &mut *lanes {
        lane.check()?;
    }
    lock_all(lanes)?;
    for lane in &*lanes {
        lane.shared.ready(lane.name())?;
    }
    let mut careful = false;
    for lane in &mut *lanes {
        lane.record(mode);
        careful |= lane.capturing || lane.compares(mode);
    }
    if careful && let Err(error) = compare::lanes(lanes, mode) {
        return Err(give_up(lanes, mode, error));
    }

    let mut result = prepare(lanes).and_then(|()| match mode {
        Mode::Replay(replay) => replay().map_err(|cause| Error::cuda("launching a graph", cause)),
        _ => issue(lanes),
    });
    for lane in &mut *lanes {
        if let Err(cause) = lane.finish(mode) {
            result = result.and(Err(Error::cuda(lane.name(), cause)));
        }
    }
    if let Err(error) = result {
        return Err(give_up(lanes, mode, error));
    }
    lanes.iter().try_for_each(|lane| lane.shared.unfailed())
}

/// Locks each communicator once, in an order that every thread shares.
fn lock_all(lanes: &mut [Lane<'_, '_>]) -> Result<()> {
    if let [lane] = lanes {
        lane.lock = Some(lane.shared.enter()?);
        return Ok(());
    }
    let mut order: Vec<_> = lanes.iter_mut().collect();
    order.sort_by_key(|lane| lane.shared as *const Shared);
    order.dedup_by_key(|lane| lane.shared as *const Shared);
    for lane in order {
        lane.lock = Some(lane.shared.enter()?);
    }
    Ok(())
}

/// Orders each stream behind its memory's earlier uses, and only then marks the start.
fn prepare(lanes: &mut [Lane<'_, '_>]) -> Result<()> {
    for lane in &mut *lanes {
        lane.claim()
            .map_err(|cause| Error::cuda(lane.name(), cause))?;
    }
    let group = if lanes.len() > 1 {
        crate::peers::nonce() | 1
    } else {
        0
    };
    for index in 0..lanes.len() {
        let (earlier, [lane, ..]) = lanes.split_at_mut(index) else {
            break;
        };
        // One rank has nobody to wait for.
        let marked = lane.shared.size > 1
            && !earlier
                .iter()
                .rev()
                .any(|other| other.shares_stream_with(lane));
        if let Some(launch) = lane.launch.filter(|_| marked) {
            cuda::bind(&lane.shared.context)?;
            lane.mark = begin(lane.shared, lane.stream, launch, group, lane.capturing)?;
        }
    }
    Ok(())
}

fn issue(lanes: &[Lane<'_, '_>]) -> Result<()> {
    let Some(first) = lanes.first() else {
        return Ok(());
    };
    let status = issue_group(first.shared.handle.library, lanes);
    if status == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    let operation = first
        .launch
        .map(|launch| launch.to_string())
        .unwrap_or_default();
    outcome(
        first.shared.handle.library,
        status,
        operation,
        Some(first.shared.rank),
    )
}

fn issue_group(library: &Library, lanes: &[Lane<'_, '_>]) -> ncclResult_t {
    let rounds = rounds::rounds(lanes);
    let issue_round = |round: usize| {
        let status = grouped(library, || {
            let mut rounds = rounds.iter();
            for lane in lanes {
                if cuda::bind(&lane.shared.context).is_err() {
                    return ncclResult_t::ncclUnhandledCudaError;
                }
                for call in lane
                    .calls
                    .iter()
                    .filter(|_| rounds.next().is_none_or(|&its| its == round))
                {
                    // SAFETY: the call was checked and claimed, and the lock is held on a live communicator.
                    let status = unsafe { call.issue(lane.shared.target(lane.stream)) };
                    if is_failure(status) {
                        return status;
                    }
                }
            }
            ncclResult_t::ncclSuccess
        });
        // Every communicator is waited for, whichever fails.
        let settled = lanes
            .iter()
            .filter(|lane| lane.lock.is_some())
            .map(|lane| lane.shared.handle.settle(status));
        settled.fold(ncclResult_t::ncclSuccess, |first, next| {
            if is_failure(first) { first } else { next }
        })
    };
    let issue_all = || {
        let mut statuses = (0..=rounds.iter().copied().max().unwrap_or(0)).map(issue_round);
        statuses
            .find(|&status| is_failure(status))
            .unwrap_or(ncclResult_t::ncclSuccess)
    };
    // Under capture no mark is written yet, but a first use still connects, and may wait for peers.
    let watched = lanes.iter().filter(|lane| lane.capturing);
    on_hosts(&watched.collect::<Vec<_>>(), &issue_all)
}

/// Runs `wait` where each lane's watchdog can see it.
fn on_hosts<R>(lanes: &[&Lane<'_, '_>], wait: &dyn Fn() -> R) -> R {
    let Some((lane, rest)) = lanes.split_first() else {
        return wait();
    };
    let others: Vec<_> = rest
        .iter()
        .copied()
        .filter(|other| !std::ptr::eq(other.shared, lane.shared))
        .collect();
    match lane.launch {
        Some(launch) => lane
            .shared
            .progress
            .on_host(launch, || on_hosts(&others, wait)),
        None => on_hosts(rest, wait),
    }
}

/// Fails the communicators, unless NCCL only refused the arguments and launched nothing.
#[cold]
fn give_up(lanes: &mut [Lane<'_, '_>], mode: Mode<'_>, error: Error) -> Error {
    let fail = |lane: &Lane<'_, '_>| {
        // Peers that have compared the call will launch it, and would pair it with our next.
        if lane.compares(mode) {
            lane.shared.fail_with_cause(error.clone());
        }
        lane.shared.fail_unless_refused(error.clone())
    };
    let errors: Vec<_> = lanes.iter().map(fail).collect();
    errors.into_iter().next().unwrap_or(error)
}

impl<'a, 'op> Lane<'a, 'op> {
    pub(crate) fn new(
        comm: &'a Communicator,
        stream: &'a CudaStream,
        calls: &'a mut [Call<'op>],
    ) -> Self {
        Self {
            comm,
            shared: comm.shared(),
            stream,
            calls,
            capturing: false,
            lock: None,
            launch: None,
            mark: None,
        }
    }

    fn name(&self) -> &'static str {
        self.calls
            .first()
            .map_or("group", |call| call.operation.name())
    }

    fn shares_stream_with(&self, other: &Self) -> bool {
        std::ptr::eq(self.shared, other.shared)
            && self.stream.cu_stream() == other.stream.cu_stream()
    }

    /// Everything that can be refused before anything has happened.
    fn check(&mut self) -> Result<()> {
        let shared = self.shared;
        shared.on_device(self.name(), "the stream", self.stream.context())?;
        let mut away = false;
        for call in &mut *self.calls {
            let name = call.operation.name();
            call.measure(shared.rank, shared.size)
                .map_err(|reason| shared.invalid(name, reason))?;
            for region in call.regions() {
                shared.on_device(name, "the memory", region.home().context())?;
                away |= !region.is_home(self.stream);
            }
            if matches!(
                call.operation,
                Operation::Put | Operation::Signal | Operation::WaitSignal
            ) {
                let library = shared.handle.library;
                newer(library, library.functions().ncclSignal, name, ONE_SIDED)?;
                if matches!(call.form, Form::Into { owner, .. } if owner != shared.handle.raw) {
                    return Err(shared.invalid(name, "the window belongs to another communicator"));
                }
            }
        }
        let capturing = cuda::is_capturing(self.stream);
        self.capturing = capturing.map_err(|cause| Error::cuda(self.name(), cause))?;
        if self.capturing {
            return graph::admit(self.comm, self.stream, self.calls);
        }
        if away {
            self.refuse_captured_homes()?;
        }
        Ok(())
    }

    /// Waiting for a stream that is being captured would draw this one into the capture unnoticed.
    fn refuse_captured_homes(&self) -> Result<()> {
        for region in self.calls.iter().flat_map(Call::regions) {
            if cuda::is_capturing(region.home())? {
                let reason =
                    "the memory's own stream is being captured; run the operation on that stream";
                return Err(self.shared.invalid(self.name(), reason));
            }
        }
        Ok(())
    }

    fn record(&mut self, mode: Mode<'_>) {
        let more = self.calls.len().saturating_sub(1);
        for call in &*self.calls {
            let (signature, collective) = (call.signature(), call.operation.is_collective());
            let number = self.shared.recorder.record(signature, collective);
            if self
                .launch
                .is_none_or(|known| collective && !known.signature.operation().is_collective())
            {
                self.launch = Some(Launch {
                    number,
                    signature,
                    more,
                    replay: matches!(mode, Mode::Replay(_)),
                });
            }
        }
    }

    /// NCCL registers captured buffers by itself, and then peers write them with their own counts.
    fn compares(&self, mode: Mode<'_>) -> bool {
        let policy = &self.shared.policy;
        let graph = self.capturing || matches!(mode, Mode::Replay(_));
        self.shared.size > 1 && (policy.compare || (graph && !policy.trusted))
    }

    fn claim(&mut self) -> Result<(), DriverError> {
        for call in &mut *self.calls {
            call.claim(self.stream, self.capturing)?;
        }
        Ok(())
    }

    fn finish(&mut self, mode: Mode<'_>) -> Result<(), DriverError> {
        let mut result = cuda::bind(&self.shared.context);
        if let Some(mark) = self.mark {
            result = result.and(self.shared.progress.end(self.stream, mark));
        }
        let rejoin = !self.capturing && !matches!(mode, Mode::Owned);
        self.calls.iter().fold(result, |result, call| {
            result.and(call.release(self.stream, rejoin))
        })
    }
}

/// Marks the start of `launch` on `stream`, whose context is current, once there is room. Returns
/// the mark to end, unless a batch ends it.
fn begin(
    shared: &Shared,
    stream: &CudaStream,
    launch: Launch,
    group: u64,
    capturing: bool,
) -> Result<Option<Mark>> {
    shared.batches.begin(stream, capturing, launch, || {
        let mut backoff = None;
        loop {
            let mark = shared.progress.begin(stream, launch, group, capturing);
            if let Some(mark) = mark.map_err(|cause| Error::cuda(launch, cause))? {
                return Ok(mark);
            }
            shared.unfailed()?;
            backoff.get_or_insert_with(Backoff::new).pause();
        }
    })
}
