//! The checkout, and running cargo and other programs in it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub fn root() -> PathBuf {
    // Cargo's value at run time stays right when a built checkout is moved.
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    let mut root = PathBuf::from(xtask);
    root.pop();
    root
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Runs a command to success, and returns its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let done = command.stderr(Stdio::inherit()).output();
    let done = done.with_context(|| format!("cannot start {}", command.get_program().display()))?;
    let text = String::from_utf8_lossy(&done.stdout).into_owned();
    ensure!(
        done.status.success(),
        "{command:?} ended with {}",
        done.status
    );
    Ok(text)
}

#[derive(Deserialize)]
pub struct Metadata {
    pub packages: Vec<Package>,
    pub target_directory: PathBuf,
}

#[derive(Deserialize)]
pub struct Package {
    pub id: String,
    pub name: String,
    pub targets: Vec<Target>,
    /// The registries that it is limited to, if it is limited.
    pub publish: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
    #[serde(default, rename = "required-features")]
    pub required_features: Vec<String>,
}

pub fn metadata() -> Result<Metadata> {
    let json = output(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    Ok(serde_json::from_str(&json)?)
}

/// What cargo reports of a compiled target or a finished build script.
#[derive(Deserialize)]
pub struct Built {
    pub package_id: String,
    pub target: Option<Target>,
    pub executable: Option<PathBuf>,
    pub out_dir: Option<PathBuf>,
}

pub fn build(cargo: &mut Command) -> Result<Vec<Built>> {
    let json = output(cargo.arg("--message-format=json-render-diagnostics"))?;
    Ok(json
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect())
}

/// The entries of a folder, sorted. A folder that is absent has none.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Writes a generated file, or with `check` fails unless it is already so.
pub fn write_generated(file: &Path, text: &str, check: bool, task: &str) -> Result<()> {
    let name = file.display();
    if fs::read_to_string(file).is_ok_and(|old| old == text) {
        eprintln!("{name} is up to date");
        return Ok(());
    }
    ensure!(
        !check,
        "{name} is out of date: run `cargo xtask {task}` and commit it"
    );
    fs::write(file, text).with_context(|| format!("cannot write {name}"))?;
    eprintln!("wrote {name}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_check_fails_on_a_stale_or_missing_file_and_leaves_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("generated");
        assert!(write_generated(&file, "old", true, "ptx").is_err());
        write_generated(&file, "old", false, "ptx").unwrap();
        write_generated(&file, "old", true, "ptx").unwrap();
        let error = write_generated(&file, "new", true, "ptx").unwrap_err();
        assert!(error.to_string().contains("cargo xtask ptx"), "{error}");
        assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    }
}
