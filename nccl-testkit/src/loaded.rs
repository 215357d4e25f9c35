//! The stand-in inside this process.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_NOW};

use crate::files;

type HostFunction = extern "C" fn(usize);

struct Loaded {
    path: PathBuf,
    counts: extern "C" fn(&mut [usize; 7]),
    launch: extern "C" fn(usize, HostFunction, usize) -> i32,
}

fn resident(name: &str) -> Option<Library> {
    // SAFETY: with RTLD_NOLOAD nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()
}

fn load() -> io::Result<Loaded> {
    let library = match resident("libcuda.so").or_else(|| resident("libcuda.so.1")) {
        Some(library) => library,
        None => {
            let folder = files::unpack(&files::default_parent())?;
            // SAFETY: the file is the embedded library, whose loading has no side effects.
            let opened = unsafe { Library::open(Some(folder.join(files::NCCL)), RTLD_NOW) };
            opened.map_err(|error| files::explain(&folder, format!("{error:?}")))?
        }
    };
    let too_late = |_| {
        io::Error::other(
            "the real CUDA driver is loaded already: call nccl_testkit::install() before any use of cudarc",
        )
    };
    // SAFETY: this is the function's type in the stand-in, which is never unloaded.
    let counts: extern "C" fn(&mut [usize; 7]) =
        *unsafe { library.get("ncclTestkitCounts") }.map_err(too_late)?;
    // SAFETY: likewise; the stand-in looks a stream's handle up, so any value is safe.
    let launch = *unsafe { library.get("cuLaunchHostFunc") }.map_err(too_late)?;
    // SAFETY: `Dl_info` is all pointers, for which zero is valid.
    let mut found: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: `found` is writable, and `dladdr` does not read through the address.
    if unsafe { libc::dladdr(counts as *const libc::c_void, &mut found) } == 0 {
        return Err(io::Error::other(
            "the loader does not know the stand-in's file",
        ));
    }
    // SAFETY: on success the name is a C string that lives as long as the library.
    let file = unsafe { std::ffi::CStr::from_ptr(found.dli_fname) };
    let file: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(file.to_bytes());
    Ok(Loaded {
        path: Path::new(file).with_file_name(files::NCCL),
        counts,
        launch,
    })
}

fn loaded() -> io::Result<&'static Loaded> {
    static LOADED: OnceLock<Result<Loaded, String>> = OnceLock::new();
    let loaded = LOADED.get_or_init(|| load().map_err(|error| error.to_string()));
    loaded
        .as_ref()
        .map_err(|message| io::Error::other(message.clone()))
}

/// Makes cudarc in this process use the stand-in, and returns the path to load as libnccl.
///
/// Call it before any use of cudarc; later calls return the same path. It sets no variable, so the
/// path must be given to the NCCL loader explicitly.
///
/// Tests that run side by side then share the devices, as they would share GPUs: synchronising a
/// context waits for all of them, and a bad access fails all of them. [`Ranks`](crate::Ranks) gives
/// a test processes of its own.
///
/// # Errors
/// If the real driver is loaded already, or as for [`env()`](crate::env()).
pub fn install() -> io::Result<&'static Path> {
    Ok(&loaded()?.path)
}

/// What is alive in the stand-in, across this whole process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Device, managed and pinned allocations. An asynchronous free counts once its stream has done it.
    pub allocations: usize,
    /// Their total size.
    pub bytes: usize,
    /// Streams other than the default ones.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs and instantiated graphs.
    pub graphs: usize,
    /// Communicators not yet destroyed or aborted.
    pub communicators: usize,
    /// Bad accesses and uses of freed communicators so far. Each was also reported on stderr.
    pub misuses: usize,
}

/// Counts live objects, for leak tests.
///
/// # Errors
/// As for [`install`], which it calls.
pub fn counts() -> io::Result<Counts> {
    let mut counts = [0; 7];
    (loaded()?.counts)(&mut counts);
    let [
        allocations,
        bytes,
        streams,
        events,
        graphs,
        communicators,
        misuses,
    ] = counts;
    Ok(Counts {
        allocations,
        bytes,
        streams,
        events,
        graphs,
        communicators,
        misuses,
    })
}

fn launch(stream: usize, function: HostFunction, data: usize) -> io::Result<()> {
    match (loaded()?.launch)(stream, function, data) {
        0 => Ok(()),
        code => Err(io::Error::other(format!(
            "the stream refused the work with CUDA error {code}"
        ))),
    }
}

/// Queues work that takes `duration`, like a long kernel. `stream` is cudarc's `cu_stream()`.
///
/// # Errors
/// If the stream is not a live one of the stand-in, or its context has failed.
pub fn delay<S>(stream: *mut S, duration: Duration) -> io::Result<()> {
    extern "C" fn sleep(microseconds: usize) {
        std::thread::sleep(Duration::from_micros(microseconds as u64));
    }
    launch(
        stream.addr(),
        sleep,
        duration.as_micros().try_into().unwrap_or(usize::MAX),
    )
}

static HELD: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
static RELEASED: Condvar = Condvar::new();

/// Keeps a stream busy until dropped. Made by [`hold`].
#[derive(Debug)]
#[must_use = "dropping it lets the stream go on"]
pub struct Hold(usize);

impl Drop for Hold {
    fn drop(&mut self) {
        HELD.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&self.0);
        RELEASED.notify_all();
    }
}

/// Queues work that lasts until the result is dropped: [`delay`] without a race against the clock.
///
/// # Errors
/// As for [`delay`].
pub fn hold<S>(stream: *mut S) -> io::Result<Hold> {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn wait(id: usize) {
        let held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
        drop(RELEASED.wait_while(held, |held| held.contains(&id)));
    }
    let hold = Hold(NEXT.fetch_add(1, Ordering::Relaxed));
    HELD.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(hold.0);
    launch(stream.addr(), wait, hold.0).map(|()| hold)
}
