//! The `NCCL_TESTKIT_*` variables, read once.

use std::sync::OnceLock;

use crate::misuse;
use crate::nccl::fault::Fault;

pub struct Settings {
    /// The physical index of each visible device.
    pub devices: Vec<usize>,
    pub memory: usize,
    pub integrated: bool,
    pub name: String,
    pub capability: (i32, i32),
    /// NCCL's version code, such as 23207.
    pub version: i32,
    pub rdma: bool,
    pub windows: bool,
    /// Whether stopping a communicator's work also clears its remote error.
    pub recover: bool,
    pub abort_on_misuse: bool,
    pub faults: Vec<Fault>,
}

/// A variable's value; empty counts as unset.
pub fn var(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// A mistyped setting ends the process: a test must not pass because its fault was never injected.
fn read<T>(name: &str, expected: &str, default: T, parse: fn(&str) -> Option<T>) -> T {
    let name = format!("NCCL_TESTKIT_{name}");
    let Some(text) = var(&name) else {
        return default;
    };
    parse(&text).unwrap_or_else(|| {
        misuse::say(&format!("{name}={text} is not valid: expected {expected}"));
        std::process::exit(64)
    })
}

fn switch(text: &str) -> Option<bool> {
    ["0", "1"].contains(&text).then_some(text == "1")
}

pub fn size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let shift = match text[digits.len()..].to_ascii_uppercase().as_str() {
        "" => 0,
        "K" | "KIB" => 10,
        "M" | "MIB" => 20,
        "G" | "GIB" => 30,
        _ => return None,
    };
    digits.trim().parse::<usize>().ok()?.checked_mul(1 << shift)
}

fn version(text: &str) -> Option<i32> {
    let parts: Option<Vec<u8>> = text.split('.').map(|part| part.parse().ok()).collect();
    match parts?[..] {
        [major, minor @ 0..100, patch @ 0..100] => {
            Some(i32::from(major) * 10000 + i32::from(minor) * 100 + i32::from(patch))
        }
        _ => None,
    }
}

fn visible_devices(count: usize) -> Vec<usize> {
    match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(list) => list
            .split(',')
            .map_while(|entry| entry.trim().parse().ok().filter(|&index| index < count))
            .collect(),
        Err(_) => (0..count).collect(),
    }
}

pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| Settings {
        devices: visible_devices(read("DEVICES", "0 to 64", 8, |text| {
            text.parse().ok().filter(|&count| count <= 64)
        })),
        memory: read("MEMORY", "a size such as 512M or 4G", 4 << 30, size),
        integrated: read("INTEGRATED", "0 or 1", false, switch),
        name: var("NCCL_TESTKIT_NAME").map_or_else(
            || "nccl-testkit stand-in (host memory, not a GPU)".to_owned(),
            |name| format!("{name} (nccl-testkit stand-in)"),
        ),
        capability: read("CAPABILITY", "a pair such as 12.1", (9, 0), |text| {
            let (major, minor) = text.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        }),
        version: read("VERSION", "a release such as 2.28.9", 23207, version),
        rdma: read("RDMA", "0 or 1", false, switch),
        windows: read("WINDOWS", "0 or 1", true, switch),
        recover: read("RECOVER", "0 or 1", false, switch),
        abort_on_misuse: read("MISUSE", "abort or report", true, |text| {
            ["abort", "report"]
                .contains(&text)
                .then_some(text == "abort")
        }),
        faults: read("FAULT", Fault::SYNTAX, Vec::new(), |text| {
            text.split(';').map(Fault::parse).collect()
        }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_versions_parse_or_are_refused() {
        assert_eq!(size("3M"), Some(3 << 20));
        assert_eq!(size("2 GiB"), Some(2 << 30));
        assert_eq!(size("99999999999999G"), None);
        assert_eq!(size("G"), None);
        assert_eq!(version("2.28.9"), Some(22809));
        assert_eq!(version("2.28"), None);
        assert_eq!(version("2.100.1"), None);
    }
}
