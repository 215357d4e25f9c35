//! The C boundary: status codes, pointer arguments and handle tables.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::num::NonZeroI32;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

/// A CUDA or NCCL status other than success.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(NonZeroI32);

impl Code {
    pub const fn new(code: i32) -> Self {
        Self(NonZeroI32::new(code).expect("zero is success"))
    }

    pub fn raw(status: Status) -> i32 {
        status.err().map_or(0, |code| code.0.get())
    }
}

/// Rust guarantees this the ABI of a C `int` that is zero for success.
pub type Status = Result<(), Code>;

/// A pointer through which the caller wants a result.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

// SAFETY: the calls that finish on another thread require that their outputs outlive that work.
unsafe impl<T: Send> Send for Out<T> {}

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn set_if_wanted(&self, value: T) {
        if !self.is_null() {
            // SAFETY: only the C caller makes an `Out`, and it passes null or room for a `T`.
            unsafe { self.0.write_volatile(value) }
        }
    }

    /// Stores the value, or fails with `null`.
    pub fn set_or(&self, value: T, null: Code) -> Status {
        self.set_if_wanted(value);
        if self.is_null() { Err(null) } else { Ok(()) }
    }

    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    /// The given element of an output array.
    pub fn at(&self, index: usize) -> Self {
        Self(self.0.wrapping_add(index))
    }
}

/// A pointer to the caller's input.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub const NULL: Self = Self(std::ptr::null());

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn address(&self) -> usize {
        self.0 as usize
    }

    pub fn get(&self) -> Option<T> {
        // SAFETY: only the C caller makes an `In`, and it passes null or a readable `T`.
        (!self.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// The caller's array, whose length is another argument of the same call. Empty if null.
    pub fn array(&self, len: usize) -> Vec<T> {
        let len = if self.is_null() { 0 } else { len };
        (0..len)
            .filter_map(|i| Self(self.0.wrapping_add(i)).get())
            .collect()
    }

    pub fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn text(&self) -> Option<String> {
        // SAFETY: the C caller passes null or a NUL-terminated string.
        let text = (!self.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })?;
        Some(text.to_string_lossy().into_owned())
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn wait<'a, T>(changed: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
    changed.wait(guard).unwrap_or_else(PoisonError::into_inner)
}

pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::thread::JoinHandle<()> {
    fn start(name: &str, body: Box<dyn FnOnce() + Send>) -> std::thread::JoinHandle<()> {
        let builder = std::thread::Builder::new().name(format!("testkit-{name}"));
        builder
            .spawn(body)
            .expect("the stand-in could not start a thread")
    }
    start(name, Box::new(body))
}

/// A value that looks like a pointer and is never given out twice, so a stale handle is always seen.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x7e57_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The live objects of one kind, by handle.
pub struct Table<T>(Mutex<BTreeMap<usize, Arc<T>>>);

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&self, handle: usize, value: Arc<T>) {
        lock(&self.0).insert(handle, value);
    }

    pub fn add(&self, value: T) -> usize {
        let handle = new_handle();
        self.insert(handle, Arc::new(value));
        handle
    }

    pub fn get(&self, handle: usize) -> Option<Arc<T>> {
        lock(&self.0).get(&handle).cloned()
    }

    pub fn remove(&self, handle: usize) -> Option<Arc<T>> {
        lock(&self.0).remove(&handle)
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.0).values().cloned().collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.0).len()
    }
}

impl<T> From<Out<T>> for In<T> {
    /// For an argument that is both read and written.
    fn from(out: Out<T>) -> Self {
        Self(out.0)
    }
}
