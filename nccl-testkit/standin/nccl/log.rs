//! `NCCL_DEBUG` output in NCCL's line format, and the last error.

use std::cell::Cell;
use std::ffi::c_char;
use std::fs::File;
use std::io::Write;
use std::panic::Location;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, Once, OnceLock};

use crate::cuda::context::Context;
use crate::ffi::{Code, lock};
use crate::settings::{settings, var};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Level {
    None,
    Version,
    Warn,
    Info,
}

struct Sink {
    level: Level,
    file: Option<File>,
}

static SINK: Mutex<Option<Sink>> = Mutex::new(None);
/// One buffer for the process, as in NCCL. Its last byte stays NUL.
static LAST_ERROR: [AtomicU8; 1024] = [const { AtomicU8::new(0) }; 1024];

thread_local! {
    static DEVICE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Sets the device that this thread's lines name when it has no context.
pub fn speak_for(device: usize) {
    DEVICE.set(Some(device));
}

pub fn hostname() -> &'static str {
    static NAME: OnceLock<String> = OnceLock::new();
    NAME.get_or_init(|| {
        let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        name.trim().split('.').next().unwrap_or_default().to_owned()
    })
}

impl Sink {
    fn open() -> Self {
        let level = match var("NCCL_DEBUG")
            .unwrap_or_default()
            .to_ascii_uppercase()
            .as_str()
        {
            "VERSION" => Level::Version,
            "WARN" => Level::Warn,
            "INFO" | "ABORT" | "TRACE" => Level::Info,
            _ => Level::None,
        };
        let file = var("NCCL_DEBUG_FILE")
            .filter(|_| level > Level::Version)
            .and_then(|pattern| {
                let pid = std::process::id().to_string();
                let parts = pattern
                    .split("%%")
                    .map(|part| part.replace("%h", hostname()).replace("%p", &pid));
                File::create(parts.collect::<Vec<_>>().join("%")).ok()
            });
        Self { level, file }
    }
}

fn level() -> Level {
    lock(&SINK).get_or_insert_with(Sink::open).level
}

fn write(line: &str) {
    let line = format!("{line}\n");
    let _ = match &mut lock(&SINK).get_or_insert_with(Sink::open).file {
        Some(file) => file.write_all(line.as_bytes()),
        None => std::io::stdout().write_all(line.as_bytes()),
    };
}

fn prefix() -> String {
    let task = std::fs::read_link("/proc/thread-self").unwrap_or_default();
    let thread = task
        .file_name()
        .map_or("0".into(), |id| id.to_string_lossy());
    let device = Context::current()
        .map(|context| context.device)
        .ok()
        .or(DEVICE.get());
    format!(
        "{}:{}:{thread} [{}]",
        hostname(),
        std::process::id(),
        device.unwrap_or(0)
    )
}

pub fn info(message: &str) {
    if level() >= Level::Info {
        write(&format!("{} NCCL INFO {message}", prefix()));
    }
}

/// Logs a warning, keeps it as the last error, and returns `code`.
#[track_caller]
pub fn warn(code: Code, message: &str) -> Code {
    let bytes = message.bytes().take(LAST_ERROR.len() - 1).chain([0]);
    LAST_ERROR
        .iter()
        .zip(bytes)
        .for_each(|(slot, byte)| slot.store(byte, Relaxed));
    if level() >= Level::Warn {
        let caller = Location::caller();
        let file = caller.file().rsplit('/').next().unwrap_or_default();
        write(&format!(
            "\n{} {file}:{} NCCL WARN {message}",
            prefix(),
            caller.line()
        ));
    }
    code
}

pub fn show_version(rank: usize) {
    static SHOWN: Once = Once::new();
    let line = format!(
        "NCCL version {}+cuda13.0",
        super::version_text(settings().version)
    );
    match level() {
        Level::Info => SHOWN.call_once(|| {
            info(&line);
            info("This library is the nccl-testkit stand-in: no GPU is used and no timing is real");
        }),
        Level::Version | Level::Warn if rank == 0 => SHOWN.call_once(|| write(&line)),
        _ => {}
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    LAST_ERROR.as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ncclResetDebugInit() {
    *lock(&SINK) = None;
}
