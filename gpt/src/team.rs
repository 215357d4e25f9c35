//! What the training loop needs from the other ranks.

use anyhow::Result;
use candle_core::{Device, Tensor, backprop::GradStore};

use crate::model::Gpt;

/// The ranks that train one model together. All of them make the same calls in the same order.
pub trait Team {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn device(&self) -> &Device;
    /// For the first line of output.
    fn describe(&self) -> String;
    /// Gives every rank the parameters of rank 0.
    fn start(&mut self, model: &Gpt) -> Result<()>;
    /// Runs `backward` for each of `micro_batches`; returns the gradients summed over those and
    /// averaged over the ranks.
    fn gradients(
        &mut self,
        model: &Gpt,
        micro_batches: usize,
        backward: impl FnMut(usize) -> Result<GradStore>,
    ) -> Result<GradStore>;
    /// The mean of a scalar over the ranks.
    fn mean(&self, scalar: &Tensor) -> Result<f32>;
    /// Every rank's `value`.
    fn gather(&self, value: u64) -> Result<Vec<u64>>;
}

/// One process, on the CPU.
pub struct Alone;

impl Team for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn describe(&self) -> String {
        "one process on the CPU".to_owned()
    }

    fn start(&mut self, _: &Gpt) -> Result<()> {
        Ok(())
    }

    fn gradients(
        &mut self,
        _: &Gpt,
        micro_batches: usize,
        mut backward: impl FnMut(usize) -> Result<GradStore>,
    ) -> Result<GradStore> {
        let mut total = backward(0)?;
        for micro_batch in 1..micro_batches {
            total.extend(backward(micro_batch)?)?;
        }
        Ok(total)
    }

    fn mean(&self, scalar: &Tensor) -> Result<f32> {
        Ok(scalar.to_scalar()?)
    }

    fn gather(&self, value: u64) -> Result<Vec<u64>> {
        Ok(vec![value])
    }
}
