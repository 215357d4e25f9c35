//! Stamps benchmark results with the commit, the target and the NCCL chosen at build time.

use std::env;
use std::path::Path;
use std::process::Command;

/// The folders whose changes make a build differ from its commit.
const SOURCES: [&str; 8] = [
    "benches",
    "src",
    "nccl/src",
    "nccl-bench/kernels",
    "nccl-bench/src",
    "nccl-sys/src",
    "nccl-train/kernels",
    "nccl-train/src",
];

fn main() {
    let variable = |name| env::var(name).ok();
    let nccl = match (variable("DEP_NCCL_LIBRARY"), variable("DEP_NCCL_VERSION")) {
        (Some(library), Some(version)) => format!("{library} ({version})"),
        (Some(library), None) => library,
        (None, _) => "chosen at run time".into(),
    };
    for (name, value) in [
        ("COMMIT", commit()),
        ("TARGET", variable("TARGET")),
        ("NCCL", Some(nccl)),
        ("FLAVOUR", variable("DEP_NCCL_FLAVOUR")),
    ] {
        let value = value.as_deref().unwrap_or("unknown");
        println!("cargo::rustc-env=STAMP_{name}={value}");
    }
    watch("build.rs");
}

fn commit() -> Option<String> {
    // An unpacked archive may lie inside some other repository.
    if !Path::new(".git").exists() {
        return None;
    }
    for log in ["HEAD", "logs/HEAD"] {
        watch(&git(&["rev-parse", "--git-path", log])?);
    }
    SOURCES.into_iter().for_each(watch);
    let hash = git(&["rev-parse", "--short=12", "HEAD"])?;
    let changes = git(&[
        &["--no-optional-locks", "status", "--porcelain", "--"][..],
        &SOURCES,
    ]
    .concat())?;
    Some(if changes.is_empty() {
        hash
    } else {
        hash + "-dirty"
    })
}

fn git(args: &[&str]) -> Option<String> {
    let done = Command::new("git").args(args).output().ok()?;
    done.status
        .success()
        .then(|| String::from_utf8_lossy(&done.stdout).trim().into())
}

/// Cargo would rebuild every time for a path that does not exist.
fn watch(path: &str) {
    if Path::new(path).exists() {
        println!("cargo::rerun-if-changed={path}");
    }
}
