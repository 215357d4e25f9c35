//! mpirun's name service through Open MPI's own library, whose handles are addresses of symbols.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use libloading::os::unix::Library;

use super::{Names, symbol};

const MPI_SUCCESS: c_int = 0;
const MPI_MAX_PORT_NAME: usize = 1024;

type Handle = *mut c_void;
type Init = unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int;
type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
type SetHandler = unsafe extern "C" fn(Handle, Handle) -> c_int;
type Publish = unsafe extern "C" fn(*const c_char, Handle, *const c_char) -> c_int;
type Lookup = unsafe extern "C" fn(*const c_char, Handle, *mut c_char) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;

/// MPI, initialised by us on this thread.
pub(super) struct Mpi {
    publish: Publish,
    lookup: Lookup,
    finalize: Finalize,
    no_info: Handle,
}

impl Mpi {
    pub fn connect(library: &'static Library) -> Result<Mpi, String> {
        // SAFETY: the types are those in Open MPI's mpi.h.
        let (initialized, init, set_handler, publish, lookup, finalize) = unsafe {
            (
                symbol::<Query>(library, "MPI_Initialized")?,
                symbol::<Init>(library, "MPI_Init")?,
                symbol::<SetHandler>(library, "MPI_Comm_set_errhandler")?,
                symbol(library, "MPI_Publish_name")?,
                symbol(library, "MPI_Lookup_name")?,
                symbol(library, "MPI_Finalize")?,
            )
        };
        // SAFETY: the symbol's address is only handed back to the library.
        let handle = |name| unsafe { symbol::<Handle>(library, name) };
        let communicators = [
            handle("ompi_mpi_comm_world")?,
            handle("ompi_mpi_comm_self")?,
        ];
        let (errors_return, no_info) = (
            handle("ompi_mpi_errors_return")?,
            handle("ompi_mpi_info_null")?,
        );

        let mut in_use = 0;
        // SAFETY: the flag is writable, and this call is allowed at any time on any thread.
        unsafe { initialized(&mut in_use) };
        if in_use != 0 {
            return Err("the program uses MPI itself, perhaps from one thread only".to_owned());
        }
        // SAFETY: MPI has never been initialised, and takes null for both arguments.
        let status = unsafe { init(ptr::null_mut(), ptr::null_mut()) };
        if status != MPI_SUCCESS {
            return Err(format!("MPI_Init returned {status}"));
        }
        for communicator in communicators {
            // SAFETY: MPI is initialised, and both handles are its predefined ones.
            unsafe { set_handler(communicator, errors_return) };
        }
        Ok(Mpi {
            publish,
            lookup,
            finalize,
            no_info,
        })
    }
}

impl Names for Mpi {
    fn publish(&self, name: &CStr, value: &CStr) -> Result<(), String> {
        // SAFETY: MPI is initialised on this thread, and both strings end in a null.
        match unsafe { (self.publish)(name.as_ptr(), self.no_info, value.as_ptr()) } {
            MPI_SUCCESS => Ok(()),
            status => Err(format!("MPI_Publish_name returned {status}")),
        }
    }

    fn look_up(&self, name: &CStr) -> Option<String> {
        let mut value = [0u8; MPI_MAX_PORT_NAME + 1];
        // SAFETY: MPI is initialised on this thread, and writes at most `MPI_MAX_PORT_NAME` bytes.
        let status =
            unsafe { (self.lookup)(name.as_ptr(), self.no_info, value.as_mut_ptr().cast()) };
        let text = CStr::from_bytes_until_nul(&value).ok()?.to_string_lossy();
        (status == MPI_SUCCESS).then(|| text.into_owned())
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // SAFETY: it balances the `MPI_Init` that made `self`, on the same thread.
        unsafe { (self.finalize)() };
    }
}
