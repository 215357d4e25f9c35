//! One shared library with the entry points of both libcuda and libnccl, working on host memory.
//!
//! The build script compiles it with nothing but `std`. It is also a test target of the package, so
//! that the unit tests, clippy and rustfmt reach it.
//!
//! Every exported function trusts its caller as the C function of that name does: pointers to host
//! memory must be valid. Handles and device addresses are looked up, never trusted.

mod cuda;
mod ffi;
mod misuse;
mod nccl;
mod settings;

use ffi::Out;

/// Marks this library as the stand-in.
#[unsafe(no_mangle)]
extern "C" fn ncclTestkitStandIn() -> i32 {
    1
}

/// Live allocations, their bytes, streams, events, graphs and communicators, then misuses so far.
#[unsafe(no_mangle)]
extern "C" fn ncclTestkitCounts(counts: Out<[usize; 7]>) {
    let (allocations, bytes) = cuda::memory::live();
    counts.set_if_wanted([
        allocations,
        bytes,
        cuda::stream::STREAMS.len(),
        cuda::event::EVENTS.len(),
        cuda::capture::GRAPHS.len(),
        nccl::comm::COMMS.len(),
        misuse::count(),
    ]);
}
