//! Layouts of nccl-tests' table, and what is inferred from them.

use nccl_fabric::Severity;
use nccl_fabric::logs::Reader;
use nccl_fabric::results::Collective::{self, *};
use nccl_fabric::results::{Outcome, Profile, TransportKind};

use crate::support::*;

#[test]
fn a_bare_row_gives_its_operation_and_ranks_or_a_question() {
    for ranks in [2, 3, 4, 8] {
        for &collective in Collective::ALL {
            if collective == Hypercube && ranks == 3 {
                continue;
            }
            let run = only_run(&row(collective, ranks, GIB, 20.0));
            let twin = matches!(collective, Gather | Scatter | AllToAll | AllToAllV);
            assert_eq!(
                run.collective,
                (!twin).then_some(collective),
                "{collective} on {ranks}"
            );
            assert_eq!(run.verdict.lines().concat().contains("--collective"), twin);
            let hidden = matches!(collective, Broadcast | Reduce | SendRecv);
            assert_eq!(
                run.ranks,
                (!hidden).then_some(ranks),
                "{collective} on {ranks}"
            );
        }
    }
}

#[test]
fn an_unchecked_table_gets_no_verdict_until_its_operation_is_known() {
    let text = gather(16 * GIB, 13.0).replace("       0", "    N/A");
    let run = only_run(&text);
    assert_eq!((run.collective, run.verdict.result), (None, Outcome::None));
    assert!(
        run.verdict
            .lines()
            .concat()
            .contains("all-gather or alltoall")
    );

    let stated = Reader::new().profile(Profile::Spark).collective(AllGather);
    assert_eq!(
        read_with(stated, &text).report.runs[0].verdict.result,
        Outcome::Fail
    );
    let commanded = only_run(&format!(
        "$ mpirun -np 2 build/all_gather_perf -c 0\n{text}"
    ));
    assert_eq!(commanded.verdict.result, Outcome::Fail);
}

#[test]
fn a_name_that_the_figures_rule_out_is_not_believed() {
    let text = format!("I ran all_reduce_perf too.\n{}", gather(16 * GIB, 22.5));
    assert_eq!(only_run(&text).collective, Some(AllGather));
    let run = &read_with(Reader::new().collective(AllReduce), &text)
        .report
        .runs[0];
    assert_eq!(run.collective, Some(AllGather));
    assert!(
        run.verdict
            .lines()
            .concat()
            .contains("--collective was not applied")
    );
}

#[test]
fn without_the_gpus_the_verdict_says_how_to_choose_a_profile() {
    let verdict = &read(gather(16 * GIB, 23.8)).report.runs[0].verdict;
    assert_eq!((verdict.result, verdict.busbw), (Outcome::None, Some(23.8)));
    assert!(verdict.lines().concat().contains("--profile spark"));
}

#[test]
fn older_and_wider_layouts() {
    for (text, collective) in [
        (
            "2147483648 536870912 float sum 95870 22.40 22.40 5e-07 95021 22.60 22.60 5e-07",
            AllReduce,
        ),
        (
            "2147483648 268435456 float 47935 44.80 22.40 0e+00 47511 45.20 22.60 0e+00",
            AllGather,
        ),
        (
            "2147483648 268435456 float -1 47935 44.80 22.40 0 47511 45.20 22.60 0",
            AllGather,
        ),
        (
            "2147483648 536870912 float 0 95870 22.40 22.40 0e+00 95021 22.60 22.60 0e+00",
            Broadcast,
        ),
        (
            "2147483648 536870912 float sum -1 95870 22.40 22.40 0 95021 22.60 22.60 0 2026-03-02 10:15:43",
            AllReduce,
        ),
        (
            "2147483648 536870912 float sum -1 95870 22.40 22.40 0 95000 96000 96000 0.31 95021 22.60 22.60 0 94000 96000 96000 0.42",
            AllReduce,
        ),
        (
            "| 2147483648 | 536870912 | float | sum | -1 | 95870 | **22.40** | 22.40 | 0 | 95021 | 22.60 | 22.60 | 0 |",
            AllReduce,
        ),
    ] {
        let run = only_run(text);
        assert_eq!(
            (run.collective, run.verdict.busbw),
            (Some(collective), Some(22.5)),
            "{text}"
        );
        assert!(!run.has_wrong_data(), "{text}");
    }
}

#[test]
fn wrong_data_fails_however_it_is_shown() {
    let start = "2147483648 536870912 float sum -1 89478 24.00 24.00";
    for rest in [
        "3 89478 24.00 24.00 0",
        "0 89478 24.00 24.00 1.04858e+06",
        "1e+00 89478 24.00 24.00 0e+00",
        "2e-03 89478 24.00 24.00 2e-03\n# Out of bounds values : 2 FAILED",
        "3",
    ] {
        let found = read(format!("{start} {rest}"));
        assert_eq!(found.report.runs[0].verdict.result, Outcome::Fail, "{rest}");
        assert_eq!(alarms(&found), ["wrong-data"], "{rest}");
    }
}

#[test]
fn a_table_cut_in_its_largest_row_is_not_judged_by_a_smaller_one() {
    let last = gather(32 * GIB, 13.0);
    for length in [52, 66, 85, 100] {
        let run = only_run(&(gather(16 * GIB, 23.8) + &last[..length]));
        assert_eq!(
            (run.rows.len(), run.verdict.result),
            (1, Outcome::Inconclusive)
        );
        assert!(run.verdict.lines().concat().contains("32 GiB"));
    }
}

#[test]
fn an_average_alone_is_not_judged() {
    let run = only_run("# Avg bus bandwidth    : 23.9");
    assert_eq!(
        (run.verdict.result, run.avg_busbw),
        (Outcome::None, Some(23.9))
    );
}

#[test]
fn each_run_in_a_file_has_its_own_verdict_and_transport() {
    let tcp = info(
        "spark-a",
        &[
            "NET/Socket : Using [0]enP7s7:10.0.0.1<0>",
            "Using network Socket",
        ],
    );
    let slow = format!("{tcp}{}# Avg bus bandwidth : 1.1\n", gather(16 * GIB, 1.1));
    for (text, order) in [
        (format!("{slow}{HEALTHY}"), [0, 1]),
        (format!("{HEALTHY}{slow}"), [1, 0]),
    ] {
        let found = read_with(Reader::new().profile(Profile::Spark), text);
        let [slow, fast] = order.map(|index| &found.report.runs[index]);
        assert_eq!(
            (slow.verdict.result, slow.transport.kind),
            (Outcome::Fail, TransportKind::Tcp)
        );
        assert_eq!(
            (fast.verdict.result, fast.transport.kind),
            (Outcome::Pass, TransportKind::Rdma)
        );
        assert_eq!(alarms(&found), ["tcp-fallback@spark-a"]);
    }
}

#[test]
fn tables_that_lost_their_headings_stay_apart() {
    let sweep = |busbw| gather(GIB, busbw) + &gather(16 * GIB, busbw);
    let reduce = row(AllReduce, 2, 32 * GIB, 22.0);
    let runs = read(sweep(13.0) + &sweep(23.8) + &reduce).report.runs;
    let seen = Vec::from_iter(
        runs.iter()
            .map(|run| (run.collective.unwrap(), run.verdict.busbw.unwrap())),
    );
    assert_eq!(
        seen,
        [(AllGather, 13.0), (AllGather, 23.8), (AllReduce, 22.0)]
    );

    let before_and_after = format!(
        "Before:\n{}After:\n{}",
        gather(16 * GIB, 13.0),
        gather(16 * GIB, 23.8)
    );
    assert_eq!(read(before_and_after).report.runs.len(), 2);
}

#[test]
fn ranks_that_are_alone_are_named_whether_or_not_their_output_is_mixed() {
    let table = |host: &str| {
        format!(
            "# Collective test starting: all_gather_perf\n# nThread 1 nGpus 1 minBytes 8\n\
             #  Rank  0 Group  0 Pid 41 on {host} device  0 [000f:01:00] NVIDIA GB10\n\
             # size count type redop root time algbw busbw #wrong\n{}\
             # Out of bounds values : 0 OK\n# Avg bus bandwidth : 0\n",
            row(AllGather, 1, GIB, 110.0)
        )
    };
    let (a, b) = (table("spark-a"), table("spark-b"));
    let mixed = String::from_iter(a.lines().zip(b.lines()).map(|(a, b)| format!("{a}\n{b}\n")));
    for (text, severity) in [
        (a.clone() + &b, Severity::Error),
        (mixed, Severity::Error),
        (a, Severity::Warning),
    ] {
        let found = read(&text);
        assert_eq!(alarms(&found), ["ranks-alone"], "{text}");
        assert_eq!(found.report.findings[0].severity, severity, "{text}");
    }
}

#[test]
fn what_nccl_bench_prints_under_the_footer_is_read_back() {
    let text =
        gather(GIB, 1.5) + "# Avg bus bandwidth : 1.5\n# Transport: TCP (Socket) over a: lo\n";
    assert_eq!(alarms(&read(&text)), ["tcp-fallback"]);
    let found = read(text + "# Rehearsal (ranks share a GPU): these timings say nothing");
    assert_eq!(
        found.report.runs[0].rehearsal.as_deref(),
        Some("ranks share a GPU")
    );
    assert!(found.report.findings.is_empty());
}
