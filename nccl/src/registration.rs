//! Buffers that NCCL may use without copying, and symmetric windows.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, Weak};

use nccl_sys::{NCCL_WIN_COLL_SYMMETRIC, ncclResult_t, ncclWindow_t};

use crate::cuda::{self, Backoff};
use crate::error::warn;
use crate::memory::Allocation;
use crate::op::{Call, Form, Signature};
use crate::peers::digest;
use crate::sync::lock;
use crate::{Buffer, Communicator, Element, Error, Operation, Result, comm};

/// While it lives, NCCL may move a buffer's data without staging it. It shares ownership of the
/// memory. Dropping it is local, and waits for the communicator's queued operations.
#[derive(Debug)]
#[must_use = "dropping it ends the registration"]
#[doc(alias = "ncclCommDeregister")]
pub struct Registration {
    _registered: Arc<Registered>,
}

/// A buffer that every rank has registered alike, which allows NCCL's symmetric kernels and
/// [`Op::put`](crate::Op::put). It shares ownership of the memory. Dropping it is local, and waits
/// for the communicator's queued operations.
#[derive(Debug)]
#[must_use = "dropping it ends the registration"]
#[doc(alias = "ncclCommWindowDeregister")]
pub struct Window(Arc<Registered>);

impl Communicator {
    /// Registers `buffer`. Local, though it pays only when all ranks of an operation do so.
    ///
    /// # Errors
    /// A peer writes registered memory using its own count, so the communicator must
    /// [compare](crate::Builder::compare_calls) or [trust](crate::Builder::trust_calls) calls.
    #[doc(alias = "ncclCommRegister")]
    pub fn register<T: Element>(&self, buffer: &Buffer<T>) -> Result<Registration> {
        let (shared, memory) = (self.shared(), self.registrable("register", buffer)?);
        let mut handle = null_mut();
        shared.call("register", |functions, comm| {
            // SAFETY: the memory outlives the registration, and `handle` is writable.
            unsafe {
                (functions.ncclCommRegister)(
                    comm,
                    memory.address as *mut _,
                    memory.bytes,
                    &mut handle,
                )
            }
        })?;
        Ok(Registration {
            _registered: self.enrol(memory, handle, None),
        })
    }

    /// Makes `buffer` this rank's part of a symmetric window. Collective, with equal sizes. An
    /// operation on a window must use the same offset on every rank.
    ///
    /// # Errors
    /// As [`register`](Self::register), and if the sizes differ.
    #[doc(alias = "ncclCommWindowRegister")]
    pub fn window<T: Element>(&self, buffer: &Buffer<T>) -> Result<Window> {
        let (shared, memory) = (self.shared(), self.registrable("window", buffer)?);
        let mut window: ncclWindow_t = null_mut();
        let number = shared.together(
            Signature::plain(Operation::Window, memory.bytes as u64),
            |number| {
                let (functions, address) =
                    (shared.handle.library.functions(), memory.address as *mut _);
                // SAFETY: the memory outlives the registration, and `window` outlives the call's work.
                let status = unsafe {
                    (functions.ncclCommWindowRegister)(
                        shared.handle.raw,
                        address,
                        memory.bytes,
                        &mut window,
                        NCCL_WIN_COLL_SYMMETRIC,
                    )
                };
                shared.settle("window", status).map(|()| number)
            },
        )?;
        Ok(Window(self.enrol(memory, window.cast(), Some(number))))
    }

    fn registrable<'a, T: Element>(
        &self,
        operation: &'static str,
        buffer: &'a Buffer<T>,
    ) -> Result<&'a Arc<Allocation>> {
        let shared = self.shared();
        shared.on_device(operation, "the buffer", buffer.stream().context())?;
        if buffer.is_empty() {
            return Err(shared.invalid(operation, "the buffer is empty"));
        }
        if shared.size > 1 && !shared.policy.compare && !shared.policy.trusted {
            let reason = "peers write registered memory with their own counts, so build the \
                          communicator with compare_calls(true), or with trust_calls";
            return Err(shared.invalid(operation, reason));
        }
        Ok(&buffer.allocation)
    }

    fn enrol(
        &self,
        memory: &Arc<Allocation>,
        handle: *mut c_void,
        window: Option<u64>,
    ) -> Arc<Registered> {
        let registered = Arc::new(Registered {
            memory: memory.clone(),
            handle,
            is_window: window.is_some(),
            comm: self.clone(),
        });
        let (address, bytes) = (memory.address, memory.bytes as u64);
        lock(&self.shared().registry.0).push(Entry {
            registered: Arc::downgrade(&registered),
            address,
            bytes,
            window,
        });
        registered
    }
}

impl Window {
    /// The target of a put of `bytes` at `offset`.
    pub(crate) fn target(&self, offset: usize, bytes: usize) -> Result<Form> {
        let Registered {
            memory,
            handle,
            comm,
            ..
        } = &*self.0;
        if offset.saturating_add(bytes) > memory.bytes {
            let reason = format!(
                "{bytes} bytes at {offset} are not inside the window's {}",
                memory.bytes
            );
            return Err(Error::invalid("put", reason));
        }
        Ok(Form::Into {
            window: handle.cast(),
            offset,
            owner: comm.shared().handle.raw,
        })
    }
}

#[derive(Debug)]
pub(crate) struct Registered {
    memory: Arc<Allocation>,
    /// Null where NCCL has no use for the registration.
    handle: *mut c_void,
    is_window: bool,
    comm: Communicator,
}

// SAFETY: `handle` is only ever passed to NCCL, under the communicator's lock.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    /// Returns false if operations that may use the memory did not finish in time.
    fn deregister(&self) -> bool {
        let (shared, backoff) = (self.comm.shared(), Backoff::new());
        // The lock comes first, so that no further launch can rely on the registration.
        let calls = shared.enter();
        let begun = shared.progress.begun();
        // An open batch cannot finish meanwhile, and aborting deregisters everything anyway.
        let must_keep = || shared.batches.any_open() || shared.failure.get().is_some();
        while !shared.progress.finished(begun) && !must_keep() {
            if backoff.waited() > comm::drop_limit() {
                return false;
            }
            backoff.pause();
        }
        if must_keep() {
            shared.keep_until_closed(self.memory.clone());
            return true;
        }
        lock(&shared.registry.0).retain(|entry| !std::ptr::eq(entry.registered.as_ptr(), self));
        let (functions, comm) = (shared.handle.library.functions(), shared.handle.raw);
        let status = match (
            self.handle.is_null() || cuda::bind(&shared.context).is_err(),
            self.is_window,
        ) {
            (true, _) => ncclResult_t::ncclSuccess,
            // SAFETY: the communicator is healthy and locked, and no launch uses the window.
            (_, true) => unsafe { (functions.ncclCommWindowDeregister)(comm, self.handle.cast()) },
            // SAFETY: as above, for the registration.
            (_, false) => unsafe { (functions.ncclCommDeregister)(comm, self.handle) },
        };
        if shared.settle("deregister", status).is_err() {
            shared.keep_until_closed(self.memory.clone());
        }
        drop(calls);
        true
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        if !self.deregister() {
            std::mem::forget(self.memory.clone());
            warn(format_args!(
                "leaked a registered buffer of {} bytes: it is still in use at the deadline",
                self.memory.bytes
            ));
        }
    }
}

/// The live registrations of one communicator.
#[derive(Debug, Default)]
pub(crate) struct Registry(Mutex<Vec<Entry>>);

#[derive(Debug)]
struct Entry {
    registered: Weak<Registered>,
    address: u64,
    bytes: u64,
    /// A window's number, which is the same on every rank.
    window: Option<u64>,
}

impl Registry {
    /// Adds the registrations that `kept` lacks.
    pub(crate) fn share(&self, kept: &mut Vec<Arc<Registered>>) {
        for entry in &*lock(&self.0) {
            if !kept
                .iter()
                .any(|known| Arc::as_ptr(known) == entry.registered.as_ptr())
            {
                kept.extend(entry.registered.upgrade());
            }
        }
    }

    /// A digest of the windows and offsets that `call` uses. Symmetric kernels assume that the peers
    /// use the same, and run only where a rank's input and output are both in windows.
    pub(crate) fn places(&self, call: &Call<'_>) -> u64 {
        let entries = lock(&self.0);
        let place = |address: u64| {
            let inside =
                |entry: &&Entry| (entry.address..entry.address + entry.bytes).contains(&address);
            entries
                .iter()
                .filter(inside)
                .find_map(|entry| Some((entry.window?, address - entry.address)))
        };
        let places: Option<Vec<_>> = call
            .regions()
            .map(|region| place(region.address()?))
            .collect();
        let rooted_apart = call.operation.is_rooted() && !matches!(call.form, Form::InPlace);
        match places {
            Some(places) if !places.is_empty() && !rooted_apart => digest(places),
            _ => 0,
        }
    }
}
