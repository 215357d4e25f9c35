//! Thresholds, and the profiles that hold them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Collective, Rank};

/// Text that is not the operation, profile or threshold that was asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

impl ParseError {
    pub(super) fn new(text: &str, wanted: &str, examples: &str) -> Self {
        Self(format!("{text:?} is not {wanted}; write one of {examples}"))
    }
}

/// A minimum bus bandwidth.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Threshold(f64);

impl Threshold {
    /// 175 Gbps: NVIDIA's minimum for an all-gather, and `spark`'s for an all-reduce.
    pub const GBPS_175: Self = Self(21.875);
    /// 23 GB/s: `spark`'s minimum for an all-gather.
    pub const GB_S_23: Self = Self(23.0);
    /// 80 Gbps: NVIDIA's minimum for an all-gather on a ring of three.
    pub const GBPS_80: Self = Self(10.0);

    /// A threshold in GB/s (10⁹ bytes a second), or `None` if it is negative or not finite.
    pub fn from_gb_per_s(value: f64) -> Option<Self> {
        ((value * 8.0).is_finite() && value >= 0.0).then_some(Self(value))
    }

    /// The threshold in GB/s.
    pub const fn gb_per_s(self) -> f64 {
        self.0
    }

    /// Whether `busbw`, in GB/s, is at or above the threshold.
    pub fn is_met_by(self, busbw: f64) -> bool {
        // The mean of 21.87 and 21.88 must meet 21.875, whichever way the sum was rounded.
        busbw >= self.0 * (1.0 - 1e-12)
    }
}

impl fmt::Display for Threshold {
    /// Writes both units: `21.875 GB/s (175 Gbps)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let short = |value: f64| (value * 1e6).round() / 1e6;
        write!(f, "{} GB/s ({} Gbps)", short(self.0), short(self.0 * 8.0))
    }
}

impl FromStr for Threshold {
    type Err = ParseError;

    /// Accepts `23`, `23GB/s` and `175Gbps`. Lower-case `gb/s` could be either unit, and is refused.
    fn from_str(text: &str) -> Result<Self, ParseError> {
        let trimmed = text.trim();
        let unit_at = trimmed.find(['G', 'g']).unwrap_or(trimmed.len());
        let (number, unit) = trimmed.split_at(unit_at);
        let divisor = match unit {
            "" | "GB/s" | "GBps" => Some(1.0),
            "Gbps" | "gbps" | "Gb/s" | "Gbit/s" | "gbit/s" => Some(8.0),
            _ => None,
        };
        divisor
            .zip(number.trim().parse::<f64>().ok())
            .and_then(|(divisor, value)| Self::from_gb_per_s(value / divisor))
            .ok_or_else(|| ParseError::new(text, "a bandwidth", "23, 23GB/s, 175Gbps"))
    }
}

/// A named set of thresholds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Profile {
    /// Healthy DGX Sparks: 175 Gbps for a 2 GiB all-reduce, 23 GB/s for a 16 GiB all-gather.
    Spark,
    /// NVIDIA's playbooks: 175 Gbps for a 16 GiB all-gather, or 80 Gbps on a ring of three.
    Nvidia,
    /// No thresholds.
    None,
}

impl Profile {
    /// [`Spark`](Self::Spark) when there are several ranks and each is a GB10 on a host of its
    /// own, else [`None`](Self::None).
    pub fn default_for(ranks: &[Rank]) -> Self {
        let hosts: std::collections::HashSet<_> = ranks.iter().map(|rank| &rank.host).collect();
        if ranks.len() > 1 && hosts.len() == ranks.len() && ranks.iter().all(Rank::is_gb10) {
            Self::Spark
        } else {
            Self::None
        }
    }

    /// The threshold for `collective` and its reference size in bytes, if the profile has one.
    pub fn target(self, collective: Collective, ring_of_three: bool) -> Option<(Threshold, u64)> {
        match (self, collective) {
            (Self::Spark, Collective::AllReduce) => Some((Threshold::GBPS_175, 2 << 30)),
            (Self::Spark, Collective::AllGather) => Some((Threshold::GB_S_23, 16 << 30)),
            (Self::Nvidia, Collective::AllGather) if ring_of_three => {
                Some((Threshold::GBPS_80, 16 << 30))
            }
            (Self::Nvidia, Collective::AllGather) => Some((Threshold::GBPS_175, 16 << 30)),
            _ => None,
        }
    }

    /// The name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Spark => "spark",
            Self::Nvidia => "nvidia",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Profile {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        [Self::Spark, Self::Nvidia, Self::None]
            .into_iter()
            .find(|profile| profile.name().eq_ignore_ascii_case(text))
            .ok_or_else(|| ParseError::new(text, "a profile", "spark, nvidia, none"))
    }
}

/// A size in binary units with at most two decimals, such as `16 GiB` or `1.5 KiB`.
pub fn format_size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut unit = "B";
    for next in ["KiB", "MiB", "GiB", "TiB"] {
        // A size that was rounded down to a multiple of the ranks still reads as the round one.
        if value < 1023.9 {
            break;
        }
        (value, unit) = (value / 1024.0, next);
    }
    format!("{} {unit}", (value * 100.0).round() / 100.0)
}

/// Whether `size` is at least `wanted`, but for rounding each rank's block down to 16 bytes.
pub(super) fn reaches(size: u64, wanted: u64, ranks: Option<usize>) -> bool {
    let slack = (ranks.unwrap_or(1024) as u64).saturating_mul(16);
    size.saturating_add(slack) >= wanted
}
