//! Windows, and the one-sided calls that reach into them.

use std::sync::Arc;

use super::calls::{Call, issue};
use super::comm::Comm;
use super::engine::Kind;
use super::group::{self, Role};
use super::port::{Channel, Waiter};
use super::{GROW_AND_PUT, invalid, resources, since};
use crate::ffi::{In, Out, Status, lock, new_handle};
use crate::settings::settings;

const SYMMETRIC: i32 = 1;
const ALIGNMENT: usize = 4096;

pub struct Window {
    symmetric: bool,
    /// Each rank's start and length.
    ranges: Vec<(usize, usize)>,
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: usize,
    start: usize,
    len: usize,
    out: Out<usize>,
    flags: i32,
) -> Status {
    let entered = Comm::enter(comm, "ncclCommWindowRegister")?;
    out.reply(0)?;
    resources::check_range(start, len)?;
    if !settings().windows {
        return Ok(());
    }
    let (comm, waiter) = (
        Arc::clone(&entered),
        Waiter::Host(entered.port.interruptions()),
    );
    group::within(|| {
        comm.ready()?;
        if !start.is_multiple_of(ALIGNMENT) {
            return Err(invalid("Window address must be suitably aligned."));
        }
        // A group's jobs run side by side, so each takes its own channel, in the order of the calls.
        let mut state = lock(&comm.state);
        state.windows_made += 1;
        let channel = Channel::window(state.windows_made);
        drop(state);
        group::add_job(&entered, Role::Uses, move || {
            let all = comm.port.exchange(
                &comm.port.everyone(),
                channel,
                &[start as u64, len as u64],
                waiter,
            )?;
            let ranges = all
                .iter()
                .map(|words| (words[0] as usize, words[1] as usize))
                .collect();
            let handle = new_handle();
            lock(&comm.state).windows.insert(
                handle,
                Window {
                    symmetric: flags & SYMMETRIC != 0,
                    ranges,
                },
            );
            out.reply(handle)
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: usize, window: usize) -> Status {
    let comm = Comm::enter(comm, "ncclCommWindowDeregister")?;
    if window == 0 || lock(&comm.state).windows.remove(&window).is_some() {
        return Ok(());
    }
    Err(invalid(
        "ncclCommWindowDeregister : window unknown to this communicator",
    ))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(comm: usize, window: usize, out: Out<usize>) -> Status {
    since(GROW_AND_PUT, "ncclWinGetUserPtr")?;
    let comm = Comm::enter(comm, "ncclWinGetUserPtr")?;
    if !settings().windows {
        return out.reply(0);
    }
    let start = lock(&comm.state)
        .windows
        .get(&window)
        .map(|window| window.ranges[comm.rank()].0);
    out.reply(
        start.ok_or_else(|| invalid("ncclWinGetUserPtr : window unknown to this communicator"))?,
    )
}

fn check_signal(kind: Kind, index: i32, context: i32, flags: u32) -> Status {
    since(GROW_AND_PUT, &format!("nccl{}", kind.name()))?;
    if !settings().windows {
        return Err(invalid(
            "One sided RMA: host RMA is not supported in this communicator.",
        ));
    }
    if (index, context, flags) != (0, 0, 0) {
        return Err(invalid(&format!(
            "Signal index {index}, context {context} and flags {flags} must all be 0"
        )));
    }
    Ok(())
}

/// Like NCCL, this does not compare the length with the peer's window.
#[unsafe(no_mangle)]
extern "C" fn ncclPutSignal(
    input: usize,
    count: usize,
    datatype: i32,
    peer: i32,
    window: usize,
    offset: usize,
    index: i32,
    context: i32,
    flags: u32,
    comm: usize,
    stream: usize,
) -> Status {
    let call = Call {
        input,
        count,
        datatype,
        peer,
        ..Call::new(Kind::PutSignal, stream)
    };
    issue(comm, call.kind, &|comm| {
        check_signal(call.kind, index, context, flags)?;
        let mut operation = call.operation(comm)?;
        let state = lock(&comm.state);
        let target = state
            .windows
            .get(&window)
            .ok_or_else(|| invalid("ncclPutSignal: peerWin is not a window"))?;
        operation.output = target.ranges[operation.peer].0.wrapping_add(offset);
        let holds_input = |window: &Window| {
            let (start, len) = window.ranges[comm.rank()];
            window.symmetric && (start..start + len).contains(&input)
        };
        if !state.windows.values().any(holds_input) {
            return Err(invalid(
                "ncclPutSignal: srcWinHost is not in a valid symmetric window",
            ));
        }
        drop(state);
        call.add(comm, operation)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclSignal(
    peer: i32,
    index: i32,
    context: i32,
    flags: u32,
    comm: usize,
    stream: usize,
) -> Status {
    let call = Call {
        peer,
        ..Call::new(Kind::Signal, stream)
    };
    issue(comm, call.kind, &|comm| {
        check_signal(call.kind, index, context, flags)?;
        call.add(comm, call.operation(comm)?)
    })
}

/// Each descriptor is a number of signals, a peer, a signal index and a context.
#[unsafe(no_mangle)]
extern "C" fn ncclWaitSignal(
    count: i32,
    descriptors: In<[i32; 4]>,
    comm: usize,
    stream: usize,
) -> Status {
    let descriptors = descriptors.array(count.max(0) as usize);
    issue(comm, Kind::WaitSignal, &|comm| {
        if descriptors.is_empty() || descriptors.iter().any(|descriptor| descriptor[0] <= 0) {
            return Err(invalid("ncclWaitSignal: invalid arguments"));
        }
        descriptors
            .iter()
            .try_for_each(|&[signals, peer, index, context]| {
                let call = Call {
                    count: signals as usize,
                    peer,
                    ..Call::new(Kind::WaitSignal, stream)
                };
                check_signal(call.kind, index, context, 0)?;
                call.add(comm, call.operation(comm)?)
            })
    })
}
