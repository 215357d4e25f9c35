//! Compiles `standin/` into the shared library that this crate embeds.
//!
//! Cargo cannot yet hand a package another's `cdylib`, and the library must be optimised whatever
//! the profile. It needs only `std`, so one call of rustc does it.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=standin");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Err("nccl-testkit needs Linux, as NCCL does".into());
    }
    let target = env::var("TARGET")?;
    let library = Path::new(&env::var("OUT_DIR")?).join("libstandin.so");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args([
            "standin/lib.rs",
            "--crate-name=nccl_standin",
            "--crate-type=cdylib",
            "--edition=2024",
        ])
        .args([
            "--cap-lints=allow",
            "-Cpanic=abort",
            "-Cstrip=debuginfo",
            "--target",
            &target,
        ])
        // Nothing runs what clippy builds.
        .arg(if cfg!(clippy) {
            "-Copt-level=0"
        } else {
            "-Copt-level=2"
        })
        // Once loaded, the library answers to the first name that cudarc asks for, and stays.
        .arg("-Clink-arg=-Wl,-soname,libcuda.so,-z,nodelete")
        .arg("-o")
        .arg(&library);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    // Of the user's flags, only those that say how to link: others may ask for sanitizers or coverage.
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS")
        .unwrap_or_default()
        .replace("-C\x1f", "-C");
    rustc.args(
        flags
            .split('\x1f')
            .filter(|flag| flag.starts_with("-Clink") || flag.starts_with("--sysroot=")),
    );
    if !rustc.status()?.success() {
        return Err("rustc could not build the stand-in library".into());
    }
    let mut digest = DefaultHasher::new();
    digest.write(&fs::read(&library)?);
    println!("cargo::rustc-env=STANDIN_DIGEST={:016x}", digest.finish());
    println!(
        "cargo::rustc-env=STANDIN_TARGET={}",
        target.to_uppercase().replace(['-', '.'], "_")
    );
    Ok(())
}
