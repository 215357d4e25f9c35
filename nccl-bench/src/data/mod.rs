//! Test data: what each buffer must hold, and the kernels that write and check it.

mod element;
mod kernels;
mod pattern;
pub mod reference;

pub use element::{Element, Operator};
pub use kernels::{Kernels, Mismatch, Region};
pub use pattern::{Pattern, Reduction};
