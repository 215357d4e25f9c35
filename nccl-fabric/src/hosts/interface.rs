//! Network interfaces, their subnets and their bonds.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::root::is_name;
use super::snapshot::Snapshot;

/// An IPv4 address and its subnet. A GID shows only the first, and a route only the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Address {
    pub net: Ipv4Net,
    pub knows_host: bool,
    pub knows_prefix: bool,
}

impl Address {
    pub fn alone(ip: Ipv4Addr) -> Self {
        let net = Ipv4Net::new_assert(ip, if ip.is_link_local() { 16 } else { 24 });
        Self {
            net,
            knows_host: true,
            knows_prefix: false,
        }
    }

    pub fn ip(&self) -> Option<Ipv4Addr> {
        self.knows_host.then(|| self.net.addr())
    }

    pub fn is_link_local(&self) -> bool {
        self.net.addr().is_link_local()
    }

    pub fn shares_subnet(&self, other: &Self) -> bool {
        let prefix = match (self.knows_prefix, other.knows_prefix) {
            (true, false) => self.net.prefix_len(),
            (false, true) => other.net.prefix_len(),
            _ if self.knows_host && other.knows_host => {
                self.net.prefix_len().max(other.net.prefix_len())
            }
            _ => self.net.prefix_len().min(other.net.prefix_len()),
        };
        self.matches(other, prefix)
    }

    /// Whether the first `prefix` bits, at most 32, agree.
    pub fn matches(&self, other: &Self, prefix: u8) -> bool {
        Ipv4Net::new_assert(self.net.addr(), prefix).contains(&other.net.addr())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.knows_prefix {
            self.net.fmt(f)
        } else {
            self.net.addr().fmt(f)
        }
    }
}

#[derive(Default)]
pub(super) struct Interface {
    pub name: String,
    pub index: Option<u32>,
    pub running: Option<bool>,
    pub mtu: Option<u32>,
    pub addresses: Vec<Address>,
    /// Whether it has any address that NCCL's sockets could use.
    pub addressed: Option<bool>,
    /// The networks reached through a gateway, and that gateway.
    pub routes: Vec<(Ipv4Net, Ipv4Addr)>,
}

impl Interface {
    pub fn may_be_usable(&self) -> bool {
        self.running != Some(false) && self.addressed != Some(false)
    }

    /// Whether it leads only to this host and its containers.
    pub fn is_local(&self) -> bool {
        let bridges = ["docker", "virbr", "veth", "lxdbr", "lxcbr", "podman"];
        let compose = self
            .name
            .strip_prefix("br-")
            .is_some_and(|id| id.len() == 12);
        self.name == "lo" || compose || bridges.iter().any(|prefix| self.name.starts_with(prefix))
    }

    /// Whether it is a VPN's, whose routes `/proc/net/route` need not show.
    pub fn is_tunnel(&self) -> bool {
        ["tailscale", "wg", "tun", "zt"]
            .iter()
            .any(|prefix| self.name.starts_with(prefix))
    }

    pub fn has_default_route(&self) -> bool {
        self.routes.iter().any(|(net, _)| net.prefix_len() == 0)
    }
}

pub(super) struct Bond {
    pub name: String,
    /// As `/sys/class/net/*/bonding/mode` names it.
    pub mode: Option<String>,
    pub members: Vec<String>,
}

/// Whether the snapshot says which interfaces have addresses.
pub(super) fn shows_addresses(snapshot: &Snapshot) -> bool {
    snapshot.facts.addresses.is_some() || routes(snapshot).next().is_some()
}

fn routes(snapshot: &Snapshot) -> impl Iterator<Item = (&str, Ipv4Net, Ipv4Addr)> {
    let ip = |hex: &str| {
        Some(Ipv4Addr::from(
            u32::from_str_radix(hex, 16).ok()?.to_le_bytes(),
        ))
    };
    let lines = snapshot
        .text("proc/net/route")
        .unwrap_or_default()
        .lines()
        .take(4096);
    lines.filter_map(move |line| {
        let [name, destination, gateway, _, _, _, _, mask, ..] =
            line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let net = Ipv4Net::with_netmask(ip(destination)?, ip(mask)?).ok()?;
        (is_name(name) && name != "*").then_some((name, net, ip(gateway)?))
    })
}

/// The interfaces, in the order in which NCCL meets them as far as that is known.
pub(super) fn read_interfaces(snapshot: &Snapshot) -> Vec<Interface> {
    let mut all: BTreeMap<String, Interface> = BTreeMap::new();
    for name in snapshot.children("sys/class/net") {
        let file = |file: &str| format!("sys/class/net/{name}/{file}");
        let running = match snapshot.value(&file("operstate")) {
            Some("up") => Some(true),
            Some("down" | "lowerlayerdown" | "dormant" | "notpresent") => Some(false),
            _ => snapshot
                .number::<u8>(&file("carrier"))
                .map(|carrier| carrier == 1),
        };
        let (index, mtu) = (
            snapshot.number(&file("ifindex")),
            snapshot.number(&file("mtu")),
        );
        all.insert(
            name,
            Interface {
                index,
                running,
                mtu,
                ..Interface::default()
            },
        );
    }
    for (name, net, gateway) in routes(snapshot) {
        let interface = all.entry(name.to_owned()).or_default();
        if !gateway.is_unspecified() || net.prefix_len() == 0 {
            interface.routes.push((net, gateway));
        } else if snapshot.facts.addresses.is_none() {
            interface.addresses.push(Address {
                net,
                knows_host: false,
                knows_prefix: true,
            });
        }
    }
    for (name, net, running) in snapshot
        .facts
        .addresses
        .iter()
        .flatten()
        .filter(|(name, ..)| is_name(name))
    {
        let interface = all.entry(name.clone()).or_default();
        interface.running = Some(*running);
        interface.addressed = Some(true);
        if let IpNet::V4(net) = *net {
            interface.addresses.push(Address {
                net,
                knows_host: true,
                knows_prefix: true,
            });
        }
    }
    let shown = shows_addresses(snapshot);
    let mut interfaces = Vec::new();
    for (name, mut interface) in all {
        interface.name = name;
        // Desktops add a 169.254/16 route to an interface that has no such address.
        interface
            .addresses
            .sort_by_key(|address| !address.knows_host && address.is_link_local());
        let hidden =
            snapshot.facts.addresses.is_none() && (interface.name == "lo" || interface.is_tunnel());
        if !interface.addresses.is_empty() || !interface.routes.is_empty() {
            interface.addressed = Some(true);
        } else if shown && !hidden {
            interface.addressed.get_or_insert(false);
        }
        interfaces.push(interface);
    }
    interfaces.sort_by_key(|interface| (interface.addresses.is_empty(), interface.index));
    interfaces
}

pub(super) fn read_bonds(snapshot: &Snapshot) -> Vec<Bond> {
    let interfaces = snapshot.children("sys/class/net");
    let masters: Vec<(&String, String)> = interfaces
        .iter()
        .filter_map(|name| {
            Some((
                name,
                snapshot.name_in(&format!("sys/class/net/{name}/master"))?,
            ))
        })
        .collect();
    let mut names = snapshot.children("proc/net/bonding");
    let is_bond = |name: &&String| {
        !snapshot
            .children(&format!("sys/class/net/{name}/bonding"))
            .is_empty()
    };
    names.extend(interfaces.iter().filter(is_bond).cloned());
    names.extend(
        masters
            .iter()
            .map(|(_, master)| master.clone())
            .filter(|master| master.starts_with("bond")),
    );
    names.sort();
    names.dedup();
    let bond = |name: String| {
        let report = format!("proc/net/bonding/{name}");
        let sysfs = format!("sys/class/net/{name}/bonding");
        let mode = snapshot
            .field(&report, "Bonding Mode:")
            .or(snapshot.value(&format!("{sysfs}/mode")));
        let reported = snapshot.text(&report).unwrap_or_default().lines();
        let members = reported
            .filter_map(|line| line.strip_prefix("Slave Interface:"))
            .chain(
                snapshot
                    .value(&format!("{sysfs}/slaves"))
                    .unwrap_or_default()
                    .split(' '),
            )
            .chain(
                masters
                    .iter()
                    .filter(|(_, master)| *master == name)
                    .map(|(member, _)| member.as_str()),
            );
        let mut members: Vec<String> = members
            .map(str::trim)
            .filter(|member| is_name(member))
            .map(str::to_owned)
            .collect();
        members.sort();
        members.dedup();
        Bond {
            mode: mode.and_then(mode_name).map(str::to_owned),
            name,
            members,
        }
    };
    names.into_iter().map(bond).collect()
}

fn mode_name(description: &str) -> Option<&'static str> {
    let modes = [
        ("round-robin", "balance-rr"),
        ("active-backup", "active-backup"),
        ("xor", "balance-xor"),
        ("broadcast", "broadcast"),
        ("802.3ad", "802.3ad"),
        ("transmit load", "balance-tlb"),
        ("adaptive load", "balance-alb"),
    ];
    let described =
        |(words, name): &(&str, &str)| description.contains(words) || description.contains(name);
    modes.into_iter().find(described).map(|(_, name)| name)
}
