//! The `bindgen` feature: binds the header in `NCCL_HOME`, and compares it with the committed one.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, panic};

use crate::generate::generate;

const COMMITTED: &str = include_str!("../src/bindings.rs");

pub fn bind(home: Option<&Path>) -> Result<(), String> {
    let home = home.ok_or(
        "the `bindgen` feature needs NCCL_HOME: set it to the folder that holds include/nccl.h",
    )?;
    let file = ["include", "build/include", "../include"]
        .iter()
        .map(|folder| home.join(folder).join("nccl.h"))
        .find(|file| file.is_file())
        .ok_or_else(|| {
            format!(
                "the `bindgen` feature needs {}/include/nccl.h, which is not there",
                home.display()
            )
        })?;
    let name = file.display();
    println!("cargo::rerun-if-changed={name}");
    println!("cargo::metadata=header={name}");

    let header = fs::read(&file).map_err(|error| format!("cannot read {name}: {error}"))?;
    // bindgen panics when it finds no libclang.
    let rust = panic::catch_unwind(|| generate(&String::from_utf8_lossy(&header)))
        .map_err(
            |_| "the `bindgen` feature needs libclang: install libclang-dev, or set LIBCLANG_PATH",
        )?
        .map_err(|error| format!("cannot bind {name}: {error}"))?;
    if !rust.contains("pub const NCCL_VERSION_CODE") {
        return Err(format!(
            "{name} is not NCCL's header: it has no NCCL_VERSION_CODE"
        ));
    }
    let out = Path::new(&env::var_os("OUT_DIR").unwrap_or_default()).join("header.rs");
    fs::write(&out, &rust).map_err(|error| format!("cannot write {}: {error}", out.display()))?;

    let ours = BTreeMap::from_iter(abi(COMMITTED));
    for (item, found) in &abi(&rust) {
        if let Some(expected) = ours.get(item).filter(|expected| *expected != found) {
            return Err(format!(
                "{name} disagrees with nccl-sys about {item}: it has `{found}`, not `{expected}`. \
                 Calling that library through these bindings is unsafe: use a release of NCCL, or a newer nccl-sys"
            ));
        }
    }
    Ok(())
}

/// Each function's signature without its arguments' names, and each field of `ncclConfig_t`.
fn abi(rust: &str) -> Vec<(String, String)> {
    let functions = rust.lines().filter_map(|line| {
        let declaration = ["required fn ", "optional fn "]
            .iter()
            .find_map(|need| line.trim().strip_prefix(need))?;
        let (name, signature) = declaration.split_once('(')?;
        let types = signature
            .split(", ")
            .map(|argument| argument.split_once(": ").map_or(argument, |(_, t)| t));
        Some((
            name.into(),
            format!("({}", types.collect::<Vec<_>>().join(", ")),
        ))
    });
    let fields = rust
        .lines()
        .skip_while(|line| !line.starts_with("pub struct ncclConfig_v"))
        .skip(1)
        .take_while(|line| *line != "}")
        .enumerate()
        .map(|(index, field)| {
            (
                format!("field {index} of ncclConfig_t"),
                field.trim().into(),
            )
        });
    functions.chain(fields).collect()
}
