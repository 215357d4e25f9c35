//! Making, stopping and freeing communicators.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::thread::scope;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nccl_sys::*;
use nccl_testkit::{Ranks, counts};

use crate::rig::*;

#[test]
fn every_optional_function_is_exported() {
    let functions = format!("{:?}", library().functions());
    assert!(
        functions.contains("ncclParamDumpAll: Some") && !functions.contains("None"),
        "{functions}"
    );
}

#[test]
fn a_blocking_init_waits_for_every_rank_and_can_be_aborted() {
    alone(&[], || {
        let (id, handle) = (unique_id(), AtomicPtr::new(null_mut()));
        scope(|scope| {
            let init = scope.spawn(|| raw!(ncclCommInitRank(handle.as_ptr(), 2, id, 0)));
            eventually(|| !handle.load(SeqCst).is_null());
            pause();
            assert!(!init.is_finished());
            ok!(ncclCommAbort(handle.load(SeqCst)));
            assert_eq!(init.join().unwrap(), ncclResult_t::ncclInternalError);
        });
        assert_eq!(counts().unwrap().communicators, 0);
    });
}

#[test]
fn non_blocking_calls_report_progress() {
    alone(&[("NCCL_COMM_BLOCKING", "0")], || {
        let id = unique_id();
        let start = |rank| {
            let (stream, mut comm) = (stream_on(rank), null_mut());
            assert_eq!(
                raw!(ncclCommInitRank(&mut comm, 2, id, rank as i32)),
                ncclResult_t::ncclInProgress
            );
            Member {
                rank,
                handle: comm as usize,
                stream,
            }
        };
        let first = start(0);
        assert_eq!(first.async_error(), ncclResult_t::ncclInProgress);
        assert_eq!(
            raw!(ncclCommCount(first.comm(), &mut 0)),
            ncclResult_t::ncclInvalidArgument
        );
        let ranks = [first, start(1)].map(|me| (me.put(&[2.0]), me));
        for (buffer, me) in &ranks {
            eventually(|| me.async_error() == OK);
            assert_eq!(me.start_sum(buffer), ncclResult_t::ncclInProgress);
        }
        for (buffer, me) in &ranks {
            eventually(|| me.async_error() == OK);
            assert_eq!(me.get(buffer), [4.0]);
        }
    });
}

#[test]
fn the_first_collective_blocks_the_host_until_the_abort_flag_goes_up() {
    for revoke in [true, false] {
        threads(2, &[], |me| {
            if me.rank == 1 {
                return;
            }
            let buffer = me.put(&[1.0]);
            scope(|scope| {
                let first = scope.spawn(|| me.start_sum(&buffer));
                pause();
                assert!(!first.is_finished());
                ok!(ncclGroupStart());
                if revoke {
                    ok!(ncclCommRevoke?(me.comm(), 0))
                } else {
                    ok!(ncclCommAbort(me.comm()))
                }
                assert_ne!(first.join().unwrap(), OK);
                ok!(ncclGroupEnd());
            });
        });
    }
}

#[test]
fn a_later_collective_blocks_the_stream_which_succeeds_after_revoke() {
    threads(2, &[], |me| {
        assert_eq!(me.sum(1.0), 2.0);
        if me.rank == 0 {
            let buffer = me.put(&[1.0]);
            assert_eq!(me.start_sum(&buffer), OK);
            me.assert_stuck_until(|| ok!(ncclCommRevoke?(me.comm(), 0)));
            assert_eq!(me.start_sum(&buffer), ncclResult_t::ncclInvalidUsage);
            assert_eq!(
                raw!(ncclCommFinalize(me.comm())),
                ncclResult_t::ncclInvalidArgument
            );
        }
        ok!(ncclCommDestroy(me.comm()));
    });
}

#[test]
fn abort_waits_for_a_graph_that_holds_a_collective() {
    let (ranks, _scratch) = job(2);
    ranks.test(|me| {
        let me = Member::join(me);
        let buffer = me.put(&[1.0]);
        me.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)
            .unwrap();
        assert_eq!(me.start_sum(&buffer), OK);
        let graph = me
            .stream
            .end_capture(CUgraphInstantiate_flags(0))
            .unwrap()
            .unwrap();
        (0..3).for_each(|_| graph.launch().unwrap());
        assert_eq!(me.get(&buffer), [8.0]);
        scope(|scope| {
            let abort = scope.spawn(|| ok!(ncclCommAbort(me.comm())));
            pause();
            assert!(!abort.is_finished());
            drop(graph);
        });
    });
}

#[test]
fn split_orders_by_key_and_suspend_pauses_a_communicator() {
    threads(4, &[], |me| {
        let (mut child, mut rank, mut suspended) = (null_mut(), -1, 0);
        let color = [0, 1, 0, NCCL_SPLIT_NOCOLOR][me.rank];
        ok!(ncclCommSplit(
            me.comm(),
            color,
            -(me.rank as i32),
            &mut child,
            null_mut()
        ));
        assert_eq!(child.is_null(), me.rank == 3);
        if !child.is_null() {
            ok!(ncclCommUserRank(child, &mut rank));
            let sum = me.with(child).sum(me.rank as f32);
            assert_eq!((rank, sum), [(1, 2.0), (0, 1.0), (0, 2.0)][me.rank]);
        }
        ok!(ncclCommSuspend?(me.comm(), NCCL_SUSPEND_MEM));
        ok!(ncclCommMemStats?(
            me.comm(),
            ncclCommMemStat_t::ncclStatGpuMemSuspended,
            &mut suspended
        ));
        assert_eq!(suspended, 1);
        assert_eq!(
            me.start_sum(&me.put(&[1.0])),
            ncclResult_t::ncclInvalidUsage
        );
        ok!(ncclCommResume?(me.comm()));
        assert_eq!(me.sum(1.0), 4.0);
    });
}

#[test]
fn a_communicator_grows() {
    let (ranks, _scratch) = job(3);
    ranks.test(|me| {
        let (rank, mut grown) = (me.rank, null_mut());
        let stream = stream_on(rank);
        if rank == 2 {
            ok!(ncclCommGrow?(
                null_mut(),
                3,
                &share("grow", None),
                2,
                &mut grown,
                null_mut()
            ));
        } else {
            let (mut id, mut old) = (share("id", (rank == 0).then(unique_id)), null_mut());
            ok!(ncclCommInitRankScalable(
                &mut old,
                2,
                rank as i32,
                1,
                &mut id,
                null_mut()
            ));
            if rank == 0 {
                ok!(ncclCommGetUniqueId?(old, &mut id));
                share("grow", Some(id));
            }
            ok!(ncclCommGrow?(
                old,
                3,
                if rank == 0 { &id } else { null() },
                -1,
                &mut grown,
                null_mut()
            ));
        }
        assert_eq!(
            Member {
                rank,
                handle: grown as usize,
                stream
            }
            .sum(rank as f32),
            3.0
        );
    });
}

#[test]
fn init_fails_without_rdma_an_interface_or_a_gpu_for_each_rank() {
    let fails = |devices: &[i32], message: &str| {
        let status = raw!(ncclCommInitAll(
            [null_mut(); 2].as_mut_ptr(),
            2,
            devices.as_ptr()
        ));
        assert_eq!(status, ncclResult_t::ncclInvalidUsage);
        assert!(last_error().contains(message), "{}", last_error());
    };
    alone(&[("NCCL_NET", "IB")], || fails(&[0, 1], "NET plugin"));
    alone(&[("NCCL_SOCKET_IFNAME", "=absent0")], || {
        fails(&[0, 1], "no socket interface")
    });
    alone(&[], || fails(&[0, 0], "Duplicate GPU"));
    alone(
        &[
            ("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
            ("NCCL_NET", "IB"),
            ("NCCL_TESTKIT_RDMA", "1"),
        ],
        || {
            ok!(ncclCommInitAll(
                [null_mut(); 2].as_mut_ptr(),
                2,
                [0, 0].as_ptr()
            ));
        },
    );
}

#[test]
fn cycles_leave_nothing_behind() {
    alone(&[], || {
        let entries = |folder| std::fs::read_dir(folder).unwrap().count();
        let cycle = || {
            let me = Member::init(0, 1, unique_id());
            let kept = me.put(&[1.0]);
            let live = counts().unwrap();
            assert_eq!(
                (
                    live.communicators,
                    live.streams,
                    live.allocations,
                    live.bytes
                ),
                (1, 1, 1, 4)
            );
            drop(kept);
            me.stream.synchronize().unwrap();
            ok!(ncclCommDestroy(me.comm()));
        };
        cycle();
        let before = (entries("/proc/self/task"), entries("/proc/self/fd"));
        (0..20).for_each(|_| cycle());
        assert_eq!(counts().unwrap(), Default::default());
        eventually(|| {
            entries("/proc/self/task") <= before.0 && entries("/proc/self/fd") <= before.1
        });
    });
}

#[test]
fn the_log_names_the_version_the_network_and_the_paths() {
    if let Some(me) = nccl_testkit::rank() {
        return assert_eq!(Member::join(me).sum(1.0), 2.0);
    }
    let scratch = tempfile::tempdir().unwrap();
    let ranks = Ranks::new(2)
        .share_gpu()
        .env("SCRATCH", scratch.path())
        .env("NCCL_DEBUG", "INFO");
    let running = ranks
        .env("NCCL_DEBUG_FILE", scratch.path().join("log.%p"))
        .spawn_test()
        .unwrap();
    let log = scratch
        .path()
        .join(format!("log.{}", running.id(0).unwrap()));
    running.wait().unwrap().assert_success();
    let log = std::fs::read_to_string(log).unwrap();
    for line in [
        "NCCL version 2.32.7",
        "Using network Socket",
        "Channel 00/0 : 0[0] -> 1[1] [send] via NET/Socket/0",
    ] {
        assert!(
            log.contains(&format!(" [0] NCCL INFO {line}")),
            "no {line} in\n{log}"
        );
    }
}

#[test]
fn a_thread_local_can_free_its_communicator_as_the_thread_ends() {
    struct Owner(Member);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.stream.synchronize().unwrap();
            ok!(ncclGroupStart());
            ok!(ncclCommAbort(self.0.comm()));
            ok!(ncclGroupEnd());
        }
    }
    thread_local!(static OWNER: std::cell::OnceCell<Owner> = const { std::cell::OnceCell::new() });
    alone(&[], || {
        let own = || {
            OWNER.with(|owner| {
                owner
                    .get_or_init(|| Owner(Member::init(0, 1, unique_id())))
                    .0
                    .sum(1.0)
            })
        };
        assert_eq!(std::thread::spawn(own).join().unwrap(), 1.0);
        assert_eq!(counts().unwrap().communicators, 0);
    });
}
