//! The stand-ins, driven through cudarc and nccl-sys, and the runner.

mod collectives;
mod rig;
