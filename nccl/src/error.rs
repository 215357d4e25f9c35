//! The crate's one error type.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use cudarc::driver::DriverError;
use nccl_sys::{LoadError, Version, ncclResult_t};

use crate::job::JobError;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
///
/// [`Invalid`](Self::Invalid), [`Unsupported`](Self::Unsupported) and NCCL's "invalid argument"
/// refuse one call and leave the communicator usable. After any other error from a communicator it
/// stays failed: every later call and wait returns the same error.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// libnccl is missing or unusable.
    #[error(transparent)]
    Load(#[from] LoadError),

    /// There is no CUDA driver.
    #[error(
        "no CUDA driver: looked for libcuda.so and libcuda.so.1 in LD_LIBRARY_PATH and ldconfig's \
         folders. Install NVIDIA's driver; in Docker, pass --gpus all"
    )]
    NoDriver,

    /// The host does not have the GPU that was asked for.
    #[error(
        "GPU {wanted} is needed, but this process sees {found}. Start fewer ranks on this host, or \
         check CUDA_VISIBLE_DEVICES"
    )]
    #[non_exhaustive]
    TooFewGpus {
        /// The ordinal asked for.
        wanted: usize,
        /// How many GPUs there are.
        found: usize,
    },

    /// A CUDA call failed.
    #[error("CUDA failed in {operation}: {cause}")]
    #[non_exhaustive]
    Cuda {
        /// What was being done.
        operation: String,
        /// The driver's error.
        cause: DriverError,
    },

    /// An NCCL call failed.
    #[error("{}{operation}: {message}", OnRank(*rank))]
    #[non_exhaustive]
    Nccl {
        /// What was being done.
        operation: String,
        /// This rank, if the call concerned a communicator.
        rank: Option<usize>,
        /// NCCL's status.
        status: ncclResult_t,
        /// NCCL's own description, with its latest warning.
        message: String,
    },

    /// The ranks could not find each other.
    #[error(transparent)]
    Job(#[from] JobError),

    /// The arguments or settings are wrong. Nothing was launched.
    #[error("{}{operation}: {reason}", OnRank(*rank))]
    #[non_exhaustive]
    Invalid {
        /// What was refused.
        operation: &'static str,
        /// This rank, if the call concerned a communicator.
        rank: Option<usize>,
        /// What is wrong.
        reason: String,
    },

    /// The loaded NCCL is too old for this.
    #[error(
        "{feature} needs NCCL {needs} or later, but {found} is loaded. Point NCCL_HOME at a newer one"
    )]
    #[non_exhaustive]
    Unsupported {
        /// The function or option.
        feature: &'static str,
        /// The first release that has it.
        needs: Version,
        /// The release that is loaded.
        found: Version,
    },

    /// The deadline passed.
    #[error("rank {rank}: deadline of {after:?} passed: {report}")]
    #[non_exhaustive]
    Deadline {
        /// This rank.
        rank: usize,
        /// The deadline.
        after: Duration,
        /// The ranks that were waited for, as far as is known.
        ranks: Vec<usize>,
        /// Where each rank was.
        report: String,
    },

    /// Another rank died, failed or left.
    #[error("rank {rank}: {report}")]
    #[non_exhaustive]
    PeerLost {
        /// This rank.
        rank: usize,
        /// The ranks that are gone.
        ranks: Vec<usize>,
        /// What became of them.
        report: String,
    },

    /// The ranks made different calls. Nothing was launched.
    #[error("rank {rank}: calls differ: {report}")]
    #[non_exhaustive]
    Mismatch {
        /// This rank.
        rank: usize,
        /// The odd ranks. With no majority, every rank involved.
        ranks: Vec<usize>,
        /// What each rank called.
        report: String,
    },

    /// This rank gave the communicator up.
    #[error("rank {rank}: the communicator was aborted")]
    #[non_exhaustive]
    Aborted {
        /// This rank.
        rank: usize,
    },

    /// The system refused a thread.
    #[error("cannot start a thread: {0}. Check `ulimit -u` and free memory")]
    #[non_exhaustive]
    Thread(String),
}

impl Error {
    /// The ranks at fault, as far as is known.
    pub fn ranks(&self) -> &[usize] {
        match self {
            Self::Deadline { ranks, .. }
            | Self::PeerLost { ranks, .. }
            | Self::Mismatch { ranks, .. } => ranks,
            Self::Job(error) => error.ranks(),
            _ => &[],
        }
    }

    /// The status that `nccl-bench` and nccl-tests exit with for such an error: 2 for CUDA, 3 for
    /// NCCL, 4 for a deadline, 5 for too few GPUs and 1 for anything else.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::NoDriver | Self::Cuda { .. } => 2,
            Self::Load(_) | Self::Nccl { .. } | Self::Unsupported { .. } => 3,
            Self::Deadline { .. } => 4,
            Self::Job(error) if error.is_timeout() => 4,
            Self::TooFewGpus { .. } => 5,
            _ => 1,
        }
    }

    #[cold]
    pub(crate) fn invalid(operation: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid {
            operation,
            rank: None,
            reason: reason.into(),
        }
    }

    #[cold]
    pub(crate) fn cuda(operation: impl Display, cause: DriverError) -> Self {
        Self::Cuda {
            operation: operation.to_string(),
            cause,
        }
    }
}

impl From<DriverError> for Error {
    #[cold]
    fn from(cause: DriverError) -> Self {
        Self::cuda("a driver call", cause)
    }
}

struct OnRank(Option<usize>);

impl Display for OnRank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.map_or(Ok(()), |rank| write!(f, "rank {rank}: "))
    }
}

/// Says what a destructor cannot return. Unlike `eprintln!`, it never panics.
pub(crate) fn warn(message: impl Display) {
    let _ = std::io::stderr().write_all(format!("nccl: {message}\n").as_bytes());
}
