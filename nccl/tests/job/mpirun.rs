//! Real mpirun, and plain variables, across hosts that share no disk.

use std::process::{Command, Stdio};

use crate::namespaces::Hosts;
use crate::rank::{ARGS, reports};

const ONE_EACH: [&str; 2] = ["0 of 2, local 0 of 1", "1 of 2, local 0 of 1"];

fn ranks<'a>(mpirun: &'a mut Command, count: usize, act: &str) -> &'a mut Command {
    mpirun.args(["-np", &count.to_string(), "env", &format!("ACT={act}")]);
    mpirun.arg(std::env::current_exe().unwrap()).args(ARGS)
}

fn succeed(command: &mut Command) -> Vec<String> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    reports(&output.stdout)
}

#[test]
#[ignore = "needs root and mpirun"]
fn two_hosts_need_no_variable() {
    let hosts = Hosts::new(2);
    assert_eq!(
        succeed(ranks(&mut hosts.mpirun("alpha:1,beta:1"), 2, "gather")),
        ONE_EACH
    );
    assert_eq!(
        succeed(ranks(&mut hosts.mpirun("alpha:1,beta:1"), 2, "cycle")),
        ONE_EACH
    );
    let on_one = succeed(ranks(&mut hosts.mpirun("beta:2"), 2, "gather"));
    assert_eq!(on_one, ["0 of 2, local 0 of 2", "1 of 2, local 1 of 2"]);
}

#[test]
#[ignore = "needs root and mpirun"]
fn a_ring_links_up_with_rank_0_away_from_mpirun_and_a_bad_hint() {
    let hosts = Hosts::new(3);
    let mut mpirun = hosts.mpirun("beta:2");
    mpirun.args(["-x", "NCCL_SOCKET_IFNAME=fabric"]);
    ranks(&mut mpirun, 2, "gather").args([":", "-H", "gamma:1"]);
    ranks(&mut mpirun, 1, "gather").args([":", "-H", "alpha:1"]);
    let reports = succeed(ranks(&mut mpirun, 1, "gather"));
    let expected = [
        "0 of 4, local 0 of 2",
        "1 of 4, local 1 of 2",
        "2 of 4, local 0 of 1",
        "3 of 4, local 0 of 1",
    ];
    assert_eq!(reports, expected);
}

#[test]
#[ignore = "needs root and mpirun"]
fn a_rank_that_never_calls_is_named() {
    let hosts = Hosts::new(2);
    for absent in [0, 1] {
        let mut mpirun = hosts.mpirun("alpha:2,beta:1");
        for rank in 0..3 {
            ranks(
                &mut mpirun,
                1,
                if rank == absent { "absent" } else { "hurry" },
            );
            mpirun.args((rank < 2).then_some(":"));
        }
        let output = mpirun.output().unwrap();
        let reports = reports(&output.stdout);
        let names_it =
            |report: &&String| report.starts_with(&format!("rank {absent} did not join"));
        assert_eq!(reports.iter().filter(names_it).count(), 2, "{output:?}");
    }
}

#[test]
#[ignore = "needs root and mpirun"]
fn without_libpmix_libmpi_serves() {
    let hosts = Hosts::new(2);
    // We look under MPI_HOME first and fail on this empty file. Open MPI finds the real one.
    let mut mpirun = hosts.mpirun("alpha:1,beta:1");
    for host in 0..2 {
        hosts.sh(
            host,
            "mkdir -p /tmp/mpi/lib; touch /tmp/mpi/lib/libpmix.so.2",
        );
    }
    mpirun.args(["-x", "MPI_HOME=/tmp/mpi"]);
    assert_eq!(succeed(ranks(&mut mpirun, 2, "gather")), ONE_EACH);
}

#[test]
#[ignore = "needs root and mpirun"]
fn the_program_can_be_using_mpi_itself() {
    let hosts = Hosts::new(2);
    assert_eq!(
        succeed(ranks(&mut hosts.mpirun("alpha:1,beta:1"), 2, "mpi")),
        ONE_EACH
    );
}

#[test]
#[ignore = "needs root and mpirun"]
fn ranks_cut_off_from_mpirun_fall_back_on_master_addr() {
    let hosts = Hosts::new(2);
    let mut mpirun = hosts.mpirun("alpha:1,beta:1");
    let as_in_a_container = r#"unset $(env | grep -o '^PMIX_SERVER_[A-Z0-9]*'); exec "$@""#;
    mpirun.args([
        "-np",
        "2",
        "sh",
        "-c",
        as_in_a_container,
        "sh",
        "env",
        "ACT=gather",
        "MASTER_ADDR=alpha",
    ]);
    assert_eq!(
        succeed(mpirun.arg(std::env::current_exe().unwrap()).args(ARGS)),
        ONE_EACH
    );
}

/// Runs one rank on each host, with plain variables and the given `MASTER_ADDR`.
fn plain(hosts: &Hosts, ranks: &[(usize, &str)], world_size: usize) -> Vec<String> {
    let start = |(host, (rank, master)): (usize, &(usize, &str))| {
        let mut command = hosts.command(host, std::env::current_exe().unwrap());
        command
            .args(ARGS)
            .env("ACT", "gather")
            .env("MASTER_ADDR", master);
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", world_size.to_string());
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    let children: Vec<_> = ranks.iter().enumerate().map(start).collect();
    let outputs = children
        .into_iter()
        .map(|child| child.wait_with_output().unwrap());
    outputs.flat_map(|output| reports(&output.stdout)).collect()
}

#[test]
#[ignore = "needs root"]
fn plain_variables_cross_hosts_by_name_and_by_ipv6() {
    let hosts = Hosts::new(2);
    assert_eq!(plain(&hosts, &[(0, "alpha"), (1, "alpha")], 2), ONE_EACH);
    assert_eq!(
        plain(&hosts, &[(0, "localhost"), (1, "alpha")], 2),
        ONE_EACH
    );
    for report in plain(&hosts, &[(0, "alpha"), (0, "alpha")], 2) {
        assert!(report.starts_with("duplicate rank 0"), "{report}");
    }
    hosts.sh(
        0,
        "ip -4 addr flush dev to1; ip addr add fd00:9::1/64 dev to1 nodad",
    );
    hosts.sh(
        1,
        "ip -4 addr flush dev to0; ip addr add fd00:9::2/64 dev to0 nodad",
    );
    assert_eq!(
        plain(&hosts, &[(0, "fd00:9::1"), (1, "fd00:9::1")], 2),
        ONE_EACH
    );
}
