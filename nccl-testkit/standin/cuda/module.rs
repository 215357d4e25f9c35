//! Modules load and their functions resolve, but no GPU code runs.

use std::ffi::c_char;
use std::sync::Once;

use super::context::Context;
use super::{FILE_NOT_FOUND, INVALID_HANDLE, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED};
use crate::ffi::{In, Out, Status, Table};
use crate::misuse;

/// The text of a PTX module; nothing for a binary one.
static MODULES: Table<Option<String>> = Table::new();

fn load(out: Out<usize>, image: String) -> Status {
    Context::current()?.healthy()?;
    out.give(MODULES.add(image.contains(".version").then_some(image)))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoadData(out: Out<usize>, image: In<c_char>) -> Status {
    load(out, image.text().ok_or(INVALID_VALUE)?)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleLoad(out: Out<usize>, path: In<c_char>) -> Status {
    let image = std::fs::read(path.text().ok_or(INVALID_VALUE)?).or(Err(FILE_NOT_FOUND))?;
    load(out, String::from_utf8_lossy(&image).into_owned())
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: usize) -> Status {
    MODULES.remove(module).map(drop).ok_or(INVALID_HANDLE)
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleGetFunction(out: Out<usize>, module: usize, name: In<c_char>) -> Status {
    let name = name.text().ok_or(INVALID_VALUE)?;
    if let Some(ptx) = &*MODULES.get(module).ok_or(INVALID_HANDLE)? {
        let mut entries = ptx
            .split(".entry")
            .skip(1)
            .filter_map(|rest| rest.split('(').next());
        if !entries.any(|entry| entry.trim() == name) {
            return Err(NOT_FOUND);
        }
    }
    out.give(module)
}

/// Exports functions that need GPU code. C lets them ignore their arguments.
macro_rules! unsupported {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            static SAID: Once = Once::new();
            SAID.call_once(|| misuse::say(concat!(
                stringify!($name),
                " is not supported: the stand-in runs no GPU code, so do this work on the CPU"
            )));
            Err(NOT_SUPPORTED)
        }
    )*};
}

unsupported! {
    cuLaunchKernel cuLaunchKernelEx cuLaunchCooperativeKernel cuModuleGetGlobal_v2
    cuFuncGetAttribute cuFuncSetAttribute cuFuncSetCacheConfig
    cuOccupancyAvailableDynamicSMemPerBlock cuOccupancyMaxActiveBlocksPerMultiprocessor
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags cuOccupancyMaxActiveClusters
    cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags
    cuOccupancyMaxPotentialClusterSize
    cuImportExternalMemory cuExternalMemoryGetMappedBuffer cuDestroyExternalMemory
    cuProfilerStart cuProfilerStop
}
