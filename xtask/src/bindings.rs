//! Regenerates the committed bindings, with the generator behind nccl-sys's `bindgen` feature.

use std::fs;

use anyhow::{Context, Result};

use crate::{wheel, workspace};

const NOTICE: &str = "// Generated from NVIDIA's nccl.h by `cargo xtask bindings`. Do not edit.\n";

/// NVIDIA has announced that these will go, so their absence must not fail a load.
const DEPRECATED: [&str; 1] = ["ncclResetDebugInit"];

pub fn regenerate(check: bool) -> Result<()> {
    let oldest = bind(wheel::OLDEST_NCCL)?;
    let newest = bind(wheel::NEWEST_NCCL)?;
    let file = workspace::root().join("nccl-sys/src/bindings.rs");
    let text = NOTICE.to_owned() + &require_shared(&newest, &oldest);
    workspace::write_generated(&file, &text, check, "bindings")
}

fn bind(version: &str) -> Result<String> {
    let built = workspace::build(
        workspace::cargo()
            .args(["check", "--package=nccl-sys", "--features=bindgen"])
            .env("NCCL_HOME", wheel::nccl(version, 13)?),
    )?;
    let script = built
        .into_iter()
        .filter(|built| built.package_id.contains("nccl-sys"))
        .filter_map(|built| built.out_dir);
    let file = script
        .map(|out| out.join("header.rs"))
        .find(|file| file.is_file());
    Ok(fs::read_to_string(
        file.context("nccl-sys's build script wrote no bindings")?,
    )?)
}

/// Marks as required the functions that the oldest header declares too.
fn require_shared(newest: &str, oldest: &str) -> String {
    let required = |line: &str| {
        let (name, _) = line
            .trim_start()
            .strip_prefix("optional fn ")?
            .split_once('(')?;
        let shared = oldest.contains(&format!(" fn {name}(")) && !DEPRECATED.contains(&name);
        shared.then(|| line.replacen("optional", "required", 1))
    };
    newest
        .lines()
        .map(|line| required(line).unwrap_or_else(|| line.into()) + "\n")
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_lasting_functions_of_the_oldest_release_are_required() {
        let oldest = " optional fn ncclSendAll();\n optional fn ncclRecv();\n optional fn ncclResetDebugInit();\n";
        let newest = " optional fn ncclSend();\n optional fn ncclRecv();\n optional fn ncclResetDebugInit();\n";
        assert_eq!(
            super::require_shared(newest, oldest),
            " optional fn ncclSend();\n required fn ncclRecv();\n optional fn ncclResetDebugInit();\n"
        );
    }
}
