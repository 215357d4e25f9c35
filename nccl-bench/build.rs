//! Stamps stored results with the commit and the target.

use std::path::Path;
use std::process::Command;

/// What this program is built from, relative to this package.
const SOURCES: [&str; 6] = [
    "src",
    "kernels",
    "../nccl/src",
    "../nccl-fabric/src",
    "../nccl-sys/src",
    "../nccl-train/src",
];

fn git(args: &[&str]) -> Option<String> {
    let done = Command::new("git")
        .arg("--no-optional-locks")
        .args(args)
        .output()
        .ok()?;
    done.status
        .success()
        .then(|| String::from_utf8_lossy(&done.stdout).trim().into())
}

fn commit() -> Option<String> {
    // A copy of this package may lie inside some other repository.
    if !Path::new("../.git").exists() || !Path::new("../nccl-sys").exists() {
        return None;
    }
    let history = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    for path in SOURCES
        .into_iter()
        .chain([history.as_str()])
        .filter(|path| Path::new(path).exists())
    {
        println!("cargo::rerun-if-changed={path}");
    }
    let hash = git(&["rev-parse", "--short=12", "HEAD"])?;
    let changes = git(&[&["status", "--porcelain", "--"][..], &SOURCES].concat())?;
    Some(if changes.is_empty() {
        hash
    } else {
        hash + "-dirty"
    })
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!(
        "cargo::rustc-env=NCCL_BENCH_TARGET={}",
        std::env::var("TARGET").unwrap_or_default()
    );
    if let Some(commit) = commit() {
        println!("cargo::rustc-env=NCCL_BENCH_COMMIT={commit}");
    }
}
