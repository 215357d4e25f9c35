//! The sharded form: reduce-scatter the gradients, all-gather the parameters.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use nccl::{Communicator, View, ViewMut};

use crate::{
    Config, Gradients, Parameter, Piece, Result, Sharded, gradients::Phase, schedule::Form,
};

impl Gradients<Sharded> {
    /// As [`new`](Gradients::new), but each rank ends a step with one flat *shard* of the average,
    /// so it needs optimiser state for that shard alone. Collective.
    ///
    /// ```no_run
    /// # use nccl::{Buffer, Communicator, View, cudarc::driver::CudaStream};
    /// # use nccl_train::{Config, Gradients, Parameter};
    /// # fn optimise(_: &mut Buffer<f32>, _: View<f32>) {}
    /// # fn f(comm: &Communicator, stream: &std::sync::Arc<CudaStream>, list: &[Parameter],
    /// #      weights: &mut [Buffer<f32>], grads: &[Buffer<f32>]) -> nccl_train::Result<()> {
    /// let mut exchange = Gradients::sharded(comm, stream, list, &Config::new())?;
    /// let mut mine = Buffer::zeros(stream, exchange.shard_len())?;
    /// for (index, weight) in weights.iter_mut().enumerate() {
    ///     exchange.broadcast(index, &mut *weight)?;
    ///     exchange.copy_to_shard(index, &*weight, &mut mine)?;
    /// }
    ///
    /// // Each step:
    /// for (index, gradient) in grads.iter().enumerate().rev() {
    ///     exchange.reduce(index, gradient)?;
    /// }
    /// exchange.finish()?;
    /// optimise(&mut mine, exchange.shard_average()?);
    /// exchange.all_gather(&mine)?;
    /// for (index, weight) in weights.iter_mut().enumerate() {
    ///     exchange.copy_gathered(index, weight)?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn sharded(
        comm: &Communicator,
        stream: &Arc<CudaStream>,
        parameters: &[Parameter],
        config: &Config,
    ) -> Result<Self> {
        Gradients::start(comm, stream, parameters, config, Form::Sharded)
    }

    /// The length of a shard, padding included. It is the same on every rank.
    pub fn shard_len(&self) -> usize {
        self.engine.plan.shard_len()
    }

    /// What this rank's shard holds, sorted by parameter. The gradient of the rest is zero.
    /// The layout depends on the settings and the number of ranks, so save checkpoints by piece.
    pub fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// Copies this rank's pieces of a whole parameter to their places in `shard`.
    pub fn copy_to_shard<'a, 'b>(
        &self,
        index: usize,
        parameter: impl Into<View<'a, f32>>,
        shard: impl Into<ViewMut<'b, f32>>,
    ) -> Result<()> {
        let (parameter, mut shard) = (parameter.into(), shard.into());
        self.check(index, &parameter)?;
        self.fits(&shard, self.shard_len(), || "the shard".to_owned())?;
        let first = self.pieces.partition_point(|piece| piece.parameter < index);
        for piece in self.pieces[first..]
            .iter()
            .take_while(|piece| piece.parameter == index)
        {
            let from = parameter.clone().slice(piece.elements.clone())?;
            let to = ViewMut::from(&mut shard).slice(piece.offset..piece.offset + from.len())?;
            self.engine.copy(&from, to)?;
        }
        Ok(())
    }

    /// This rank's shard of the averaged gradients.
    ///
    /// # Errors
    /// Unless it comes between [`finish`](Self::finish) and the next step or gather.
    pub fn shard_average(&self) -> Result<View<'_, f32>> {
        self.expect(
            Phase::Averaged,
            "shard_average",
            "after `finish` and before `all_gather` or the next step",
        )?;
        Ok(self.engine.shard())
    }

    /// Puts every rank's `shard` of the parameters together, exactly, whatever the wire format of
    /// the gradients. Collective.
    ///
    /// # Errors
    /// In the middle of a step, or if the communicator has failed.
    pub fn all_gather<'a>(&mut self, shard: impl Into<View<'a, f32>>) -> Result<()> {
        let shard = shard.into();
        self.fits(&shard, self.shard_len(), || "the shard".to_owned())?;
        self.between_steps("all_gather")?;
        self.phase = Phase::Gathered;
        self.attempt(|engine| engine.all_gather(&shard))
    }

    /// A whole parameter, where [`all_gather`](Self::all_gather) left it.
    ///
    /// # Errors
    /// Unless it comes between `all_gather` and the next step, which reuses the memory.
    pub fn gathered(&self, index: usize) -> Result<View<'_, f32>> {
        self.expect(
            Phase::Gathered,
            "gathered",
            "after `all_gather` and before the next step",
        )?;
        self.values(index).map(View::from)
    }

    /// Copies [`gathered`](Self::gathered) into `output`, with the same errors.
    pub fn copy_gathered<'a>(
        &self,
        index: usize,
        output: impl Into<ViewMut<'a, f32>>,
    ) -> Result<()> {
        self.copy_out(index, &self.gathered(index)?, output.into())
    }
}
