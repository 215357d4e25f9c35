//! Killed and stopped ranks: no survivor hangs, crashes or reports a wrong result as right.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use nccl::job::Job;
use nccl::{Buffer, Communicator, Graph, Op, ReduceOp};

use crate::rig::{Rig, signal_self};

const SEED: &str = "FAULT_SEED";
const STEPS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    /// Between finding the job and entering NCCL's initialisation, or a moment into that.
    Joining,
    FirstCollective,
    MidStream,
    Teardown,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Synchronize,
    RawSynchronize,
    Handle,
    Graph,
    Transfers,
}

/// One job with one fault. Any 40 consecutive seeds cover each signal, stage and style together.
#[derive(Clone, Copy, Debug)]
struct Scenario {
    signal: i32,
    stage: Stage,
    style: Style,
    size: usize,
    victim: usize,
    /// The fault comes this long after its stage begins, from another thread; or at once.
    delay: Option<Duration>,
    /// The stand-in's release, and `NCCL_COMM_BLOCKING`.
    version: &'static str,
    blocking: bool,
}

impl Scenario {
    fn new(seed: usize) -> Self {
        let hash = ((seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 24) as usize;
        let size = 2 + hash % 2;
        Self {
            signal: [libc::SIGKILL, libc::SIGSTOP][seed % 2],
            stage: [
                Stage::Joining,
                Stage::FirstCollective,
                Stage::MidStream,
                Stage::Teardown,
            ][seed / 2 % 4],
            style: [
                Style::Synchronize,
                Style::RawSynchronize,
                Style::Handle,
                Style::Graph,
                Style::Transfers,
            ][seed % 5],
            size,
            victim: (hash >> 4) % size,
            delay: (hash >> 8 & 1 == 1).then(|| Duration::from_micros((hash >> 9) as u64 % 8000)),
            version: ["2.28.3", "2.28.9", "2.32.7"][(hash >> 24) % 3],
            blocking: !(hash >> 28).is_multiple_of(6),
        }
    }

    fn reach(&self, stage: Stage, rank: usize) {
        if (stage, rank) == (self.stage, self.victim) {
            let signal = self.signal;
            match self.delay {
                None => signal_self(signal),
                Some(delay) => drop(std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    signal_self(signal);
                })),
            }
        }
    }

    fn work(&self, job: &Job, rig: Rig) -> nccl::Result<()> {
        let (rank, stopped) = (job.rank(), self.signal == libc::SIGSTOP);
        let deadline = Duration::from_millis(if rig == Rig::Gpu { 3000 } else { 400 });
        // A killed peer must be noticed with no deadline at all.
        let after = |stage, scale| (stopped && self.stage == stage).then_some(deadline * scale);
        let context = nccl::device(if rig == Rig::Gpu { 0 } else { rank })?;
        let stream = context.new_stream()?;
        let len = if rig == Rig::Gpu { 1 << 20 } else { 1 << 12 };
        let mut buffers = Some((
            Buffer::<i32>::zeros(&stream, len)?,
            Buffer::<i32>::zeros(&stream, len)?,
        ));
        job.barrier(None)?;

        self.reach(Stage::Joining, rank);
        let comm = Communicator::builder()
            .timeout(after(Stage::Joining, 3))
            .build(&context, job)?;
        comm.set_timeout(stopped.then_some(deadline * 3));
        let mut graph = None;
        for step in 0.. {
            let stage = if step == 0 {
                Stage::FirstCollective
            } else {
                Stage::MidStream
            };
            if step == 0 || step == 3 {
                comm.set_timeout(after(stage, 1).or(comm.timeout()));
                self.reach(stage, rank);
            }
            // A fault that is due by now must end the loop.
            if step == STEPS && self.stage == Stage::Teardown {
                break;
            }
            let (mut input, mut output) = buffers.take().unwrap();
            stream.memcpy_htod(&vec![(step * self.size + rank) as i32; len], &mut input)?;
            let mut expected = (0..self.size).map(|rank| step * self.size + rank).sum();
            match self.style {
                Style::Handle => {
                    let pending = comm.spawn(&stream, (input, output), |(input, output)| {
                        Op::all_reduce(&*input, output, ReduceOp::Sum)
                    });
                    (input, output) = pending?.wait()?;
                }
                Style::Graph => {
                    if graph.is_none() {
                        graph = Some(Graph::capture(&stream, || {
                            comm.all_reduce(&stream, &input, &mut output, ReduceOp::Sum)
                        })?);
                    }
                    graph.as_mut().unwrap().launch()?;
                }
                Style::Transfers => {
                    let (next, previous) =
                        ((rank + 1) % self.size, (rank + self.size - 1) % self.size);
                    comm.run(
                        &stream,
                        Op::send(&input, next).and(Op::recv(&mut output, previous)),
                    )?;
                    expected = step * self.size + previous;
                }
                _ => comm.all_reduce(&stream, &input, &mut output, ReduceOp::Sum)?,
            }
            if matches!(self.style, Style::RawSynchronize | Style::Graph) {
                stream.synchronize()?;
                comm.check()?;
            } else {
                comm.synchronize(&stream)?;
            }
            assert!(
                stream
                    .clone_dtoh(&output)?
                    .iter()
                    .all(|&value| value as usize == expected),
                "false success in step {step}"
            );
            buffers = Some((input, output));
        }
        drop(graph);
        self.reach(Stage::Teardown, rank);
        comm.close()
    }

    /// The part of one rank.
    fn play(&self, rig: Rig) {
        let job = Job::builder().join().unwrap();
        match self.work(&job, rig) {
            Ok(()) => assert_eq!(self.stage, Stage::Teardown),
            Err(error) => {
                println!("ended by: {error}");
                // On a loaded machine a short deadline may also catch a healthy rank.
                let blamed = error.ranks().contains(&self.victim);
                assert!(
                    blamed || self.signal == libc::SIGSTOP,
                    "the killed rank is not named"
                );
            }
        }
    }
}

/// Runs `count` scenarios, `parallel` at a time, by starting the current test again as their ranks.
fn run(rig: Rig, count: usize, parallel: usize) {
    if let Ok(seed) = std::env::var(SEED) {
        return Scenario::new(seed.parse().unwrap()).play(rig);
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let (next, failures) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let one = |seed: usize| {
        let scenario = Scenario::new(seed);
        let mut command = nccl_testkit::command(std::env::current_exe().unwrap());
        command.args(["--exact", &test, "--include-ignored", "--nocapture"]);
        let ranks = rig
            .ranks(scenario.size)
            .deadline(Duration::from_secs(90))
            .env(SEED, seed.to_string());
        let ranks = ranks.env("NCCL_TESTKIT_VERSION", scenario.version).env(
            "NCCL_COMM_BLOCKING",
            if scenario.blocking { "1" } else { "0" },
        );
        let survivors: Vec<_> = (0..scenario.size)
            .filter(|&rank| rank != scenario.victim)
            .collect();
        let outcome = ranks.spawn(&command).unwrap().wait_for(&survivors).unwrap();
        let survived = |&rank: &usize| {
            outcome.ranks[rank].status.success() && outcome.ranks[rank].stdout.contains("1 passed")
        };
        if outcome.timed_out || !survivors.iter().all(survived) {
            failures
                .lock()
                .unwrap()
                .push(format!("seed {seed}: {scenario:?}\n{outcome}"));
        } else if rig == Rig::Gpu {
            let first = &outcome.ranks[survivors[0]];
            let said = first
                .stdout
                .lines()
                .find(|line| line.contains("ended by"))
                .unwrap_or("finished");
            println!("{scenario:?}\n    {said}\n    {}", first.stderr.trim());
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..parallel {
            scope.spawn(|| {
                std::iter::from_fn(|| Some(next.fetch_add(1, Ordering::Relaxed)))
                    .take_while(|&seed| seed < count)
                    .for_each(one)
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(
        failures.is_empty(),
        "{} of {count} failed:\n{}",
        failures.len(),
        failures[..failures.len().min(5)].join("\n")
    );
}

on_both! {
    fn survivors_end_with_an_error(rig) {
        match rig {
            // An emulator is ten times slower, and gets one of each kind.
            Rig::StandIn if std::env::var_os("EMULATED").is_some() => run(rig, 40, 4),
            Rig::StandIn => run(rig, 240, 12),
            Rig::Gpu => run(rig, 24, 8),
        }
    }
}
