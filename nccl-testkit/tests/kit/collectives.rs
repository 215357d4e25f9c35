//! Results of every operation.

use std::fmt::Debug;

use cudarc::driver::DeviceRepr;
use nccl_sys::*;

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

/// Checks each operator on the inputs 2 and 6.
fn every_operator<T: DeviceRepr + PartialEq + Debug>(
    me: &Member,
    code: ncclDataType_t,
    from: fn(f32) -> T,
) {
    let input = me.stream.clone_htod(&[from([2.0, 6.0][me.rank])]).unwrap();
    let (mut factor, mut scaled) = (from([3.0, 1.0][me.rank]), SUM);
    let residence = ncclScalarResidence_t::ncclScalarHostImmediate;
    ok!(ncclRedOpCreatePreMulSum(
        &mut scaled,
        (&raw mut factor).cast(),
        code,
        residence,
        me.comm()
    ));
    for (operator, expected) in [
        (SUM, 8.0),
        (ncclRedOp_t::ncclProd, 12.0),
        (ncclRedOp_t::ncclMax, 6.0),
        (ncclRedOp_t::ncclMin, 2.0),
        (ncclRedOp_t::ncclAvg, 4.0),
        (scaled, 12.0),
    ] {
        let output = me.stream.clone_htod(&[from(0.0)]).unwrap();
        ok!(ncclAllReduce(
            at(&input),
            at(&output),
            1,
            code,
            operator,
            me.comm(),
            me.on()
        ));
        assert_eq!(
            me.stream.clone_dtoh(&output).unwrap(),
            [from(expected)],
            "{code:?} {operator:?}"
        );
    }
    ok!(ncclRedOpDestroy(scaled, me.comm()));
    let stale = raw!(ncclAllReduce(
        at(&input),
        at(&input),
        1,
        code,
        scaled,
        me.comm(),
        me.on()
    ));
    assert_eq!(stale, ncclResult_t::ncclInvalidArgument);
}

#[test]
fn every_type_and_operator_reduces() {
    threads(2, &[], |me| {
        every_operator(&me, ncclDataType_t::ncclInt8, |v| v as i8);
        every_operator(&me, ncclDataType_t::ncclUint8, |v| v as u8);
        every_operator(&me, ncclDataType_t::ncclInt32, |v| v as i32);
        every_operator(&me, ncclDataType_t::ncclUint32, |v| v as u32);
        every_operator(&me, ncclDataType_t::ncclInt64, |v| v as i64);
        every_operator(&me, ncclDataType_t::ncclUint64, |v| v as u64);
        every_operator(&me, ncclDataType_t::ncclFloat16, half::f16::from_f32);
        every_operator(&me, F32, |v| v);
        every_operator(&me, ncclDataType_t::ncclFloat64, f64::from);
        every_operator(&me, ncclDataType_t::ncclBfloat16, half::bf16::from_f32);
        every_operator(
            &me,
            ncclDataType_t::ncclFloat8e4m3,
            float8::F8E4M3::from_f32,
        );
        every_operator(
            &me,
            ncclDataType_t::ncclFloat8e5m2,
            float8::F8E5M2::from_f32,
        );
    });
}

#[test]
fn unequal_counts_finish_without_an_error_or_a_stray_write() {
    threads(2, &[], |me| {
        let (buffer, count) = (me.put(&vec![1.0; COUNTS[2] + 1]), [4, COUNTS[2]][me.rank]);
        ok!(ncclAllReduce(
            at(&buffer),
            at(&buffer),
            count,
            F32,
            SUM,
            me.comm(),
            me.on()
        ));
        let result = me.get(&buffer);
        assert_eq!((result[0], result[count]), (2.0, 1.0));
        assert_eq!(me.sum(1.0), 2.0);
    });
}

#[test]
fn an_old_release_drops_the_tail_of_a_one_rank_average() {
    for (version, last) in [("2.28.9", -1.0), ("2.29.7", 5.0)] {
        threads(1, &[("NCCL_TESTKIT_VERSION", version)], |me| {
            assert_eq!(library().version().to_string(), version);
            let (input, output) = (me.put(&[5.0; 4097]), me.put(&[-1.0; 4097]));
            let average = ncclRedOp_t::ncclAvg;
            ok!(ncclAllReduce(
                at(&input),
                at(&output),
                4097,
                F32,
                average,
                me.comm(),
                me.on()
            ));
            assert_eq!(me.get(&output)[4095..], [5.0, last]);
            assert_eq!(
                raw!(ncclCommSuspend?(me.comm(), 1)) == OK,
                version == "2.29.7"
            );
        });
    }
}

#[test]
fn one_thread_drives_several_ranks_through_nested_groups() {
    alone(&[], || {
        let mut comms = [std::ptr::null_mut(); 3];
        ok!(ncclCommInitAll(comms.as_mut_ptr(), 3, std::ptr::null()));
        let member = |rank| Member {
            rank,
            handle: comms[rank] as usize,
            stream: stream_on(rank),
        };
        let ranks = [0, 1, 2]
            .map(member)
            .map(|me| (me.put(&[me.rank as f32]), me));
        ok!(ncclGroupStart());
        for (buffer, me) in &ranks {
            ok!(ncclGroupStart());
            let (data, config) = (at(buffer), ncclCollConfig_t::initializer());
            ok!(ncclAllReduceConfig?(
                data,
                data,
                1,
                F32,
                SUM,
                me.comm(),
                me.on(),
                &config
            ));
            ok!(ncclGroupEnd());
            assert_eq!(
                me.get(buffer),
                [me.rank as f32],
                "nothing runs before the outermost end"
            );
        }
        ok!(ncclGroupEnd());
        ranks
            .iter()
            .for_each(|(buffer, me)| assert_eq!(me.get(buffer), [3.0]));
        assert_eq!(raw!(ncclGroupEnd()), ncclResult_t::ncclInvalidUsage);
    });
}

#[test]
fn a_put_lands_in_the_peers_window_before_its_signal() {
    let (ranks, _scratch) = job(2);
    ranks.test(|me| {
        let me = Member::join(me);
        let (buffer, mut window) = (me.put(&[me.rank as f32 + 1.0, 0.0]), std::ptr::null_mut());
        me.stream.synchronize().unwrap();
        ok!(ncclCommWindowRegister(
            me.comm(),
            at(&buffer),
            8,
            &mut window,
            NCCL_WIN_COLL_SYMMETRIC
        ));
        let peer = 1 - me.rank as i32;
        ok!(ncclPutSignal?(
            at(&buffer),
            1,
            F32,
            peer,
            window,
            4,
            0,
            0,
            0,
            me.comm(),
            me.on()
        ));
        ok!(ncclSignal?(peer, 0, 0, 0, me.comm(), me.on()));
        let mut awaited = ncclWaitSignalDesc_t {
            opCnt: 2,
            peer,
            sigIdx: 0,
            ctx: 0,
        };
        ok!(ncclWaitSignal?(1, &mut awaited, me.comm(), me.on()));
        assert_eq!(me.get(&buffer)[1], peer as f32 + 1.0);
        ok!(ncclCommWindowDeregister(me.comm(), window));
    });
}
