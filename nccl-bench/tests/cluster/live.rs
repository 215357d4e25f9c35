use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use nccl_fabric::hosts::Snapshot;

use crate::fixture::{ring, write_all};
use crate::{Ran, bench, run};

#[test]
fn this_host_is_inspected_and_saved_without_its_secrets() {
    let directory = tempfile::tempdir().unwrap();
    let (conf, saved) = (
        directory.path().join("job.conf"),
        directory.path().join("saved"),
    );
    fs::write(&conf, "NCCL_ALGO=Tree\nNCCL_PROTO=Simple\nPASSWORD=hush\n").unwrap();
    let mut command = bench();
    command
        .envs(nccl_testkit::env().unwrap())
        .current_dir(directory.path());
    command.envs([
        ("NCCL_CONF_FILE", "job.conf"),
        ("NCCL_ALGO", "Ring"),
        ("HF_TOKEN", "hush"),
        ("NCCL_SOCKET_IFNAME", "nosuch0"),
    ]);
    let live = run(command.args(["doctor", "--save"]).arg(&saved));
    for part in [
        "NCCL_ALGO=Ring (environment), overrides",
        "job.conf:2)",
        "error [ifname-no-match]",
        "Library:   NCCL",
    ] {
        assert!(
            live.stdout.contains(part),
            "{part} is not in\n{}{}",
            live.stdout,
            live.stderr
        );
    }
    let copy = run(bench().args(["doctor", "--root"]).arg(&saved));
    assert_eq!((copy.stdout, copy.status), (live.stdout, 1));
    assert!(
        !serde_json::to_string(&Snapshot::from_root(&saved).unwrap())
            .unwrap()
            .contains("hush")
    );
    assert!(
        !fs::read_to_string(saved.join("proc/self/environ"))
            .unwrap()
            .contains("hush")
    );
}

#[test]
fn under_a_launcher_rank_zero_reports_for_all() {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
        .to_string();
    let start = |rank| {
        let mut command = bench();
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
        ]);
        command.envs((rank == "0").then_some(("NCCL_ALGO", "Ring")));
        command
            .args(["doctor", "--json"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let [first, second] = ["0", "1"]
        .map(start)
        .map(|child| Ran::from(child.wait_with_output().unwrap()));
    assert!(
        first.alarms().contains(&"env-mismatch".to_owned()),
        "{}",
        first.stdout
    );
    assert_eq!(first.json()["hosts"][0]["ranks"], serde_json::json!([0, 1]));
    assert_eq!(
        (first.status, second.status, second.stdout.as_str()),
        (1, 1, "")
    );
}

#[test]
fn hosts_are_asked_over_ssh_and_put_in_cable_order() {
    let directory = tempfile::tempdir().unwrap();
    let hosts = ring(4);
    for (host, root) in hosts.iter().zip(write_all(&hosts, directory.path(), true)) {
        let snapshot = serde_json::to_string(&Snapshot::from_root(&root).unwrap()).unwrap();
        fs::write(
            directory.path().join(format!("{}.invalid", host.name)),
            snapshot + "\n",
        )
        .unwrap();
    }
    // An ssh that runs the command here, and puts the named host's snapshot in place of this one's.
    let script = format!(
        "#!/bin/sh\nwhile [ \"$1\" != -- ]; do shift; done\n\
         sh -c \"$3\" | sed -e 's/^Linux .*/Linux {}/' -e '/^{{\"files\"/{{' -e \"r $HOME/$2\" -e d -e '}}'\n",
        std::env::consts::ARCH
    );
    let ssh = directory.path().join("ssh");
    fs::write(&ssh, script).unwrap();
    fs::set_permissions(&ssh, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!(
        "{}:{}",
        directory.path().display(),
        std::env::var("PATH").unwrap()
    );
    let names = "spark-a.invalid,spark-c.invalid,spark-b.invalid,spark-d.invalid";
    let ran = run(bench()
        .env("PATH", path)
        .env("HOME", directory.path())
        .args(["doctor", "--json", "--hosts", names]));
    let report = ran.json();
    let order: Vec<_> = report["hosts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|host| host["name"].as_str().unwrap())
        .collect();
    assert_eq!(order, ["spark-a", "spark-b", "spark-c", "spark-d"]);
    assert_eq!((ran.alarms(), ran.status), (vec![], 0));
}
