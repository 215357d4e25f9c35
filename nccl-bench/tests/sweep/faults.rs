//! Runs that cannot start or cannot finish end with a cause and a status.

use nccl_fabric::FindingId;
use nccl_testkit::Ranks;

use crate::{bench, expect};

const SMALL: &str = "all-reduce -b 1K -e 1K -n 2";

#[test]
fn a_missing_library_or_gpu_has_its_own_status() {
    expect(3, bench(SMALL).args(["--nccl-lib", "/absent/libnccl.so.2"]))
        .says("/absent/libnccl.so.2");
    expect(5, bench(SMALL).env("NCCL_TESTKIT_DEVICES", "0")).says("too few GPUs");
    expect(
        5,
        bench(SMALL)
            .args(["--np", "2"])
            .env("NCCL_TESTKIT_DEVICES", "1"),
    )
    .says("--share-gpu");
    expect(
        5,
        bench(SMALL)
            .args(["--np", "3"])
            .env("NCCL_TESTKIT_DEVICES", "2"),
    )
    .says("3 needed and 2 found");
    expect(5, bench(SMALL).env("NCCL_TESTS_DEVICE", "8")).says("9 needed and 8 found");
}

#[test]
fn a_size_that_does_not_fit_is_refused_with_one_that_does() {
    let run = |status, size: &str| {
        let mut command = bench(&format!(
            "all-gather --np 2 -c 0 -n 1 -w 0 -b {size} -e {size}"
        ));
        expect(status, command.env("NCCL_TESTKIT_MEMORY", "16M"))
    };
    assert_eq!(
        run(1, "1G")
            .says("The largest size that fits is -e 9M;")
            .stdout,
        ""
    );
    assert_eq!(run(0, "9M").rows().len(), 1);
}

#[test]
fn unified_memory_is_budgeted_from_the_hosts() {
    let mut command = bench("all-reduce -b 1000000G -e 1000000G");
    expect(1, command.env("NCCL_TESTKIT_INTEGRATED", "1")).says("half of MemTotal");
    // Past the check, the stand-in's own small memory is what refuses.
    expect(3, command.arg("--no-memory-limit")).says("allocating");
}

#[test]
fn ranks_that_would_each_run_alone_are_told() {
    let mut command = bench(SMALL);
    command.envs([("RANK", "0"), ("WORLD_SIZE", "1"), ("PMIX_RANK", "1")]);
    assert!(
        !expect(1, &mut command)
            .says("[ranks-alone]")
            .stdout
            .contains("busbw")
    );
    assert_eq!(
        expect(1, command.arg("--json")).report().findings[0].id,
        FindingId::RanksAlone
    );
}

#[test]
fn ranks_with_different_sweeps_are_told_at_once() {
    let ranks = Ranks::new(2).env_for(1, "NCCL_TESTS_SPLIT", "MOD 2");
    for rank in ranks.spawn(&bench(SMALL)).unwrap().wait().unwrap().ranks {
        assert_eq!(rank.status.code(), Some(1));
        assert!(
            rank.stderr.contains("different NCCL_TESTS_SPLIT"),
            "{}",
            rank.stderr
        );
    }
}

/// The status and message of rank 0 when `fault` strikes rank 1.
fn survivor(fault: &str, args: &str) -> (Option<i32>, String) {
    let ranks = Ranks::new(2).env("NCCL_TESTKIT_FAULT", format!("{fault},rank=1,call=3"));
    let mut outcome = ranks
        .spawn(&bench(&format!("{SMALL} {args}")))
        .unwrap()
        .wait_for(&[0])
        .unwrap();
    let rank = outcome.ranks.remove(0);
    assert!(!rank.stdout.contains("Avg bus"));
    (rank.status.code(), rank.stderr)
}

#[test]
fn a_dead_rank_ends_the_others() {
    let (status, message) = survivor("kill", "-T 0");
    assert!(
        matches!(status, Some(1 | 3)) && message.contains("rank 1"),
        "{status:?} {message}"
    );
}

#[test]
fn a_stopped_or_stalled_rank_ends_the_others_at_the_deadline() {
    for (fault, blamed) in [("stop", "rank 1"), ("stall", "No rank is missing")] {
        let (status, message) = survivor(fault, "-T 2");
        assert!(
            status == Some(4) && message.contains(blamed),
            "{fault}: {status:?} {message}"
        );
    }
}

#[test]
fn one_ranks_error_is_every_ranks_cause() {
    let (status, message) = survivor("fail", "-t 2 -T 0");
    assert!(
        status == Some(3) && message.contains("injected failure"),
        "{status:?} {message}"
    );
}

#[test]
fn an_interrupted_endless_run_leaves_a_whole_json_file() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = bench(&format!("{SMALL} -N 0 -J out.json"));
    let running = Ranks::new(2).spawn(command.current_dir(&folder)).unwrap();
    running.wait_for_output(0, "float").unwrap();
    running.interrupt(1).unwrap();
    let outcome = running.wait().unwrap();
    assert!(
        outcome
            .ranks
            .iter()
            .all(|rank| !rank.status.success() && rank.stderr.contains("interrupted")),
        "{outcome:?}"
    );
    let text = std::fs::read(folder.path().join("out.json")).unwrap();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&text).unwrap()["results"][0]["size"],
        1024
    );
}

#[test]
fn a_failed_job_still_prints_one_json_document() {
    let mut command = bench(&format!("{SMALL} --np 2 --json"));
    let report = expect(3, command.env("NCCL_TESTKIT_FAULT", "fail,rank=1")).report();
    assert_eq!(
        (report.runs.len(), report.extra["error"]["status"].as_u64()),
        (0, Some(3))
    );
}
