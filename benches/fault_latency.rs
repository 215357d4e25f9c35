//! Time from killing or stopping one of three ranks to an error on every survivor.
//!
//! The ranks are processes that share one GPU. They loop over all-reduces and wait with cudarc's own
//! stream synchronisation, which only the watchdog can release.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use nccl::{Buffer, Communicator, ReduceOp};
use nccl_testkit::Ranks;

const DEADLINE: Duration = Duration::from_secs(3);
const ALLOWED: f64 = 2.0;

fn now() -> Result<f64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64())
}

fn rank() -> Result<()> {
    let comm = Communicator::from_env()?;
    let stream = comm.context().new_stream()?;
    let mut data = Buffer::<f32>::zeros(&stream, 1 << 20)?;
    for step in 0.. {
        let queued = comm.all_reduce_in_place(&stream, &mut data, ReduceOp::Sum);
        stream.synchronize()?;
        if let Err(error) = queued.and_then(|()| comm.check()) {
            println!("failed at {} {error}", now()?);
            break;
        }
        if step == 3 {
            comm.set_timeout(Some(DEADLINE));
            println!("running");
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    if nccl_testkit::rank().is_some() {
        return rank();
    }
    let Some(library) = nccl::device(0)
        .and_then(|_| nccl::library())
        .ok()
        .filter(|library| !library.is_stand_in())
    else {
        println!("fault_latency: left out, because it needs a GPU and NCCL");
        return Ok(());
    };
    println!(
        "3 ranks, NCCL {}, deadline {DEADLINE:?}: time to the last survivor's error",
        library.version()
    );
    for (name, kill, target) in [
        ("killed", true, ALLOWED),
        ("stopped", false, DEADLINE.as_secs_f64() + ALLOWED),
    ] {
        let running = Ranks::new(3)
            .real_gpu()
            .share_gpu()
            .spawn(&std::process::Command::new(std::env::current_exe()?))?;
        (0..3).try_for_each(|rank| running.wait_for_output(rank, "running"))?;
        let start = now()?;
        if kill {
            running.kill(2)
        } else {
            running.stop(2)
        }?;
        let outcome = running.wait_for(&[0, 1])?;
        let (mut slowest, mut said) = (0f64, "");
        for survivor in &outcome.ranks[..2] {
            ensure!(survivor.status.success(), "{outcome}");
            let line = survivor
                .stdout
                .lines()
                .find_map(|line| line.strip_prefix("failed at ")?.split_once(' '));
            let (time, error) = line.with_context(|| outcome.to_string())?;
            (slowest, said) = (slowest.max(time.parse::<f64>()? - start), error);
        }
        let verdict = if slowest <= target { "met" } else { "MISSED" };
        println!("  {name:8} {slowest:.2} s, target {target} s: {verdict}\n    {said}");
    }
    Ok(())
}
