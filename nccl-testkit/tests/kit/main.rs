//! The stand-ins, driven through cudarc and nccl-sys, and the runner.

mod collectives;
mod cuda;
mod faults;
mod lifecycle;
mod rig;
mod runner;
