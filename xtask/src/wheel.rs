//! NVIDIA's wheels, unpacked under `target/wheels`. No Python environment is changed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::workspace;

/// The first 2.28. What its header declares is required of every library.
pub const OLDEST_NCCL: &str = "2.28.3";
/// The release whose header the committed bindings come from.
pub const NEWEST_NCCL: &str = "2.32.7";

/// Returns the `NCCL_HOME` of a release.
pub fn nccl(version: &str, cuda: u32) -> Result<PathBuf> {
    Ok(fetch(&format!("nvidia-nccl-cu{cuda}"), version)?.join("nvidia/nccl"))
}

/// Returns the folder that holds a wheel's files.
pub fn fetch(package: &str, version: &str) -> Result<PathBuf> {
    ensure!(
        version.split('.').all(|part| part.parse::<u32>().is_ok()),
        "'{version}' is not a release number such as {NEWEST_NCCL}"
    );
    let wheels = workspace::metadata()?.target_directory.join("wheels");
    let folder = wheels.join(format!("{package}-{version}"));
    if folder.is_dir() {
        return Ok(folder);
    }
    fs::create_dir_all(&wheels)?;
    // Only a whole download gets the final name.
    let scratch = tempfile::tempdir_in(&wheels)?;
    let unpacked = scratch.path().join("unpacked");
    let wanted = format!("{package}=={version}");
    eprintln!("fetching {wanted} into {}", folder.display());
    workspace::output(
        installer(scratch.path())?
            .env("PIP_ROOT_USER_ACTION", "ignore")
            .args([
                "install",
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                &wanted,
                "--target",
            ])
            .arg(&unpacked),
    )
    .with_context(|| format!("cannot fetch {wanted}"))?;
    match fs::rename(&unpacked, &folder) {
        // Another process may have fetched it meanwhile.
        Err(error) if !folder.is_dir() => Err(error.into()),
        _ => Ok(folder),
    }
}

/// pip, uv's pip, or the pip of a new virtual environment.
fn installer(scratch: &Path) -> Result<Command> {
    let works = |command: &mut Command| {
        let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status();
        status.is_ok_and(|status| status.success())
    };
    for (program, args) in [
        ("python3", &["-m", "pip"][..]),
        ("pip", &[]),
        ("uv", &["pip"]),
    ] {
        if works(Command::new(program).args(args).arg("--help")) {
            let mut installer = Command::new(program);
            installer.args(args);
            return Ok(installer);
        }
    }
    let venv = scratch.join("venv");
    if works(Command::new("python3").args(["-m", "venv"]).arg(&venv)) {
        return Ok(Command::new(venv.join("bin/pip")));
    }
    bail!(
        "NVIDIA's wheels are fetched with pip or uv, and neither is here: `sudo apt install python3-pip`"
    )
}
