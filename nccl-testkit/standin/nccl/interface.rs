//! Chooses the address to listen on, from `NCCL_SOCKET_IFNAME`.

use std::ffi::{c_char, c_int, c_uint};
use std::net::Ipv4Addr;

use crate::ffi::In;
use crate::settings::var;

/// The start of `struct ifaddrs`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    next: In<Entry>,
    name: In<c_char>,
    flags: c_uint,
    address: In<SocketAddress>,
}

/// The start of `struct sockaddr_in`.
#[repr(C)]
#[derive(Clone, Copy)]
struct SocketAddress {
    family: u16,
    port: u16,
    octets: [u8; 4],
}

const AF_INET: u16 = 2;
const IFF_UP: c_uint = 1;

unsafe extern "C" {
    fn getifaddrs(list: &mut In<Entry>) -> c_int;
    fn freeifaddrs(list: In<Entry>);
}

/// NCCL's syntax: prefixes with commas between, `^` to exclude them, `=` for whole names.
fn selects(pattern: &str, name: &str) -> bool {
    let list = pattern.strip_prefix('^');
    let exclude = list.is_some();
    let list = list.unwrap_or(pattern);
    let found = match list.strip_prefix('=') {
        Some(names) => names.split(',').any(|entry| entry == name),
        None => list
            .split(',')
            .any(|prefix| !prefix.is_empty() && name.starts_with(prefix)),
    };
    found != exclude
}

/// The first matching IPv4 interface that is up; loopback when the variable is unset.
pub fn choose() -> Option<(String, Ipv4Addr)> {
    let Some(pattern) = var("NCCL_SOCKET_IFNAME") else {
        return Some(("lo".to_owned(), Ipv4Addr::LOCALHOST));
    };
    let mut list = In::NULL;
    // SAFETY: `list` has room for the pointer, and what it then points to is valid until freed below.
    if unsafe { getifaddrs(&mut list) } != 0 {
        return None;
    }
    let found = std::iter::successors(list.get(), |entry| entry.next.get()).find_map(|entry| {
        let address = entry
            .address
            .get()
            .filter(|address| address.family == AF_INET)?;
        let name = entry.name.text().filter(|name| selects(&pattern, name))?;
        (entry.flags & IFF_UP != 0).then_some((name, address.octets.into()))
    });
    // SAFETY: the list came from `getifaddrs`, and nothing refers to it any more.
    unsafe { freeifaddrs(list) };
    found
}

#[cfg(test)]
mod tests {
    use super::selects;

    #[test]
    fn patterns_follow_nccl() {
        assert!(selects("ib,eth", "eth0"));
        assert!(!selects("=eth", "eth0"));
        assert!(selects("=eth0", "eth0"));
        assert!(!selects("^lo,docker", "docker0"));
        assert!(selects("^=eth", "eth0"));
    }
}
