//! Real mpirun across hosts that share no disk.

use std::process::Command;

use rustix::process::Signal;

use crate::namespaces::Hosts;
use crate::{BENCH, BRIEF, ENDLESS, Run};

fn mpirun(hosts: &Hosts, list: &str, sweep: &[&str]) -> Command {
    let mut mpirun = hosts.mpirun(list);
    for name in ["LD_LIBRARY_PATH", "NCCL_RS_LIBRARY", "NCCL_MARK"] {
        mpirun.args(["-x", name]);
    }
    if list.contains(',') {
        mpirun.args(["-x", "NCCL_SOCKET_IFNAME=to"]);
    }
    mpirun.args(["-np", "2", BENCH]).args(sweep);
    mpirun
}

#[test]
#[ignore = "needs root and mpirun"]
fn a_sweep_runs_across_two_hosts_and_on_one_shared_gpu() {
    let hosts = Hosts::new(2);
    let (_share_gpu, unshared) = BRIEF.split_last().unwrap();
    Run::start(&mut mpirun(&hosts, "alpha:1,beta:1", unshared)).assert_measures(2);
    Run::start(&mut mpirun(&hosts, "beta:2", &BRIEF)).assert_measures(2);
}

#[test]
#[ignore = "needs root and mpirun"]
fn a_stopped_rank_on_another_host_ends_the_job() {
    let hosts = Hosts::new(2);
    let mut run = Run::measuring(mpirun(&hosts, "alpha:1,beta:1", &ENDLESS).args(["-T", "5"]));
    run.signal_rank(1, Signal::STOP);
    run.assert_ends(4, "rank 1");
}
