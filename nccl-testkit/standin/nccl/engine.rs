//! What the stream runs: the moving and reducing of data.
//!
//! A collective goes in rounds. In each, every rank sends every rank one chunk, which may be empty,
//! and says whether it has more. So ranks that disagree on the count still finish together, and
//! none writes beyond the length that it was given.

use std::sync::Arc;

use super::comm::Comm;
use super::fault::Action;
use super::numeric::{Combine, Type};
use super::port::{Channel, Waiter::Device};
use super::resources::Factor;
use crate::cuda::memory::Span;
use crate::ffi::{Code, Status, lock};
use crate::settings::settings;

const CHUNK: usize = 1 << 20;
/// A longer send waits for its receive, as one that overflows NCCL's buffers does.
const EAGER: usize = 512 << 10;
/// The first release whose one-rank average covers every element.
const WHOLE_AVERAGE: i32 = 22907;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    AlltoAll,
    Gather,
    Scatter,
    Send,
    Recv,
    PutSignal,
    Signal,
    WaitSignal,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "AllReduce",
            Self::AllGather => "AllGather",
            Self::ReduceScatter => "ReduceScatter",
            Self::Broadcast => "Broadcast",
            Self::Reduce => "Reduce",
            Self::AlltoAll => "AlltoAll",
            Self::Gather => "Gather",
            Self::Scatter => "Scatter",
            Self::Send => "Send",
            Self::Recv => "Recv",
            Self::PutSignal => "PutSignal",
            Self::Signal => "Signal",
            Self::WaitSignal => "WaitSignal",
        }
    }

    pub fn is_collective(self) -> bool {
        (self as u8) < Self::Send as u8
    }

    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }
}

#[derive(Clone)]
pub struct Reduction {
    pub combine: Combine,
    /// What this rank multiplies its input by.
    pub factor: Option<Factor>,
    /// Whether the result is divided by the number of ranks.
    pub divide: bool,
}

pub struct Operation {
    pub kind: Kind,
    pub input: usize,
    /// For a put, the address in the peer.
    pub output: usize,
    /// The count times the element's size; for a wait, the number of signals.
    pub bytes: usize,
    pub element: Type,
    pub reduction: Option<Reduction>,
    /// The root, or the other rank.
    pub peer: usize,
    pub fault: Option<Action>,
}

impl Operation {
    fn flows(&self, from: usize, to: usize) -> bool {
        match self.kind {
            Kind::Broadcast | Kind::Scatter => from == self.peer,
            Kind::Reduce | Kind::Gather => to == self.peer,
            _ => true,
        }
    }

    fn splits_input(&self) -> bool {
        matches!(
            self.kind,
            Kind::ReduceScatter | Kind::AlltoAll | Kind::Scatter
        )
    }

    fn joins_output(&self) -> bool {
        matches!(self.kind, Kind::AllGather | Kind::AlltoAll | Kind::Gather)
    }

    fn span(&self, comm: &Comm, start: usize, used: bool, per_rank: bool) -> Result<Span, Code> {
        let parts = if per_rank { comm.size() } else { 1 };
        Span::local(
            &comm.context,
            start,
            self.bytes.saturating_mul(parts * usize::from(used)),
            self.kind.name(),
        )
    }

    /// Lets `write` fill the output, then does to it what an injected fault asks.
    fn produce(&self, comm: &Comm, output: Span, write: &mut dyn FnMut(&Span) -> Status) -> Status {
        let nowhere = Span::EMPTY;
        write(if self.fault == Some(Action::Unwritten) {
            &nowhere
        } else {
            &output
        })?;
        let size = self.element.size();
        let (offset, len) = match self.fault {
            _ if output.len() == 0 => return Ok(()),
            Some(Action::Corrupt) => (output.len() / size / 2 * size, size),
            Some(Action::Overrun) => (output.len(), size),
            _ => return Ok(()),
        };
        let victim = Span::local(
            &comm.context,
            self.output + offset,
            len,
            "an injected overrun",
        )?;
        let mut bytes = Vec::new();
        victim.read(0, len, &mut bytes);
        // A high bit of the exponent, so that no tolerance hides it.
        bytes[len - 1] ^= 0x40;
        victim.write(0, &bytes);
        Ok(())
    }

    fn factor(&self, comm: &Comm) -> Result<Option<Vec<u8>>, Code> {
        Ok(
            match self
                .reduction
                .as_ref()
                .and_then(|reduction| reduction.factor.as_ref())
            {
                None => None,
                Some(Factor::Value(bytes)) => Some(bytes.clone()),
                Some(&Factor::At(address)) => {
                    let (size, mut bytes) = (self.element.size(), Vec::new());
                    Span::local(&comm.context, address, size, "a PreMulSum scalar")?
                        .read(0, size, &mut bytes);
                    Some(bytes)
                }
            },
        )
    }

    /// Older releases split a lone rank's scaling among blocks that may not reach the end.
    fn covered(&self, comm: &Comm, scaled: bool) -> usize {
        if comm.size() > 1 || !scaled || settings().version >= WHOLE_AVERAGE {
            return self.bytes;
        }
        let (size, blocks) = (self.element.size(), self.bytes.div_ceil(16 << 10).min(32));
        ((self.bytes / size / blocks * size).next_multiple_of(16) * blocks).min(self.bytes)
    }

    fn collective(&self, comm: &Comm) -> Status {
        let (port, me, ranks) = (&comm.port, comm.rank(), comm.size());
        let input = self.span(
            comm,
            self.input,
            self.flows(me, self.peer),
            self.splits_input(),
        )?;
        let output = self.span(
            comm,
            self.output,
            self.flows(self.peer, me),
            self.joins_output(),
        )?;
        let factor = self.factor(comm)?;
        let bytes = self.covered(comm, factor.is_some());
        self.produce(comm, output, &mut |output| {
            let (mut offset, mut more) = (0, true);
            while more {
                let len = bytes.saturating_sub(offset).min(CHUNK);
                for to in 0..ranks {
                    let mut chunk = Vec::new();
                    if self.flows(me, to) {
                        input.read(
                            if self.splits_input() { to * bytes } else { 0 } + offset,
                            len,
                            &mut chunk,
                        );
                        factor
                            .iter()
                            .for_each(|factor| self.element.scale(&mut chunk, factor));
                    }
                    port.post(
                        to,
                        Channel::COLLECTIVE,
                        u64::from(offset + len < bytes),
                        chunk,
                    );
                }
                more = false;
                let mut total = Vec::new();
                for from in 0..ranks {
                    let message = port.take(from, Channel::COLLECTIVE, Device)?;
                    more |= message.note != 0;
                    let mut chunk = message.bytes;
                    chunk.truncate(if self.flows(from, me) { len } else { 0 });
                    match &self.reduction {
                        None => output.write(
                            if self.joins_output() { from * bytes } else { 0 } + offset,
                            &chunk,
                        ),
                        Some(reduction) => {
                            if chunk.len() > total.len() {
                                std::mem::swap(&mut chunk, &mut total);
                            }
                            self.element.combine(reduction.combine, &mut total, &chunk);
                        }
                    }
                }
                if self
                    .reduction
                    .as_ref()
                    .is_some_and(|reduction| reduction.divide)
                {
                    self.element.divide(&mut total, ranks);
                }
                output.write(offset, &total);
                offset += CHUNK;
            }
            Ok(())
        })
    }

    /// The part that never waits. The input stays in use until the whole launch is over.
    fn post(&self, comm: &Comm) -> Result<Span, Code> {
        let (channel, note) = match self.kind {
            Kind::Send => (Channel::SEND, 0),
            Kind::PutSignal | Kind::Signal => (Channel::PUT, self.output as u64),
            _ => return Ok(Span::EMPTY),
        };
        let (input, mut bytes) = (self.span(comm, self.input, true, false)?, Vec::new());
        input.read(0, self.bytes, &mut bytes);
        comm.port.post(self.peer, channel, note, bytes);
        Ok(input)
    }

    fn receive(&self, comm: &Comm) -> Status {
        self.produce(
            comm,
            self.span(comm, self.output, true, false)?,
            &mut |output| {
                let bytes = comm.port.take(self.peer, Channel::SEND, Device)?.bytes;
                output.write(0, &bytes);
                if bytes.len() > EAGER {
                    comm.port.post(self.peer, Channel::RECEIVED, 0, Vec::new());
                }
                Ok(())
            },
        )
    }
}

fn run_all(comm: &Comm, operations: &[Operation]) -> Status {
    let port = &comm.port;
    port.running(Device)?;
    if operations
        .iter()
        .any(|operation| operation.fault == Some(Action::Stall))
    {
        port.hang(Device)?;
    }
    let _inputs: Vec<Span> = operations
        .iter()
        .map(|operation| operation.post(comm))
        .collect::<Result<_, _>>()?;
    for operation in operations
        .iter()
        .filter(|operation| operation.kind.is_collective())
    {
        operation.collective(comm)?;
    }
    for operation in operations
        .iter()
        .filter(|operation| operation.kind == Kind::Recv)
    {
        operation.receive(comm)?;
    }
    for operation in operations {
        let (channel, messages) = match operation.kind {
            Kind::Send if operation.bytes > EAGER => (Channel::RECEIVED, 1),
            Kind::WaitSignal => (Channel::PUT, operation.bytes),
            _ => continue,
        };
        (0..messages).try_for_each(|_| port.take(operation.peer, channel, Device).map(drop))?;
    }
    port.flush(Device)
}

/// Runs one communicator's share of a group. Work that is stopped ends as if it had succeeded.
pub fn run(comm: &Arc<Comm>, operations: &[Operation]) -> Status {
    let _running = lock(&comm.running);
    super::log::speak_for(comm.context.device);
    let _ = run_all(comm, operations);
    comm.context.healthy()
}
