//! Host time of one all-reduce through this crate, beside the C call and cudarc's module.
//!
//! All run on the same library, GPU and stream, in interleaved rounds. `--pair` adds two processes
//! that share the GPU, where each operation also has the watchdog's two stream writes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Instant;

use anyhow::{Result, ensure};
use nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t};
use nccl::{Buffer, Communicator, ReduceOp};
use nccl_testkit::Ranks;

const LEN: usize = 256;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Makes a given number of calls.
type Contender<'a> = (&'a str, &'a mut dyn FnMut(usize) -> Result<()>);

fn repeat<T, E: std::fmt::Debug>(
    calls: usize,
    mut call: impl FnMut() -> Result<T, E>,
) -> Result<()> {
    (0..calls)
        .try_for_each(|_| call().map(drop))
        .map_err(|error| anyhow::anyhow!("{error:?}"))
}

/// Each contender's median nanoseconds a call, and its allocations in all.
fn race(
    contenders: &mut [Contender<'_>],
    rounds: usize,
    calls: usize,
    rest: impl Fn() -> Result<()>,
) -> Result<Vec<(f64, u64)>> {
    let mut samples = vec![(Vec::new(), 0); contenders.len()];
    for round in 0..=rounds {
        for turn in 0..contenders.len() {
            let index = (turn + round) % contenders.len();
            rest()?;
            let (allocations, start) = (ALLOCATIONS.get(), Instant::now());
            contenders[index].1(calls)?;
            // The first round warms up.
            if round > 0 {
                samples[index].1 += ALLOCATIONS.get() - allocations;
                samples[index]
                    .0
                    .push(start.elapsed().as_nanos() as f64 / calls as f64);
            }
        }
    }
    rest()?;
    let median = |(mut times, allocations): (Vec<f64>, u64)| {
        times.sort_by(f64::total_cmp);
        (times[times.len() / 2], allocations)
    };
    Ok(samples.into_iter().map(median).collect())
}

fn measure() -> Result<()> {
    let comm = Communicator::from_env()?;
    // A second stream is what switches cudarc's event tracking on.
    let stream = comm.context().new_stream()?;
    let (for_c, mut ours, mut batched) = (
        Buffer::<f32>::zeros(&stream, LEN)?,
        Buffer::<f32>::zeros(&stream, LEN)?,
        Buffer::<f32>::zeros(&stream, LEN)?,
    );
    let (mut tracked, mut theirs) = (
        stream.alloc_zeros::<f32>(LEN)?,
        stream.alloc_zeros::<f32>(LEN)?,
    );
    let id = cudarc::nccl::Id::new().map_err(|error| anyhow::anyhow!("{error:?}"))?;
    let id = comm
        .exchange(&id.internal().map(|byte| byte.to_ne_bytes()[0]))?
        .remove(0);
    let id = cudarc::nccl::Id::uninit(std::array::from_fn(|at| {
        std::ffi::c_char::from_ne_bytes([id[at]])
    }));
    let peer = cudarc::nccl::Comm::from_rank(stream.clone(), comm.rank(), comm.size(), id)
        .map_err(|error| anyhow::anyhow!("{error:?}"))?;

    let all_reduce = comm.library().functions().ncclAllReduce;
    let (data, raw_stream) = (for_c.address() as *mut _, stream.cu_stream().cast());
    let c_call = |handle| {
        // SAFETY: the buffer holds `LEN` floats and outlives the race, and the handle is lent to us.
        let status = unsafe {
            all_reduce(
                data,
                data,
                LEN,
                ncclDataType_t::ncclFloat32,
                ncclRedOp_t::ncclSum,
                handle,
                raw_stream,
            )
        };
        if status == ncclResult_t::ncclSuccess {
            Ok(())
        } else {
            Err(status)
        }
    };
    let mut contenders: [Contender; 5] = [
        ("C call", &mut |calls| {
            comm.with_raw(|handle| repeat(calls, || c_call(handle)))?
        }),
        ("nccl, Buffer", &mut |calls| {
            repeat(calls, || {
                comm.all_reduce_in_place(&stream, &mut ours, ReduceOp::Sum)
            })
        }),
        ("nccl, Buffer, in a batch", &mut |calls| {
            comm.batch(&stream, || {
                repeat(calls, || {
                    comm.all_reduce_in_place(&stream, &mut batched, ReduceOp::Sum)
                })
            })
        }),
        ("nccl, CudaSlice", &mut |calls| {
            repeat(calls, || {
                comm.all_reduce_in_place(&stream, &mut tracked, ReduceOp::Sum)
            })
        }),
        ("cudarc, CudaSlice", &mut |calls| {
            repeat(calls, || {
                peer.all_reduce_in_place(&mut theirs, &cudarc::nccl::ReduceOp::Sum)
            })
        }),
    ];
    // Two processes take turns on the GPU, so they make few enough calls never to fill a queue.
    let (rounds, calls) = if comm.size() == 1 {
        (101, 2000)
    } else {
        (25, 20)
    };
    let results = race(
        &mut contenders,
        rounds,
        calls,
        || Ok(comm.barrier(&stream)?),
    )?;
    if comm.rank() > 0 {
        return Ok(());
    }

    let (gpu, version) = (comm.context().name()?, comm.library().version());
    println!(
        "{} rank(s), {gpu}, NCCL {version}: 1 KiB in place, median of {rounds} rounds of {calls}",
        comm.size()
    );
    for ((name, _), (nanos, allocations)) in contenders.iter().zip(&results) {
        println!(
            "  {name:26} {nanos:8.0} ns {:+7.0} ns over C, {allocations} allocations",
            nanos - results[0].0
        );
    }
    if comm.size() == 1 {
        let (extra, ratio) = (results[1].0 - results[0].0, results[3].0 / results[4].0);
        let verdict = |met| if met { "met" } else { "MISSED" };
        println!(
            "  target: at most +100 ns and no allocation: {extra:+.0} ns, {}",
            verdict(extra <= 100.0 && results[1].1 == 0)
        );
        println!(
            "  target: no slower than cudarc with CudaSlices: {ratio:.3}x, {}",
            verdict(ratio <= 1.0)
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    if nccl_testkit::rank().is_some() {
        return measure();
    }
    let library = match nccl::device(0).and_then(|_| nccl::library()) {
        Ok(library) if !library.is_stand_in() => library,
        _ => {
            println!("host_cost: left out, because it needs a GPU and NCCL");
            return Ok(());
        }
    };
    // cudarc looks for the library under a name that NVIDIA's wheels lack.
    let folder = tempfile::tempdir()?;
    std::os::unix::fs::symlink(library.path(), folder.path().join("libnccl.so"))?;
    let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let path = std::env::join_paths(
        [folder.path().to_owned()]
            .into_iter()
            .chain(std::env::split_paths(&inherited)),
    )?;
    for count in 1..=1 + usize::from(std::env::args().any(|argument| argument == "--pair")) {
        let ranks = Ranks::new(count)
            .real_gpu()
            .share_gpu()
            .env("LD_LIBRARY_PATH", &path);
        let outcome = ranks
            .spawn(&std::process::Command::new(std::env::current_exe()?))?
            .wait()?;
        ensure!(outcome.success(), "{outcome}");
        print!("{}", outcome.ranks[0].stdout);
    }
    Ok(())
}
