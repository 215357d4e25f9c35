//! Prints the NCCL that a program would load here, or why it would load none.

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

fn describe() -> Result<(), Box<dyn Error>> {
    let library = nccl_sys::Library::load()?;
    let found = nccl_sys::inspect(library.path())?;
    let code: Vec<_> = found.gpu_code().iter().map(ToString::to_string).collect();
    let mut out = io::stdout().lock();
    writeln!(
        out,
        "NCCL {} at {}",
        library.version(),
        library.path().display()
    )?;
    writeln!(out, "subnet-aware routing: {}", found.has_subnet_routing())?;
    writeln!(out, "GPU code: {}", code.join(" "))?;
    #[cfg(feature = "bindgen")]
    writeln!(
        out,
        "matches the bound header: {}",
        library.header_functions().is_some()
    )?;
    Ok(())
}

fn main() -> ExitCode {
    match describe() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
