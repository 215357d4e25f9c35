//! A rank's mailbox. Every wait for a peer happens here, and so does every way to end one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use super::net::{self, Address, Message};
use super::{INTERNAL_ERROR, REMOTE_ERROR, bootstrap, warn};
use crate::cuda::context::Context;
use crate::cuda::memory::Span;
use crate::ffi::{Code, Status, Table, lock, wait};

/// Messages keep their order for each sender and channel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel(pub u64);

impl Channel {
    pub const JOIN: Self = Self(0);
    pub const TABLE: Self = Self(1);
    pub const HELLO: Self = Self(2);
    pub const CONNECT: Self = Self(3);
    pub const WILL_SEND: Self = Self(4);
    pub const WILL_RECEIVE: Self = Self(5);
    pub const COLLECTIVE: Self = Self(6);
    pub const SEND: Self = Self(7);
    pub const RECEIVED: Self = Self(8);
    /// The note is the target address, and arrival counts as a signal.
    pub const PUT: Self = Self(9);
    pub const BARRIER: Self = Self(10);
    pub const SPLIT: Self = Self(11);
    pub const GROW: Self = Self(12);
    /// The sender will move no more data.
    pub const CLOSED: Self = Self(13);

    pub fn window(number: u64) -> Self {
        Self(number | 1 << 62)
    }

    /// A channel of its own for each set of survivors, so that a failed attempt does no harm.
    pub fn shrink(survivors: &[usize]) -> Self {
        Self(bootstrap::hash(&format!("{survivors:?}")) | 1 << 63)
    }
}

/// Who waits, which decides what ends the wait early.
#[derive(Clone, Copy)]
pub enum Waiter {
    /// Work on a stream. A lost peer sets the asynchronous error, and the work stays stuck.
    Device,
    /// A host call, begun after this many interruptions. It does not notice a lost peer.
    Host(u64),
    /// The same, but it fails if the peer's process is gone.
    Setup(u64),
}

#[derive(Default)]
pub struct State {
    queues: BTreeMap<(usize, Channel), VecDeque<Message>>,
    closed: BTreeSet<usize>,
    unsent: usize,
    interruptions: u64,
    /// NCCL's abort flag.
    pub stopping: bool,
    pub revoked: bool,
    pub remote_error: bool,
}

pub struct Port {
    pub address: Address,
    pub interface: String,
    context: Arc<Context>,
    /// This rank and the address of every rank, once known.
    pub members: OnceLock<(usize, Vec<Address>)>,
    pub state: Mutex<State>,
    changed: Condvar,
}

/// Stands for a message that has not left the process.
pub struct Unsent(Arc<Port>);

impl Drop for Unsent {
    fn drop(&mut self) {
        self.0.update(|state| state.unsent -= 1);
    }
}

static PORTS: Table<Port> = Table::new();

pub fn deliver(port: u64, mut message: Message) {
    if message.channel == Channel::JOIN {
        return bootstrap::check_in(port, &message);
    }
    let Some(port) = PORTS.get(port as usize) else {
        return;
    };
    if message.channel == Channel::PUT {
        let bytes = std::mem::take(&mut message.bytes);
        let target = Span::local(
            &port.context,
            message.note as usize,
            bytes.len(),
            "a peer's put",
        );
        target.iter().for_each(|span| span.write(0, &bytes));
    }
    port.update(|state| match message.channel {
        Channel::CLOSED => drop(state.closed.insert(message.from)),
        channel => state
            .queues
            .entry((message.from, channel))
            .or_default()
            .push_back(message),
    });
}

pub fn wake_all() {
    PORTS.all().iter().for_each(|port| port.update(|_| ()));
}

impl Port {
    pub fn open(context: &Arc<Context>) -> Result<Arc<Self>, Code> {
        let (interface, address) = net::new_address()?;
        let port = Arc::new(Self {
            address,
            interface,
            context: context.clone(),
            members: OnceLock::new(),
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        PORTS.insert(address.port as usize, port.clone());
        Ok(port)
    }

    pub fn close(self: &Arc<Self>) {
        self.hang_up();
        PORTS.remove(self.address.port as usize);
    }

    /// Looks to other processes like closed sockets. Ranks of this process notice nothing.
    pub fn hang_up(self: &Arc<Self>) {
        for (peer, _) in self
            .peers()
            .iter()
            .enumerate()
            .filter(|(_, peer)| !peer.is_local())
        {
            self.post(peer, Channel::CLOSED, 0, Vec::new());
        }
    }

    pub fn rank(&self) -> usize {
        self.members.get().map_or(0, |(rank, _)| *rank)
    }

    pub fn peers(&self) -> &[Address] {
        self.members.get().map_or(&[], |(_, peers)| peers)
    }

    pub fn everyone(&self) -> Vec<usize> {
        (0..self.peers().len()).collect()
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_all();
    }

    /// Ends every wait, and any new one until `stopping` is cleared.
    pub fn interrupt(&self) {
        self.update(|state| {
            state.stopping = true;
            state.interruptions += 1;
        });
    }

    pub fn interruptions(&self) -> u64 {
        lock(&self.state).interruptions
    }

    pub fn post(self: &Arc<Self>, to: usize, channel: Channel, note: u64, bytes: Vec<u8>) {
        let address = self.peers()[to];
        let unsent = (!address.is_local()).then(|| {
            lock(&self.state).unsent += 1;
            Unsent(self.clone())
        });
        net::post(
            address,
            Message {
                from: self.rank(),
                channel,
                note,
                bytes,
            },
            unsent,
        );
    }

    fn wait_until(
        &self,
        waiter: Waiter,
        done: &mut dyn FnMut(&mut State) -> Result<bool, Code>,
    ) -> Status {
        let mut state = lock(&self.state);
        loop {
            let ended = match waiter {
                Waiter::Device => state.revoked,
                Waiter::Host(since) | Waiter::Setup(since) => state.interruptions != since,
            };
            if ended || state.stopping {
                return Err(INTERNAL_ERROR);
            }
            if done(&mut state)? {
                return Ok(());
            }
            state = wait(&self.changed, state);
        }
    }

    /// Fails if the waiter's waits have been ended.
    pub fn running(&self, waiter: Waiter) -> Status {
        self.wait_until(waiter, &mut |_| Ok(true))
    }

    /// Waits for nothing but an interruption.
    pub fn hang(&self, waiter: Waiter) -> Status {
        self.wait_until(waiter, &mut |_| Ok(false))
    }

    /// Waits until all that was posted would survive the end of this process.
    pub fn flush(&self, waiter: Waiter) -> Status {
        self.wait_until(waiter, &mut |state| Ok(state.unsent == 0))
    }

    pub fn take(&self, from: usize, channel: Channel, waiter: Waiter) -> Result<Message, Code> {
        self.take_at(from, self.peers()[from], channel, waiter)
    }

    pub fn take_at(
        &self,
        from: usize,
        peer: Address,
        channel: Channel,
        waiter: Waiter,
    ) -> Result<Message, Code> {
        let lost = || {
            let (ip, port) = (peer.socket.ip(), peer.socket.port());
            warn(
                REMOTE_ERROR,
                &format!("socketProgress: Connection closed by remote peer {ip}<{port}>"),
            )
        };
        let mut found = None;
        self.wait_until(waiter, &mut |state| {
            found = state
                .queues
                .get_mut(&(from, channel))
                .and_then(VecDeque::pop_front);
            match waiter {
                _ if found.is_some() => return Ok(true),
                Waiter::Setup(_) if net::is_dead(&peer) => return Err(lost()),
                Waiter::Device
                    if !state.remote_error
                        && (state.closed.contains(&from) || net::is_dead(&peer)) =>
                {
                    lost();
                    state.remote_error = true;
                }
                _ => {}
            }
            Ok(false)
        })?;
        found.ok_or(INTERNAL_ERROR)
    }

    pub fn take_from_any(&self, channel: Channel, waiter: Waiter) -> Result<Message, Code> {
        let mut found = None;
        self.wait_until(waiter, &mut |state| {
            let mut queues = state.queues.iter_mut().filter(|(key, _)| key.1 == channel);
            found = queues.find_map(|(_, queue)| queue.pop_front());
            Ok(found.is_some())
        })?;
        found.ok_or(INTERNAL_ERROR)
    }

    /// An all-gather of a few words among `ranks`.
    pub fn exchange(
        self: &Arc<Self>,
        ranks: &[usize],
        channel: Channel,
        words: &[u64],
        waiter: Waiter,
    ) -> Result<Vec<Vec<u64>>, Code> {
        ranks
            .iter()
            .for_each(|&to| self.post(to, channel, 0, net::to_bytes(words)));
        let mut all = Vec::new();
        for &from in ranks {
            all.push(net::to_words(&self.take(from, channel, waiter)?.bytes));
        }
        self.flush(waiter)?;
        Ok(all)
    }
}
