//! The device side of an exchange: its memory and streams, and schedules issued on them.

use std::{ops::Range, sync::Arc};

use cudarc::driver::{CudaEvent, CudaSlice, CudaStream, DevicePtr, DeviceSlice};
use nccl::{Communicator, Element, Op, ReduceOp, View, ViewMut};

use crate::{
    Result, Wire,
    config::GROUP,
    error::Doing,
    kernels::{Kernels, Operands},
    plan::Plan,
    schedule::{Form, Kernel, Route, Transfer},
};

/// The side streams go before the trainer's queued kernels, since other ranks wait for them.
const HIGH_PRIORITY: i32 = -1;

/// Device memory that is reached only by address, so cudarc's events know nothing of its uses.
#[derive(Debug)]
struct Array<T> {
    memory: Option<CudaSlice<T>>,
    address: u64,
    len: usize,
}

impl<T: Element> Array<T> {
    fn zeros(stream: &Arc<CudaStream>, len: usize, purpose: &str) -> Result<Self> {
        let action = format!("allocate {} bytes for {purpose}", len * size_of::<T>());
        let memory = stream.alloc_zeros(len.max(1)).doing(&action)?;
        let address = memory.device_ptr(stream).0;
        Ok(Array {
            memory: Some(memory),
            address,
            len,
        })
    }

    /// The address of the first of `elements`, after checking that all are inside.
    fn at(&self, elements: Range<usize>) -> u64 {
        assert!(
            elements.start <= elements.end && elements.end <= self.len,
            "the plan overruns its memory"
        );
        self.address + (elements.start * size_of::<T>()) as u64
    }

    /// `stream` must be the one that the array was made on, or one that is joined to it before the
    /// array is dropped. The engine, which alone has arrays and side streams, sees to that.
    fn on<'a>(&'a self, stream: &'a Arc<CudaStream>, elements: Range<usize>) -> ViewMut<'a, T> {
        // SAFETY: `at` checks the bounds, and the memory is freed behind `stream`'s work.
        unsafe { ViewMut::from_raw(stream, self.at(elements.clone()), elements.len()) }
    }
}

/// Invariant: all memory belongs to `stream`, which waits for the side streams before it is freed.
#[derive(Debug)]
pub(crate) struct Engine {
    pub comm: Communicator,
    pub stream: Arc<CudaStream>,
    pub plan: Plan,
    wire: Wire,
    form: Form,
    kernels: Kernels,
    /// One stream a stage, so that a bucket is encoded while the one before it travels and the one
    /// before that is decoded.
    encoder: Arc<CudaStream>,
    carrier: Arc<CudaStream>,
    decoder: Arc<CudaStream>,
    /// The latest work on each lane of the bucket being issued.
    progress: [CudaEvent; 2],
    values: Array<f32>,
    shard: Array<f32>,
    residual: Array<f32>,
    scratch: Array<u8>,
    /// Whether this step's result, and whether the last one's, held a NaN or an infinity. The
    /// finite values of such a step are often huge, so what their rounding lost is thrown away.
    flags: Array<u32>,
}

const OVERFLOWED: Range<usize> = 0..1;
const STALE: Range<usize> = 1..2;

impl Engine {
    pub(crate) fn new(
        comm: &Communicator,
        stream: &Arc<CudaStream>,
        plan: Plan,
        wire: Wire,
        form: Form,
    ) -> Result<Engine> {
        let context = stream.context();
        let side = || {
            context
                .new_stream_with_priority(HIGH_PRIORITY)
                .doing("create a stream")
        };
        let event = || context.new_event(None).doing("create an event");
        let len = plan.groups * GROUP;
        let feedback = wire.has_feedback() && plan.route != Route::Native;
        Ok(Engine {
            comm: comm.clone(),
            stream: stream.clone(),
            kernels: Kernels::load(context, wire)?,
            encoder: side()?,
            carrier: side()?,
            decoder: side()?,
            progress: [event()?, event()?],
            values: Array::zeros(stream, len, "the gradients")?,
            shard: Array::zeros(
                stream,
                if form == Form::Sharded {
                    plan.shard_len()
                } else {
                    0
                },
                "the shard",
            )?,
            residual: Array::zeros(stream, if feedback { len } else { 0 }, "error feedback")?,
            scratch: Array::zeros(
                stream,
                plan.scratch_groups * wire.group_bytes(),
                "the wire format",
            )?,
            flags: Array::zeros(stream, 2, "error feedback")?,
            plan,
            wire,
            form,
        })
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        4 * (self.values.len + self.shard.len + self.residual.len) + self.scratch.len
    }

    pub(crate) fn values(&self, elements: Range<usize>) -> ViewMut<'_, f32> {
        self.values.on(&self.stream, elements)
    }

    pub(crate) fn shard(&self) -> View<'_, f32> {
        self.shard.on(&self.stream, 0..self.shard.len).into()
    }

    /// Copies between equally long views on this GPU, in the order of the trainer's stream.
    pub(crate) fn copy(&self, from: &View<f32>, mut to: ViewMut<f32>) -> Result<()> {
        let homes = [from.stream().clone(), to.stream().clone()];
        self.visiting(&homes, || {
            self.stream
                .memcpy_dtod(from, &mut to)
                .doing("copy a tensor")
        })
    }

    /// Adds a view on this GPU, which is not empty, to the values from `start` on.
    pub(crate) fn accumulate(&self, more: &View<f32>, start: usize) -> Result<()> {
        let total = self.values.at(start..start + more.len());
        self.visiting(std::slice::from_ref(more.stream()), || {
            let (address, _in_use) = more.device_ptr(&self.stream);
            // SAFETY: `at` checked the total's bounds, a view's are true, and both are freed behind
            // streams that wait for this one.
            unsafe {
                self.kernels
                    .accumulate(&self.stream, total, address, more.len())
            }
        })
    }

    /// Orders `work` with the streams that its memory belongs to, as `nccl` does.
    fn visiting(&self, homes: &[Arc<CudaStream>], work: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut others = homes.iter().filter(|home| **home != self.stream);
        others
            .clone()
            .try_for_each(|home| self.stream.join(home))
            .doing("order streams")?;
        work()?;
        others
            .try_for_each(|home| home.join(&self.stream))
            .doing("order streams")
    }

    pub(crate) fn zero(&self, elements: Range<usize>) -> Result<()> {
        self.stream
            .memset_zeros(&mut self.values(elements))
            .doing("zero a gradient")
    }

    pub(crate) fn zero_values(&self) -> Result<()> {
        self.zero(0..self.values.len)
    }

    /// Issues a bucket's whole schedule behind what the trainer's stream holds now.
    pub(crate) fn launch(&self, bucket: usize) -> Result<()> {
        let schedules = self.plan.buckets[bucket]
            .lanes
            .iter()
            .map(|(_, schedule)| schedule);
        let lanes: Vec<_> = schedules.zip(&self.progress).collect();
        for (_, progress) in &lanes {
            progress.record(&self.stream).doing("order streams")?;
        }
        for round in 0..lanes[0].0.rounds.len() {
            for (schedule, progress) in &lanes {
                let round = &schedule.rounds[round];
                for kernel in &round.encode {
                    in_turn(&self.encoder, progress, || self.encode(kernel))?;
                }
                let op = self.transfer(&round.transfer);
                in_turn(&self.carrier, progress, || {
                    Ok(self.comm.run(&self.carrier, op)?)
                })?;
            }
        }
        for (schedule, progress) in &lanes {
            if let Some(kernel) = &schedule.decode {
                in_turn(&self.decoder, progress, || self.decode(kernel))?;
            }
        }
        Ok(())
    }

    /// Makes the trainer's stream wait for every bucket, and ends the step's error feedback.
    pub(crate) fn finish(&self) -> Result<()> {
        self.join()?;
        if self.residual.len == 0 {
            return Ok(());
        }
        let flag = |which| self.flags.on(&self.stream, which);
        if self.form == Form::Sharded {
            // Each rank saw only its shard. Unlike all-reduce, these two always follow the ring.
            self.comm
                .reduce_in_place(&self.stream, flag(OVERFLOWED), ReduceOp::Max, 0)?;
            self.comm
                .broadcast_in_place(&self.stream, flag(OVERFLOWED), 0)?;
        }
        let copied = self.stream.memcpy_dtod(&flag(OVERFLOWED), &mut flag(STALE));
        copied
            .and_then(|()| self.stream.memset_zeros(&mut flag(OVERFLOWED)))
            .doing("end the step")
    }

    pub(crate) fn reset_feedback(&self) -> Result<()> {
        if self.residual.len == 0 {
            return Ok(());
        }
        let mut residual = self.residual.on(&self.stream, 0..self.residual.len);
        self.stream
            .memset_zeros(&mut residual)
            .doing("zero the error feedback")
    }

    /// Fills the values with every rank's `shard`, on the trainer's stream.
    pub(crate) fn all_gather(&self, shard: &View<f32>) -> Result<()> {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        for stretch in self.plan.stretches() {
            let mine = shard
                .clone()
                .slice(stretch.start / ranks..stretch.end / ranks)?;
            if self.plan.route != Route::Ring {
                self.comm
                    .all_gather(&self.stream, mine, self.values(stretch))?;
                continue;
            }
            let len = mine.len();
            let behind = |distance| (rank + ranks - distance) % ranks;
            let chunk = |distance| {
                let start = stretch.start + behind(distance) * len;
                self.values(start..start + len)
            };
            self.copy(&mine, chunk(0))?;
            for hop in 0..ranks - 1 {
                let pass = Op::send(chunk(hop), behind(ranks - 1));
                self.comm
                    .run(&self.stream, pass.and(Op::recv(chunk(hop + 1), behind(1))))?;
            }
        }
        Ok(())
    }

    fn transfer(&self, transfer: &Transfer) -> Op<'_> {
        let values = |groups: &Range<usize>| {
            self.values
                .on(&self.carrier, span(groups.start, groups.len(), GROUP))
        };
        let scratch = |start, len| {
            self.scratch
                .on(&self.carrier, span(start, len, self.wire.group_bytes()))
        };
        match transfer {
            Transfer::AllReduce { values: groups } => {
                Op::all_reduce_in_place(values(groups), ReduceOp::Avg)
            }
            Transfer::ReduceScatter { values: groups, to } => {
                let chunk = span(*to, groups.len() / self.comm.size(), GROUP);
                Op::reduce_scatter(
                    values(groups),
                    self.shard.on(&self.carrier, chunk),
                    ReduceOp::Avg,
                )
            }
            Transfer::AllGather { scratch: groups } => {
                Op::all_gather_in_place(scratch(groups.start, groups.len()))
            }
            Transfer::Swaps { swaps, len } => swaps
                .iter()
                .map(|swap| {
                    Op::send(scratch(swap.send, *len), swap.to)
                        .and(Op::recv(scratch(swap.receive, *len), swap.from))
                })
                .collect(),
        }
    }

    fn encode(&self, kernel: &Kernel) -> Result<()> {
        let out = self
            .scratch
            .at(span(kernel.to, kernel.sum.len, self.wire.group_bytes()));
        let residual = match kernel.sum.own {
            Some(own) if self.wire.has_feedback() => {
                self.residual.at(span(own, kernel.sum.len, GROUP))
            }
            _ => 0,
        };
        // SAFETY: every address passed `at`, and the invariant keeps the memory. A schedule that
        // encodes always has its own values, so with feedback it has a residual.
        unsafe {
            self.kernels.encode(
                &self.encoder,
                &self.operands(kernel, out),
                residual,
                self.flags.at(STALE),
            )
        }
    }

    fn decode(&self, kernel: &Kernel) -> Result<()> {
        let result = match self.form {
            Form::Replicated => &self.values,
            Form::Sharded => &self.shard,
        };
        let operands = self.operands(kernel, result.at(span(kernel.to, kernel.sum.len, GROUP)));
        // SAFETY: every address passed `at`, and the invariant keeps the memory.
        unsafe {
            self.kernels
                .decode(&self.decoder, &operands, self.flags.at(OVERFLOWED))
        }
    }

    fn operands(&self, Kernel { sum, .. }: &Kernel, out: u64) -> Operands {
        Operands {
            own: sum
                .own
                .map_or(0, |own| self.values.at(span(own, sum.len, GROUP))),
            weight: 1.0 / self.comm.size() as f32,
            received: self.scratch.at(span(
                sum.received,
                sum.parts * sum.len,
                self.wire.group_bytes(),
            )),
            parts: sum.parts as u32,
            out,
            groups: sum.len,
        }
    }

    fn join(&self) -> Result<()> {
        let sides = [&self.encoder, &self.carrier, &self.decoder];
        sides
            .into_iter()
            .try_for_each(|side| self.stream.join(side))
            .doing("order streams")
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.join().is_err() {
            // The side streams may still use the memory, so it must not be freed.
            let floats = [&mut self.values, &mut self.shard, &mut self.residual]
                .map(|array| array.memory.take());
            std::mem::forget((floats, self.scratch.memory.take(), self.flags.memory.take()));
        }
    }
}

/// Queues `work` on `stream` as the next thing that happens to a lane.
fn in_turn(
    stream: &CudaStream,
    progress: &CudaEvent,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    stream.wait(progress).doing("order streams")?;
    work()?;
    progress.record(stream).doing("order streams")
}

/// The elements of `len` units from unit `start` on.
fn span(start: usize, len: usize, unit: usize) -> Range<usize> {
    start * unit..(start + len) * unit
}
