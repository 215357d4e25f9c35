//! Device memory as operations see it.

mod buffer;
mod region;
mod view;

pub(crate) use buffer::Allocation;
pub use buffer::Buffer;
pub(crate) use region::{Claim, Region};
pub use view::{View, ViewMut};
