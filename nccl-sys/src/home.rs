//! The layout of a folder that holds an NCCL. The build script shares this file.

use std::path::{Path, PathBuf};

/// Wheels have only the first of these names.
pub(crate) const FILE_NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];

/// The library under `home`: a build folder, a source tree, a prefix, or the library's own folder.
pub(crate) fn library_in(home: &Path, arch: &str) -> Option<PathBuf> {
    let multiarch = format!("lib/{arch}-linux-gnu");
    ["lib", "lib64", &multiarch, "build/lib", ""]
        .iter()
        .flat_map(|folder| FILE_NAMES.map(|name| home.join(folder).join(name)))
        .find(|file| file.is_file())
}
