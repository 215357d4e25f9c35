//! All-gather and all-reduce across ranks, with throughput as bus bandwidth, then the verdict.
//!
//! Criterion picks its iteration counts from local timings, so independent ranks would hang.
//! Rank 0 runs Criterion and announces each batch; the other ranks follow. `docs/bench.md` says
//! how to start them.

mod rank;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use nccl_bench::exit::{self, Exit};
use nccl_bench::launch::{self, LaunchArgs};
use nccl_fabric::render_findings;
use nccl_fabric::results::{
    Collective, Judge, Measurement, Outcome, Profile, Row, Run, format_size,
};
use rank::{Batch, Rank};

/// Each ends at the `spark` profile's reference size.
const SWEEPS: [(Collective, [u64; 3]); 2] = [
    (Collective::AllGather, [1 << 20, 64 << 20, 16 << 30]),
    (Collective::AllReduce, [1 << 20, 64 << 20, 2 << 30]),
];

fn main() -> ExitCode {
    // The launcher asks each host for its cabling by running this program.
    if std::env::args_os()
        .nth(1)
        .is_some_and(|arg| arg == "doctor")
    {
        return nccl_bench::cli::main();
    }
    ExitCode::from(start().unwrap_or_else(|error| exit::report(&error)) as u8)
}

fn start() -> Result<Exit> {
    let args = LaunchArgs::from_env()?;
    if let Some(exit) = launch::launch(&args)? {
        return Ok(exit);
    }
    // SAFETY: no other thread exists yet.
    unsafe { launch::prepare_rank(&args) }?;
    let is_job = nccl::job::Placement::from_env()?.is_some_and(|place| place.world_size > 1);
    if !is_job {
        let lack = match nccl::device_count() {
            Ok(1..) => "they need two ranks or more",
            _ => "they need GPUs, and this machine has none",
        };
        writeln!(
            std::io::stdout(),
            "Left out the all-gather and all-reduce benchmarks: {lack}. See docs/bench.md."
        )?;
        return Ok(Exit::Fine);
    }

    let mut rank = Rank::join(args.share_gpu)?;
    let job = rank.job().clone();
    let _watch = launch::watch(&job)?;
    let outcome = if job.rank() == 0 {
        lead(&mut rank)
    } else {
        rank.follow().map(|()| Exit::Fine)
    };
    outcome.inspect_err(|error| job.fail(exit::status(error) as u8, &format!("{error:#}")))
}

fn lead(rank: &mut Rank) -> Result<Exit> {
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(4))
        .configure_from_args();
    let mut runs = Vec::new();
    for (collective, sizes) in SWEEPS {
        let mut run = rank.describe(collective);
        let mut sizes = sizes.map(|size| size.min(rank.largest_size())).to_vec();
        sizes.dedup();
        for size in sizes {
            let row = measure(
                &mut criterion,
                rank,
                collective,
                size,
                run.rehearsal.is_some(),
            );
            run.rows
                .extend(Some(row).filter(|row| row.busbw().is_some()));
        }
        runs.push(run);
    }
    criterion.final_summary();
    rank.dismiss()?;
    runs.retain(|run| !run.rows.is_empty());
    conclude(runs, rank.is_stand_in())
}

fn measure(
    criterion: &mut Criterion,
    rank: &mut Rank,
    collective: Collective,
    size: u64,
    is_rehearsal: bool,
) -> Row {
    let ranks = rank.job().world_size();
    let block = if collective == Collective::AllGather {
        (size / ranks as u64) & !15
    } else {
        size & !3
    };
    let bytes = if collective == Collective::AllGather {
        block * ranks as u64
    } else {
        block
    };
    // A name of its own keeps a rehearsal out of a cluster's baseline.
    let name = format!(
        "{}{collective}-{ranks}-ranks",
        if is_rehearsal { "rehearsal-" } else { "" }
    );
    let mut group = criterion.benchmark_group(name);
    let factor = collective.bus_factor(ranks);
    group
        .sampling_mode(SamplingMode::Flat)
        .throughput(Throughput::BytesDecimal((bytes as f64 * factor) as u64));

    let mut row = Row::new(bytes, block / 4);
    [row.out_of_place, row.in_place] =
        [("out-of-place", false), ("in-place", true)].map(|(placement, in_place)| {
            let (mut wrong, mut samples) = (None, Vec::new());
            group.bench_function(BenchmarkId::new(placement, format_size(size)), |bencher| {
                bencher.iter_custom(|iterations| {
                    let batch = Batch {
                        collective,
                        block,
                        in_place,
                        iterations,
                        check: wrong.is_none(),
                    };
                    // Criterion has no way to hear of an error, and the other ranks must.
                    let (elapsed, found) = rank
                        .lead(&batch)
                        .unwrap_or_else(|error| rank.abandon(&error));
                    wrong.get_or_insert(found);
                    samples.push(elapsed.as_secs_f64() / iterations as f64);
                    elapsed
                });
            });
            samples.sort_by(f64::total_cmp);
            let seconds = samples.get(samples.len() / 2)?;
            let algbw = bytes as f64 / 1e9 / seconds;
            let mut measurement = Measurement::new(seconds * 1e6, algbw, algbw * factor);
            measurement.wrong = wrong;
            Some(measurement)
        });
    row
}

fn conclude(runs: Vec<Run>, is_stand_in: bool) -> Result<Exit> {
    let (mut out, mut exit) = (std::io::stdout(), Exit::Fine);
    let built = [
        env!("STAMP_COMMIT"),
        env!("STAMP_TARGET"),
        env!("STAMP_FLAVOUR"),
        env!("STAMP_NCCL"),
    ];
    writeln!(
        out,
        "Built from {} for {} ({}, NCCL {})",
        built[0], built[1], built[2], built[3]
    )?;
    for mut run in runs {
        let findings = Judge::new()
            .profile(is_stand_in.then_some(Profile::None))
            .judge(&mut run);
        let version = run.library.as_ref().map_or("", |library| &library.version);
        writeln!(
            out,
            "\n{} on NCCL {version}",
            run.collective.map_or("", Collective::name)
        )?;
        write!(
            out,
            "{}\n{}",
            run.verdict.lines().join("\n"),
            render_findings(&findings)
        )?;
        if run.verdict.result == Outcome::Fail {
            exit = Exit::Missed;
        }
    }
    Ok(exit)
}
