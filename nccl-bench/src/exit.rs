//! Exit statuses, and the error that carries one.

use std::fmt::Display;
use std::io::{self, Write};

use cudarc::driver::DriverError;
use nccl::job::JobError;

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

/// The status with this number, or else [`Exit::Failed`].
pub fn from_code(code: u8) -> Exit {
    use Exit::*;
    let known = [Fine, Cuda, Nccl, Deadline, TooFewGpus, Missed, Usage];
    known
        .into_iter()
        .find(|&exit| exit as u8 == code)
        .unwrap_or(Failed)
}

/// The status that `error` ends the program with: that of its outermost cause that has one.
pub fn status(error: &anyhow::Error) -> Exit {
    let of_job = |error: &JobError| match error {
        JobError::Failed {
            code: code @ 1.., ..
        } => from_code(*code),
        _ if error.is_timeout() => Exit::Deadline,
        _ => Exit::Failed,
    };
    let of_cause = |cause: &(dyn std::error::Error + 'static)| {
        if let Some(failure) = cause.downcast_ref::<Failure>() {
            Some(failure.exit)
        } else if let Some(error) = cause.downcast_ref::<nccl::Error>() {
            Some(match error {
                nccl::Error::Job(error) => of_job(error),
                _ => from_code(error.exit_code()),
            })
        } else if cause.is::<DriverError>() {
            Some(Exit::Cuda)
        } else if cause.is::<nccl_sys::LoadError>() {
            Some(Exit::Nccl)
        } else {
            cause.downcast_ref().map(of_job)
        }
    };
    error.chain().find_map(of_cause).unwrap_or(Exit::Failed)
}

fn is_closed(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|cause: &io::Error| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// The outcome of a command that only prints: a reader that has had enough is no failure.
pub fn after_printing(printed: anyhow::Result<()>) -> anyhow::Result<Exit> {
    match printed {
        Err(error) if !is_closed(&error) => Err(error),
        _ => Ok(Exit::Fine),
    }
}

/// Writes `error` to standard error, unless it only means that the reader has gone, and returns
/// its status.
pub fn report(error: &anyhow::Error) -> Exit {
    let closed_elsewhere = |cause: &JobError| matches!(cause, JobError::Failed { reason, .. } if reason.starts_with("Broken pipe"));
    if !is_closed(error) && !error.downcast_ref().is_some_and(closed_elsewhere) {
        // One write, so that the lines of several ranks do not mix.
        let _ = io::stderr().write_all(format!("nccl-bench: {error:#}\n").as_bytes());
    }
    status(error)
}
