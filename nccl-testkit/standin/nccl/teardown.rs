//! Revoke, finalize, destroy and abort.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::comm::{COMMS, Comm};
use super::group::{self, Role};
use super::net::Address;
use super::{INVALID_ARGUMENT, REVOKE, fault, log, since};
use crate::ffi::{Status, lock};
use crate::misuse;
use crate::settings::settings;

/// After an interruption: waits for the queued work to give up, then lowers the abort flag.
pub fn settle(comm: &Comm) {
    comm.drain();
    comm.port.update(|state| {
        state.stopping = false;
        state.remote_error &= !settings().recover;
    });
}

fn wait_for_work_and_graphs(comm: &Comm) {
    comm.drain();
    comm.wait_until(|state| state.captured == 0);
}

/// As in NCCL, the last of a process's ranks to be freed does the waiting for all of them.
fn reclaim(comm: Arc<Comm>) {
    static PARKED: Mutex<BTreeMap<Address, Vec<Arc<Comm>>>> = Mutex::new(BTreeMap::new());
    if !lock(&comm.state).initialized {
        return comm.port.close();
    }
    let peers = comm.port.peers();
    let mut parked = lock(&PARKED);
    let siblings = parked.entry(peers[0]).or_default();
    siblings.push(comm.clone());
    if siblings.len() < peers.iter().filter(|peer| peer.is_local()).count() {
        return;
    }
    let siblings = parked.remove(&peers[0]).unwrap_or_default();
    drop(parked);
    for sibling in siblings {
        if !lock(&sibling.state).finalized {
            wait_for_work_and_graphs(&sibling);
        }
        sibling.port.close();
    }
}

/// Makes the handle stale.
fn retire(comm: &Comm, function: &str) {
    let handle = comm.handle;
    COMMS.remove(handle);
    if comm.freed.swap(true, SeqCst) {
        misuse::fatal(&format!(
            "{function} frees communicator {handle:#x} a second time"
        ));
    }
    if comm.callers.load(SeqCst) > 0 {
        let message = format!(
            "{function} frees communicator {handle:#x} while another thread is inside a call on it"
        );
        // Without revoke there is no other way to release that thread.
        if settings().version >= REVOKE {
            misuse::fatal(&message)
        } else {
            misuse::report(&message)
        }
    }
}

fn free(handle: usize, function: &'static str, abort: bool) -> Status {
    if handle == 0 {
        return Ok(());
    }
    let entered = Comm::enter(handle, function)?;
    if !abort && let Err(code) = entered.ready() {
        // NCCL returns here without closing the group that it opened.
        group::ncclGroupStart()?;
        return Err(code);
    }
    fault::at_call(&entered, "teardown", entered.rank(), 0)?;
    let comm = Arc::clone(&entered);
    drop(entered);
    // In a group the abort flag goes up at once, but the handle lives until the group ends.
    let deferred = group::is_open();
    if !deferred {
        retire(&comm, function);
    }
    if abort {
        comm.interrupt();
    }
    group::within(|| {
        group::add_job(&comm.clone(), Role::Frees, move || {
            if deferred {
                retire(&comm, function);
            }
            let (rank, size) = (comm.rank(), comm.size());
            reclaim(comm);
            let verb = &function["ncclComm".len()..];
            log::info(&format!(
                "comm {handle:#x} rank {rank} nranks {size} - {verb} COMPLETE"
            ));
            Ok(())
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(comm: usize) -> Status {
    free(comm, "ncclCommDestroy", false)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(comm: usize) -> Status {
    free(comm, "ncclCommAbort", true)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: usize) -> Status {
    if comm == 0 {
        return Ok(());
    }
    let entered = Comm::enter_ready(comm, "ncclCommFinalize")?;
    let comm = Arc::clone(&entered);
    group::within(|| {
        if std::mem::replace(&mut lock(&comm.state).finalized, true) {
            return Err(INVALID_ARGUMENT);
        }
        group::add_job(&entered, Role::Uses, move || {
            fault::at_call(&comm, "teardown", comm.rank(), 0)?;
            wait_for_work_and_graphs(&comm);
            comm.port.hang_up();
            Ok(())
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRevoke(comm: usize, flags: i32) -> Status {
    since(REVOKE, "ncclCommRevoke")?;
    if comm == 0 {
        return Ok(());
    }
    let entered = Comm::enter(comm, "ncclCommRevoke")?;
    let comm = Arc::clone(&entered);
    if flags != 0 || std::mem::replace(&mut lock(&comm.state).finalized, true) {
        return Err(INVALID_ARGUMENT);
    }
    comm.port.update(|state| state.revoked = true);
    comm.interrupt();
    group::within(|| {
        group::add_job(&entered, Role::Uses, move || {
            settle(&comm);
            comm.port.hang_up();
            Ok(())
        });
        Ok(())
    })
}
