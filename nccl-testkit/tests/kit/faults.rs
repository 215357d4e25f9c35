//! Lost peers, misuse, and injected faults.

use std::os::unix::process::ExitStatusExt;
use std::ptr::null_mut;

use nccl_sys::*;
use nccl_testkit::{Outcome, Ranks, counts};

use crate::rig::*;

const FAULT: &str = "NCCL_TESTKIT_FAULT";

/// Three ranks sum once; the fault strikes rank 2 at the second sum, which the others have queued.
fn lose_a_rank(settings: &[(&str, &str)], survive: fn(&Member)) -> Option<Outcome> {
    if let Some(me) = nccl_testkit::rank() {
        let me = Member::join(me);
        assert_eq!(me.sum(1.0), 3.0);
        let buffer = me.put(&[1.0]);
        assert_eq!(me.start_sum(&buffer), OK);
        survive(&me);
        return None;
    }
    let (ranks, _scratch) = job(3);
    let ranks = settings
        .iter()
        .fold(ranks, |ranks, (name, value)| ranks.env(name, value));
    let outcome = ranks.spawn_test().unwrap().wait_for(&[0, 1]).unwrap();
    assert!(
        outcome.ranks[..2].iter().all(|rank| rank.status.success()),
        "{outcome}"
    );
    Some(outcome)
}

fn shrink(me: &Member, flags: i32) -> Result<Member, ncclResult_t> {
    let mut child = null_mut();
    match raw!(ncclCommShrink(
        me.comm(),
        &mut 2,
        1,
        &mut child,
        null_mut(),
        flags
    )) {
        OK => Ok(me.with(child)),
        error => Err(error),
    }
}

#[test]
fn a_killed_peer_is_an_asynchronous_error_that_revoke_does_not_clear() {
    let outcome = lose_a_rank(&[(FAULT, "kill,rank=2,call=2")], |me| {
        eventually(|| me.async_error() == ncclResult_t::ncclRemoteError);
        me.assert_stuck_until(|| ok!(ncclCommRevoke?(me.comm(), 0)));
        assert_eq!(shrink(me, 0).err(), Some(ncclResult_t::ncclRemoteError));
        ok!(ncclCommAbort(me.comm()));
    });
    assert!(outcome.is_none_or(|outcome| outcome.ranks[2].status.signal() == Some(9)));
}

#[test]
fn survivors_of_a_killed_peer_shrink_when_recovery_is_on() {
    lose_a_rank(
        &[(FAULT, "kill,rank=2,call=2"), ("NCCL_TESTKIT_RECOVER", "1")],
        |me| {
            eventually(|| me.async_error() == ncclResult_t::ncclRemoteError);
            ok!(ncclCommRevoke?(me.comm(), 0));
            assert_eq!(shrink(me, 0).unwrap().sum(1.0), 2.0);
        },
    );
}

#[test]
fn a_stopped_peer_is_silent_and_shrink_abort_leaves_it_behind() {
    let outcome = lose_a_rank(&[(FAULT, "stop,rank=2,call=2")], |me| {
        me.assert_stuck_until(|| {
            assert_eq!(me.async_error(), OK);
            assert_eq!(shrink(me, NCCL_SHRINK_ABORT).unwrap().sum(1.0), 2.0);
        });
    });
    assert!(outcome.is_none_or(|outcome| outcome.ranks[2].unfinished));
}

#[test]
fn outputs_are_spoiled_only_on_the_chosen_rank_and_call() {
    for (action, spoiled) in [
        ("corrupt", [2.0, 0.0, 2.0, 3.0]),
        ("unwritten", [1.0, 1.0, 1.0, 3.0]),
        (
            "overrun",
            [2.0, 2.0, 2.0, f32::from_bits(3f32.to_bits() ^ 1 << 30)],
        ),
    ] {
        threads(
            2,
            &[(FAULT, &format!("{action},rank=1,at=all-reduce,call=2"))],
            |me| {
                for call in 1..=3 {
                    let buffer = me.put(&[1.0, 1.0, 1.0, 3.0]);
                    ok!(ncclAllReduce(
                        at(&buffer),
                        at(&buffer),
                        3,
                        F32,
                        SUM,
                        me.comm(),
                        me.on()
                    ));
                    let expected = if (me.rank, call) == (1, 2) {
                        spoiled
                    } else {
                        [2.0, 2.0, 2.0, 3.0]
                    };
                    assert_eq!(me.get(&buffer), expected, "{action}");
                }
            },
        );
    }
}

#[test]
fn calls_fail_hang_and_stall_on_demand() {
    threads(
        1,
        &[(FAULT, "fail,call=1; stall,call=2; fail,at=teardown,call=1")],
        |me| {
            let buffer = me.put(&[1.0]);
            assert_eq!(me.start_sum(&buffer), ncclResult_t::ncclSystemError);
            assert_eq!(me.start_sum(&buffer), OK);
            assert_eq!(
                raw!(ncclCommDestroy(me.comm())),
                ncclResult_t::ncclSystemError
            );
            me.assert_stuck_until(|| ok!(ncclCommAbort(me.comm())));
        },
    );
    threads(1, &[(FAULT, "hang")], |me| {
        std::thread::scope(|scope| {
            let call = scope.spawn(|| me.start_sum(&me.put(&[1.0])));
            pause();
            assert!(!call.is_finished());
            ok!(ncclCommRevoke?(me.comm(), 0));
            assert_ne!(call.join().unwrap(), OK);
        });
    });
}

#[test]
fn a_freed_handle_aborts_the_process() {
    if let Some(me) = nccl_testkit::rank() {
        let none = rustix::process::Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        rustix::process::setrlimit(rustix::process::Resource::Core, none).unwrap();
        let me = Member::init(me.rank, 1, unique_id());
        ok!(ncclCommAbort(me.comm()));
        me.async_error();
        return;
    }
    let outcome = Ranks::new(1).spawn_test().unwrap().wait().unwrap();
    assert_eq!(outcome.ranks[0].status.signal(), Some(6), "{outcome}");
    assert!(
        outcome.ranks[0]
            .stderr
            .contains("MISUSE: ncclCommGetAsyncError on communicator"),
        "{outcome}"
    );
}

#[test]
fn a_free_that_races_with_a_call_is_reported() {
    threads(2, &[("NCCL_TESTKIT_MISUSE", "report")], |me| {
        if me.rank == 0 {
            std::thread::scope(|scope| {
                // Whether the call is inside by now or comes late, it is a misuse.
                let call = scope.spawn(|| me.start_sum(&me.put(&[1.0])));
                pause();
                ok!(ncclCommAbort(me.comm()));
                assert_ne!(call.join().unwrap(), OK);
            });
            assert!(counts().unwrap().misuses > 0);
        }
    });
}

#[test]
fn a_mistyped_setting_ends_the_process_with_its_name() {
    if nccl_testkit::rank().is_some() {
        return drop(stream_on(0));
    }
    let outcome = Ranks::new(1)
        .env(FAULT, "corupt")
        .spawn_test()
        .unwrap()
        .wait()
        .unwrap();
    assert_eq!(outcome.ranks[0].status.code(), Some(64));
    assert!(
        outcome.ranks[0]
            .stderr
            .contains("NCCL_TESTKIT_FAULT=corupt is not valid"),
        "{outcome}"
    );
}
