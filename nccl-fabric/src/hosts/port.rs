//! One port of an RDMA device.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use ipnet::Ipv4Net;

use super::interface::{Address, Bond, Interface, shows_addresses};
use super::list::List;
use super::settings::Settings;
use super::snapshot::Snapshot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pci {
    pub domain: u32,
    pub bus: u32,
    pub function: u32,
}

impl Pci {
    /// From `0002:01:00.1`.
    fn from_slot(slot: &str) -> Option<Self> {
        let numbers: Option<Vec<u32>> = slot
            .split([':', '.'])
            .map(|n| u32::from_str_radix(n, 16).ok())
            .collect();
        let [domain, bus, _, function] = numbers?[..] else {
            return None;
        };
        Some(Self {
            domain,
            bus,
            function,
        })
    }

    /// From a name that udev made, such as `roceP2p1s0f1` or `enp1s0f1np1`.
    fn from_name(name: &str) -> Option<Self> {
        let path = name.strip_prefix("roce").or(name.strip_prefix("en"))?;
        let (domain, path) = path.split_once('p')?;
        let domain = if domain.is_empty() {
            0
        } else {
            domain.strip_prefix('P')?.parse().ok()?
        };
        let (bus, path) = path.split_once('s')?;
        let function = path.split_once('f')?.1.split('n').next()?;
        Some(Self {
            domain,
            bus: bus.parse().ok()?,
            function: function.parse().ok()?,
        })
    }
}

pub(super) struct Gid {
    /// `None` if a copy shows that the slot is in use, but not what it holds.
    pub value: Option<Ipv6Addr>,
    pub roce_version: Option<i64>,
    pub netdev: Option<String>,
}

pub(super) fn parse_gid(text: &str) -> Option<Ipv6Addr> {
    text.trim().parse().ok()
}

pub(super) struct Port {
    pub device: String,
    pub number: i64,
    pub pci: Option<Pci>,
    pub mlx5: bool,
    pub active: Option<bool>,
    pub state: Option<String>,
    pub ethernet: bool,
    pub gbps: Option<f64>,
    pub firmware: Option<String>,
    /// GT/s and lanes.
    pub pcie: (Option<f64>, Option<u32>),
    pub pcie_most: (Option<f64>, Option<u32>),
    pub netdev: Option<String>,
    /// The interface that holds the address: `netdev`, or a bond or VLAN above it.
    pub interface: Option<String>,
    pub bond: Option<String>,
    pub mtu: Option<u32>,
    /// The slots in use.
    pub gids: BTreeMap<i64, Gid>,
    pub shows_gids: bool,
    pub addresses: Vec<Address>,
    /// Whether it has the address that RoCE needs.
    pub addressed: Option<bool>,
    /// Whether `NCCL_IB_HCA` admits it.
    pub listed: bool,
}

pub(super) struct Context<'a> {
    pub snapshot: &'a Snapshot,
    pub settings: &'a Settings,
    pub interfaces: &'a [Interface],
    pub bonds: &'a [Bond],
}

impl Context<'_> {
    /// Every port, in the order in which NCCL numbers them.
    pub fn ports(&self) -> Vec<Port> {
        let mut ports = Vec::new();
        for device in self.snapshot.children("sys/class/infiniband") {
            let numbers = self
                .snapshot
                .children(&format!("sys/class/infiniband/{device}/ports"));
            let mut numbers: Vec<i64> = numbers
                .iter()
                .filter_map(|number| number.parse().ok())
                .collect();
            if numbers.is_empty() {
                numbers.push(1);
            }
            ports.extend(numbers.into_iter().map(|number| self.port(&device, number)));
        }
        ports.sort_by_key(|port| (port.pci.is_none(), port.pci));
        ports
    }

    fn interface(&self, name: Option<&String>) -> Option<&Interface> {
        self.interfaces
            .iter()
            .find(|interface| Some(&interface.name) == name)
    }

    fn gids(&self, port: &str) -> BTreeMap<i64, Gid> {
        let files = self.snapshot;
        let slots = [
            files.children(&format!("{port}/gids")),
            files.children(&format!("{port}/gid_attrs/types")),
        ];
        let gid = |slot: &String| {
            let roce_version = files
                .value(&format!("{port}/gid_attrs/types/{slot}"))
                .and_then(|kind| match kind {
                    "RoCE v2" => Some(2),
                    _ => kind.ends_with("RoCE v1").then_some(1),
                });
            let value = files
                .value(&format!("{port}/gids/{slot}"))
                .and_then(parse_gid);
            // Older kernels show an empty slot as the default prefix alone.
            let empty =
                value.is_some_and(|gid| gid.is_unspecified() || gid.to_bits() == 0xfe80 << 112);
            let netdev = files.name_in(&format!("{port}/gid_attrs/ndevs/{slot}"));
            (!empty).then_some((
                slot.parse().ok()?,
                Gid {
                    value,
                    roce_version,
                    netdev,
                },
            ))
        };
        slots.iter().flatten().filter_map(gid).collect()
    }

    fn port(&self, device: &str, number: i64) -> Port {
        let files = self.snapshot;
        let directory = format!("sys/class/infiniband/{device}");
        let port = format!("{directory}/ports/{number}");
        let pci_file = |name: &str| format!("{directory}/device/{name}");
        let gids = self.gids(&port);
        let slot = files
            .field(&pci_file("uevent"), "PCI_SLOT_NAME=")
            .and_then(Pci::from_slot);
        let pci = slot.or_else(|| Pci::from_name(device));

        let netdevs = files.children(&pci_file("net"));
        let in_table = |name: &&String| gids.values().any(|gid| gid.netdev.as_ref() == Some(name));
        let by_name = || {
            self.interfaces
                .iter()
                .map(|i| &i.name)
                .find(|name| pci.is_some() && Pci::from_name(name) == pci)
        };
        let netdev = netdevs
            .iter()
            .find(in_table)
            .or(netdevs.first())
            .or_else(by_name)
            .or_else(|| gids.values().find_map(|gid| gid.netdev.as_ref()))
            .cloned();
        let owns = |bond: &&Bond| {
            netdev
                .as_ref()
                .is_some_and(|name| bond.members.contains(name) || bond.name == *name)
        };
        let bond = self.bonds.iter().find(owns).map(|bond| bond.name.clone());
        let ipv4 = || {
            gids.values()
                .filter_map(|gid| Some((gid.value?.to_ipv4_mapped()?, gid)))
        };
        let upper = ipv4()
            .find_map(|(_, gid)| gid.netdev.clone())
            .filter(|name| Some(name) != netdev.as_ref());
        let interface = upper.or(bond.clone()).or(netdev.clone());
        let (lower, holder) = (
            self.interface(netdev.as_ref()),
            self.interface(interface.as_ref()),
        );

        let mut addresses: Vec<Address> = Vec::new();
        for (ip, gid) in ipv4() {
            let owners = self
                .interface(gid.netdev.as_ref())
                .into_iter()
                .chain(holder);
            let subnets = owners
                .flat_map(|owner| &owner.addresses)
                .filter(|subnet| subnet.net.contains(&ip));
            let address = match subnets
                .map(|subnet| subnet.net.prefix_len())
                .filter(|&prefix| prefix < 32)
                .max()
            {
                Some(prefix) => Address {
                    net: Ipv4Net::new_assert(ip, prefix),
                    knows_host: true,
                    knows_prefix: true,
                },
                None => Address::alone(ip),
            };
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        let slots = files.children(&format!("{port}/gids"));
        let shows_gids = !slots.is_empty();
        let has_empty_slot = slots
            .iter()
            .any(|slot| slot.parse().is_ok_and(|slot| !gids.contains_key(&slot)));
        let table_is_whole = shows_gids && gids.values().all(|gid| gid.value.is_some());
        let table_is_final = table_is_whole && has_empty_slot && bond.is_none();
        if addresses.is_empty() && !table_is_final {
            addresses.extend(holder.into_iter().flat_map(|holder| &holder.addresses));
        }
        let ethernet = match files.value(&format!("{port}/link_layer")) {
            Some(layer) => layer != "InfiniBand",
            None => !device.starts_with("ib"),
        };
        let pinned = gids
            .get(&self.settings.integer("NCCL_IB_GID_INDEX"))
            .and_then(|gid| gid.value);
        let on_ipv6 = self.settings.is("NCCL_IB_ADDR_FAMILY", "AF_INET6")
            || pinned.is_some_and(|gid| !gid.is_unicast_link_local());
        let addressed = if !addresses.is_empty() {
            Some(true)
        } else if !ethernet || on_ipv6 {
            None
        } else {
            (table_is_whole || shows_addresses(files) && interface.is_some()).then_some(false)
        };

        let state = files
            .value(&format!("{port}/state"))
            .filter(|state| state.contains(|c: char| c.is_ascii_uppercase()));
        let physical = files.value(&format!("{port}/phys_state"));
        let states = ["DOWN", "INIT", "ARMED", "ACTIVE"];
        let active = state
            .filter(|state| states.iter().any(|known| state.contains(known)))
            .map(|state| state.ends_with("ACTIVE"))
            .or(physical
                .filter(|state| state.ends_with("LinkUp"))
                .map(|_| true))
            .or(lower.and_then(|lower| lower.running));
        let speed = netdev
            .as_ref()
            .and_then(|name| files.number::<f64>(&format!("sys/class/net/{name}/speed")));
        let rates = [
            files.number(&format!("{port}/rate")),
            speed.map(|mbps| mbps / 1000.0),
        ];
        let speed_of = |name| {
            files
                .number::<f64>(&pci_file(name))
                .filter(|&speed| speed > 0.0)
        };
        let width_of = |name| {
            files
                .number::<u32>(&pci_file(name))
                .filter(|width| (1..=32).contains(width))
        };
        let hca = List::parse(self.settings.value("NCCL_IB_HCA").unwrap_or_default());
        Port {
            device: device.to_owned(),
            number,
            pci: pci.or_else(|| Pci::from_name(netdev.as_ref()?)),
            mlx5: files.field(&pci_file("uevent"), "DRIVER=") == Some("mlx5_core"),
            active,
            state: state.map(|state| crate::printable(&state_words(state, physical))),
            ethernet,
            gbps: rates
                .into_iter()
                .flatten()
                .filter(|&rate| rate > 0.0)
                .reduce(f64::min),
            firmware: files
                .name_in(&format!("{directory}/fw_ver"))
                .filter(|version| version.starts_with(|c: char| c.is_ascii_digit())),
            pcie: (
                speed_of("current_link_speed"),
                width_of("current_link_width"),
            ),
            pcie_most: (speed_of("max_link_speed"), width_of("max_link_width")),
            mtu: [lower, holder]
                .iter()
                .filter_map(|interface| (*interface)?.mtu)
                .filter(|&mtu| mtu > 0)
                .min(),
            netdev,
            interface,
            bond,
            gids,
            shows_gids,
            addresses,
            addressed,
            listed: hca.selects(device, Some(number)),
        }
    }
}

/// `DOWN, Disabled` from `1: DOWN` and `3: Disabled`.
fn state_words(state: &str, physical: Option<&str>) -> String {
    let words = [Some(state), physical].into_iter().flatten();
    super::shell::listed(words.filter_map(|text| text.rsplit(": ").next()))
}

impl Port {
    pub fn is_up(&self) -> bool {
        self.active == Some(true)
    }

    pub fn is_down(&self) -> bool {
        self.active == Some(false)
    }

    /// Whether NCCL would use it.
    pub fn is_selected(&self) -> bool {
        self.is_up() && self.listed
    }

    pub fn domain(&self) -> Option<u32> {
        self.pci.map(|pci| pci.domain)
    }

    /// The interface to name in a command.
    pub fn interface_word(&self) -> String {
        self.interface.as_deref().map_or_else(
            || {
                format!(
                    "\"$(ls {})\"",
                    super::shell::quote(&format!(
                        "/sys/class/infiniband/{}/device/net",
                        self.device
                    ))
                )
            },
            super::shell::quote,
        )
    }

    /// The slot that NCCL takes when none is pinned, if the table shows enough to tell.
    pub fn default_gid(&self, settings: &Settings) -> Option<i64> {
        let unsure = |gid: &Gid| gid.value.is_none();
        if !self.shows_gids
            || self.gids.values().any(unsure)
            || settings.is("NCCL_IB_ADDR_FAMILY", "AF_INET6")
        {
            return None;
        }
        let range = settings
            .value("NCCL_IB_ADDR_RANGE")
            .and_then(|range| range.parse::<Ipv4Net>().ok());
        let in_range = |gid: &Gid| {
            gid.value
                .and_then(|gid| gid.to_ipv4_mapped())
                .is_some_and(|ip| range.is_none_or(|range| range.contains(&ip)))
        };
        let version = settings.integer("NCCL_IB_ROCE_VERSION_NUM");
        let candidates = || self.gids.iter().filter(|(_, gid)| in_range(gid));
        let best = candidates().find(|(_, gid)| gid.roce_version == Some(version));
        let untyped = || candidates().rfind(|(_, gid)| gid.roce_version.is_none());
        Some(
            best.or_else(untyped)
                .or(candidates().next())
                .map_or(0, |(&slot, _)| slot),
        )
    }

    /// The slot that NCCL takes.
    pub fn gid_in_use(&self, settings: &Settings) -> Option<i64> {
        let pinned = settings.integer("NCCL_IB_GID_INDEX");
        if pinned >= 0 {
            Some(pinned)
        } else {
            self.default_gid(settings)
        }
    }

    pub fn address_in(&self, slot: i64) -> Option<Address> {
        let ip = self.gids.get(&slot)?.value?.to_ipv4_mapped()?;
        self.addresses
            .iter()
            .copied()
            .find(|address| address.ip() == Some(ip))
    }
}
