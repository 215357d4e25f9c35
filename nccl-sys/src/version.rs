use std::fmt;

/// An NCCL release, such as 2.28.9.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    major: u32,
    minor: u32,
    patch: u32,
}

impl Version {
    /// The oldest release that can be loaded.
    pub const MINIMUM: Self = Self::new(2, 28, 0);

    /// The release `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self {
            major,
            minor,
            patch,
        }
    }

    /// Decodes what `ncclGetVersion` returns. A negative code gives 0.0.0.
    pub const fn from_code(code: i32) -> Self {
        let code = if code < 0 { 0 } else { code as u32 };
        // Up to 2.8, the minor number had one digit.
        let scale = if code < 10_000 { 1_000 } else { 10_000 };
        Self::new(code / scale, code % scale / 100, code % 100)
    }

    /// The number that `ncclGetVersion` returns for this release.
    pub const fn code(self) -> i32 {
        let scale = if self.major <= 2 && self.minor <= 8 {
            1_000
        } else {
            10_000
        };
        let code = self.major as u64 * scale + self.minor as u64 * 100 + self.patch as u64;
        if code > i32::MAX as u64 {
            i32::MAX
        } else {
            code as i32
        }
    }

    /// The 2 of 2.28.9.
    pub const fn major(self) -> u32 {
        self.major
    }

    /// The 28 of 2.28.9.
    pub const fn minor(self) -> u32 {
        self.minor
    }

    /// The 9 of 2.28.9.
    pub const fn patch(self) -> u32 {
        self.patch
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}
