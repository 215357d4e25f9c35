//! The readers against a real kernel's soft RoCE device and bond, in a virtual machine.

use std::process::Command;

use nccl_fabric::hosts::Counters;
use serde_json::{Value, json};

use crate::{Ran, bench, run};

#[test]
#[ignore = "needs QEMU and Debian's kernel: see boot-kernel"]
fn real_devices_and_bonds_are_read() {
    if std::env::var_os("IN_TEST_KERNEL").is_some() {
        return in_the_guest();
    }
    let output = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/cluster/boot-kernel"
    ))
    .arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/guest"))
    .arg(std::env::current_exe().unwrap())
    .args([
        "kernel::real_devices_and_bonds_are_read",
        env!("CARGO_BIN_EXE_nccl-bench"),
    ])
    .output()
    .unwrap();
    let console = String::from_utf8_lossy(&output.stdout).replace('\u{1b}', "");
    println!("{console}\n{}", String::from_utf8_lossy(&output.stderr));
    assert!(console.contains("1 passed") && console.contains("guest status 0"));
}

/// BusyBox's shell prefers its own `ip` to the one on the path.
fn shell(script: &str) {
    let ran =
        run(Command::new("sh").args(["-ec", &format!("ip() {{ /tools/ip \"$@\"; }}\n{script}")]));
    assert_eq!(ran.status, 0, "{script}\n{}{}", ran.stdout, ran.stderr);
}

/// Asserts the alarms, which a saved copy must show too.
#[track_caller]
fn expect(settings: &[(&str, &str)], alarms: &[&str]) -> Value {
    shell("rm -rf /tmp/saved; sleep 1");
    let live = run(bench().envs(settings.iter().copied()).args([
        "doctor",
        "--json",
        "--save",
        "/tmp/saved",
    ]));
    let copy =
        |args: &[&str]| -> Ran { run(bench().args(["doctor", "--root", "/tmp/saved"]).args(args)) };
    println!("{}", copy(&[]).stdout);
    assert_eq!(live.alarms(), alarms);
    assert_eq!(copy(&["--json"]).json(), live.json());
    live.json()
}

fn paste_fixes(report: &Value) {
    for finding in report["findings"].as_array().unwrap() {
        shell(finding["fix"].as_str().unwrap());
    }
}

fn in_the_guest() {
    shell("hostname first; ip link set lo up");
    assert!(
        run(bench().arg("doctor"))
            .stdout
            .contains("This host has no RDMA hardware.")
    );

    shell("for module in /modules/*; do insmod $module; done");
    shell("ip link add near type veth peer name far; ip link set near up; ip link set far up");
    shell("rdma link add rxe0 type rxe netdev near");
    paste_fixes(&expect(&[], &["mtu-low", "rail-no-address"]));
    let device = &expect(&[], &[])["hosts"][0]["devices"][0];
    assert_eq!(
        [&device["addresses"], &device["mtu"], &device["gid_index"]],
        [&json!(["192.168.100.11/24"]), &json!(9000), &json!(1)]
    );
    // The files alone, without the system calls, show the same subnet.
    assert_eq!(
        run(bench().args(["doctor", "--json", "--root", "/"])).json()["hosts"][0]["devices"][0],
        *device
    );
    shell("mv /tmp/saved /tmp/first; ip link set far mtu 9000");

    expect(
        &[("NCCL_IB_GID_INDEX", "3"), ("NCCL_SOCKET_IFNAME", "far")],
        &["gid-index", "ifname-no-match"],
    );
    shell("mv /dev/infiniband /dev/hidden");
    expect(&[], &["no-rdma-access", "tcp-fallback"]);
    shell("mv /dev/hidden /dev/infiniband");

    let before = Counters::read();
    assert!(Counters::read().since(&before).is_idle());
    shell("test='ib_write_bw -d rxe0 -x 1 -n 50 -F'; $test & sleep 5; $test 192.168.100.11; wait");
    let traffic = Counters::read().since(&before);
    println!("{traffic}");
    assert!(
        traffic.carriers()[0].sent_packets >= Some(50 * 65536 / 4096),
        "{traffic:?}"
    );

    shell("ip link set near down");
    paste_fixes(
        &json!({ "findings": [expect(&[], &["link-down", "tcp-fallback"])["findings"][0]] }),
    );
    expect(&[], &[]);

    shell("hostname second; rdma link delete rxe0; ip address flush dev near");
    shell(
        "ip link add other type veth peer name other-far; ip link set other-far mtu 9000 up; ip link set near down",
    );
    shell(
        "ip link add bond7 mtu 9000 type bond mode balance-rr; ip link set near master bond7; ip link set other master bond7",
    );
    shell(
        "ip link set bond7 up; ip address add 192.168.100.12/24 dev bond7; rdma link add rxe1 type rxe netdev near",
    );
    let report = expect(&[], &["bond-mode"]);
    let device = &report["hosts"][0]["devices"][0];
    assert_eq!(
        [
            &report["topology"],
            &device["interface"],
            &device["addresses"]
        ],
        [
            &json!("bond"),
            &json!("bond7"),
            &json!(["192.168.100.12/24"])
        ]
    );
    let both = run(bench().args([
        "doctor",
        "--json",
        "--root",
        "/tmp/first",
        "--root",
        "/tmp/saved",
    ]));
    assert_eq!(
        (both.alarms(), &both.json()["hosts"][0]["neighbours"]),
        (vec!["bond-mode".to_owned()], &json!(["second"]))
    );

    paste_fixes(&report);
    shell("ip link set near mtu 9000 up; ip address add 192.168.100.12/24 dev near");
    expect(&[], &[]);
    assert_eq!(
        run(bench().args([
            "doctor",
            "--json",
            "--root",
            "/tmp/first",
            "--root",
            "/tmp/saved"
        ]))
        .json()["topology"],
        "direct"
    );
}
