//! Results of every operation.

use crate::rig::*;

fn value(rank: usize, index: usize) -> f32 {
    (rank * 1000 + index % 251) as f32
}

fn every_operation(me: &Member, size: usize, count: usize) {
    let (comm, on, rank, root) = (me.comm(), me.on(), me.rank, size - 1);
    let part =
        |from: usize, part: usize| (part * count..(part + 1) * count).map(move |i| value(from, i));
    let summed = |part: usize| -> Vec<f32> {
        (part * count..(part + 1) * count)
            .map(|i| (0..size).map(|from| value(from, i)).sum())
            .collect()
    };
    let joined =
        |index: usize| -> Vec<f32> { (0..size).flat_map(|from| part(from, index)).collect() };
    let at_root = |values| if rank == root { values } else { Vec::new() };
    let input = me.put(
        &(0..size)
            .flat_map(|index| part(rank, index))
            .collect::<Vec<_>>(),
    );
    let from = at(&input);
    let check = |name: &str, mut expected: Vec<f32>, call: &dyn Fn(*mut std::ffi::c_void)| {
        let output = me.put(&vec![-1.0; size * count + 1]);
        call(at(&output));
        expected.resize(output.len(), -1.0);
        assert!(
            me.get(&output) == expected,
            "{name} of {count} on rank {rank} of {size}"
        );
    };
    let r = root as i32;
    check("all-reduce", summed(0), &|to| {
        ok!(ncclAllReduce(from, to, count, F32, SUM, comm, on))
    });
    check("reduce", at_root(summed(0)), &|to| {
        ok!(ncclReduce(from, to, count, F32, SUM, r, comm, on))
    });
    check("reduce-scatter", summed(rank), &|to| {
        ok!(ncclReduceScatter(from, to, count, F32, SUM, comm, on))
    });
    check("all-gather", joined(0), &|to| {
        ok!(ncclAllGather(from, to, count, F32, comm, on))
    });
    check("all-to-all", joined(rank), &|to| {
        ok!(ncclAlltoAll(from, to, count, F32, comm, on))
    });
    check("gather", at_root(joined(0)), &|to| {
        ok!(ncclGather(from, to, count, F32, r, comm, on))
    });
    check("scatter", part(root, rank).collect(), &|to| {
        ok!(ncclScatter(from, to, count, F32, r, comm, on))
    });
    check("broadcast", part(root, 0).collect(), &|to| {
        ok!(ncclBroadcast(from, to, count, F32, r, comm, on))
    });
    let (previous, next) = ((rank + size - 1) % size, (rank + 1) % size);
    check("ring", part(previous, 0).collect(), &|to| {
        ok!(ncclGroupStart());
        ok!(ncclSend(from, count, F32, next as i32, comm, on));
        ok!(ncclRecv(to, count, F32, previous as i32, comm, on));
        ok!(ncclGroupEnd());
    });
    check("all-gather in place", joined(0), &|to| {
        let own = to.wrapping_byte_add(4 * rank * count);
        // SAFETY: the stand-in checks both ranges.
        unsafe {
            cudarc::driver::result::memcpy_dtod_async(own as u64, from as u64, 4 * count, on.cast())
        }
        .unwrap();
        ok!(ncclAllGather(own, to, count, F32, comm, on));
    });
}

/// The last is longer than one round of the stand-in's exchange.
const COUNTS: [usize; 3] = [0, 7, (1 << 18) + 3];

#[test]
fn every_operation_is_right_between_processes() {
    for (size, counts) in [(3, &COUNTS[..]), (8, &COUNTS[..2])] {
        let (ranks, _scratch) = job(size);
        ranks.test(|me| {
            let me = Member::join(me);
            counts
                .iter()
                .for_each(|&count| every_operation(&me, size, count));
            ok!(ncclCommDestroy(me.comm()));
        });
    }
}

#[test]
fn every_operation_is_right_between_threads() {
    for size in [1, 2] {
        threads(size, &[], |me| {
            COUNTS
                .iter()
                .for_each(|&count| every_operation(&me, size, count))
        });
    }
}
