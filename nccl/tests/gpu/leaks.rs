//! Creating and destroying leaves nothing behind.

use std::time::{Duration, Instant};

use nccl::{Buffer, Communicator, Op, ReduceOp};

use crate::rig::{Rig, join};

/// Threads, descriptors and GPU memory of this process.
fn usage(rig: Rig) -> [usize; 3] {
    let entries = |folder| std::fs::read_dir(folder).unwrap().count();
    let memory = if rig == Rig::Gpu {
        gpu_memory()
    } else {
        let counts = nccl_testkit::counts().unwrap();
        counts.bytes + counts.streams + counts.events + counts.communicators
    };
    [entries("/proc/self/task"), entries("/proc/self/fd"), memory]
}

/// This process's share where the driver tells it, or else what the whole GPU has in use.
fn gpu_memory() -> usize {
    let query = [
        "--query-compute-apps=pid,used_memory",
        "--format=csv,noheader,nounits",
    ];
    let table = std::process::Command::new("nvidia-smi")
        .args(query)
        .output()
        .map(|output| output.stdout);
    let (table, pid) = (
        String::from_utf8(table.unwrap_or_default()).unwrap(),
        format!("{}, ", std::process::id()),
    );
    let own = table
        .lines()
        .find_map(|line| line.strip_prefix(&pid)?.parse::<usize>().ok());
    own.map(|mebibytes| mebibytes << 20).unwrap_or_else(|| {
        let (free, total) = nccl::device(0).unwrap().mem_get_info().unwrap();
        total - free
    })
}

on_both! {
    fn a_hundred_cycles_leak_nothing(rig) {
        rig.ranks(2).deadline(Duration::from_secs(900)).test(|me| {
            let _context = nccl::device(me.rank % nccl::device_count().unwrap()).unwrap();
            let cycle = |abort: bool| {
                let (comm, stream) = join(Communicator::builder());
                let data = Buffer::from_slice(&stream, &[1u8; 64]).unwrap();
                let pending = comm.spawn(&stream, data, |data| Op::all_reduce_in_place(data, ReduceOp::Sum));
                assert_eq!(stream.clone_dtoh(&pending.unwrap().wait().unwrap()).unwrap(), [2; 64]);
                if abort {
                    comm.job().unwrap().barrier(None).unwrap();
                    comm.abort();
                }
            };
            // The driver and NCCL start threads of their own at first use.
            [true, false].into_iter().for_each(cycle);
            std::thread::sleep(Duration::from_secs(1));
            let before = usage(rig);
            for (cycles, abort) in [(100, false), (4, true)] {
                (0..cycles).for_each(|_| cycle(abort));
                let (start, grown) = (Instant::now(), || usage(rig).into_iter().zip(before).any(|(now, before)| now > before));
                while grown() && start.elapsed() < Duration::from_secs(10) {
                    std::thread::sleep(Duration::from_millis(100));
                }
                assert!(!grown(), "in {cycles} cycles, threads, descriptors and memory went from {before:?} to {:?}", usage(rig));
            }
        });
    }
}
