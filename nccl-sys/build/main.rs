//! Checks and records the NCCL that `NCCL_HOME` names at build time. Nothing is linked.

#[cfg(feature = "bindgen")]
mod generate;
#[cfg(feature = "bindgen")]
mod header;
#[path = "../src/home.rs"]
mod home;
#[allow(dead_code)]
#[path = "../src/inspection.rs"]
mod inspection;
#[allow(dead_code)]
#[path = "../src/version.rs"]
mod version;

use std::env;
use std::path::{Path, PathBuf};

use inspection::Inspection;
use version::Version;

const RING: bool = cfg!(feature = "ring");

fn main() {
    println!("cargo::rerun-if-changed=build");
    println!(
        "cargo::metadata=flavour={}",
        if RING { "ring" } else { "stock" }
    );
    let home = nccl_home();
    if let Some(home) = &home {
        println!("cargo::rustc-env=NCCL_SYS_BUILD_HOME={}", home.display());
        println!("cargo::metadata=home={}", home.display());
        if let Err(problem) = check_library(home) {
            // Without `ring`, the program may yet be given a good library at run time.
            println!(
                "cargo::{}={problem}",
                if RING { "error" } else { "warning" }
            );
        }
    }
    #[cfg(feature = "bindgen")]
    if let Err(problem) = header::bind(home.as_deref()) {
        println!("cargo::error={}", problem.replace('\n', " "));
    }
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    let value = env::var_os(name).filter(|value| !value.is_empty())?;
    let line = value
        .into_string()
        .ok()
        .filter(|text| !text.contains(['\n', '\r']));
    if line.is_none() {
        let level = if RING { "error" } else { "warning" };
        println!("cargo::{level}={name} cannot be used, because it is not one line of UTF-8");
    }
    line
}

fn nccl_home() -> Option<PathBuf> {
    // Cargo starts this script in the package's folder. A relative path means the shell's.
    Some(PathBuf::from(env::var_os("PWD").unwrap_or_default()).join(setting("NCCL_HOME")?))
}

fn check_library(home: &Path) -> Result<(), String> {
    let arch = env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default();
    let file = home::library_in(home, &arch).ok_or_else(|| {
        format!(
            "NCCL_HOME is {}, which has no lib/libnccl.so.2. Correct it or unset it",
            home.display()
        )
    })?;
    let name = file.display();
    println!("cargo::rerun-if-changed={name}");
    println!("cargo::metadata=library={name}");
    let found = inspection::inspect(&file)
        .map_err(|error| format!("cannot read {name}: {error}. Install it again"))?;
    println!(
        "cargo::metadata=subnet_routing={}",
        found.has_subnet_routing()
    );
    if let Some(version) = found.version() {
        println!("cargo::metadata=version={version}");
        if version < Version::MINIMUM {
            return Err(format!(
                "{name} is NCCL {version}, which will not load. Set NCCL_HOME to 2.28 or newer"
            ));
        }
    }
    warn_of_missing_gpu_code(&file, &found, &arch);
    if RING && !found.has_subnet_routing() {
        return Err(format!(
            "the `ring` feature demands subnet-aware routing, which {name} lacks. \
             Set NCCL_HOME to NCCL 2.30.7 or newer, or to a build of the 3-node-ring fork"
        ));
    }
    Ok(())
}

fn warn_of_missing_gpu_code(file: &Path, found: &Inspection, arch: &str) {
    if let Some(sm) = target_gpu(arch)
        && found.runs_on(sm) == Some(false)
    {
        let code: Vec<_> = found.gpu_code().iter().map(ToString::to_string).collect();
        println!(
            "cargo::warning={} has no GPU code that runs on sm_{sm}, only {}. Rebuild it with \
             NVCC_GENCODE=\"-gencode=arch=compute_{sm},code=sm_{sm}\", or set CUDA_COMPUTE_CAP to the GPU you will use",
            file.display(),
            code.join(", ")
        );
    }
}

/// `CUDA_COMPUTE_CAP`, which candle reads too, or else a DGX Spark's GB10 on aarch64.
fn target_gpu(arch: &str) -> Option<u32> {
    let Some(text) = setting("CUDA_COMPUTE_CAP") else {
        return (arch == "aarch64").then_some(121);
    };
    let digits = text
        .trim()
        .trim_start_matches("sm_")
        .trim_end_matches(['a', 'f'])
        .replace('.', "");
    let sm = digits.parse().ok().filter(|sm| (30..1000).contains(sm));
    if sm.is_none() {
        println!(
            "cargo::warning=CUDA_COMPUTE_CAP is '{text}', so NCCL's GPU code was not checked. Write it as 121, 12.1 or sm_121"
        );
    }
    sm
}
