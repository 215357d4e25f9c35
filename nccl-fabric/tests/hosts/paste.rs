//! Pasting fixes into a real shell, whose `ip` and `sudo` change only the fixture.

use std::fs;
use std::process::Command;

use nccl_fabric::hosts::Format;

use crate::fixture::{NETDEVS, Spark};
use crate::{cluster, expect};

const PRELUDE: &str = r#"set -e
sudo() { "$@"; }
ip() { echo "$*" >> ip.log; }
"#;

/// Runs `script` as if on `host`. Its `/etc` and `/home` are copies in a scratch directory.
pub fn paste(host: &mut Spark, script: &str) {
    let directory = crate::fixture::scratch();
    let root = directory.path();
    let is_conf = |path: &str| path.ends_with(".conf");
    for (path, text) in host.files.iter().filter(|(path, _)| is_conf(path)) {
        fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
        fs::write(root.join(path), text).unwrap();
    }
    let script = script
        .replace(" /etc/", " etc/")
        .replace(" /home/", " home/");
    let script = format!("{PRELUDE}{script}\nenv -0 > environ");
    let output = Command::new("bash")
        .args(["--norc", "-c", &script])
        .env_clear()
        .envs(&host.env)
        .current_dir(root)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}",
        String::from_utf8_lossy(&output.stderr)
    );

    let environ = fs::read_to_string(root.join("environ")).unwrap();
    let variables = environ
        .split('\0')
        .filter_map(|entry| entry.split_once('='));
    host.env = variables
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    for (path, text) in host.files.iter_mut().filter(|(path, _)| is_conf(path)) {
        *text = fs::read(root.join(path)).unwrap();
    }
    for line in fs::read_to_string(root.join("ip.log"))
        .unwrap_or_default()
        .lines()
    {
        let words: Vec<&str> = line.split(' ').collect();
        let named = words
            .iter()
            .find_map(|word| NETDEVS.iter().position(|name| name == word));
        let port = &mut host.ports[named.unwrap_or_else(|| panic!("ip {line}"))];
        match words[..] {
            ["link", "set", "dev", _, "mtu", mtu] => port.mtu = mtu.parse().unwrap(),
            ["link", "set", "dev", _, "up"] => port.up = true,
            ["address", "add", address, "dev", _] => port.addresses.push(address.to_owned()),
            ["address", "del", address, "dev", _] => port.addresses.retain(|own| own != address),
            ["-4", "address", "flush", "dev", _] => port.addresses.clear(),
            _ => panic!("ip {line}"),
        }
    }
}

/// Asserts the alarms, pastes each one's fix on its host, and asserts that none is left.
#[track_caller]
pub fn expect_and_cure(mut hosts: Vec<Spark>, expected: &[&str]) -> String {
    let findings = expect(&cluster(&hosts), expected);
    for host in &mut hosts {
        // Advice that only turns a fallback into an error is for all hosts or none.
        let own = findings
            .iter()
            .filter(|finding| finding.node == host.name && finding.id.as_str() != "tcp-fallback");
        let script: Vec<&str> = own.map(|finding| finding.fix.as_str()).collect();
        paste(host, &script.join("\n"));
    }
    expect(&cluster(&hosts), &[]);
    nccl_fabric::render_findings(&findings).replace("\n  ", " ")
}

/// Asserts that pasting the output of `env` on every host leaves no alarm.
#[track_caller]
pub fn cure_with_env(mut hosts: Vec<Spark>) -> String {
    let script = cluster(&hosts).recommend().render(Format::Shell);
    hosts.iter_mut().for_each(|host| paste(host, &script));
    expect(&cluster(&hosts), &[]);
    script
}
