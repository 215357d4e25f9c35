use std::ffi::c_int;
use std::fmt;
use std::path::{Path, PathBuf};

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
        search::locate(explicit)
    }

    fn open(file: PathBuf) -> Result<Self, LoadError> {
        let unusable = |reason| LoadError::Unusable {
            path: file.clone(),
            reason,
        };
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
