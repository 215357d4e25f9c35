//! Sweeps that succeed, under every flag.

use nccl_fabric::results::{Collective, Outcome, Run, TransportKind};

use crate::{bench, expect};

const SMALL: &str = "-b 1000 -e 4000 -f 4 -n 3";

#[track_caller]
fn assert_right(run: &Run, rows: usize) {
    let in_place = run.collective.unwrap().checks_in_place().then_some(0);
    assert_eq!(run.rows.len(), rows);
    for row in &run.rows {
        assert_eq!(
            Vec::from_iter(row.measurements().map(|measurement| measurement.wrong)),
            [Some(0), in_place]
        );
    }
}

#[test]
fn all_eleven_are_right_and_follow_their_plan() {
    for &collective in Collective::ALL {
        let ranks = if collective == Collective::Hypercube {
            4
        } else {
            3
        };
        let args = format!("{collective} --np {ranks} {SMALL} -r 1 -u 1 --json");
        let run = expect(0, &mut bench(&args)).run();
        assert_right(&run, 2);
        let planned = expect(0, bench(&args).arg("--dry-run")).run();
        for (row, planned) in run.rows.iter().zip(&planned.rows) {
            assert_eq!(
                (row.size, row.count, &row.redop, row.root),
                (planned.size, planned.count, &planned.redop, planned.root)
            );
        }
        assert_eq!(run.memory_bytes, planned.memory_bytes);
    }
}

#[test]
fn every_type_and_operator_is_exact() {
    assert_right(
        &expect(
            0,
            &mut bench("reduce-scatter -g 3 -d all -o all -b 200 -e 200 -n 1 -w 0 --json"),
        )
        .run(),
        72,
    );
}

#[test]
fn older_gpus_leave_fp8_out_of_all() {
    let mut command = bench("broadcast -d all -b 8 -e 8 -n 1 --json");
    assert_right(
        &expect(0, command.env("NCCL_TESTKIT_CAPABILITY", "8.0")).run(),
        10,
    );
}

#[test]
fn every_mode_of_running_is_right() {
    let modes = [
        "all-reduce --np 2 -t 2 -g 2 -p 1 -a 3",
        "all-reduce --np 2 -z 1 -m 2 -a 0 -c 2",
        "all-gather --np 2 -z 2 -y 1 -x 1 -a 2",
        "all-reduce --np 2 -z 3 -R 1",
        "all-gather --np 2 -g 2 -R 2",
        "all-reduce --np 2 -G 2",
        "hypercube -g 4 -G 2 -m 2",
        "all-gather --np 2 --share-gpu",
        "all-gather -g 2 --share-gpu",
    ];
    for mode in modes {
        assert_right(
            &expect(0, &mut bench(&format!("{mode} {SMALL} --json"))).run(),
            2,
        );
    }
}

#[test]
fn a_rehearsal_says_so_and_is_never_judged() {
    let args = format!("all-gather --np 2 {SMALL} --min-busbw 9999");
    expect(0, &mut bench(&args))
        .says("# REHEARSAL (stand-in library)")
        .says("# Verdict: none.");
    let run = expect(0, bench(&args).arg("--json")).run();
    assert_eq!(
        (run.verdict.result, run.rehearsal.as_deref()),
        (Outcome::None, Some("stand-in library"))
    );
    expect(0, bench(&args).args(["--csv", "-"])).says("stand-in library");
}

#[test]
fn rates_follow_from_the_time() {
    let run = expect(0, &mut bench(&format!("all-reduce --np 3 {SMALL} --json"))).run();
    for row in &run.rows {
        for measurement in row.measurements() {
            assert!(
                (measurement.algbw * measurement.time_us * 1e3 / row.size as f64 - 1.0).abs()
                    < 1e-9
            );
            assert!((measurement.busbw / measurement.algbw - 4.0 / 3.0).abs() < 1e-9);
        }
    }
    assert!((run.avg_busbw.unwrap() / run.mean_busbw().unwrap() - 1.0).abs() < 1e-9);
}

#[test]
fn adaptive_reports_an_interval_around_each_median() {
    let args = "all-gather --np 2 -b 1K -e 1K -n 2 --adaptive";
    expect(0, &mut bench(args)).says("95% intervals");
    let run = expect(0, bench(args).arg("--json")).run();
    assert_right(&run, 1);
    for measurement in run.measurements() {
        let [low, high] = measurement.spread.as_ref().unwrap().interval_us.unwrap();
        assert!((low..=high).contains(&measurement.time_us) && measurement.iterations >= Some(3));
    }
}

#[test]
fn pairs_are_measured_alone() {
    let run = expect(
        0,
        &mut bench(&format!("all-gather --np 3 {SMALL} --pairs --json")),
    )
    .run();
    assert_eq!(
        Vec::from_iter(run.pairs.iter().map(|pair| (pair.ranks, pair.size))),
        [[0, 1], [0, 2], [1, 2]].map(|ranks| (ranks, 4000))
    );
    assert!(run.pairs.iter().all(|pair| pair.busbw > 0.0));
}

#[test]
fn split_groups_run_side_by_side() {
    let mut command = bench("all-gather --np 4 -b 1K -e 1K -n 2");
    let printed = expect(0, command.env("NCCL_TESTS_SPLIT", "MOD 2"));
    assert_eq!(
        printed.says("Rank  3 Group  1").rows()[0][..2],
        ["1024", "128"]
    );
    expect(
        64,
        bench("reduce --np 3 -r -1").env("NCCL_TESTS_SPLIT", "DIV 2"),
    )
    .says("make them equal");
}

#[test]
fn a_matrix_sets_each_ranks_traffic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "100 200 150\n50 0 75\n300 150 200\n").unwrap();
    let run = |status, sizes| {
        let mut command = bench(&format!("alltoallv --np 3 -n 2 {sizes}"));
        command
            .env("NCCL_TESTS_ALLTOALLV_MATRIX_FILE", file.path())
            .env("NCCL_TESTS_ALLTOALLV_MATRIX_SCALE", "2");
        expect(
            status,
            command.env("NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY", "1"),
        )
    };
    let printed = run(0, "-b 4K -e 4K");
    let row = &printed
        .says("#   rank=1 send_bytes=240 recv_bytes=688")
        .rows()[0];
    assert_eq!([row[0], row[1], row[8], row[12]], ["1280", "0", "0", "N/A"]);
    run(1, "-b 1K -e 1K").says("-b 1280 -e 1280");
}

#[test]
fn a_task_that_sees_only_its_own_gpu_uses_it() {
    let ranks = nccl_testkit::Ranks::new(2)
        .env_for(0, "CUDA_VISIBLE_DEVICES", "4")
        .env_for(1, "CUDA_VISIBLE_DEVICES", "5");
    let outcome = ranks
        .spawn(&bench(&format!("all-reduce {SMALL}")))
        .unwrap()
        .wait()
        .unwrap();
    outcome.assert_success();
    assert_eq!(outcome.ranks[0].stdout.matches("device  0").count(), 2);
    assert_eq!(outcome.ranks[1].stdout, "");
}

#[test]
fn the_transport_is_named_and_the_users_log_is_theirs() {
    let args = format!("all-reduce --np 2 {SMALL}");
    let quiet = expect(0, bench(&args).env("NCCL_TESTKIT_RDMA", "1"));
    assert!(!quiet.says("# Transport: RDMA").stdout.contains("NCCL INFO"));
    expect(0, bench(&args).env("NCCL_DEBUG", "INFO"))
        .says("NCCL INFO")
        .says("# Transport: TCP");

    let beside_json = expect(0, bench(&args).arg("--json").env("NCCL_DEBUG", "INFO"));
    assert_eq!(
        beside_json.says("NCCL INFO").run().settings["NCCL_DEBUG"],
        "INFO"
    );

    let folder = tempfile::tempdir().unwrap();
    let mut command = bench(&args);
    command
        .arg("--json")
        .env("NCCL_DEBUG", "INFO")
        .env("NCCL_DEBUG_FILE", folder.path().join("%p.log"));
    assert_eq!(
        expect(0, &mut command).run().transport.kind,
        TransportKind::Tcp
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}
