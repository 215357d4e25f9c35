//! The exchange as a trainer sees it: which gradients have come, and which buckets may go.

use std::{marker::PhantomData, sync::Arc};

use cudarc::driver::{CudaStream, DeviceSlice};
use nccl::{Communicator, View, ViewMut};

use crate::{
    Config, Error, Parameter, Piece, Result, engine::Engine, error::refuse_capture, parameter,
    plan::Plan, schedule::Form,
};

/// The form of [`Gradients`] that leaves the whole average on every rank.
#[derive(Debug)]
pub enum Replicated {}

/// The form of [`Gradients`] that leaves each rank a share of the average.
#[derive(Debug)]
pub enum Sharded {}

/// Averages a model's f32 gradients over the ranks of a communicator, step after step.
///
/// Give it each gradient with [`reduce`](Self::reduce), in any order, then call
/// [`finish`](Self::finish). Gradients are packed into buckets, last parameter first, and a bucket
/// leaves on a side stream once it and all before it are full.
///
/// Every method queues its work in the order of the stream given at the start, and returns without
/// waiting for the GPU. So a peer that fails later shows in a later call; before trusting the
/// parameters, as for a checkpoint, call [`Communicator::synchronize`].
///
/// Methods are local unless they say *collective*. A step as a whole is collective: between its
/// first `reduce` and `finish`, make no other call on the communicator unless every rank hands
/// over its gradients in the same order.
///
/// Any method that takes an index or a buffer fails, changing nothing, if there is no such
/// parameter, or the buffer has another length or is on another GPU. So does any that would
/// queue work while its stream is being captured.
#[derive(Debug)]
pub struct Gradients<F = Replicated> {
    pub(crate) engine: Engine,
    parameters: Vec<Parameter>,
    pub(crate) pieces: Vec<Piece>,
    pub(crate) phase: Phase,
    /// How far each gradient has come in this step.
    stages: Vec<Stage>,
    /// How many gradients each bucket still waits for.
    missing: Vec<usize>,
    launched: usize,
    form: PhantomData<F>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    New,
    Collecting,
    Averaged,
    /// The values hold parameters.
    Gathered,
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Absent,
    Accumulating,
    Ready,
}

impl Gradients<Replicated> {
    /// Prepares to exchange the gradients of `parameters`, listed in the order of the forward pass.
    /// `stream` is the one that the trainer computes on. Collective.
    ///
    /// # Errors
    /// On every rank if any has other parameters or settings, or the list is empty, repeats a name
    /// or passes 2⁴⁰ elements. On this rank if memory runs out.
    pub fn new(
        comm: &Communicator,
        stream: &Arc<CudaStream>,
        parameters: &[Parameter],
        config: &Config,
    ) -> Result<Self> {
        Gradients::start(comm, stream, parameters, config, Form::Replicated)
    }

    /// A parameter's averaged gradient, where it lies. It has the same bits on every rank.
    ///
    /// # Errors
    /// Unless a step has finished and the next has not begun.
    pub fn average(&self, index: usize) -> Result<View<'_, f32>> {
        self.expect(
            Phase::Averaged,
            "average",
            "after `finish` and before the next step",
        )?;
        self.values(index).map(View::from)
    }

    /// Copies [`average`](Self::average) into `output`, with the same errors.
    pub fn copy_average<'a>(
        &self,
        index: usize,
        output: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.copy_out(index, &self.average(index)?, output.into())
    }
}

impl<F> Gradients<F> {
    pub(crate) fn start(
        comm: &Communicator,
        stream: &Arc<CudaStream>,
        parameters: &[Parameter],
        config: &Config,
        form: Form,
    ) -> Result<Self> {
        // Ranks compare before they check, so that all of them fail alike.
        let description = parameter::describe(parameters, config, form);
        parameter::compare(&comm.exchange(description.as_bytes())?)?;
        same_device(comm, stream, || "the stream".to_owned())?;
        refuse_capture(stream)?;
        let plan = Plan::new(parameters, config, form, comm.rank(), comm.size())?;
        Ok(Gradients {
            pieces: if form == Form::Sharded {
                plan.pieces()
            } else {
                Vec::new()
            },
            engine: Engine::new(comm, stream, plan, config.wire, form)?,
            parameters: parameters.to_vec(),
            phase: Phase::New,
            stages: Vec::new(),
            missing: Vec::new(),
            launched: 0,
            form: PhantomData,
        })
    }

    /// The parameters, by index.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The number of buckets in a step.
    pub fn buckets(&self) -> usize {
        self.engine.plan.buckets.len()
    }

    /// The GPU memory that this holds.
    pub fn memory_bytes(&self) -> usize {
        self.engine.memory_bytes()
    }

    /// Replaces a parameter's values with rank 0's, so that all ranks start alike. It uses only
    /// ring neighbours. Collective.
    pub fn broadcast<'a>(
        &self,
        index: usize,
        parameter: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        let parameter = parameter.into();
        self.check(index, &parameter)?;
        Ok(self
            .engine
            .comm
            .broadcast_in_place(&self.engine.stream, parameter, 0)?)
    }

    /// Adds a micro-batch's gradient to this step's, without communication. Micro-batches are
    /// summed, so divide each one's loss by their number.
    ///
    /// # Errors
    /// If this gradient has already been reduced in this step.
    pub fn accumulate<'a>(
        &mut self,
        index: usize,
        gradient: impl Into<View<'a, f32>>,
    ) -> Result<()> {
        let gradient = gradient.into();
        self.check(index, &gradient)?;
        let stage = self.open(index)?;
        let place = self.engine.plan.places[index].clone();
        self.attempt(|engine| match stage {
            _ if place.is_empty() => Ok(()),
            Stage::Absent => engine.copy(&gradient, engine.values(place)),
            _ => engine.accumulate(&gradient, place.start),
        })
    }

    /// Adds the step's last, or only, gradient of a parameter, and sends every bucket that is now
    /// due. `gradient` may be reused or dropped at once.
    ///
    /// # Errors
    /// If this gradient has already been reduced in this step, or the communicator has failed.
    pub fn reduce<'a>(&mut self, index: usize, gradient: impl Into<View<'a, f32>>) -> Result<()> {
        self.accumulate(index, gradient)?;
        self.mark_ready(index)
    }

    /// A gradient's place in its bucket, for a backward pass that writes there and saves a copy.
    /// It holds this step's sum so far; if there is none yet, it holds leftovers, and every element
    /// must be overwritten. Follow the last write with [`mark_ready`](Self::mark_ready).
    ///
    /// # Errors
    /// If this gradient has already been reduced in this step.
    pub fn gradient_mut(&mut self, index: usize) -> Result<ViewMut<'_, f32>> {
        self.open(index)?;
        self.values(index)
    }

    /// [`reduce`](Self::reduce) with nothing more to add, and with the same errors. A gradient that
    /// was never given is zero.
    pub fn mark_ready(&mut self, index: usize) -> Result<()> {
        let place = match self.open(index)? {
            Stage::Absent => self.engine.plan.places[index].clone(),
            _ => 0..0,
        };
        if !place.is_empty() {
            self.attempt(|engine| engine.zero(place))?;
        }
        self.stages[index] = Stage::Ready;
        for bucket in self.engine.plan.buckets_of(index) {
            self.missing[bucket] -= 1;
        }
        while self.missing.get(self.launched) == Some(&0) {
            let bucket = self.launched;
            self.attempt(|engine| engine.launch(bucket))?;
            self.launched += 1;
        }
        Ok(())
    }

    /// Ends the step: sends what is left and makes the stream wait for the average. A parameter
    /// that this rank did not use counts as zero here. Collective.
    ///
    /// # Errors
    /// If the communicator has failed.
    pub fn finish(&mut self) -> Result<()> {
        self.begin()?;
        for index in (0..self.parameters.len()).rev() {
            if self.stages[index] != Stage::Ready {
                self.mark_ready(index)?;
            }
        }
        self.attempt(Engine::finish)?;
        self.phase = Phase::Averaged;
        Ok(())
    }

    /// Forgets what FP8's rounding still owes to the next step: after loading a checkpoint, or
    /// skipping a step for a finite spike. A step with a NaN or an infinity does so by itself.
    ///
    /// # Errors
    /// In the middle of a step.
    pub fn reset_feedback(&mut self) -> Result<()> {
        self.between_steps("reset_feedback")?;
        self.attempt(Engine::reset_feedback)
    }

    fn begin(&mut self) -> Result<()> {
        refuse_capture(&self.engine.stream)?;
        match self.phase {
            Phase::Broken => return Err(Error::Broken),
            Phase::Collecting => return Ok(()),
            // The padding between gradients must be zero, and an optimiser may have written a shard's.
            Phase::Gathered => self.attempt(Engine::zero_values)?,
            Phase::New | Phase::Averaged => {}
        }
        self.stages = vec![Stage::Absent; self.parameters.len()];
        self.missing = self
            .engine
            .plan
            .buckets
            .iter()
            .map(|bucket| bucket.members)
            .collect();
        self.launched = 0;
        self.phase = Phase::Collecting;
        Ok(())
    }

    /// Notes that a gradient is about to be written, and tells how far it had come.
    fn open(&mut self, index: usize) -> Result<Stage> {
        self.parameter(index)?;
        self.begin()?;
        if self.stages[index] == Stage::Ready {
            let name = self.parameters[index].name().to_owned();
            return Err(Error::AlreadyReduced { name });
        }
        Ok(std::mem::replace(
            &mut self.stages[index],
            Stage::Accumulating,
        ))
    }

    /// Runs work whose failure would leave the step half done.
    pub(crate) fn attempt(&mut self, work: impl FnOnce(&Engine) -> Result<()>) -> Result<()> {
        work(&self.engine).inspect_err(|_| self.phase = Phase::Broken)
    }

    pub(crate) fn expect(
        &self,
        phase: Phase,
        call: &'static str,
        when: &'static str,
    ) -> Result<()> {
        match self.phase {
            Phase::Broken => Err(Error::Broken),
            now if now == phase => Ok(()),
            _ => Err(Error::OutOfOrder { call, when }),
        }
    }

    pub(crate) fn between_steps(&self, call: &'static str) -> Result<()> {
        refuse_capture(&self.engine.stream)?;
        match self.phase {
            Phase::Broken => Err(Error::Broken),
            Phase::Collecting => Err(Error::OutOfOrder {
                call,
                when: "between steps; call `finish` first",
            }),
            _ => Ok(()),
        }
    }

    fn parameter(&self, index: usize) -> Result<&Parameter> {
        let count = self.parameters.len();
        self.parameters
            .get(index)
            .ok_or(Error::NoSuchParameter { index, count })
    }

    pub(crate) fn values(&self, index: usize) -> Result<ViewMut<'_, f32>> {
        self.parameter(index)?;
        Ok(self.engine.values(self.engine.plan.places[index].clone()))
    }

    pub(crate) fn copy_out(
        &self,
        index: usize,
        values: &View<f32>,
        output: ViewMut<f32>,
    ) -> Result<()> {
        self.check(index, &output)?;
        if values.is_empty() {
            Ok(())
        } else {
            self.engine.copy(values, output)
        }
    }

    pub(crate) fn check(&self, index: usize, buffer: &impl DeviceSlice<f32>) -> Result<()> {
        let parameter = self.parameter(index)?;
        self.fits(buffer, parameter.len(), || {
            format!("parameter {:?}", parameter.name())
        })
    }

    pub(crate) fn fits(
        &self,
        buffer: &impl DeviceSlice<f32>,
        expected: usize,
        what: impl Fn() -> String,
    ) -> Result<()> {
        if buffer.len() != expected {
            return Err(Error::WrongLength {
                what: what(),
                expected,
                found: buffer.len(),
            });
        }
        refuse_capture(&self.engine.stream)?;
        refuse_capture(buffer.stream())?;
        same_device(&self.engine.comm, buffer.stream(), || {
            format!("the buffer for {}", what())
        })
    }
}

fn same_device(comm: &Communicator, stream: &CudaStream, what: impl Fn() -> String) -> Result<()> {
    if stream.context() == comm.context() {
        return Ok(());
    }
    let (expected, found) = (comm.context().ordinal(), stream.context().ordinal());
    Err(Error::WrongDevice {
        what: what(),
        expected,
        found,
    })
}
