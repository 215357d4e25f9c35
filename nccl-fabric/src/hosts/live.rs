//! What can be asked only of the running system.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use if_addrs::IfAddr;
use ipnet::IpNet;
use rustix::fs::Access;

use super::root::Root;
use super::snapshot::Facts;

pub(super) const VERBS: &str = "libibverbs.so.1";
pub(super) const MLX5: &str = "libmlx5.so.1";
pub(super) const NET_PLUGIN: &str = "libnccl-net.so";

pub(super) fn facts() -> Facts {
    let relative_conf =
        env::var_os("NCCL_CONF_FILE").is_some_and(|path| Path::new(&path).is_relative());
    let working_directory = env::current_dir()
        .ok()
        .filter(|_| relative_conf)
        .unwrap_or_default();
    let cache = Root::system()
        .read("etc/ld.so.cache", 16 << 20)
        .unwrap_or_default();
    Facts {
        complete: true,
        label: rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned(),
        arch: Some(env::consts::ARCH.to_owned()),
        working_directory: working_directory.to_string_lossy().into_owned(),
        addresses: addresses(),
        shared_objects: [VERBS, MLX5, NET_PLUGIN]
            .map(|name| (name.to_owned(), loader_finds(name, &cache)))
            .into(),
        ..Facts::default()
    }
}

fn addresses() -> Option<Vec<(String, IpNet, bool)>> {
    let interfaces = if_addrs::get_if_addrs().ok()?;
    let addresses = interfaces.iter().filter_map(|interface| {
        let prefix = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let net = IpNet::new(interface.ip(), prefix).ok()?;
        Some((interface.name.clone(), net, interface.is_oper_up()))
    });
    Some(addresses.collect())
}

fn loader_finds(name: &str, cache: &[u8]) -> bool {
    let search = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let system = [multiarch.as_str(), "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    let mut directories = env::split_paths(&search).chain(system);
    directories.any(|directory| directory.join(name).is_file())
        || memchr::memmem::find(cache, format!("/{name}\0").as_bytes()).is_some()
}

/// Whether a verbs device node can be used. In a copy, a plain file stands for the node.
pub(super) fn try_node(root: &Root, path: &str, live: bool) -> io::Result<()> {
    let path = root.resolve(path)?;
    if live {
        // A container's device rules show only on opening.
        File::options().read(true).write(true).open(path).map(drop)
    } else if fs::metadata(&path)?.is_file() {
        File::open(path).map(drop)
    } else {
        Ok(rustix::fs::access(
            &path,
            Access::READ_OK | Access::WRITE_OK,
        )?)
    }
}
