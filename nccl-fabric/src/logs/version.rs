//! NCCL's release numbers, as logs print them.

use std::fmt;

use super::clean::leading;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version(u32, u32, u32);

impl Version {
    /// The first release that reads `NCCL_IB_SUBNET_AWARE_ROUTING`.
    pub const SUBNET_ROUTING: Self = Self(2, 30, 7);
    /// The first release that does not hang on ARM under load.
    pub const ARM_FIX: Self = Self(2, 29, 3);

    /// Reads the start of `2.28.9+cuda13.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '.');
        let (major, minor) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(Self(major, minor, leading(parts.next()?)?))
    }

    /// From `ncclGetVersion`'s number, which gained a digit in 2.9.
    pub fn from_code(code: u32) -> Self {
        let major = if code < 10_000 { 1000 } else { 10_000 };
        Self(code / major, code % major / 100, code % 100)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}
