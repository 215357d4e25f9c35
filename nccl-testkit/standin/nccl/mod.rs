//! NCCL's host API.
//!
//! Each rank of a communicator owns a `Port`, a mailbox that other ranks post to, directly inside a
//! process and over TCP between processes. Calls gather in the thread's group; its end connects to
//! the peers and queues one piece of work for each communicator on a stream.

mod bootstrap;
mod calls;
pub mod comm;
mod config;
mod engine;
pub mod fault;
mod group;
mod init;
mod interface;
mod launch;
mod log;
mod net;
mod numeric;
mod param;
mod port;
mod resources;
mod teardown;
mod window;

use std::ffi::c_char;

use crate::ffi::{Code, Out, Status};
use crate::settings::settings;
use log::warn;

const CUDA_ERROR: Code = Code::new(1);
const SYSTEM_ERROR: Code = Code::new(2);
const INTERNAL_ERROR: Code = Code::new(3);
const INVALID_ARGUMENT: Code = Code::new(4);
const INVALID_USAGE: Code = Code::new(5);
const REMOTE_ERROR: Code = Code::new(6);
const IN_PROGRESS: Code = Code::new(7);

// The first releases with each family of functions.
const REVOKE: i32 = 22807;
const GROW_AND_PUT: i32 = 22902;
const SUSPEND: i32 = 22907;
const PARAMETERS: i32 = 23004;
const COLLECTIVE_CONFIG: i32 = 23100;
const ENCRYPTION: i32 = 23200;

fn version_text(code: i32) -> String {
    format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100)
}

/// Fails if the release that the stand-in plays is too old to have a function.
fn since(version: i32, function: &str) -> Status {
    let playing = settings().version;
    if playing >= version {
        return Ok(());
    }
    Err(warn(
        INVALID_USAGE,
        &format!(
            "{function} does not exist in NCCL {}",
            version_text(playing)
        ),
    ))
}

fn invalid(message: &str) -> Code {
    warn(INVALID_ARGUMENT, message)
}

fn from_cuda(code: Code) -> Code {
    warn(
        CUDA_ERROR,
        &format!("Cuda failure {}", Code::raw(Err(code))),
    )
}

impl<T> Out<T> {
    /// Stores a result of an NCCL call.
    fn reply(&self, value: T) -> Status {
        self.set_or(value, INVALID_ARGUMENT)
            .map_err(|_| invalid("an output argument is NULL"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(out: Out<i32>) -> Status {
    out.reply(settings().version)
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    let text = match code {
        0 => c"no error",
        1 => c"unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        2 => c"unhandled system error (run with NCCL_DEBUG=INFO for details)",
        3 => c"internal error - please report this issue to the NCCL developers",
        4 => c"invalid argument (run with NCCL_DEBUG=WARN for details)",
        5 => c"invalid usage (run with NCCL_DEBUG=WARN for details)",
        6 => c"remote process exited or there was a network error",
        7 => c"NCCL operation in progress",
        8 => c"timeout",
        _ => c"unknown result code",
    };
    text.as_ptr()
}
