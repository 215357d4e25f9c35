//! Thresholds and verdicts, at their edges.

use nccl_fabric::Topology;
use nccl_fabric::results::Collective::{self, AllGather, AllReduce, Broadcast};
use nccl_fabric::results::Outcome::{self, Fail, Inconclusive, Pass};
use nccl_fabric::results::{
    Judge, Measurement, Pair, Profile, Rank, Row, Run, Threshold, TransportKind,
};

use crate::support::GIB;

fn run(collective: Collective, ranks: usize, rows: &[(u64, f64, f64)]) -> Run {
    let mut run = Run::new(collective, ranks);
    for &(size, out_of_place, in_place) in rows {
        let mut row = Row::new(size, size / 4);
        [row.out_of_place, row.in_place] =
            [out_of_place, in_place].map(|busbw| Some(Measurement::new(1.0, busbw, busbw)));
        run.push(row);
    }
    run
}

fn outcome(judge: Judge, collective: Collective, ranks: usize, size: u64, busbw: f64) -> Outcome {
    judge
        .verdict(&run(collective, ranks, &[(size, busbw, busbw)]))
        .result
}

fn ids(judge: Judge, mut run: Run) -> Vec<String> {
    judge
        .judge(&mut run)
        .iter()
        .map(|finding| finding.id.to_string())
        .collect()
}

#[test]
fn the_profiles() {
    let (spark, nvidia) = (
        Judge::new().profile(Profile::Spark),
        Judge::new().profile(Profile::Nvidia),
    );
    let (ring, switch) = (
        nvidia.topology(Topology::Ring),
        nvidia.topology(Topology::Switch),
    );
    for (judge, collective, ranks, size, busbw, expected) in [
        (spark, AllReduce, 2, 2 * GIB, 21.875, Pass),
        (spark, AllReduce, 2, 2 * GIB, 21.87, Fail),
        (spark, AllReduce, 2, GIB, 21.87, Inconclusive),
        (spark, AllGather, 2, GIB, 23.0, Pass),
        (spark, AllGather, 2, 16 * GIB, 22.99, Fail),
        (spark, AllGather, 2, 8 * GIB, 13.0, Inconclusive),
        (spark, AllGather, 3, 16 * GIB - 16, 22.0, Fail),
        (spark, AllGather, 3, 16 * GIB - 4096, 22.0, Inconclusive),
        (spark, Broadcast, 2, 16 * GIB, 1.0, Outcome::None),
        (nvidia, AllReduce, 2, 16 * GIB, 1.0, Outcome::None),
        (nvidia, AllGather, 2, 16 * GIB, 21.875, Pass),
        (ring, AllGather, 3, 16 * GIB, 10.0, Pass),
        (ring, AllGather, 3, 16 * GIB, 9.99, Fail),
        (ring, AllGather, 4, 16 * GIB, 13.0, Fail),
        (switch, AllGather, 3, 16 * GIB, 13.0, Fail),
        (nvidia, AllGather, 3, 16 * GIB, 13.0, Inconclusive),
        (nvidia, AllGather, 3, 16 * GIB, 9.0, Fail),
        (
            Judge::new().profile(Profile::None),
            AllGather,
            2,
            16 * GIB,
            1.0,
            Outcome::None,
        ),
        (
            spark.min_busbw(Threshold::from_gb_per_s(5.0)),
            Broadcast,
            2,
            8,
            4.9,
            Fail,
        ),
        (
            spark.min_busbw(Threshold::from_gb_per_s(5.0)),
            AllGather,
            2,
            16 * GIB,
            5.0,
            Pass,
        ),
    ] {
        let found = outcome(judge, collective, ranks, size, busbw);
        assert_eq!(
            found, expected,
            "{judge:?} {collective} {ranks} {size} {busbw}"
        );
    }
}

#[test]
fn the_mean_at_the_largest_size_is_judged() {
    let spark = Judge::new().profile(Profile::Spark);
    let verdict = spark.verdict(&run(
        AllReduce,
        2,
        &[(8, 0.0, 0.0), (2 * GIB, 21.87, 21.88), (GIB, 1.0, 1.0)],
    ));
    assert_eq!((verdict.result, verdict.size), (Pass, Some(2 * GIB)));

    let between = spark
        .verdict(&run(AllGather, 2, &[(16 * GIB, 21.91, 22.45)]))
        .lines();
    assert_eq!(
        between[0],
        "Verdict: fail. busbw 22.18 GB/s (177.4 Gbps) at 16 GiB; profile spark needs 23 GB/s (184 Gbps)."
    );
    assert!(between[1].contains("meets NVIDIA's minimum") && between[1].contains("MTU 1500"));
    assert!(!between.concat().contains("bandwidth") && !between.concat().contains("FAILED"));

    let near = spark
        .verdict(&run(AllGather, 2, &[(16 * GIB, 22.999, 22.999)]))
        .lines();
    assert!(near[0].contains("22.9990 GB/s"), "{near:?}");
}

#[test]
fn the_default_profile_needs_a_gb10_on_each_host() {
    let default = |members: [(&str, &str); 2]| {
        Profile::default_for(&members.map(|(host, gpu)| Rank::new(0, host, gpu)))
    };
    assert_eq!(
        default([("a", "NVIDIA GB10"), ("b", "NVIDIA GB10")]),
        Profile::Spark
    );
    assert_eq!(
        default([("a", "NVIDIA GB10"), ("a", "NVIDIA GB10")]),
        Profile::None
    );
    assert_eq!(
        default([("a", "NVIDIA GB10"), ("b", "NVIDIA GB100")]),
        Profile::None
    );
    assert_eq!(Profile::default_for(&[]), Profile::None);
}

#[test]
fn thresholds_and_names_parse() {
    let parse = |text: &str| text.parse().ok().map(Threshold::gb_per_s);
    for (text, value) in [
        ("23", 23.0),
        ("23GB/s", 23.0),
        (" 23 GB/s", 23.0),
        ("175Gbps", 21.875),
        ("175Gb/s", 21.875),
    ] {
        assert_eq!(parse(text), Some(value), "{text}");
    }
    for text in [
        "", "fast", "-1", "NaN", "inf", "23gb/s", "23G", "23MB/s", "21,875",
    ] {
        assert_eq!(parse(text), None, "{text}");
    }
    assert_eq!(Collective::ALL.len(), 11);
    for &collective in Collective::ALL {
        assert_eq!(collective.name().parse(), Ok(collective));
        let program = format!("build/{}_perf_mpi", collective.tests_name());
        assert_eq!(Collective::from_program(&program), Some(collective));
    }
    assert_eq!(
        [AllReduce, AllGather, Broadcast].map(|c| c.bus_factor(4)),
        [1.5, 0.75, 1.0]
    );
}

#[test]
fn bands_of_speed_give_findings_only_at_large_sizes() {
    let sweep = |rows: &[(u64, f64)]| {
        run(
            AllGather,
            3,
            &Vec::from_iter(rows.iter().map(|&(size, busbw)| (size, busbw, busbw))),
        )
    };
    let judge = Judge::new();
    assert_eq!(ids(judge, sweep(&[(GIB / 2 - 32, 12.0)])), ["single-rail"]);
    assert_eq!(
        ids(
            judge.min_busbw(Threshold::GBPS_80),
            sweep(&[(GIB, 13.0), (4 * GIB, 16.0)])
        ),
        ["single-rail"]
    );
    assert_eq!(ids(judge, sweep(&[(32 << 20, 2.0)])), ["slow-link"]);
    for rows in [
        &[(GIB / 4, 13.0)][..],
        &[(GIB / 2, 15.0), (GIB, 22.0)],
        &[(GIB, 22.0), (2 * GIB, 15.0)],
        &[(1 << 16, 2.0)],
    ] {
        assert!(ids(judge, sweep(rows)).is_empty(), "{rows:?}");
    }
    let mut tcp = sweep(&[(GIB, 2.0)]);
    tcp.transport.kind = TransportKind::Tcp;
    let mut rehearsal = sweep(&[(GIB, 2.0)]);
    rehearsal.rehearsal = Some("a stand-in".to_owned());
    let mut other_gpus = sweep(&[(GIB, 13.0)]);
    other_gpus.members = vec![
        Rank::new(0, "a", "NVIDIA L4"),
        Rank::new(1, "b", "NVIDIA L4"),
    ];
    let found = Judge::new().judge(&mut other_gpus);
    let found = Vec::from_iter(found.iter().map(|f| (f.id.as_str(), f.severity)));
    assert_eq!(found, [("single-rail", nccl_fabric::Severity::Note)]);
    other_gpus.members[1] = Rank::new(1, "a", "NVIDIA L4");
    for run in [tcp, rehearsal, other_gpus] {
        assert!(ids(judge, run).is_empty());
    }
}

#[test]
fn the_slow_pair_is_named() {
    let mut run = run(AllGather, 3, &[(GIB, 20.0, 20.0)]);
    run.pairs = vec![
        Pair::new([0, 1], GIB, 23.0),
        Pair::new([1, 2], GIB, 13.0),
        Pair::new([0, 2], GIB, 22.0),
    ];
    let findings = Judge::new().judge(&mut run);
    assert!(matches!(&findings[..], [only] if only.evidence.starts_with("Ranks 1 (?) and 2")));
}
