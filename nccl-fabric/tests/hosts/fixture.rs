//! DGX Sparks as directory trees, written from the documented formats of sysfs and procfs.

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// In PCI order. Devices 0 and 2 are twins on port 0; 1 and 3 on port 1.
pub const DEVICES: [&str; 4] = ["rocep1s0f0", "rocep1s0f1", "roceP2p1s0f0", "roceP2p1s0f1"];
pub const NETDEVS: [&str; 4] = [
    "enp1s0f0np0",
    "enp1s0f1np1",
    "enP2p1s0f0np0",
    "enP2p1s0f1np1",
];
const SLOTS: [&str; 4] = [
    "0000:01:00.0",
    "0000:01:00.1",
    "0002:01:00.0",
    "0002:01:00.1",
];

#[derive(Clone, Debug)]
pub struct Port {
    pub up: bool,
    /// Such as `192.168.100.10/24`.
    pub addresses: Vec<String>,
    pub mtu: u32,
    pub bonded: bool,
}

#[derive(Clone, Debug)]
pub struct Spark {
    pub name: String,
    pub ports: [Port; 4],
    pub management: Option<String>,
    pub env: BTreeMap<String, String>,
    /// Written last, over what the fields above give.
    pub files: BTreeMap<String, Vec<u8>>,
    /// Files and directories deleted after that.
    pub missing: Vec<String>,
    /// Lines added to `/proc/net/route`: interface, network and gateway.
    pub routes: Vec<(&'static str, String, String)>,
}

impl Spark {
    /// With no QSFP cable, on the management network, Wi-Fi and Tailscale, and running Docker.
    pub fn new(index: usize) -> Self {
        let env = [
            ("HOME", "/home/user"),
            ("PATH", "/usr/bin:/bin"),
            ("HF_TOKEN", "hf_hush"),
        ];
        Self {
            name: format!("spark-{}", char::from(b'a' + index as u8)),
            ports: std::array::from_fn(|_| Port {
                up: false,
                addresses: Vec::new(),
                mtu: 1500,
                bonded: false,
            }),
            management: Some(format!("10.0.0.{}/24", 10 + index)),
            env: env
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .into(),
            files: BTreeMap::new(),
            missing: Vec::new(),
            routes: Vec::new(),
        }
    }

    /// Plugs in a cable and addresses its twins.
    pub fn cable(&mut self, cable: usize, addresses: [String; 2]) {
        for (device, address) in [cable, cable + 2].into_iter().zip(addresses) {
            self.ports[device] = Port {
                up: true,
                addresses: vec![address],
                mtu: 9000,
                bonded: false,
            };
        }
    }

    pub fn set(&mut self, name: &str, value: &str) -> &mut Self {
        self.env.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn file(&mut self, path: &str, text: impl AsRef<[u8]>) -> &mut Self {
        self.files.insert(path.to_owned(), text.as_ref().to_vec());
        self
    }

    /// Writes the tree with sysfs's symbolic links, or with plain directories in their place.
    pub fn write(&self, root: &Path, links: bool) {
        let tree = Tree { root, links };
        let environ: String = self
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}\0"))
            .collect();
        tree.put("proc/self/environ", environ);
        tree.put("proc/sys/kernel/hostname", format!("{}\n", self.name));
        tree.put("proc/sys/kernel/osrelease", "6.14.0-1015-nvidia\n");
        tree.put("proc/sys/kernel/arch", "aarch64\n");
        tree.put("proc/cmdline", "root=/dev/nvme0n1p2 ro luks.key=hush\n");
        tree.put("proc/self/limits", limits("16333246464"));
        tree.put(
            "proc/self/status",
            "Name:\tbash\nUid:\t1000\t1000\t1000\t1000\nCapEff:\t0000000000000000\n",
        );
        tree.put(
            "etc/passwd",
            "root:x:0:0::/root:/bin/sh\nuser:hush:1000:1000::/home/user:/bin/bash\n",
        );
        tree.put("proc/meminfo", meminfo(120_000_000, 131_072, 120_000));
        tree.put("etc/nvidia/cx7-hotplug-enabled", "");
        tree.put("dev/infiniband/rdma_cm", "");

        let mut routes = self.routes.clone();
        let mut on_link =
            |name, address: &str| routes.push((name, address.to_owned(), "0.0.0.0".to_owned()));
        tree.interface("lo", 1, None, 65536);
        tree.interface("enP7s7", 2, Some(self.management.is_some()), 1500);
        self.management
            .iter()
            .for_each(|address| on_link("enP7s7", address));
        tree.interface("wlP9s9", 7, Some(true), 1500);
        on_link("wlP9s9", "192.168.1.0/24");
        tree.interface("tailscale0", 8, None, 1280);
        tree.interface("docker0", 9, Some(true), 1500);
        on_link("docker0", "172.17.0.0/16");
        for (index, port) in self.ports.iter().enumerate() {
            let holder = if port.bonded { "bond0" } else { NETDEVS[index] };
            port.addresses
                .iter()
                .for_each(|address| on_link(holder, address));
            tree.device(index, port, holder);
            if port.bonded {
                tree.interface("bond0", 10, Some(true), port.mtu);
            }
        }
        routes.push(("wlP9s9", "0.0.0.0/0".to_owned(), "192.168.1.1".to_owned()));
        let mut table =
            "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT\n"
                .to_owned();
        for (name, network, gateway) in routes {
            let (ip, mask) = split(&network);
            let hex = |ip: u32| format!("{:08X}", ip.swap_bytes());
            let gateway = gateway.parse::<Ipv4Addr>().unwrap().to_bits();
            table += &format!(
                "{name}\t{}\t{}\t0001\t0\t0\t100\t{}\t0\t0\t0\n",
                hex(ip & mask),
                hex(gateway),
                hex(mask)
            );
        }
        tree.put("proc/net/route", table);

        self.files
            .iter()
            .for_each(|(path, text)| tree.put(path, text));
        for path in self.missing.iter().map(|path| root.join(path)) {
            fs::remove_file(&path)
                .or_else(|_| fs::remove_dir_all(&path))
                .unwrap();
        }
    }
}

fn split(address: &str) -> (u32, u32) {
    let (ip, prefix) = address.split_once('/').unwrap();
    let mask = u32::MAX
        .checked_shl(32 - prefix.parse::<u32>().unwrap())
        .unwrap_or(0);
    (ip.parse::<Ipv4Addr>().unwrap().to_bits(), mask)
}

pub fn limits(memlock: &str) -> String {
    format!(
        "Limit                     Soft Limit           Hard Limit           Units     \n\
         Max locked memory         {memlock:<20} {memlock:<20} bytes     \n"
    )
}

/// In KiB.
pub fn meminfo(available: u64, cma_total: u64, cma_free: u64) -> String {
    format!(
        "MemTotal:       127600000 kB\nMemAvailable:   {available} kB\nCmaTotal:       {cma_total} kB\nCmaFree:        {cma_free} kB\n"
    )
}

struct Tree<'a> {
    root: &'a Path,
    links: bool,
}

impl Tree<'_> {
    fn put(&self, path: &str, text: impl AsRef<[u8]>) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    /// Makes the directory `path`, as a relative link to `target` if links are wanted.
    fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.root.join(if self.links { target } else { path })).unwrap();
        if self.links {
            let link = self.root.join(path);
            fs::create_dir_all(link.parent().unwrap()).unwrap();
            let real = link.parent().unwrap().canonicalize().unwrap();
            let depth = real
                .strip_prefix(self.root.canonicalize().unwrap())
                .unwrap()
                .iter()
                .count();
            symlink(PathBuf::from("../".repeat(depth)).join(target), link).unwrap();
        }
    }

    fn interface(&self, name: &str, index: usize, up: Option<bool>, mtu: u32) {
        let put = |file: &str, text: &str| {
            self.put(&format!("sys/class/net/{name}/{file}"), format!("{text}\n"))
        };
        put("ifindex", &index.to_string());
        put("mtu", &mtu.to_string());
        put(
            "operstate",
            up.map_or("unknown", |up| if up { "up" } else { "down" }),
        );
        put("carrier", if up == Some(false) { "0" } else { "1" });
    }

    fn device(&self, index: usize, port: &Port, holder: &str) {
        let (device, netdev) = (DEVICES[index], NETDEVS[index]);
        let pci = format!("sys/devices/pci/{}", SLOTS[index]);
        let class = format!("sys/class/infiniband/{device}");
        self.link(&class, &format!("{pci}/infiniband/{device}"));
        self.link(&format!("{class}/device"), &pci);
        self.link(
            &format!("sys/class/net/{netdev}"),
            &format!("{pci}/net/{netdev}"),
        );
        fs::create_dir_all(self.root.join(format!("{class}/device/net/{netdev}"))).unwrap();
        self.interface(netdev, 3 + index, Some(port.up), port.mtu);
        self.put(
            &format!("sys/class/net/{netdev}/speed"),
            if port.up { "200000\n" } else { "-1\n" },
        );
        self.put(
            &format!("sys/class/infiniband_verbs/uverbs{index}/ibdev"),
            format!("{device}\n"),
        );
        self.put(&format!("dev/infiniband/uverbs{index}"), "");

        let put =
            |file: &str, text: &str| self.put(&format!("{class}/{file}"), format!("{text}\n"));
        put("fw_ver", "28.45.4028");
        put("device/current_link_speed", "32.0 GT/s PCIe");
        put("device/current_link_width", "4");
        put("ports/1/link_layer", "Ethernet");
        put(
            "ports/1/state",
            if port.up { "4: ACTIVE" } else { "1: DOWN" },
        );
        put(
            "ports/1/phys_state",
            if port.up { "5: LinkUp" } else { "3: Disabled" },
        );
        put(
            "ports/1/rate",
            if port.up {
                "200 Gb/sec (2X NDR)"
            } else {
                "40 Gb/sec (4X QDR)"
            },
        );
        let mapped = port.addresses.iter().map(|address| {
            let ip = split(address).0;
            format!(
                "0000:0000:0000:0000:0000:ffff:{:04x}:{:04x}",
                ip >> 16,
                ip & 0xffff
            )
        });
        let gids: Vec<String> = [format!("fe80:0000:0000:0000:4ebb:47ff:fe2a:000{index}")]
            .into_iter()
            .chain(mapped)
            .collect();
        for slot in 0..6 {
            let Some(gid) = gids.get(slot / 2) else {
                put(
                    &format!("ports/1/gids/{slot}"),
                    "0000:0000:0000:0000:0000:0000:0000:0000",
                );
                continue;
            };
            put(&format!("ports/1/gids/{slot}"), gid);
            put(
                &format!("ports/1/gid_attrs/types/{slot}"),
                ["IB/RoCE v1", "RoCE v2"][slot % 2],
            );
            put(
                &format!("ports/1/gid_attrs/ndevs/{slot}"),
                if slot < 2 { netdev } else { holder },
            );
        }
    }
}

/// Hosts with port 1 on common subnets: a direct pair, or more on a switch.
pub fn joined(count: usize) -> Vec<Spark> {
    let host = |index| {
        let mut spark = Spark::new(index);
        spark.cable(
            1,
            [100, 101].map(|net| format!("192.168.{net}.{}/24", 10 + index)),
        );
        spark
    };
    (0..count).map(host).collect()
}

/// A pair whose twins all took link-local addresses, in one /16.
pub fn link_local_pair() -> Vec<Spark> {
    let mut pair = joined(2);
    pair[0].cable(1, ["169.254.35.62/16".into(), "169.254.201.7/16".into()]);
    pair[1].cable(1, ["169.254.90.14/16".into(), "169.254.8.133/16".into()]);
    pair
}

/// Port 0 of each host cabled to port 1 of the next, with no settings.
pub fn bare_ring(count: usize) -> Vec<Spark> {
    let host = |index: usize| {
        let mut spark = Spark::new(index);
        for (cable, link) in [(0, index), (1, (index + count - 1) % count)] {
            spark.cable(
                cable,
                [0, 1].map(|rail| format!("192.168.{}.{}/24", 100 + 2 * link + rail, 10 + index)),
            );
        }
        spark
    };
    (0..count).map(host).collect()
}

/// A ring with the settings that it needs.
pub fn ring(count: usize) -> Vec<Spark> {
    let mut hosts = bare_ring(count);
    for host in &mut hosts {
        host.set("NCCL_SOCKET_IFNAME", "enP7s7")
            .set("NCCL_IB_SUBNET_AWARE_ROUTING", "1");
        host.set("NCCL_IB_MERGE_NICS", "0")
            .set("NCCL_NET_PLUGIN", "none");
        if count > 3 {
            host.set("NCCL_ALGO", "Ring");
        }
    }
    hosts
}

/// A pair with two ports of one PCI domain in a bond, and their twins addressed outside it.
pub fn bonded_pair(mode: &str) -> Vec<Spark> {
    let mut pair = joined(2);
    for (index, host) in pair.iter_mut().enumerate() {
        for cable in [0, 1] {
            host.cable(
                cable,
                [100, 101 + cable].map(|net| format!("192.168.{net}.{}/24", 10 + index)),
            );
            host.ports[cable].bonded = true;
        }
        let members = NETDEVS[..2]
            .iter()
            .map(|name| format!("\nSlave Interface: {name}\nMII Status: up\nSpeed: 200000 Mbps\n"));
        let report = format!(
            "Ethernet Channel Bonding Driver: v6.14.0\n\nBonding Mode: {mode}\nMII Status: up\n{}",
            String::from_iter(members)
        );
        host.file("proc/net/bonding/bond0", report);
    }
    pair
}

/// A pair with every fault that makes one hang.
pub fn hanging_pair() -> Vec<Spark> {
    let mut pair = joined(2);
    pair[0]
        .set("NCCL_IB_HCA", "rocep1s0f1,rocep2p1s0f1")
        .set("NCCL_SOCKET_IFNAME", "docker0");
    pair[1].file("etc/nccl.conf", "# Left from a test\nNCCL_IB_DISABLE=1\n");
    pair[1].file("sys/class/infiniband/rocep1s0f1/fw_ver", "28.43.1014\n");
    pair[1].ports[3].addresses.clear();
    pair[1].ports[1].mtu = 1500;
    pair
}

/// Writes each host under `directory`, and returns their roots.
pub fn write_all(hosts: &[Spark], directory: &Path, links: bool) -> Vec<PathBuf> {
    let write = |(index, host): (usize, &Spark)| {
        let root = directory.join(format!("node{index}"));
        host.write(&root, links);
        root
    };
    hosts.iter().enumerate().map(write).collect()
}

/// A temporary directory, in memory if possible: a host is hundreds of small files.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}
