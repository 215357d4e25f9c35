//! The files of one host that bear on NCCL, in a form that can be sent or saved.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::library::Library;
use super::root::{Root, is_name, normalise};
use super::{live, redact};

/// Holds, in a saved copy, what no file of the host does.
const FACTS_FILE: &str = "nccl-bench.json";
const SMALL: usize = 8 << 10;
const LARGE: usize = 4 << 20;
const CONF: usize = 256 << 10;
const MAX_DEVICES: usize = 256;

/// A copy could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SnapshotError {
    /// The copy's directory cannot be listed.
    #[error("cannot read {}: {cause}; give a directory that holds a copy of a host's sys, proc, dev and etc", path.display())]
    Read {
        /// The directory.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
    /// The copy cannot be written.
    #[error("cannot write {}: {cause}; name a new directory in a place that you can write to", path.display())]
    Write {
        /// The file or directory.
        path: PathBuf,
        /// Why not.
        cause: io::Error,
    },
}

/// What only a running process can find out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Facts {
    /// Taken on the host itself, so what is absent does not exist.
    pub complete: bool,
    /// The name to use if the host shows none.
    pub label: String,
    pub container: bool,
    pub arch: Option<String>,
    pub passwd_home: Option<String>,
    /// Set only when `NCCL_CONF_FILE` is relative.
    pub working_directory: String,
    /// Interface, address and whether it is running, in `getifaddrs` order.
    pub addresses: Option<Vec<(String, IpNet, bool)>>,
    /// Whether the dynamic loader would find each of these libraries.
    pub shared_objects: BTreeMap<String, bool>,
    pub library: Option<Library>,
    pub no_library: Option<String>,
    pub gpu: Option<u32>,
    /// Why each of these files could not be read or opened.
    pub unread: BTreeMap<String, String>,
}

/// One host as one process sees it. It holds NCCL's settings but no other variable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Contents by path from the root. A directory's path ends in `/`.
    files: BTreeMap<String, String>,
    pub(super) facts: Facts,
}

impl Snapshot {
    /// This host, with the environment that this process started in.
    pub fn live() -> Self {
        let mut snapshot = Self {
            files: BTreeMap::new(),
            facts: live::facts(),
        };
        snapshot.collect(&Root::system(), true);
        snapshot
    }

    /// A copy of a host's `/sys`, `/proc`, `/dev` and `/etc`, of which any file may be missing.
    ///
    /// Links are followed as if `directory` were `/`. Fails only if it cannot be listed.
    pub fn from_root(directory: &Path) -> Result<Self, SnapshotError> {
        let root = Root::at(directory).map_err(|cause| SnapshotError::Read {
            path: directory.to_owned(),
            cause,
        })?;
        let mut snapshot = Self::default();
        if let Some(text) = snapshot.load(&root, FACTS_FILE, LARGE) {
            match serde_json::from_str(&text) {
                Ok(facts) => snapshot.facts = facts,
                Err(error) => snapshot.note_unread(FACTS_FILE, &error.into()),
            }
        }
        if snapshot.facts.label.is_empty() {
            let name = directory.file_name().unwrap_or(directory.as_os_str());
            snapshot.facts.label = name.to_string_lossy().into_owned();
        }
        snapshot.collect(&root, false);
        Ok(snapshot)
    }

    /// Writes a copy that [`Snapshot::from_root`] reads back. `directory` must be new or empty.
    pub fn save(&self, directory: &Path) -> Result<(), SnapshotError> {
        let failed = |path: &Path, cause| SnapshotError::Write {
            path: path.to_owned(),
            cause,
        };
        let prepare = || {
            fs::create_dir_all(directory)?;
            match fs::read_dir(directory)?.next() {
                Some(_) => Err(ErrorKind::DirectoryNotEmpty.into()),
                None => fs::write(
                    directory.join(FACTS_FILE),
                    serde_json::to_vec_pretty(&self.facts)?,
                ),
            }
        };
        prepare().map_err(|cause| failed(directory, cause))?;
        for (name, text) in &self.files {
            let path = directory.join(normalise(name));
            let written = if name.ends_with('/') {
                fs::create_dir_all(&path)
            } else {
                fs::create_dir_all(path.parent().unwrap_or(directory))
                    .and_then(|()| fs::write(&path, text))
            };
            written.map_err(|cause| failed(&path, cause))?;
        }
        Ok(())
    }

    /// The host's name, or the copy's if it shows none.
    pub fn name(&self) -> String {
        let name = self
            .value("proc/sys/kernel/hostname")
            .unwrap_or(&self.facts.label);
        crate::printable(&name.chars().take(255).collect::<String>())
    }

    /// The NCCL library: the one recorded, or else the one that the process had mapped.
    pub fn library(&self) -> Option<Library> {
        let mapped = || Library::from_maps(self.text("proc/self/maps")?);
        self.facts.library.clone().or_else(mapped)
    }

    /// Where the copy at `directory` holds this snapshot's library, if it does.
    pub fn library_file(&self, directory: &Path) -> Option<PathBuf> {
        let path = Root::at(directory)
            .ok()?
            .resolve(&self.library()?.path)
            .ok()?;
        path.is_file().then_some(path)
    }

    /// Records the library that this host would load, or why there is none.
    pub fn set_library(&mut self, library: Result<Library, String>) {
        self.facts.no_library = library.as_ref().err().cloned();
        self.facts.library = library.ok();
    }

    /// The GPU's compute capability, such as 121 for a GB10.
    pub fn gpu(&self) -> Option<u32> {
        let mut gpus = self.under("proc/driver/nvidia/gpus/");
        self.facts
            .gpu
            .or_else(|| gpus.any(|(_, text)| text.contains("GB10\n")).then_some(121))
    }

    /// Records the GPU's compute capability.
    pub fn set_gpu(&mut self, sm: u32) {
        self.facts.gpu = Some(sm);
    }

    pub(super) fn text(&self, path: &str) -> Option<&str> {
        self.files.get(path).map(String::as_str)
    }

    /// The first line of a file, unless it is blank.
    pub(super) fn value(&self, path: &str) -> Option<&str> {
        let line = self
            .text(path)?
            .trim_start_matches('\u{feff}')
            .lines()
            .next()?
            .trim();
        (!line.is_empty()).then_some(line)
    }

    /// A file that holds the name of a device or an interface.
    pub(super) fn name_in(&self, path: &str) -> Option<String> {
        self.value(path)
            .filter(|name| is_name(name))
            .map(str::to_owned)
    }

    /// The number that a file starts with.
    pub(super) fn number<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        self.value(path)?.split([' ', ':']).next()?.parse().ok()
    }

    /// What follows `label` on the first line of a file that starts with it.
    pub(super) fn field(&self, path: &str, label: &str) -> Option<&str> {
        let mut lines = self.text(path)?.lines();
        lines
            .find_map(|line| line.strip_prefix(label))
            .map(str::trim)
    }

    fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let range = self
            .files
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        range.map_while(move |(path, text)| Some((path.strip_prefix(prefix)?, text.as_str())))
    }

    pub(super) fn children(&self, directory: &str) -> Vec<String> {
        let prefix = format!("{directory}/");
        let names = self
            .under(&prefix)
            .filter_map(|(path, _)| path.split('/').next());
        let mut names: Vec<String> = names
            .filter(|name| is_name(name))
            .map(str::to_owned)
            .collect();
        names.sort();
        names.dedup();
        names
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        let mut entries = self.text("proc/self/environ")?.split('\0');
        entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }

    /// Where a path that the process would open is kept.
    pub(super) fn key(&self, path: &str) -> String {
        let base = if path.starts_with('/') {
            ""
        } else {
            &self.facts.working_directory
        };
        normalise(&format!("{base}/{path}"))
    }

    fn note_unread(&mut self, path: &str, error: &io::Error) {
        // sysfs answers EINVAL for an empty GID slot and for the speed of a link that is down.
        let ordinary = matches!(
            error.kind(),
            ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidInput
        );
        if !ordinary && self.facts.unread.len() < 256 {
            self.facts.unread.insert(path.to_owned(), error.to_string());
        }
    }

    fn load(&mut self, root: &Root, path: &str, limit: usize) -> Option<String> {
        let bytes = root
            .read(path, limit)
            .inspect_err(|error| self.note_unread(path, error));
        Some(String::from_utf8_lossy(&bytes.ok()?).into_owned())
    }

    fn copy_with(&mut self, root: &Root, path: &str, limit: usize, keep: impl Fn(&str) -> String) {
        if let Some(text) = self.load(root, path, limit) {
            self.files
                .entry(path.to_owned())
                .or_insert_with(|| keep(&text));
        }
    }

    fn copy(&mut self, root: &Root, directory: &str, names: &[&str]) {
        for name in names {
            self.copy_with(root, &format!("{directory}/{name}"), SMALL, str::to_owned);
        }
    }

    fn enter(&mut self, root: &Root, directory: &str) -> Vec<String> {
        let names = root
            .list(directory)
            .inspect_err(|error| self.note_unread(directory, error));
        if names.is_ok() {
            self.files.insert(format!("{directory}/"), String::new());
        }
        names.unwrap_or_default()
    }

    fn collect(&mut self, root: &Root, live: bool) {
        self.copy(
            root,
            "proc/sys/kernel",
            &["hostname", "osrelease", "arch", "random/boot_id"],
        );
        self.copy_with(root, "proc/self/environ", LARGE, redact::environ);
        self.copy_with(root, "proc/cmdline", SMALL, redact::cmdline);
        self.copy_with(root, "proc/net/route", LARGE, str::to_owned);
        for (path, words) in [
            ("proc/self/limits", &["Max locked memory"][..]),
            ("proc/self/status", &["Uid:", "CapEff:"]),
            ("proc/self/maps", &["/libnccl"]),
            ("proc/meminfo", &["MemTotal:", "MemAvailable:", "Cma"]),
            ("proc/cpuinfo", &["CPU architecture"]),
        ] {
            self.copy_with(root, path, LARGE, |text| redact::lines_with(text, words));
        }
        for gpu in self.enter(root, "proc/driver/nvidia/gpus") {
            let path = format!("proc/driver/nvidia/gpus/{gpu}/information");
            self.copy_with(root, &path, SMALL, |text| {
                redact::lines_with(text, &["Model:"])
            });
        }
        if root.exists("etc/nvidia/cx7-hotplug-enabled") {
            self.files
                .insert("etc/nvidia/cx7-hotplug-enabled".into(), String::new());
        }
        self.facts.container |= root.exists(".dockerenv") || root.exists("run/.containerenv");
        self.collect_confs(root);
        self.collect_interfaces(root);
        for device in self
            .enter(root, "sys/class/infiniband")
            .iter()
            .take(MAX_DEVICES)
        {
            self.collect_device(root, &format!("sys/class/infiniband/{device}"));
        }
        for node in self.enter(root, "sys/class/infiniband_verbs") {
            self.copy(
                root,
                &format!("sys/class/infiniband_verbs/{node}"),
                &["ibdev"],
            );
        }
        for node in self.enter(root, "dev/infiniband") {
            let path = format!("dev/infiniband/{node}");
            if node.starts_with("uverbs") {
                if let Err(error) = live::try_node(root, &path, live) {
                    self.facts.unread.insert(path.clone(), error.to_string());
                }
                self.files.insert(path, String::new());
            }
        }
    }

    fn collect_confs(&mut self, root: &Root) {
        if self.facts.passwd_home.is_none() {
            let uid = self
                .field("proc/self/status", "Uid:")
                .and_then(|ids| ids.split_whitespace().next());
            self.facts.passwd_home = uid.and_then(|uid| {
                let passwd = String::from_utf8(root.read("etc/passwd", LARGE).ok()?).ok()?;
                let mut users = passwd
                    .lines()
                    .map(|line| line.split(':').collect::<Vec<_>>());
                Some(
                    users
                        .find(|user| user.get(2) == Some(&uid))?
                        .get(5)?
                        .to_string(),
                )
            });
        }
        let homes = [self.variable("HOME"), self.facts.passwd_home.as_deref()];
        let mut paths: Vec<String> = homes
            .iter()
            .flatten()
            .map(|home| format!("{home}/.nccl.conf"))
            .collect();
        paths.extend(
            self.variable("NCCL_CONF_FILE")
                .filter(|path| !path.is_empty())
                .map(str::to_owned),
        );
        paths.push("/etc/nccl.conf".to_owned());
        for path in paths {
            self.copy_with(root, &self.key(&path), CONF, redact::conf);
        }
    }

    fn collect_interfaces(&mut self, root: &Root) {
        for name in self.enter(root, "sys/class/net") {
            let directory = format!("sys/class/net/{name}");
            if name == "bonding_masters" {
                continue;
            }
            self.files.insert(format!("{directory}/"), String::new());
            let files = [
                "mtu",
                "speed",
                "carrier",
                "operstate",
                "ifindex",
                "bonding/mode",
                "bonding/slaves",
            ];
            self.copy(root, &directory, &files);
            let master = format!("{directory}/master");
            let written = || String::from_utf8(root.read(&master, SMALL).ok()?).ok();
            if let Some(name) = root.link_name(&master).or_else(written) {
                self.files.insert(master, name);
            }
        }
        for bond in self.enter(root, "proc/net/bonding") {
            let keep =
                |text: &str| redact::lines_with(text, &["Bonding Mode:", "Slave Interface:"]);
            self.copy_with(root, &format!("proc/net/bonding/{bond}"), CONF, keep);
        }
    }

    fn collect_device(&mut self, root: &Root, device: &str) {
        self.files.insert(format!("{device}/"), String::new());
        self.copy(root, device, &["fw_ver"]);
        let pci = format!("{device}/device");
        self.copy(
            root,
            &pci,
            &[
                "current_link_speed",
                "current_link_width",
                "max_link_speed",
                "max_link_width",
            ],
        );
        let uevent = format!("{pci}/uevent");
        self.copy_with(root, &uevent, SMALL, |text| {
            redact::lines_with(text, &["DRIVER=", "PCI_SLOT_NAME="])
        });
        if let Some(slot) = root.link_name(&pci)
            && self.field(&uevent, "PCI_SLOT_NAME=").is_none()
        {
            *self.files.entry(uevent).or_default() += &format!("PCI_SLOT_NAME={slot}\n");
        }
        for netdev in self.enter(root, &format!("{pci}/net")) {
            self.files
                .insert(format!("{pci}/net/{netdev}/"), String::new());
        }
        for port in self.enter(root, &format!("{device}/ports")).iter().take(8) {
            let port = format!("{device}/ports/{port}");
            self.files.insert(format!("{port}/"), String::new());
            self.copy(root, &port, &["state", "phys_state", "link_layer", "rate"]);
            self.collect_gids(root, &port);
        }
    }

    /// Keeps the slots in use and one empty slot, which shows that the table was read to its end.
    fn collect_gids(&mut self, root: &Root, port: &str) {
        let mut slots = self.enter(root, &format!("{port}/gids"));
        slots.extend(
            root.list(&format!("{port}/gid_attrs/types"))
                .unwrap_or_default(),
        );
        let mut slots: Vec<u16> = slots.iter().filter_map(|slot| slot.parse().ok()).collect();
        slots.sort_unstable();
        slots.dedup();
        let mut has_empty = false;
        for slot in slots {
            let path = format!("{port}/gids/{slot}");
            let gid = self.load(root, &path, SMALL);
            let empty = gid
                .as_deref()
                .and_then(super::port::parse_gid)
                .is_some_and(|gid| gid.is_unspecified());
            if !empty {
                self.copy(
                    root,
                    port,
                    &[
                        &format!("gid_attrs/types/{slot}"),
                        &format!("gid_attrs/ndevs/{slot}"),
                    ],
                );
            }
            if let Some(gid) = gid.filter(|_| !(empty && has_empty)) {
                self.files.insert(path, gid);
            }
            has_empty |= empty;
        }
    }
}
