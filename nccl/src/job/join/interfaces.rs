//! This host's addresses, in the order that others should try them.

use std::net::IpAddr;

use crate::job::placement::Env;

const MAX_ADDRESSES: usize = 16;

/// Bridges that exist on many hosts with the same address, and lead to none of the others.
const LOCAL_BRIDGES: [&str; 4] = ["docker", "br-", "virbr", "veth"];

/// Every address that another host might reach. `NCCL_SOCKET_IFNAME` orders them and rules out none.
pub(super) fn own_addresses(env: Env<'_>) -> Vec<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default().into_iter();
    let interfaces = interfaces.map(|interface| (interface.ip(), interface.name));
    order(interfaces.collect(), env.get("NCCL_SOCKET_IFNAME"))
}

fn order(mut interfaces: Vec<(IpAddr, String)>, hint: Option<String>) -> Vec<IpAddr> {
    interfaces.retain(|(ip, _)| match ip {
        // Sparks are often cabled with IPv4 link-local addresses. IPv6 ones need a scope.
        IpAddr::V4(ip) => !ip.is_loopback(),
        IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
    });
    interfaces.sort_by_key(|(ip, name)| {
        let passed_over = hint.as_ref().is_some_and(|hint| !selects(hint, name));
        let is_bridge = LOCAL_BRIDGES.iter().any(|prefix| name.starts_with(prefix));
        (passed_over, is_bridge, ip.is_ipv6())
    });
    let addresses = interfaces.into_iter().map(|(ip, _)| ip);
    addresses.take(MAX_ADDRESSES).collect()
}

/// NCCL's syntax: a list of prefixes, after `^` to exclude them and `=` to match whole names.
fn selects(hint: &str, name: &str) -> bool {
    let list = hint.trim_start_matches('^');
    let mut entries = list.trim_start_matches('=').split(',');
    let listed =
        entries.any(|entry| name == entry || !list.starts_with('=') && name.starts_with(entry));
    listed != hint.starts_with('^')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ordered(hint: Option<&str>) -> String {
        let interfaces = [
            ("127.0.0.1", "lo"),
            ("172.17.0.1", "docker0"),
            ("fd00::1", "eth0"),
            ("fe80::1", "eth0"),
            ("10.0.0.1", "eth0"),
            ("169.254.3.4", "enp1s0f1np1"),
        ];
        let interfaces = interfaces.map(|(ip, name)| (ip.parse().unwrap(), name.to_owned()));
        format!("{:?}", order(interfaces.into(), hint.map(str::to_owned)))
    }

    #[test]
    fn the_hint_orders_addresses_and_drops_none() {
        let unhinted = "[10.0.0.1, 169.254.3.4, fd00::1, 172.17.0.1]";
        let fabric_first = "[169.254.3.4, 10.0.0.1, fd00::1, 172.17.0.1]";
        for hint in [None, Some("lo"), Some("=enp"), Some("nothing")] {
            assert_eq!(ordered(hint), unhinted, "{hint:?}");
        }
        for hint in [
            "enp",
            "ib,enp1",
            "=enp1s0f1np1",
            "^eth,docker",
            "^=eth0,docker0",
        ] {
            assert_eq!(ordered(Some(hint)), fabric_first, "{hint}");
        }
    }
}
