//! Tiny shared libraries that look like NCCL from the outside.

use std::env::{self, consts::ARCH};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nccl_sys::Version;
use tempfile::TempDir;

pub const PTX: u16 = 1;
pub const SASS: u16 = 2;

/// The functions that the bindings mark as `required` or as `optional`.
pub fn functions(need: &str) -> Vec<&'static str> {
    let lines = include_str!("../../src/bindings.rs").lines();
    lines
        .filter_map(|line| {
            line.trim()
                .strip_prefix(need)?
                .strip_prefix(" fn ")?
                .split('(')
                .next()
        })
        .collect()
}

/// A fat binary with an entry for each kind, architecture and flags.
pub fn fatbin(entries: &[(u16, u32, u64)]) -> Vec<u8> {
    let mut bytes = vec![0x50, 0xED, 0x55, 0xBA, 1, 0, 16, 0];
    bytes.extend((entries.len() as u64 * 72).to_le_bytes());
    for (kind, sm, flags) in entries {
        let mut entry = [0; 72];
        entry[..2].copy_from_slice(&kind.to_le_bytes());
        (entry[4], entry[8]) = (64, 8);
        entry[28..32].copy_from_slice(&sm.to_le_bytes());
        entry[40..48].copy_from_slice(&flags.to_le_bytes());
        bytes.extend(entry);
    }
    bytes
}

pub struct Fake {
    pub version: Version,
    pub functions: Vec<&'static str>,
    pub strings: &'static str,
    pub fatbin: Vec<u8>,
}

impl Default for Fake {
    /// The least that loads, with the `ring` feature too.
    fn default() -> Self {
        Self {
            version: Version::new(2, 28, 3),
            functions: functions("required"),
            strings: "NCCL_IB_SUBNET_AWARE_ROUTING",
            fatbin: Vec::new(),
        }
    }
}

pub struct Home(TempDir);

impl Home {
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn library(&self) -> PathBuf {
        self.path().canonicalize().unwrap().join("lib/libnccl.so.2")
    }
}

impl Fake {
    pub fn build(&self) -> Home {
        let home = Home(tempfile::tempdir().unwrap());
        fs::create_dir(home.path().join("lib")).unwrap();
        let source = home.path().join("fake.rs");
        fs::write(&source, self.source()).unwrap();
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc
            .args(["--crate-type=cdylib", "-O", "-Cpanic=abort", "-o"])
            .arg(home.library())
            .arg(source);
        if let Ok(linker) = env::var(format!(
            "CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_LINKER",
            ARCH.to_uppercase()
        )) {
            rustc.args([
                format!("--target={ARCH}-unknown-linux-gnu"),
                format!("-Clinker={linker}"),
            ]);
        }
        let done = rustc.output().unwrap();
        assert!(
            done.status.success(),
            "{}",
            String::from_utf8_lossy(&done.stderr)
        );
        home
    }

    fn source(&self) -> String {
        let mut source =
            "#![no_std] #[panic_handler] fn stop(_: &core::panic::PanicInfo) -> ! { loop {} }\n"
                .to_owned();
        for name in &self.functions {
            let body = match *name {
                "ncclGetVersion" => format!(
                    "(out: &mut i32) -> i32 {{ *out = {}; 0 }}",
                    self.version.code()
                ),
                _ => format!("() -> i32 {{ {} }}", name.len()),
            };
            writeln!(source, "#[no_mangle] pub extern \"C\" fn {name}{body}").unwrap();
        }
        let strings = format!(
            "NCCL version information\0NCCL version {}+cuda13.0\0{}\0",
            self.version, self.strings
        );
        for (name, section, bytes) in [
            ("STRINGS", ".rodata", strings.as_bytes()),
            ("CODE", ".nv_fatbin", &self.fatbin),
        ] {
            let length = bytes.len();
            writeln!(source, "#[no_mangle] #[link_section = {section:?}] pub static {name}: [u8; {length}] = {bytes:?};").unwrap();
        }
        source
    }
}
