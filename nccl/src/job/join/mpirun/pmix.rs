//! mpirun's name service through PMIx. These layouts are the same from PMIx 2 to 6.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use libloading::os::unix::Library;

use super::{Names, symbol};

const PMIX_SUCCESS: c_int = 0;
const PMIX_STRING: u16 = 3;

type Key = [u8; 512];

#[repr(C)]
struct Proc {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`, with its union as a string and room for any other member.
#[repr(C)]
struct Value {
    kind: u16,
    string: *mut c_char,
    rest: [usize; 8],
}

#[repr(C)]
struct Info {
    key: Key,
    flags: u32,
    value: Value,
}

#[repr(C)]
struct Published {
    publisher: Proc,
    key: Key,
    value: Value,
}

const NOBODY: Proc = Proc {
    namespace: [0; 256],
    rank: 0,
};

type Init = unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int;
type WithInfo = unsafe extern "C" fn(*const Info, usize) -> c_int;
type Lookup = unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> c_int;

/// One count of PMIx's initialisation.
pub(super) struct Pmix {
    publish: WithInfo,
    lookup: Lookup,
    finalize: WithInfo,
}

impl Pmix {
    pub fn connect(library: &'static Library) -> Result<Pmix, String> {
        // SAFETY: the types are those in pmix.h.
        let (init, publish, lookup, finalize) = unsafe {
            (
                symbol::<Init>(library, "PMIx_Init")?,
                symbol(library, "PMIx_Publish")?,
                symbol(library, "PMIx_Lookup")?,
                symbol(library, "PMIx_Finalize")?,
            )
        };
        let mut me = NOBODY;
        // SAFETY: `me` is writable, and the list of directives is empty.
        match unsafe { init(&mut me, ptr::null_mut(), 0) } {
            PMIX_SUCCESS => Ok(Pmix {
                publish,
                lookup,
                finalize,
            }),
            status => Err(format!("PMIx_Init returned {status}")),
        }
    }
}

impl Names for Pmix {
    fn publish(&self, name: &CStr, value: &CStr) -> Result<(), String> {
        let info = Info {
            key: key(name),
            flags: 0,
            value: Value {
                kind: PMIX_STRING,
                string: value.as_ptr().cast_mut(),
                rest: [0; 8],
            },
        };
        // SAFETY: PMIx is initialised; it reads one `Info` and copies the string before it returns.
        match unsafe { (self.publish)(&info, 1) } {
            PMIX_SUCCESS => Ok(()),
            status => Err(format!("PMIx_Publish returned {status}")),
        }
    }

    fn look_up(&self, name: &CStr) -> Option<String> {
        let mut data = Published {
            publisher: NOBODY,
            key: key(name),
            value: Value {
                kind: 0,
                string: ptr::null_mut(),
                rest: [0; 8],
            },
        };
        // SAFETY: PMIx is initialised, and fills one `Published`; the list of directives is empty.
        let status = unsafe { (self.lookup)(&mut data, 1, ptr::null(), 0) };
        let Value { kind, string, .. } = data.value;
        if status != PMIX_SUCCESS || kind != PMIX_STRING || string.is_null() {
            return None;
        }
        // SAFETY: a value of this kind holds a C string.
        let text = unsafe { CStr::from_ptr(string) }
            .to_string_lossy()
            .into_owned();
        // SAFETY: PMIx allocated the string with `malloc` for us, and nothing refers to it now.
        unsafe { libc::free(string.cast()) };
        Some(text)
    }
}

impl Drop for Pmix {
    /// mpirun counts a rank that exits without this as crashed.
    fn drop(&mut self) {
        // SAFETY: it balances the `PMIx_Init` that made `self`; the list of directives is empty.
        unsafe { (self.finalize)(ptr::null(), 0) };
    }
}

fn key(name: &CStr) -> Key {
    let mut key = [0; 512];
    key[..511]
        .iter_mut()
        .zip(name.to_bytes())
        .for_each(|(to, from)| *to = *from);
    key
}
