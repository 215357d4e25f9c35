use nccl_fabric::hosts::Release;

use crate::clusters::all;
use crate::fixture::*;
use crate::paste::{cure_with_env, expect_and_cure};
use crate::{cluster, expect, stock, with_library};

#[test]
fn a_ring_needs_routing_in_both_library_and_settings() {
    let text = expect_and_cure(
        all(ring(3), |host| {
            drop(host.env.remove("NCCL_IB_SUBNET_AWARE_ROUTING"))
        }),
        &["no-subnet-routing"],
    );
    assert!(text.contains("110"));
    let findings = expect(
        &with_library(&ring(3), &stock(Release(2, 29, 7))),
        &["no-subnet-routing"],
    );
    assert!(
        findings[0]
            .evidence
            .starts_with("NCCL 2.29.7 (/opt/nccl/libnccl.so.2) ignores")
    );

    let mut fork = stock(Release(2, 29, 7));
    fork.subnet_routing = Some(true);
    expect(&with_library(&ring(3), &fork), &[]);
    let mapped =
        "ffff8000-ffff9000 r-xp 00000000 103:02 7 /usr/lib/aarch64-linux-gnu/libnccl.so.2.29.7\n";
    expect(
        &cluster(&all(ring(3), |host| {
            _ = host.file("proc/self/maps", mapped)
        })),
        &["no-subnet-routing"],
    );
    for count in [3, 4] {
        assert_eq!(
            cure_with_env(bare_ring(count)).contains("NCCL_ALGO=Ring"),
            count == 4
        );
    }
}

#[test]
fn narrow_links_inside_one_slash_24_need_the_prefix_length() {
    let mut hosts = ring(3);
    for (index, host) in hosts.iter_mut().enumerate() {
        for (cable, link) in [(0, index), (1, (index + 2) % 3)] {
            host.cable(
                cable,
                [0, 1].map(|rail| format!("10.9.0.{}/30", 8 * link + 4 * rail + 1 + cable)),
            );
        }
    }
    assert!(cure_with_env(hosts.clone()).contains("export NCCL_IB_SUBNET_PREFIX_LEN=30\n"));
    expect_and_cure(hosts, &["no-subnet-routing"]);
}

#[test]
fn a_ring_starts_on_a_network_that_all_share_and_without_a_plugin() {
    expect_and_cure(
        all(ring(3), |host| {
            _ = host.set("NCCL_SOCKET_IFNAME", NETDEVS[0])
        }),
        &["bootstrap-unreachable"],
    );
    let wifi_only = all(ring(3), |host| {
        host.management = None;
        host.env.remove("NCCL_SOCKET_IFNAME");
    });
    assert!(
        expect_and_cure(wifi_only, &["bootstrap-unreachable"])
            .contains("NCCL_SOCKET_IFNAME=wlP9s9")
    );
    expect_and_cure(
        all(ring(3), |host| _ = host.set("NCCL_NET_PLUGIN", "spcx")),
        &["net-plugin"],
    );
}

#[test]
fn a_ring_of_four_is_put_in_cable_order() {
    let mut hosts = ring(4);
    assert_eq!(cluster(&hosts).cable_order(), [0, 1, 2, 3]);
    assert_eq!(cluster(&hosts).diagonals(), [(0, 2), (1, 3)]);
    hosts.swap(1, 2);
    let findings = expect(&cluster(&hosts), &["rank-order"]);
    assert!(
        findings[0]
            .fix
            .ends_with("--hosts spark-a,spark-b,spark-c,spark-d")
    );
    let ordered: Vec<Spark> = cluster(&hosts)
        .cable_order()
        .iter()
        .map(|&rank| hosts[rank].clone())
        .collect();
    expect(&cluster(&ordered), &[]);

    let mut backwards = ring(4);
    backwards.reverse();
    expect(&cluster(&backwards), &[]);
    assert_eq!(cluster(&backwards).cable_order(), [0, 1, 2, 3]);
}

#[test]
fn forwarding_across_the_diagonal_is_no_cable() {
    let mut hosts = ring(4);
    hosts[0].routes.push((
        NETDEVS[0],
        "192.168.102.0/24".into(),
        "192.168.100.11".into(),
    ));
    hosts[2].routes.push((
        NETDEVS[1],
        "192.168.100.0/24".into(),
        "192.168.102.11".into(),
    ));
    assert_eq!(cluster(&hosts).diagonals(), [(0, 2), (1, 3)]);
}

#[test]
fn trees_are_kept_off_a_ring_of_four() {
    let algo = |value: &'static str| all(ring(4), move |host| _ = host.set("NCCL_ALGO", value));
    for safe in ["ring", "^Tree,PAT", "tree;allreduce:ring;broadcast:ring"] {
        expect(&cluster(&algo(safe)), &[]);
    }
    for unsafe_on_ring in [
        "Tree",
        "Ring,Tree",
        "^Tree",
        "ring;allreduce:tree",
        "allreduce:ring",
    ] {
        expect_and_cure(algo(unsafe_on_ring), &["tree-on-ring"]);
    }
    expect_and_cure(
        all(ring(4), |host| _ = host.set("NCCL_CUMEM_ENABLE", "0")),
        &["tree-on-ring"],
    );

    let switchless = all(ring(4), |host| {
        _ = host
            .set("NCCL_SWITCHLESS_RING_ONLY", "1")
            .env
            .remove("NCCL_ALGO")
    });
    let mut library = stock(Release(2, 30, 7));
    expect(
        &with_library(&switchless, &library),
        &["tree-on-ring", "config-ignored"],
    );
    library.switchless = Some(true);
    assert_eq!(expect(&with_library(&switchless, &library), &[]), []);
    assert!(
        with_library(&switchless, &library)
            .describe()
            .contains("switchless patch")
    );
    let merged = all(switchless, |host| _ = host.set("NCCL_IB_MERGE_NICS", "1"));
    expect(&with_library(&merged, &library), &["no-subnet-routing"]);
}
