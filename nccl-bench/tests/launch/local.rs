//! `--np`, and plain variables.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::{BENCH, BRIEF, ENDLESS, Run};

fn bench(sweep: &[&str], more: &str) -> Command {
    let mut command = Command::new(BENCH);
    command.args(sweep).args(more.split_whitespace());
    command
}

#[test]
fn ranks_on_this_host_need_no_ssh() {
    for launch in ["--np 3", "--hosts localhost,127.0.0.1:1,localhost"] {
        let mut run = Run::start(bench(&BRIEF, launch).env("PATH", ""));
        run.assert_measures(3);
        assert!(!run.stdout().contains("NCCL_RS_TOKEN"));
    }
}

#[test]
fn a_killed_rank_is_named_and_ends_the_others() {
    for victim in [0, 2] {
        let mut run = Run::measuring(&mut bench(&ENDLESS, "--np 3"));
        run.signal_rank(victim, Signal::KILL);
        run.assert_ends(1, &format!("rank {victim} was killed by SIGKILL"));
    }
}

#[test]
fn a_stopped_rank_is_killed_after_the_others_deadline() {
    let mut run = Run::measuring(&mut bench(&ENDLESS, "--np 2 -T 8"));
    run.signal_rank(1, Signal::STOP);
    run.assert_ends(4, "killed what was still running: rank 1");
}

#[test]
fn the_status_is_the_root_causes() {
    let mut command = bench(&BRIEF, "--np 3");
    let mut run = Run::start(command.env("NCCL_TESTKIT_FAULT", "fail,rank=1,at=all-gather"));
    run.assert_ends(3, "rank 1");
}

#[test]
fn ctrl_c_and_sigterm_end_everything_with_a_message() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut run = Run::measuring(&mut bench(&ENDLESS, "--np 2"));
        run.signal_rank(1, Signal::STOP);
        match signal {
            Signal::INT => kill_process_group(run.pid(), signal).unwrap(),
            _ => kill_process(run.pid(), signal).unwrap(),
        }
        assert_eq!(run.finish().signal(), Some(signal.as_raw()));
        assert!(
            run.stderr().contains("all ranks have been ended"),
            "{}",
            run.stderr()
        );
    }
}

#[test]
fn no_rank_outlives_a_killed_launcher() {
    let mut run = Run::measuring(&mut bench(&ENDLESS, "--np 2"));
    assert_eq!(run.processes().len(), 3);
    run.child.kill().unwrap();
    assert_eq!(run.finish().signal(), Some(9));
}

#[test]
fn ctrl_c_on_one_rank_with_no_launcher_reaches_the_other() {
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let rank = |rank| {
        let mut command = bench(&ENDLESS, "");
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "127.0.0.1"),
        ]);
        command.env("MASTER_PORT", port.to_string());
        command
    };
    let mut second = Run::start(&mut rank("1"));
    let mut first = Run::measuring(&mut rank("0"));
    second.signal_rank(1, Signal::INT);
    assert_eq!(second.finish().signal(), Some(2));
    assert!(
        second.stderr().contains("interrupted by SIGINT"),
        "{}",
        second.stderr()
    );
    first.assert_ends(1, "rank 1 failed: interrupted by SIGINT");
}

#[test]
fn impossible_launches_are_usage_errors() {
    for (launch, message) in [
        ("--np 0", "from 1 to 512"),
        ("--np 513", "from 1 to 512"),
        ("--np 2 --hosts localhost", "cannot be used with"),
        ("--hosts=-v", "is not a host"),
        ("--hosts localhost,,localhost", "is not a host"),
    ] {
        Run::start(&mut bench(&BRIEF, launch)).assert_ends(64, message);
    }
    let mut nested = bench(&BRIEF, "--np 2");
    nested.envs([("OMPI_COMM_WORLD_RANK", "1"), ("OMPI_COMM_WORLD_SIZE", "2")]);
    Run::start(&mut nested).assert_ends(64, "already rank 1 of 2 (from mpirun)");
}
