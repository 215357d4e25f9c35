//! The calls to the system's dynamic loader.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix;

/// Loads a library for good: NCCL's threads and exit handlers outlive any owner we could give it.
pub(crate) fn open(file: &Path) -> Result<&'static Library, String> {
    // SAFETY: this runs the library's initialisers. It is the NCCL that the user installed or
    // named, and is trusted as one linked at build time would be.
    match unsafe { unix::Library::open(Some(file.as_os_str()), unix::RTLD_NOW | unix::RTLD_LOCAL) }
    {
        Ok(library) => Ok(Box::leak(Box::new(library.into()))),
        Err(error) => Err(error.source().unwrap_or(&error).to_string()),
    }
}

pub(crate) fn address(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: any symbol's address is a valid raw pointer, and it is not dereferenced here.
    unsafe { library.get(name) }.ok().map(|symbol| *symbol)
}

/// The file that provides `library`'s NCCL functions, with links resolved.
pub(crate) fn file_of(library: &Library) -> Result<PathBuf, String> {
    let function =
        address(library, "ncclGetVersion").ok_or("it has no ncclGetVersion, so it is not NCCL")?;
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `info` is writable, and dladdr accepts any address.
    if unsafe { libc::dladdr(function, info.as_mut_ptr()) } == 0 {
        return Err("the loader cannot name its file".into());
    }
    // SAFETY: dladdr succeeded, so it filled `info`.
    let info = unsafe { info.assume_init() };
    // SAFETY: the loader keeps this C string for as long as the library is loaded.
    let name = unsafe { CStr::from_ptr(info.dli_fname) };
    let file = Path::new(OsStr::from_bytes(name.to_bytes()));
    Ok(file.canonicalize().unwrap_or_else(|_| file.to_owned()))
}
