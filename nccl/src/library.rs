//! The one libnccl of this process.

use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::OnceLock;

use nccl_sys::{Library, Version, ncclResult_t};

use crate::{Error, Result};

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// The NCCL that this process uses, found and loaded on first use. Local.
///
/// # Errors
/// [`Error::Load`] lists the places searched.
#[doc(alias = "ncclGetVersion")]
pub fn library() -> Result<&'static Library> {
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let loaded = Library::load()?;
    Ok(LIBRARY.get_or_init(|| loaded))
}

/// Makes this process use the NCCL at `path`. Local; call it before anything else.
///
/// # Errors
/// If that file does not load, or another NCCL is already in use.
pub fn load_library(path: impl AsRef<Path>) -> Result<&'static Library> {
    let loaded = Library::load_from(path.as_ref())?;
    let library = LIBRARY.get_or_init(|| loaded.clone());
    if library.path() == loaded.path() {
        return Ok(library);
    }
    let used = library.path().display();
    Err(Error::invalid(
        "load_library",
        format!("{used} is already in use; choose the library first"),
    ))
}

/// Turns a status into an error that carries NCCL's own words.
#[inline]
pub(crate) fn outcome(
    library: &Library,
    status: ncclResult_t,
    operation: impl Display,
    rank: Option<usize>,
) -> Result<()> {
    if status == ncclResult_t::ncclSuccess {
        return Ok(());
    }
    Err(failure(library, status, &operation, rank))
}

#[cold]
fn failure(
    library: &Library,
    status: ncclResult_t,
    operation: &dyn Display,
    rank: Option<usize>,
) -> Error {
    let text = |pointer: *const c_char| {
        // SAFETY: both functions below return static, terminated strings.
        let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
        text.unwrap_or_default().to_string_lossy().trim().to_owned()
    };
    // SAFETY: it accepts any status.
    let mut message = text(unsafe { (library.functions().ncclGetErrorString)(status) });
    // SAFETY: the communicator is documented as unused, and may be null.
    let warning = text(unsafe { (library.functions().ncclGetLastError)(null_mut()) });
    if !warning.is_empty() {
        message = format!("{message}; NCCL's latest warning: {warning}");
    }
    Error::Nccl {
        operation: operation.to_string(),
        rank,
        status,
        message,
    }
}

/// An entry point that only newer releases have.
pub(crate) fn newer<F>(
    library: &Library,
    function: Option<F>,
    feature: &'static str,
    needs: Version,
) -> Result<F> {
    let found = library.version();
    function
        .filter(|_| found >= needs)
        .ok_or(Error::Unsupported {
            feature,
            needs,
            found,
        })
}
