//! Hosts made of namespaces, each with its own network, name and `/tmp`. It needs root.
//!
//! They are as awkward as real ones. Each pair has a cable and a subnet of its own and nothing is
//! routed, as in a ring of Sparks. A host's own name is 127.0.1.1. All have the same `docker0`, and
//! a fabric address that swallows the others' packets.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub const NAMES: [&str; 3] = ["alpha", "beta", "gamma"];

pub struct Hosts {
    /// Each keeps a host's namespaces alive until its input ends.
    anchors: Vec<Child>,
    servers: Vec<Child>,
    /// The tests' own files, which every host sees.
    pub folder: tempfile::TempDir,
}

/// `host`'s address on its cable to `peer`.
pub fn address(host: usize, peer: usize) -> String {
    format!("10.9.{}.{}", host + peer, host + 1)
}

impl Hosts {
    pub fn new(count: usize) -> Hosts {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let anchors = (0..count)
            .map(|host| anchor(host, count, folder.path()))
            .collect();
        let hosts = Hosts {
            anchors,
            servers: Vec::new(),
            folder,
        };
        for (a, b) in (0..count).flat_map(|b| (0..b).map(move |a| (a, b))) {
            let other = hosts.anchors[b].id();
            hosts.sh(
                a,
                &format!("ip link add to{b} type veth peer name to{a} netns {other}"),
            );
            for (host, peer) in [(a, b), (b, a)] {
                let address = address(host, peer);
                hosts.sh(
                    host,
                    &format!("ip addr add {address}/24 dev to{peer}; ip link set to{peer} up"),
                );
            }
        }
        hosts
    }

    /// A program on `host`, with next to no variables.
    pub fn command(&self, host: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["-n", "-u", "-m", "-t", &self.anchors[host].id().to_string()]);
        let path = std::env::var("PATH").unwrap() + ":/usr/sbin";
        command
            .arg(program)
            .env_clear()
            .env("PATH", path)
            .env("HOME", "/tmp");
        command.stdin(Stdio::null());
        command
    }

    /// Runs a command line on `host` until the hosts are dropped.
    pub fn serve(&mut self, host: usize, command: &str) {
        let mut shell = self.command(host, "sh");
        self.servers.push(
            shell
                .args(["-c", &format!("exec {command} 2>>/tmp/servers.log")])
                .spawn()
                .unwrap(),
        );
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn sh(&self, host: usize, script: &str) -> String {
        let output = self
            .command(host, "sh")
            .args(["-ec", script])
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// mpirun on the first host, which reaches the others through a stand-in for ssh.
    pub fn mpirun(&self, hosts: &str) -> Command {
        let cases = self.anchors.iter().zip(NAMES);
        let cases: String = cases
            .map(|(anchor, name)| format!("{name}) pid={};; ", anchor.id()))
            .collect();
        let agent = self.folder.path().join("enter");
        let script = format!(
            "#!/bin/sh\ncase $1 in {cases}esac; shift\nexec nsenter -n -u -m -t $pid env -i PATH=\"$PATH\" HOME=/tmp sh -c \"$*\"\n"
        );
        // A file that this process had open for writing could be busy in another thread's child.
        std::fs::write(agent.with_extension("txt"), script).unwrap();
        self.sh(0, &format!("cp '{0}.txt' '{0}'", agent.display()));
        std::fs::set_permissions(&agent, PermissionsExt::from_mode(0o755)).unwrap();
        let mut mpirun = self.command(0, "timeout");
        mpirun.args([
            "-k",
            "5",
            "300",
            "mpirun",
            "--allow-run-as-root",
            "-H",
            hosts,
        ]);
        mpirun
            .args(["--bind-to", "none", "--mca", "plm_rsh_agent"])
            .arg(agent);
        // These are for mpirun's own daemons, which cope less well with such hosts.
        mpirun.args([
            "--mca",
            "oob_tcp_if_include",
            "10.9.0.0/16",
            "--mca",
            "plm_rsh_no_tree_spawn",
            "1",
        ]);
        mpirun
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for child in self.servers.iter_mut().chain(&mut self.anchors) {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

fn anchor(host: usize, count: usize, folder: &Path) -> Child {
    let name = NAMES[host];
    let mut names = format!("127.0.0.1 localhost\n127.0.1.1 {name}\n");
    for peer in (0..count).filter(|&peer| peer != host) {
        names += &format!("{} {}\n", address(peer, host), NAMES[peer]);
    }
    let names_file = folder.join(format!("{name}.hosts"));
    std::fs::write(&names_file, names).unwrap();
    let target: PathBuf = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .parent()
        .unwrap()
        .into();
    let script = format!(
        r#"hostname {name}
        mount --bind "$1" /etc/hosts
        cd "$2"
        for private in /tmp /run /dev/shm; do mount -t tmpfs none $private; done
        mkdir -p "$2"
        mount --no-canonicalize --bind . "$2"
        ip link set lo up
        ip link add docker0 type veth peer name fabric
        ip addr add 172.17.0.1/16 dev docker0
        ip addr add 192.168.100.{}/24 dev fabric
        ip link set docker0 up
        ip link set fabric up
        echo ready
        exec cat"#,
        host + 1
    );
    let mut unshare = Command::new("unshare");
    unshare
        .args(["--net", "--uts", "--mount", "sh", "-ec", &script, "sh"])
        .arg(names_file)
        .arg(target);
    let mut anchor = unshare
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut ready = String::new();
    BufReader::new(anchor.stdout.as_mut().unwrap())
        .read_line(&mut ready)
        .unwrap();
    assert_eq!(ready, "ready\n", "making a host needs root and iproute2");
    anchor
}
