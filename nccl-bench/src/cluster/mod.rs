//! `doctor` and `env`.

mod local;

pub use local::snapshot;
