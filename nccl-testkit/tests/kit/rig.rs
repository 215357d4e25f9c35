//! Thin helpers over the raw calls.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use nccl_sys::*;
use nccl_testkit::{Rank, Ranks};

pub const F32: ncclDataType_t = ncclDataType_t::ncclFloat32;
pub const SUM: ncclRedOp_t = ncclRedOp_t::ncclSum;
pub const OK: ncclResult_t = ncclResult_t::ncclSuccess;

pub fn library() -> &'static Library {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    LIBRARY.get_or_init(|| Library::load_from(nccl_testkit::install().unwrap()).unwrap())
}

/// Calls an NCCL function and returns its status. A `?` after the name marks an optional function.
macro_rules! raw {
    ($name:ident? $arguments:tt) => {
        $crate::rig::raw!(@ $crate::rig::library().functions().$name.unwrap(), $arguments)
    };
    ($name:ident $arguments:tt) => {
        $crate::rig::raw!(@ $crate::rig::library().functions().$name, $arguments)
    };
    (@ $function:expr, $arguments:tt) => {{
        let function = $function;
        // SAFETY: the stand-in checks handles and device addresses; host pointers are to live locals.
        unsafe { function $arguments }
    }};
}

/// The same, for a call that must succeed.
macro_rules! ok {
    ($($call:tt)*) => {
        assert_eq!($crate::rig::raw!($($call)*), $crate::rig::OK, "{}", $crate::rig::last_error())
    };
}

pub(crate) use {ok, raw};

pub fn last_error() -> String {
    let text = raw!(ncclGetLastError(null_mut()));
    // SAFETY: NCCL returns a C string that it keeps.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

pub fn stream_on(device: usize) -> Arc<CudaStream> {
    library();
    let context = CudaContext::new(device).unwrap();
    // SAFETY: the tests order their streams themselves, or mean not to.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

pub fn at<T>(slice: &CudaSlice<T>) -> *mut c_void {
    slice.device_ptr(slice.stream()).0 as *mut c_void
}

pub fn unique_id() -> ncclUniqueId {
    let mut id = ncclUniqueId { internal: [0; 128] };
    ok!(ncclGetUniqueId(&mut id));
    id
}

pub fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(
            start.elapsed() < Duration::from_secs(100),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Long enough for something that should stay blocked to show that it does not.
pub fn pause() {
    std::thread::sleep(Duration::from_millis(150));
}

/// Runs a test in a process of its own, for settings and for state that is global.
pub fn alone(settings: &[(&str, &str)], body: impl FnOnce()) {
    let ranks = settings
        .iter()
        .fold(Ranks::new(1), |ranks, (name, value)| ranks.env(name, value));
    ranks.test(|_| body());
}

/// Passes an id from the rank that has it to the others, through the temporary directory.
pub fn share(label: &str, made: Option<ncclUniqueId>) -> ncclUniqueId {
    let folder = std::path::PathBuf::from(std::env::var_os("SCRATCH").unwrap());
    let (draft, file) = (folder.join("draft"), folder.join(label));
    if let Some(id) = made {
        std::fs::write(&draft, id.internal.map(|byte| byte.to_ne_bytes()[0])).unwrap();
        std::fs::rename(draft, &file).unwrap();
    }
    eventually(|| file.exists());
    let bytes: [u8; 128] = std::fs::read(file).unwrap().try_into().unwrap();
    ncclUniqueId {
        internal: bytes.map(|byte| std::ffi::c_char::from_ne_bytes([byte])),
    }
}

/// A job whose ranks can [`share`]. The folder lasts as long as the second value.
pub fn job(count: usize) -> (Ranks, Option<tempfile::TempDir>) {
    let scratch = nccl_testkit::rank()
        .is_none()
        .then(|| tempfile::tempdir().unwrap());
    let path = scratch
        .as_ref()
        .map(|folder| folder.path().to_owned())
        .unwrap_or_default();
    (Ranks::new(count).env("SCRATCH", path), scratch)
}

/// One rank: its communicator and a stream on its device.
#[derive(Clone)]
pub struct Member {
    pub rank: usize,
    pub handle: usize,
    pub stream: Arc<CudaStream>,
}

impl Member {
    pub fn init(rank: usize, size: usize, id: ncclUniqueId) -> Self {
        let (stream, mut comm) = (stream_on(rank), null_mut());
        ok!(ncclCommInitRank(&mut comm, size as i32, id, rank as i32));
        Self {
            rank,
            handle: comm as usize,
            stream,
        }
    }

    pub fn join(me: Rank) -> Self {
        Self::init(
            me.rank,
            me.world_size,
            share("id", (me.rank == 0).then(unique_id)),
        )
    }

    pub fn comm(&self) -> ncclComm_t {
        self.handle as ncclComm_t
    }

    pub fn on(&self) -> cudaStream_t {
        self.stream.cu_stream().cast()
    }

    pub fn put(&self, values: &[f32]) -> CudaSlice<f32> {
        self.stream.clone_htod(values).unwrap()
    }

    pub fn get(&self, buffer: &CudaSlice<f32>) -> Vec<f32> {
        self.stream.clone_dtoh(buffer).unwrap()
    }

    pub fn with(&self, comm: ncclComm_t) -> Self {
        Self {
            handle: comm as usize,
            ..self.clone()
        }
    }

    pub fn async_error(&self) -> ncclResult_t {
        let mut error = OK;
        ok!(ncclCommGetAsyncError(self.comm(), &mut error));
        error
    }

    /// The stream stays busy, and after `release` it reports success.
    pub fn assert_stuck_until(&self, release: impl FnOnce()) {
        let end = self.stream.record_event(None).unwrap();
        pause();
        assert_eq!(end.try_is_complete(), Ok(false));
        release();
        self.stream.synchronize().unwrap();
    }

    pub fn start_sum(&self, buffer: &CudaSlice<f32>) -> ncclResult_t {
        raw!(ncclAllReduce(
            at(buffer),
            at(buffer),
            buffer.len(),
            F32,
            SUM,
            self.comm(),
            self.on()
        ))
    }

    pub fn sum(&self, value: f32) -> f32 {
        let buffer = self.put(&[value]);
        assert_eq!(self.start_sum(&buffer), OK, "{}", last_error());
        self.get(&buffer)[0]
    }
}

/// Runs ranks as threads of a process of their own.
pub fn threads(size: usize, settings: &[(&str, &str)], body: impl Fn(Member) + Sync) {
    alone(settings, || {
        let (id, body) = (unique_id(), &body);
        std::thread::scope(|scope| {
            for rank in 0..size {
                scope.spawn(move || {
                    let run = std::panic::AssertUnwindSafe(|| body(Member::init(rank, size, id)));
                    // The other ranks would wait for this one until the deadline.
                    std::panic::catch_unwind(run).unwrap_or_else(|_| std::process::exit(101));
                });
            }
        });
    });
}
