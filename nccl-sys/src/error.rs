use std::path::PathBuf;

use crate::Version;

const GET_ONE: &str = "Install NCCL 2.28 or newer (`pip install nvidia-nccl-cu13`, or `nvidia-nccl-cu12` for a CUDA 12 driver), or set NCCL_HOME to the folder that holds its lib/libnccl.so.2";

/// Why NCCL could not be found or loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// No place in the search order has a libnccl.
    #[error("libnccl.so.2 was not found. Looked in:\n  {}\n{GET_ONE}", searched.join("\n  "))]
    #[non_exhaustive]
    NotFound {
        /// A line for each place, in the order tried.
        searched: Vec<String>,
    },
    /// An explicit path names no library. Nothing else is tried.
    #[error("there is no libnccl at '{}' ({origin}). Name a libnccl.so.2 or its folder", path.display())]
    #[non_exhaustive]
    NoSuchLibrary {
        /// The path as given.
        path: PathBuf,
        /// Where the path came from.
        origin: &'static str,
    },
    /// The file is damaged, is for another processor, lacks a dependency, or is not NCCL.
    #[error("cannot load {}: {reason}. {GET_ONE}", path.display())]
    #[non_exhaustive]
    Unusable {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The library is older than [`Version::MINIMUM`].
    #[error("{} is NCCL {version}, which is too old. {GET_ONE}", path.display())]
    #[non_exhaustive]
    TooOld {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: Version,
    },
    /// The `ring` feature is on, and the library has no subnet-aware routing.
    #[error(
        "{} (NCCL {version}) has no subnet-aware routing, which this build's `ring` feature demands. \
         Set NCCL_HOME to NCCL 2.30.7 or newer, or to a build of the 3-node-ring fork",
        path.display()
    )]
    #[non_exhaustive]
    NoSubnetRouting {
        /// The file.
        path: PathBuf,
        /// Its version.
        version: Version,
    },
}
