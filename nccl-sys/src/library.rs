use std::env::consts::ARCH;
use std::ffi::c_int;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use elf::ElfStream;
use elf::abi::{EM_AARCH64, EM_X86_64};
use elf::endian::AnyEndian;

use crate::{Functions, LoadError, RING, Version, dynamic, inspect, ncclResult_t, search};

/// A loaded libnccl. It stays in the process for good, so its function pointers never dangle.
#[derive(Clone)]
pub struct Library {
    handle: &'static libloading::Library,
    path: PathBuf,
    version: Version,
    functions: Functions,
}

impl Library {
    /// Loads the first library in the [search order](crate#search-order). Needs no GPU or driver.
    ///
    /// # Errors
    ///
    /// Lists the places searched when there is no library. If the first one found is unusable,
    /// that is the error: later places are not tried.
    pub fn load() -> Result<Self, LoadError> {
        Self::open(Self::locate(None)?)
    }

    /// Loads the library at `path`: a file, or a folder laid out like `NCCL_HOME`.
    ///
    /// # Errors
    ///
    /// Fails if that library is absent or unusable. No other is tried.
    pub fn load_from(path: &Path) -> Result<Self, LoadError> {
        Self::open(Self::locate(Some(path))?)
    }

    /// The file that [`load_from`](Self::load_from) or, given `None`, [`load`](Self::load) would
    /// choose. No NCCL function is called, but a library on the loader's path gets mapped.
    ///
    /// # Errors
    ///
    /// Fails if there is no such file.
    pub fn locate(explicit: Option<&Path>) -> Result<PathBuf, LoadError> {
        search::Environment::current().locate(explicit)
    }

    fn open(file: PathBuf) -> Result<Self, LoadError> {
        let unusable = |reason| LoadError::Unusable {
            path: file.clone(),
            reason,
        };
        // The loader would crash the process on a file that is cut short.
        ensure_loadable(&file).map_err(|error| unusable(error.to_string()))?;
        let handle = dynamic::open(&file).map_err(unusable)?;
        let path = dynamic::file_of(handle).map_err(unusable)?;
        let version = version_of(handle).ok_or_else(|| unusable("ncclGetVersion failed".into()))?;
        if version < Version::MINIMUM {
            return Err(LoadError::TooOld { path, version });
        }
        // SAFETY: it answered ncclGetVersion as a supported NCCL, and `handle` is never closed.
        let functions = unsafe { Functions::resolve(handle) }
            .map_err(|name| unusable(format!("it says it is NCCL {version}, yet lacks {name}")))?;
        let library = Self {
            handle,
            path,
            version,
            functions,
        };
        if RING && !library.is_stand_in() {
            let found = inspect(&library.path).map_err(|error| unusable(error.to_string()))?;
            if !found.has_subnet_routing() {
                return Err(LoadError::NoSubnetRouting {
                    path: library.path,
                    version,
                });
            }
        }
        Ok(library)
    }

    /// The file really loaded, with links resolved.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The version that the library itself reports.
    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether this is `nccl-testkit`'s stand-in, whose timings mean nothing.
    pub fn is_stand_in(&self) -> bool {
        dynamic::address(self.handle, "ncclTestkitStandIn").is_some()
    }

    /// The library's functions.
    #[inline]
    pub fn functions(&self) -> &Functions {
        &self.functions
    }

    /// The functions of the header that was bound at build time. `None` if this library is of
    /// another version than that header.
    #[cfg(feature = "bindgen")]
    pub fn header_functions(&self) -> Option<crate::header::Functions> {
        if self.version.code() != crate::header::NCCL_VERSION_CODE {
            return None;
        }
        // SAFETY: this is a loaded NCCL, and `handle` is never closed.
        unsafe { crate::header::Functions::resolve(self.handle) }.ok()
    }
}

fn ensure_loadable(file: &Path) -> io::Result<()> {
    let file = File::open(file)?;
    let length = file.metadata()?.len();
    let damaged = |detail: &dyn fmt::Display| {
        io::Error::other(format!(
            "it is cut short or is not a shared library ({detail})"
        ))
    };
    let elf = ElfStream::<AnyEndian, _>::open_stream(&file).map_err(|error| damaged(&error))?;
    if elf
        .segments()
        .iter()
        .any(|part| part.p_offset.saturating_add(part.p_filesz) > length)
    {
        return Err(damaged(&format_args!("it ends after {length} bytes")));
    }
    let native = if cfg!(target_arch = "aarch64") {
        EM_AARCH64
    } else {
        EM_X86_64
    };
    // The loader's own words for this are "No such file or directory".
    if elf.ehdr.e_machine != native && [EM_AARCH64, EM_X86_64].contains(&elf.ehdr.e_machine) {
        return Err(io::Error::other(format!(
            "it is for another processor than this {ARCH}"
        )));
    }
    Ok(())
}

fn version_of(library: &libloading::Library) -> Option<Version> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> ncclResult_t;
    // SAFETY: ncclGetVersion has had this signature in every release.
    let get_version = unsafe { library.get::<GetVersion>("ncclGetVersion") }.ok()?;
    let mut code = 0;
    // SAFETY: `code` is a writable int.
    let status = unsafe { get_version(&mut code) };
    (status == ncclResult_t::ncclSuccess).then(|| Version::from_code(code))
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Library")
            .field("path", &self.path)
            .field("version", &self.version)
            .finish_non_exhaustive()
    }
}
