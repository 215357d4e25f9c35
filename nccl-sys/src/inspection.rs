//! Reads facts out of a libnccl without loading it. The build script shares this file.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;
use memchr::memmem;

use crate::version::Version;

/// NCCL has well under a thousandth of this.
const MAX_STRINGS: u64 = 1 << 30;

/// One kind of GPU code in a library. The number is a compute capability: 121 for sm_121.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum GpuCode {
    /// Machine code, which also runs on later GPUs of the same major number.
    Sass(u32),
    /// PTX, which the driver compiles for this or any later GPU.
    Ptx(u32),
    /// Code such as sm_120f, for this and later GPUs of the same major number.
    Family(u32),
    /// Code such as sm_120a, for this GPU alone.
    Specific(u32),
}

impl GpuCode {
    fn runs_on(self, sm: u32) -> bool {
        match self {
            Self::Specific(built) => built == sm,
            Self::Sass(built) | Self::Family(built) => built / 10 == sm / 10 && built <= sm,
            Self::Ptx(built) => built <= sm,
        }
    }
}

impl fmt::Display for GpuCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sass(sm) => write!(f, "sm_{sm}"),
            Self::Ptx(sm) => write!(f, "compute_{sm}"),
            Self::Family(sm) => write!(f, "sm_{sm}f"),
            Self::Specific(sm) => write!(f, "sm_{sm}a"),
        }
    }
}

/// What a libnccl file shows about itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inspection {
    version: Option<Version>,
    subnet_routing: bool,
    switchless_patch: bool,
    gpu_code: Vec<GpuCode>,
}

impl Inspection {
    /// The version in the library's banner, if it has one.
    pub fn version(&self) -> Option<Version> {
        self.version
    }

    /// Whether it knows `NCCL_IB_SUBNET_AWARE_ROUTING`: the 3-node-ring fork, or 2.30.7 and newer.
    pub fn has_subnet_routing(&self) -> bool {
        self.subnet_routing
    }

    /// Whether it has the patch that skips trees on a switchless ring of four.
    pub fn has_switchless_patch(&self) -> bool {
        self.switchless_patch
    }

    /// The GPU code inside, sorted. Empty when none is visible.
    pub fn gpu_code(&self) -> &[GpuCode] {
        &self.gpu_code
    }

    /// Whether any of that code runs on compute capability `sm` (121 for a GB10). `None` when no
    /// GPU code is visible.
    pub fn runs_on(&self, sm: u32) -> Option<bool> {
        (!self.gpu_code.is_empty()).then(|| self.gpu_code.iter().any(|code| code.runs_on(sm)))
    }
}

/// Reads the libnccl at `path` without running it, so it may be for another processor.
///
/// # Errors
///
/// Fails if the file cannot be read, or is not a whole ELF file.
pub fn inspect(path: &Path) -> io::Result<Inspection> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(invalid("it is not a regular file"));
    }
    let file = File::open(path)?;
    let damaged = |error| {
        invalid(format!(
            "it is cut short or is not a shared library ({error})"
        ))
    };
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(&file).map_err(damaged)?;
    let fatbin = elf
        .section_header_by_name(".nv_fatbin")
        .map_err(damaged)?
        .copied();
    let rodata = elf
        .section_header_by_name(".rodata")
        .map_err(damaged)?
        .copied();
    let strings = match rodata {
        Some(section) if section.sh_size > MAX_STRINGS => {
            return Err(invalid("it has over 1 GiB of constants, so it is not NCCL"));
        }
        Some(section) => elf.section_data(&section).map_err(damaged)?.0,
        None => &[],
    };
    let has = |text: &str| memmem::find(strings, text.as_bytes()).is_some();
    Ok(Inspection {
        version: banner_version(strings),
        subnet_routing: has("IB_SUBNET_AWARE_ROUTING"),
        switchless_patch: has("SWITCHLESS_RING_ONLY") || has("SKIP_TREE_CONNECT"),
        gpu_code: match fatbin {
            Some(section) => gpu_code(&file, section.sh_offset, section.sh_size)?,
            None => Vec::new(),
        },
    })
}

fn invalid(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

fn banner_version(strings: &[u8]) -> Option<Version> {
    const BANNER: &[u8] = b"NCCL version ";
    memmem::find_iter(strings, BANNER).find_map(|at| {
        let mut words = strings[at + BANNER.len()..].split(|byte| !byte.is_ascii_digit());
        let mut number = || str::from_utf8(words.next()?).ok()?.parse().ok();
        Some(Version::new(number()?, number()?, number()?))
    })
}

/// Walks a section of fat binaries, each a header and then one entry for each architecture.
fn gpu_code(file: &File, start: u64, size: u64) -> io::Result<Vec<GpuCode>> {
    const MAGIC: u64 = 0xBA55_ED50;
    const SPECIFIC: u64 = 1 << 20;
    const FAMILY: u64 = 1 << 21;
    let field = |bytes: &[u8]| {
        bytes
            .iter()
            .rev()
            .fold(0, |n, &byte| n << 8 | u64::from(byte))
    };
    let malformed = || invalid("its GPU code is malformed");
    let end = start.checked_add(size).ok_or_else(malformed)?;
    if end > file.metadata()?.len() {
        return Err(malformed());
    }
    let mut found = BTreeSet::new();
    let (mut at, mut binary_end) = (start, start);
    let mut header = [0; 48];
    while end.saturating_sub(at) >= header.len() as u64 {
        file.read_exact_at(&mut header, at)?;
        let payload = field(&header[8..16]);
        let step = if at < binary_end {
            let sm = field(&header[28..32]) as u32;
            let flags = field(&header[40..48]);
            found.extend(match field(&header[..2]) {
                1 | 2 if flags & SPECIFIC != 0 => Some(GpuCode::Specific(sm)),
                1 | 2 if flags & FAMILY != 0 => Some(GpuCode::Family(sm)),
                1 => Some(GpuCode::Ptx(sm)),
                2 => Some(GpuCode::Sass(sm)),
                _ => None,
            });
            field(&header[4..8]).saturating_add(payload)
        } else if field(&header[..4]) == MAGIC {
            let header_size = field(&header[6..8]);
            binary_end = (at + header_size).saturating_add(payload);
            header_size
        } else {
            // Padding between fat binaries.
            8
        };
        at = at
            .checked_add(step)
            .filter(|_| step > 0)
            .ok_or_else(malformed)?;
    }
    Ok(found.into_iter().collect())
}
