//! The places where libnccl may be, in the order that they are tried.

use std::collections::HashSet;
use std::env::{self, consts::ARCH};
use std::fs;
use std::path::{Path, PathBuf};

use crate::home::{FILE_NAMES, library_in};
use crate::{BUILD_HOME, LoadError, dynamic};

pub(crate) fn locate(explicit: Option<&Path>) -> Result<PathBuf, LoadError> {
    if let Some(path) = explicit {
        return named_library(path, "the path given");
    }
    if let Some(path) = variable("NCCL_RS_LIBRARY") {
        return named_library(&path, "NCCL_RS_LIBRARY");
    }
    let mut search = Search::default();
    search.run().ok_or(LoadError::NotFound {
        searched: search.tried,
    })
}

fn named_library(path: &Path, origin: &'static str) -> Result<PathBuf, LoadError> {
    let found = if path.is_file() {
        Some(path.to_owned())
    } else {
        library_in(path, ARCH)
    };
    // The loader would search its own path for a name without a slash.
    found
        .filter(|_| !path.as_os_str().is_empty())
        .and_then(|file| std::path::absolute(file).ok())
        .ok_or_else(|| LoadError::NoSuchLibrary {
            path: path.to_owned(),
            origin,
        })
}

#[derive(Default)]
struct Search {
    tried: Vec<String>,
    seen: HashSet<PathBuf>,
}

impl Search {
    fn run(&mut self) -> Option<PathBuf> {
        self.nccl_home()
            .or_else(|| self.folder("NCCL_HOME at build time", Path::new(BUILD_HOME?)))
            .or_else(|| self.loader())
            .or_else(|| self.folder("conda environment", &variable("CONDA_PREFIX")?))
            .or_else(|| self.wheels())
            .or_else(|| self.folder("source build", &env::home_dir()?.join("nccl/build")))
    }

    fn nccl_home(&mut self) -> Option<PathBuf> {
        let Some(home) = variable("NCCL_HOME") else {
            self.tried.push("NCCL_HOME: not set".into());
            return None;
        };
        self.folder("NCCL_HOME", &home)
    }

    fn folder(&mut self, kind: &str, folder: &Path) -> Option<PathBuf> {
        if !self.seen.insert(folder.to_owned()) {
            return None;
        }
        self.tried.push(format!("{kind}: {}", folder.display()));
        std::path::absolute(library_in(folder, ARCH)?).ok()
    }

    /// Only the loader knows its cache, the program's run path and what is already in the process.
    fn loader(&mut self) -> Option<PathBuf> {
        let mut refusals = Vec::new();
        for name in FILE_NAMES {
            match dynamic::open(Path::new(name)).and_then(dynamic::file_of) {
                Ok(file) => return Some(file),
                Err(reason) => refusals.push(reason),
            }
        }
        refusals.retain(|why| !(why.starts_with("libnccl.so") && why.contains("No such file")));
        let path =
            variable("LD_LIBRARY_PATH").map_or(" not set".into(), |p| format!("={}", p.display()));
        self.tried.push(format!(
            "the loader's path (ldconfig; LD_LIBRARY_PATH{path})"
        ));
        self.tried.extend(
            refusals
                .iter()
                .map(|why| format!("refused by the loader: {why}")),
        );
        None
    }

    fn wheels(&mut self) -> Option<PathBuf> {
        let before = self.tried.len();
        let found = paths("PYTHONPATH")
            .into_iter()
            .chain(
                python_prefixes()
                    .iter()
                    .flat_map(|prefix| site_packages(prefix)),
            )
            .find_map(|site| self.folder("pip wheel", &site.join("nvidia/nccl")));
        if self.tried.len() == before {
            self.tried
                .push("pip wheel: no Python environment found".into());
        }
        found
    }
}

/// Active environments first, then the Python on `PATH`, the user's packages and the system's.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(variable)
        .collect();
    let user = variable("PYTHONUSERBASE").or_else(|| Some(env::home_dir()?.join(".local")));
    let mut system = Vec::new();
    for bin in paths("PATH") {
        let has_python = ["python3", "python"]
            .iter()
            .any(|name| bin.join(name).is_file());
        match bin.parent().filter(|_| has_python) {
            Some(pyenv) if bin.ends_with("shims") => {
                prefixes.extend(newest_first(&pyenv.join("versions"), ""))
            }
            Some(prefix) if prefix == Path::new("/") => system.push("/usr".into()),
            // Debian's pip installs for /usr/bin/python3 under /usr/local.
            Some(prefix) if prefix == Path::new("/usr") => {
                system.extend([prefix.join("local"), prefix.into()])
            }
            Some(prefix) => prefixes.push(prefix.into()),
            None => {}
        }
    }
    prefixes.into_iter().chain(user).chain(system).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    ["lib", "lib64"]
        .iter()
        .flat_map(|lib| newest_first(&prefix.join(lib), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)))
        .filter(|site| site.is_dir())
        .collect()
}

/// The entries of `folder` that start with `stem`, by the numbers in their names: 3.12 before 3.9.
fn newest_first(folder: &Path, stem: &str) -> Vec<PathBuf> {
    let mut names: Vec<String> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.starts_with(stem))
        .collect();
    names.sort_by_cached_key(|name| {
        let numbers = name.split(|c: char| !c.is_ascii_digit());
        (
            numbers.filter_map(|n| n.parse().ok()).collect::<Vec<u32>>(),
            name.clone(),
        )
    });
    names.iter().rev().map(|name| folder.join(name)).collect()
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

/// Relative entries are skipped, so that the current folder cannot supply code to run.
fn paths(name: &str) -> Vec<PathBuf> {
    let list = env::var_os(name).unwrap_or_default();
    env::split_paths(&list)
        .filter(|path| path.is_absolute())
        .collect()
}
