//! Exit statuses, and the error that carries one.

use std::fmt::Display;

/// How the program ends. Scripts depend on the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Exit {
    /// All is well, or the verdict is inconclusive.
    Fine = 0,
    /// A finding of severity error, or a failure with no status of its own.
    Failed = 1,
    /// CUDA failed, or there is no driver.
    Cuda = 2,
    /// NCCL failed, or there is no library.
    Nccl = 3,
    /// A deadline passed.
    Deadline = 4,
    /// A host has fewer GPUs than ranks.
    TooFewGpus = 5,
    /// Wrong data, or a missed threshold.
    Missed = 7,
    /// The command line is wrong.
    Usage = 64,
}

impl Exit {
    /// An error that ends the program with this status.
    pub fn because(self, message: impl Display) -> anyhow::Error {
        Failure {
            exit: self,
            message: message.to_string(),
        }
        .into()
    }
}

/// An error that names its own exit status.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// The status to exit with.
    pub exit: Exit,
    message: String,
}
