//! Asks the CUDA driver what this machine has.

use std::ffi::{c_int, c_uint};

use anyhow::{Context, Result, ensure};
use libloading::Library;

#[derive(Clone, Copy, Debug)]
pub struct Gpus {
    pub count: u32,
    /// The newest major version of CUDA that the driver supports.
    pub cuda: u32,
}

/// Fails with the reason that no GPU can be used.
pub fn gpus() -> Result<Gpus> {
    // SAFETY: the driver's initialisers have no preconditions.
    let driver = unsafe { Library::new("libcuda.so.1") }
        .ok()
        .context("there is no CUDA driver")?;
    // The driver starts threads, so it must never be unloaded.
    let driver: &Library = Box::leak(Box::new(driver));
    // SAFETY: the type is cuda.h's declaration.
    let init = unsafe { driver.get::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit") }?;
    // SAFETY: its flags must be zero.
    let status = unsafe { init(0) };
    ensure!(
        status == 0,
        "the CUDA driver has no usable GPU (cuInit returned {status}; see nvidia-smi)"
    );

    let ask = |name: &str| -> Result<u32> {
        // SAFETY: the type is cuda.h's declaration of both functions named below.
        let get = unsafe { driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name) }?;
        let mut value = 0;
        // SAFETY: `value` is a writable int.
        let status = unsafe { get(&mut value) };
        ensure!(status == 0, "{name} returned {status}");
        Ok(value.try_into()?)
    };
    let gpus = Gpus {
        count: ask("cuDeviceGetCount")?,
        cuda: ask("cuDriverGetVersion")? / 1000,
    };
    ensure!(gpus.count > 0, "the CUDA driver sees no GPU");
    Ok(gpus)
}
