//! Ranks that something else started, and what is left when one is ended.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nccl_fabric::results::Report;
use nccl_testkit::{Ranks, Running};

use crate::{ALL_RAN, PROGRAM, check, document, on_stand_in, steps};

/// Runs two ranks, each with its own `variables`; only the first may print.
fn rehearse(variables: impl Fn(usize) -> String) {
    let mut ranks = Ranks::new(2).deadline(Duration::from_secs(600));
    for rank in 0..2 {
        for pair in variables(rank).split_whitespace() {
            let (name, value) = pair.split_once('=').unwrap();
            ranks = ranks.env_for(rank, name, value);
        }
    }
    let outcome = ranks.spawn(&check("--json")).unwrap().wait().unwrap();
    outcome.assert_success();
    let report = Report::from_json(&outcome.ranks[0].stdout).unwrap();
    assert_eq!(steps(&report), ALL_RAN);
    assert_eq!(outcome.ranks[1].stdout, "");
}

#[test]
fn plain_variables_and_torchruns_work() {
    rehearse(|_| String::new());
    rehearse(|_| format!("TORCHELASTIC_RUN_ID=check-{}", std::process::id()));
}

#[test]
fn sruns_variables_work() {
    rehearse(|rank| {
        format!(
            "RANK= WORLD_SIZE= MASTER_ADDR= SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 \
             SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=2",
            std::process::id()
        )
    });
}

mod mpirun {
    use super::*;

    #[test]
    #[ignore = "needs Open MPI"]
    fn runs_every_step() {
        let mut command = on_stand_in(Command::new("mpirun"));
        command.args(["--allow-run-as-root", "--oversubscribe", "-np", "2"]);
        let report = document(0, command.args([PROGRAM, "check", "--share-gpu"]));
        assert_eq!(steps(&report), ALL_RAN);
    }
}

#[test]
fn a_rank_that_cannot_start_its_step_does_not_keep_the_others_waiting() {
    let ranks = Ranks::new(2).env_for(1, "NCCL_RS_LIBRARY", "/absent/libnccl.so.2");
    let outcome = ranks.spawn(&check("-T 600")).unwrap().wait().unwrap();
    let is_nccl = |rank: usize| outcome.ranks[rank].status.code() == Some(3);
    assert!(is_nccl(0) && is_nccl(1), "{outcome}");
    assert!(outcome.ranks[0].stdout.contains("Rank 1 on "), "{outcome}");
}

fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(100), "it never came");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Ranks whose children hang, and those children's process ids, which start the lines of their logs.
fn hanging(logs: &Path) -> (Running, [u32; 2]) {
    let mut command = check("-T 600 --json --logs");
    command.arg(logs).env("NCCL_TESTKIT_FAULT", "hang,at=init");
    let running = Ranks::new(2).spawn(&command).unwrap();
    let child = |rank| {
        let log = std::fs::read_to_string(logs.join(format!("connect.rank-{rank}.log"))).ok()?;
        log.split(':').nth(1)?.parse().ok()
    };
    (running, [0, 1].map(|rank| eventually(|| child(rank))))
}

fn is_gone(pid: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.map_or(true, |status| status.contains("State:\tZ"))
}

#[test]
fn nothing_outlives_an_interrupted_or_killed_rank() {
    for (end, words) in [
        (Running::interrupt as fn(&_, _) -> _, "interrupted"),
        (Running::kill, "died"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let (running, children) = hanging(folder.path());
        assert!(!children.into_iter().any(is_gone));
        end(&running, 1).unwrap();
        eventually(|| children.into_iter().all(is_gone).then_some(()));
        let outcome = running.wait().unwrap();
        let first = &outcome.ranks[0];
        assert_eq!(first.status.code(), Some(1), "{outcome}");
        let said = first.stdout.clone() + &first.stderr;
        assert!(said.contains("rank 1") && said.contains(words), "{outcome}");
    }
}
