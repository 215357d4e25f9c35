//! A communicator, the checks on its handle, and the questions that it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, Weak};

use super::config::Config;
use super::port::{Channel, Port};
use super::resources::PreMultiplier;
use super::window::Window;
use super::{IN_PROGRESS, INVALID_ARGUMENT, REMOTE_ERROR, invalid};
use crate::cuda::context::Context;
use crate::cuda::stream::Point;
use crate::ffi::{Code, Out, Status, Table, lock, new_handle, wait};
use crate::misuse;

pub static COMMS: Table<Comm> = Table::new();

#[derive(Default)]
pub struct State {
    /// The outcome of the last non-blocking call, if not success.
    pub error: Option<Code>,
    pub initialized: bool,
    /// Each rank's device, by its index on that rank's host.
    pub devices: Vec<u64>,
    /// Whether each rank has a host to itself.
    pub apart: bool,
    pub finalized: bool,
    pub suspended: bool,
    /// The connections made so far: a kind and a peer.
    pub connected: BTreeSet<(Channel, usize)>,
    /// The end of the last work queued outside a capture.
    pub last: Option<Point>,
    /// Pieces of work that graphs hold.
    pub captured: usize,
    /// The communicator being made from this one, which stops when this one does.
    pub child: Weak<Port>,
    pub operators: BTreeMap<i32, PreMultiplier>,
    pub registered: BTreeSet<usize>,
    pub windows: BTreeMap<usize, Window>,
    pub windows_made: u64,
}

pub struct Comm {
    pub handle: usize,
    pub context: Arc<Context>,
    pub config: Config,
    pub port: Arc<Port>,
    pub state: Mutex<State>,
    changed: Condvar,
    /// Held by the work that is running, since a communicator does one thing at a time.
    pub running: Mutex<()>,
    pub freed: AtomicBool,
    pub callers: AtomicUsize,
}

/// A thread's presence inside a call, during which no other thread may free the handle.
pub struct Entered(pub Arc<Comm>);

impl Entered {
    pub fn new(comm: &Arc<Comm>, function: &str) -> Result<Self, Code> {
        comm.callers.fetch_add(1, SeqCst);
        let entered = Self(comm.clone());
        if comm.freed.load(SeqCst) {
            Err(stale(comm.handle, function))
        } else {
            Ok(entered)
        }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0.callers.fetch_sub(1, SeqCst);
    }
}

impl std::ops::Deref for Entered {
    type Target = Arc<Comm>;

    fn deref(&self) -> &Arc<Comm> {
        &self.0
    }
}

fn stale(handle: usize, function: &str) -> Code {
    misuse::fatal(&format!(
        "{function} on communicator {handle:#x}, which is freed or never existed"
    ));
    INVALID_ARGUMENT
}

impl Comm {
    pub fn create(context: &Arc<Context>, config: Config) -> Result<Arc<Self>, Code> {
        let comm = Arc::new(Self {
            handle: new_handle(),
            context: context.clone(),
            config,
            port: Port::open(context)?,
            state: Mutex::default(),
            changed: Condvar::new(),
            running: Mutex::new(()),
            freed: AtomicBool::new(false),
            callers: AtomicUsize::new(0),
        });
        COMMS.insert(comm.handle, comm.clone());
        Ok(comm)
    }

    pub fn enter(handle: usize, function: &str) -> Result<Entered, Code> {
        if handle == 0 {
            return Err(invalid(&format!("{function} : comm argument is NULL")));
        }
        Entered::new(
            &COMMS.get(handle).ok_or_else(|| stale(handle, function))?,
            function,
        )
    }

    /// [`Comm::enter`], then [`Comm::ready`].
    pub fn enter_ready(handle: usize, function: &str) -> Result<Entered, Code> {
        let comm = Self::enter(handle, function)?;
        comm.ready().map(|()| comm)
    }

    pub fn rank(&self) -> usize {
        self.port.rank()
    }

    pub fn size(&self) -> usize {
        self.port.peers().len()
    }

    pub fn async_error(&self) -> Status {
        let error = lock(&self.state).error;
        error
            .or_else(|| lock(&self.port.state).remote_error.then_some(REMOTE_ERROR))
            .map_or(Ok(()), Err)
    }

    /// As in NCCL, an asynchronous error fails nearly every later call.
    pub fn ready(&self) -> Status {
        match self.async_error() {
            Err(IN_PROGRESS) => Err(invalid(
                "Attempt to use communicator before the previous operation returned ncclSuccess",
            )),
            Ok(()) if !lock(&self.state).initialized => {
                Err(invalid("the communicator has not been initialized"))
            }
            status => status,
        }
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    pub fn wait_until(&self, done: fn(&State) -> bool) {
        let mut state = lock(&self.state);
        while !done(&state) {
            state = wait(&self.changed, state);
        }
    }

    /// Raises the abort flag, and waits for a non-blocking call to notice it.
    pub fn interrupt(&self) {
        self.port.interrupt();
        let child = lock(&self.state).child.upgrade();
        child.inspect(|child| child.interrupt());
        self.wait_until(|state| state.error != Some(IN_PROGRESS));
    }

    /// Waits for the queued work, and so for whatever is ahead of it on its streams.
    pub fn drain(&self) {
        let last = lock(&self.state).last.clone();
        last.inspect(|point| point.wait());
        drop(lock(&self.running));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(comm: usize, out: Out<Status>) -> Status {
    out.reply(Comm::enter(comm, "ncclCommGetAsyncError")?.async_error())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCount(comm: usize, out: Out<i32>) -> Status {
    out.reply(Comm::enter_ready(comm, "ncclCommCount")?.size() as i32)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommCuDevice(comm: usize, out: Out<i32>) -> Status {
    out.reply(Comm::enter_ready(comm, "ncclCommCuDevice")?.context.device as i32)
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommUserRank(comm: usize, out: Out<i32>) -> Status {
    out.reply(Comm::enter_ready(comm, "ncclCommUserRank")?.rank() as i32)
}
