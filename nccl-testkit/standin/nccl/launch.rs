//! The end of a group: connect to peers on first use, then queue each communicator's work.

use std::sync::Arc;

use super::comm::Comm;
use super::engine::{self, Kind, Operation};
use super::port::{Channel, Waiter};
use super::{INVALID_USAGE, from_cuda, log, warn};
use crate::cuda::event::Event;
use crate::cuda::stream::{Mark, Stream};
use crate::ffi::{Status, lock};

pub struct Task {
    pub comm: Arc<Comm>,
    pub stream: Arc<Stream>,
    pub operation: Operation,
    pub launch_event: Option<Arc<Event>>,
    /// The port's interruptions when the call was made.
    pub since: u64,
}

/// Keeps a communicator from being destroyed while a graph holds its work.
struct Captured(Arc<Comm>);

impl Drop for Captured {
    fn drop(&mut self) {
        self.0.update(|state| state.captured -= 1);
    }
}

fn log_path(comm: &Comm, from: usize, to: usize) {
    let network = comm.config.network().unwrap_or_default();
    let [source, target] = [from, to].map(|rank| lock(&comm.state).devices[rank]);
    let side = if from == comm.rank() {
        "send"
    } else {
        "receive"
    };
    log::info(&format!(
        "Channel 00/0 : {from}[{source}] -> {to}[{target}] [{side}] via NET/{network}/0"
    ));
}

/// Notes that collectives need no more connecting.
pub fn connect_rings(comm: &Comm) {
    let (me, size) = (comm.rank(), comm.size());
    comm.update(|state| {
        state
            .connected
            .extend((0..size).map(|peer| (Channel::CONNECT, peer)))
    });
    if size > 1 {
        log_path(comm, (me + size - 1) % size, me);
        log_path(comm, me, (me + 1) % size);
        log::info("Connected all rings, use ring PXN 0 GDR 0");
    }
}

/// Blocks the host until each peer that is new to a task has made the matching call.
fn connect(tasks: &[Task]) -> Status {
    let mut awaited = Vec::new();
    for task in tasks {
        let (comm, peer) = (&task.comm, task.operation.peer);
        let (say, expect, peers) = match task.operation.kind {
            Kind::Send => (Channel::WILL_SEND, Channel::WILL_RECEIVE, peer..peer + 1),
            Kind::Recv => (Channel::WILL_RECEIVE, Channel::WILL_SEND, peer..peer + 1),
            kind if kind.is_collective() => (Channel::CONNECT, Channel::CONNECT, 0..comm.size()),
            _ => continue,
        };
        for peer in peers.filter(|&peer| peer != comm.rank()) {
            if lock(&comm.state).connected.insert((say, peer)) {
                comm.port.post(peer, say, 0, Vec::new());
                awaited.push((task, peer, expect));
            }
        }
    }
    for (Task { comm, since, .. }, peer, expect) in awaited {
        comm.port.take(peer, expect, Waiter::Host(*since))?;
        let me = comm.rank();
        match expect {
            Channel::WILL_RECEIVE => log_path(comm, me, peer),
            Channel::WILL_SEND => log_path(comm, peer, me),
            _ if (0..comm.size()).rfind(|&rank| rank != me) == Some(peer) => connect_rings(comm),
            _ => {}
        }
    }
    Ok(())
}

/// Like NCCL: one launch on the first stream, which the others wait for, after the last launch.
pub fn queue(tasks: Vec<Task>) -> Status {
    let (comm, first) = (tasks[0].comm.clone(), tasks[0].stream.clone());
    let capturing = first.is_capturing();
    if tasks
        .iter()
        .any(|task| task.stream.is_capturing() != capturing)
    {
        let message = "Streams given to a communicator within a NCCL group must either be all uncaptured or all captured by the same graph.";
        return Err(warn(INVALID_USAGE, message));
    }
    let (mut others, mut operations) = (Vec::new(), Vec::new());
    let last = lock(&comm.state).last.clone().filter(|_| !capturing);
    last.map_or(Ok(()), |last| first.wait_for(&Mark::Live(last)))
        .map_err(from_cuda)?;
    for task in tasks {
        if task.stream.id != first.id {
            first.wait_for(&task.stream.mark()).map_err(from_cuda)?;
            others.push(task.stream);
        }
        task.launch_event
            .map_or(Ok(()), |event| event.record(&first))
            .map_err(from_cuda)?;
        operations.push(task.operation);
    }
    let captured = capturing.then(|| {
        comm.update(|state| state.captured += 1);
        Captured(comm.clone())
    });
    let runner = comm.clone();
    first
        .submit(move || {
            let _held = &captured;
            engine::run(&runner, &operations)
        })
        .map_err(from_cuda)?;
    let end = first.mark();
    if let Mark::Live(point) = &end {
        comm.update(|state| state.last = Some(point.clone()));
    }
    others
        .iter()
        .try_for_each(|stream| stream.wait_for(&end))
        .map_err(from_cuda)
}

pub fn launch(mut tasks: Vec<Task>) -> Status {
    connect(&tasks)?;
    while let Some(comm) = tasks.first().map(|task| task.comm.clone()) {
        let own: Vec<Task> = tasks
            .extract_if(.., |task| task.comm.handle == comm.handle)
            .collect();
        let with_self = |kind| {
            own.iter()
                .filter(|t| t.operation.kind == kind && t.operation.peer == comm.rank())
                .count()
        };
        if with_self(Kind::Send) != with_self(Kind::Recv) {
            return Err(warn(
                INVALID_USAGE,
                "Trying to send to self without a matching recv",
            ));
        }
        queue(own)?;
    }
    Ok(())
}
