//! Ranks that can reach each other only over a virtual cable.

use std::process::Command;

use crate::rig::*;

fn shell(script: &str, prefix: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).env("NS", prefix);
    command
}

struct Namespaces(String);

impl Drop for Namespaces {
    fn drop(&mut self) {
        let _ = shell("ip netns del ${NS}0; ip netns del ${NS}1", &self.0).status();
    }
}

#[test]
#[ignore = "needs root and iproute2"]
fn ranks_meet_on_the_named_interface() {
    if let Some(me) = nccl_testkit::rank() {
        return assert_eq!(Member::join(me).sum(me.rank as f32 + 1.0), 3.0);
    }
    let namespaces = Namespaces(format!("testkit-{}-", std::process::id()));
    let cable = "ip netns add ${NS}0; ip netns add ${NS}1
        ip link add cable0 netns ${NS}0 type veth peer name cable1 netns ${NS}1
        for i in 0 1; do
            ip -n $NS$i address add 10.213.0.$((i + 1))/24 dev cable$i
            ip -n $NS$i link set cable$i up
        done";
    assert!(shell(cable, &namespaces.0).status().unwrap().success());
    let mut test = shell(
        r#"exec ip netns exec $NS$RANK "$0" --ignored namespaces::"#,
        &namespaces.0,
    );
    test.arg(std::env::current_exe().unwrap());
    let (ranks, _scratch) = job(2);
    let outcome = ranks
        .env("NCCL_SOCKET_IFNAME", "cable")
        .spawn(&test)
        .unwrap()
        .wait()
        .unwrap();
    outcome.assert_success();
    assert!(outcome.ranks[1].stdout.contains("1 passed"), "{outcome}");
}
