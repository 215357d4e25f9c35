//! NVIDIA's run-time compiler, from its wheel. It needs no GPU.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::wheel;

/// Its PTX loads on every driver from CUDA 12.8 on. A newer NVRTC would shut those out.
const VERSION: &str = "12.8.93";

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type GetText = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub struct Nvrtc {
    library: Library,
    _builtins: Library,
}

impl Nvrtc {
    pub fn fetch() -> Result<Self> {
        let folder = wheel::fetch("nvidia-cuda-nvrtc-cu12", VERSION)?.join("nvidia/cuda_nvrtc/lib");
        let open = |name| {
            // SAFETY: NVIDIA's libraries have no initialisers with preconditions.
            unsafe { Library::new(folder.join(name)) }
                .with_context(|| format!("cannot load {name}"))
        };
        // NVRTC asks the loader for its builtins by name, which finds them once they are loaded.
        Ok(Self {
            _builtins: open("libnvrtc-builtins.so.12.8")?,
            library: open("libnvrtc.so.12")?,
        })
    }

    /// Returns the PTX. The program is left for the end of the process to free.
    pub fn compile(&self, name: &str, source: &str, options: &[&str]) -> Result<String> {
        let (c_name, source) = (CString::new(name)?, CString::new(source)?);
        let options = options
            .iter()
            .map(|option| CString::new(*option))
            .collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

        // SAFETY: the type is nvrtc.h's declaration.
        let create = unsafe { self.library.get::<Create>("nvrtcCreateProgram") }?;
        // SAFETY: the type is nvrtc.h's declaration.
        let compile = unsafe { self.library.get::<Compile>("nvrtcCompileProgram") }?;
        let mut program = null_mut();
        // SAFETY: both strings are live C strings, and there are no headers.
        let status = unsafe {
            create(
                &mut program,
                source.as_ptr(),
                c_name.as_ptr(),
                0,
                null(),
                null(),
            )
        };
        ensure!(status == 0, "nvrtcCreateProgram returned {status}");
        // SAFETY: `program` was just created, and `options` holds that many live C strings.
        let status = unsafe { compile(program, options.len().try_into()?, options.as_ptr()) };
        eprint!("{}", self.text(program, "nvrtcGetProgramLog")?);
        ensure!(status == 0, "{name} does not compile");
        self.text(program, "nvrtcGetPTX")
    }

    fn text(&self, program: Program, getter: &str) -> Result<String> {
        // SAFETY: the type is nvrtc.h's declaration, for the log and for the PTX.
        let get_size = unsafe { self.library.get::<GetSize>(&*format!("{getter}Size")) }?;
        // SAFETY: as above.
        let get_text = unsafe { self.library.get::<GetText>(getter) }?;
        let mut size = 0;
        // SAFETY: `program` is live and `size` is writable.
        let status = unsafe { get_size(program, &mut size) };
        ensure!(status == 0, "{getter}Size failed");
        let mut bytes = vec![0; size];
        // SAFETY: `bytes` has the size that NVRTC asked for.
        let status = unsafe { get_text(program, bytes.as_mut_ptr()) };
        ensure!(status == 0, "{getter} failed");
        Ok(CStr::from_bytes_until_nul(&bytes)?
            .to_string_lossy()
            .into_owned())
    }
}
