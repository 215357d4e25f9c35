//! Data-parallel training over [`nccl`]: gradients are packed into buckets, averaged on side
//! streams while the backward pass goes on, and can travel as bf16 or FP8.
//!
//! ```no_run
//! use nccl::{Buffer, Communicator};
//! use nccl_train::{Config, Gradients, Parameter, Wire};
//!
//! let comm = Communicator::from_env()?;
//! let stream = comm.context().default_stream();
//! let list = [Parameter::new("weight", [768, 768]), Parameter::new("bias", [768])];
//! let tensors = || list.iter().map(|p| Buffer::<f32>::zeros(&stream, p.len())).collect::<Result<Vec<_>, _>>();
//! let (mut weights, mut grads) = (tensors()?, tensors()?);
//!
//! let mut exchange = Gradients::new(&comm, &stream, &list, &Config::new().wire(Wire::Fp8))?;
//! for (index, weight) in weights.iter_mut().enumerate() {
//!     exchange.broadcast(index, weight)?;
//! }
//! for _step in 0..100 {
//!     for (index, gradient) in grads.iter().enumerate().rev() {
//!         // The backward pass computes `gradient` here.
//!         exchange.reduce(index, gradient)?;
//!     }
//!     exchange.finish()?;
//!     for (index, gradient) in grads.iter_mut().enumerate() {
//!         exchange.copy_average(index, gradient)?;
//!     }
//!     // The optimiser steps here.
//! }
//! comm.synchronize(&stream)?;
//! # Ok::<(), nccl_train::Error>(())
//! ```
//!
//! In every [`Wire`] format all ranks end with identical bits, within [`Config::error_bound`] of
//! the true average. An element that is NaN or infinite on any rank comes out as f32 addition would
//! make it, and touches neither its neighbours nor later steps, so loss scaling works.
//! [`Gradients::sharded`] gives each rank a share of the average instead.

mod config;
mod engine;
mod error;
mod gradients;
mod kernels;
mod parameter;
mod plan;
#[cfg(test)]
mod properties;
mod reference;
mod schedule;
mod sharded;
#[doc(hidden)]
pub mod simulation;
mod speed;

pub use config::{Config, Wire};
pub use error::{Error, Result};
pub use gradients::{Gradients, Replicated, Sharded};
pub use parameter::Parameter;
pub use plan::Piece;
pub use speed::{KernelSpeed, time_kernels};
