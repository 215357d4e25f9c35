//! The ways in which hosts are cabled.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How the hosts' RDMA ports are joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Topology {
    /// Two hosts on a common subnet. Two hosts on a switch look the same.
    Direct,
    /// Three or more hosts on a common subnet.
    Switch,
    /// The RDMA ports are members of a Linux bond.
    Bond,
    /// Each host is cabled to two neighbours, with no switch.
    Ring,
    /// Too little is known. A name from a later release also reads as this.
    #[default]
    #[serde(other)]
    Unknown,
}

impl Topology {
    /// The name used in JSON and in text.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Switch => "switch",
            Self::Bond => "bond",
            Self::Ring => "ring",
            Self::Unknown => "unknown",
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
