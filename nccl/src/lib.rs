//! NVIDIA NCCL for Rust, on [cudarc]'s streams and memory. Safe code cannot write out of bounds,
//! free a buffer in flight or mix up devices, and every wait for another rank has a deadline.
//!
//! ```no_run
//! use nccl::{Communicator, ReduceOp};
//!
//! // Under mpirun, srun, torchrun, or with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
//! let comm = Communicator::from_env()?;
//! let stream = comm.context().default_stream();
//!
//! let mut data = stream.clone_htod(&[comm.rank() as f32; 1024])?;
//! comm.all_reduce_in_place(&stream, &mut data, ReduceOp::Sum)?;
//! comm.synchronize(&stream)?;
//! println!("{:?}", stream.clone_dtoh(&data)?[0]);
//! # Ok::<(), nccl::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | join a job, set deadlines and options | [`Builder`], [`Config`], [`job`] |
//! | run a collective | [`Communicator`] |
//! | fuse operations, or drive several GPUs from one thread | [`Op`], [`Group`] |
//! | overlap with compute, or `.await` | [`Communicator::spawn`] |
//! | replay a CUDA graph | [`Graph`] |
//! | pass memory | [`View`], [`ViewMut`], [`Buffer`] |
//! | go on after a failure | [`Error`], [`Communicator::shrink`], [`FlightRecord`] |
//!
//! Each function says who must call it. **Collective**: every rank of the communicator, in the
//! same order. **Paired**: this rank and the named peer. Anything else is **local**.

mod comm;
mod config;
mod cuda;
mod element;
mod error;
mod graph;
mod handle;
pub mod job;
mod launch;
mod library;
mod memory;
mod op;
mod peers;
mod pending;
mod registration;
mod sync;
mod watch;

pub use comm::{Builder, Communicator, MemoryStats, UniqueId};
pub use config::{Config, CtaPolicy};
pub use cuda::{device, device_count};
pub use element::{DataType, Element, ReduceOp, Reduction};
pub use error::{Error, Result};
pub use graph::Graph;
pub use launch::Group;
pub use library::{library, load_library};
pub use memory::{Buffer, View, ViewMut};
pub use op::{Op, Operation, RawOp};
pub use pending::Pending;
pub use registration::{Registration, Window};
pub use watch::{FlightRecord, RecordedOp};

pub use cudarc;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
pub use nccl_sys as sys;
