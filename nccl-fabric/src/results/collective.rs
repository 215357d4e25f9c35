//! The eleven operations and their bus-bandwidth factors.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::ParseError;

/// An operation that nccl-tests has a program for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "&'static str", try_from = "String")]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets the reduction of all ranks' buffers.
    AllReduce,
    /// Every rank gets every rank's block.
    AllGather,
    /// Each rank gets one block of the reduction.
    ReduceScatter,
    /// Every rank gets the root's buffer.
    Broadcast,
    /// The root gets the reduction.
    Reduce,
    /// The root gets every rank's block.
    Gather,
    /// Each rank gets one block of the root's buffer.
    Scatter,
    /// Each rank sends a block to each rank.
    AllToAll,
    /// As [`AllToAll`](Self::AllToAll), with blocks of unequal length.
    AllToAllV,
    /// Each rank sends to the next and receives from the previous.
    SendRecv,
    /// An all-gather made of exchanges along the edges of a hypercube.
    Hypercube,
}

impl Collective {
    /// Every operation.
    pub const ALL: &'static [Self] = &[
        Self::AllReduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Broadcast,
        Self::Reduce,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
        Self::AllToAllV,
        Self::SendRecv,
        Self::Hypercube,
    ];

    /// The name on the command line and in stored results, such as `all-gather`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "alltoall",
            Self::AllToAllV => "alltoallv",
            Self::SendRecv => "sendrecv",
            Self::Hypercube => "hypercube",
        }
    }

    /// nccl-tests' spelling, such as `all_gather`.
    pub const fn tests_name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            other => other.name(),
        }
    }

    /// The operation of an nccl-tests program, such as `build/all_gather_perf_mpi`.
    pub fn from_program(program: &str) -> Option<Self> {
        let name = program.rsplit('/').next()?;
        let name = name.strip_suffix("_mpi").unwrap_or(name);
        name.strip_suffix("_perf")?.parse().ok()
    }

    /// Bus bandwidth divided by algorithm bandwidth, on `ranks` ranks.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let n = ranks.max(1) as f64;
        match self {
            Self::AllReduce => 2.0 * (n - 1.0) / n,
            Self::Broadcast | Self::Reduce | Self::SendRecv | Self::Hypercube => 1.0,
            _ => (n - 1.0) / n,
        }
    }

    /// Whether the operation combines values with an operator.
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter | Self::Reduce)
    }

    /// Whether the operation has a root.
    pub const fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// Whether the operation has a valid in-place form, whose result can be checked.
    pub const fn checks_in_place(self) -> bool {
        !matches!(self, Self::AllToAll | Self::AllToAllV | Self::SendRecv)
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Collective {
    type Err = ParseError;

    /// Accepts `all-gather`, `all_gather` and `AllGather`.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        fn letters(text: &str) -> impl Iterator<Item = u8> {
            let kept = text.bytes().filter(|byte| !matches!(byte, b'-' | b'_'));
            kept.map(|byte| byte.to_ascii_lowercase())
        }
        let all = || Self::ALL.iter().copied();
        all()
            .find(|known| letters(known.name()).eq(letters(text)))
            .ok_or_else(|| {
                let names: Vec<_> = all().map(Self::name).collect();
                ParseError::new(text, "an operation", &names.join(", "))
            })
    }
}

impl From<Collective> for &'static str {
    fn from(collective: Collective) -> Self {
        collective.name()
    }
}

impl TryFrom<String> for Collective {
    type Error = ParseError;

    fn try_from(text: String) -> Result<Self, ParseError> {
        text.parse()
    }
}
