use std::time::Duration;

use nccl::job::{Job, JobError, MAX_MESSAGE, PeerState};

use crate::{LONG, assert_works, eventually, on_each, over_tcp};

fn on_both_transports(world_size: usize, test: impl Fn(Vec<Job>)) {
    test(Job::in_process(world_size));
    test(over_tcp(world_size));
}

#[test]
fn every_rank_gets_every_part() {
    for world_size in [1, 2, 5] {
        on_both_transports(world_size, |jobs| {
            assert_works(&jobs);
            on_each(&jobs, |job| {
                assert_eq!(
                    (job.local_rank(), job.local_size()),
                    (job.rank(), world_size)
                );
                for root in 0..world_size {
                    let got = job.broadcast(root, &[job.rank() as u8], Some(LONG));
                    assert_eq!(got.unwrap(), [root as u8]);
                    job.barrier(None).unwrap();
                }
            });
        });
    }
}

#[test]
fn the_largest_message_passes_and_a_larger_one_is_refused() {
    let jobs = over_tcp(2);
    let mut bytes = b"0123456".repeat(MAX_MESSAGE / 7 + 1);
    let error = jobs[0].all_gather(&bytes, Some(LONG)).unwrap_err();
    assert!(matches!(error, JobError::TooLarge { .. }), "{error}");
    bytes.truncate(MAX_MESSAGE);
    for gathered in on_each(&jobs, |job| job.all_gather(&bytes, Some(LONG))) {
        assert!(gathered.unwrap().iter().all(|part| *part == bytes));
    }
}

#[test]
fn a_timeout_names_who_is_late_and_the_job_survives_it() {
    let jobs = Job::in_process(4);
    let brief = Some(Duration::from_millis(10));
    assert_eq!(jobs[0].barrier(brief).unwrap_err().ranks(), [1, 2, 3]);
    let error = jobs[2].barrier(brief).unwrap_err();
    assert!(error.is_timeout());
    assert!(
        error
            .to_string()
            .ends_with("waiting for ranks 1 and 3 in barrier"),
        "{error}"
    );
    jobs[1].barrier(brief).unwrap_err();
    jobs[3].barrier(brief).unwrap();
    assert_works(&jobs);
}

#[test]
fn different_calls_are_named() {
    on_both_transports(2, |jobs| {
        let errors = on_each(&jobs, |job| {
            job.broadcast(job.rank(), b"x", Some(LONG)).unwrap_err()
        });
        let expected = "rank 1 called #1 broadcast from rank 1 where this rank called #1 broadcast from rank 0";
        assert!(errors[0].to_string().starts_with(expected), "{}", errors[0]);
        assert_eq!(errors[1].ranks(), [0]);
    });
}

#[test]
fn a_failure_ends_every_wait_with_its_code_and_reason() {
    on_both_transports(4, |jobs| {
        jobs[2].fail(5, "too few GPUs");
        on_each(&jobs, |job| {
            if job.rank() != 2 {
                let error = job.barrier(None).unwrap_err();
                job.fail(1, "an echo");
                assert!(
                    matches!(
                        error,
                        JobError::Failed {
                            rank: 2,
                            code: 5,
                            ..
                        }
                    ),
                    "{error}"
                );
                assert_eq!(error.to_string(), "rank 2 failed: too few GPUs");
            }
        });
    });
}

#[test]
fn a_failure_ends_a_wait_for_some_other_rank_too() {
    on_both_transports(3, |jobs| {
        jobs[1].barrier(Some(Duration::ZERO)).unwrap_err();
        jobs[1].fail(4, "rank 2 is stuck");
        assert_eq!(jobs[0].barrier(None).unwrap_err().ranks(), [1]);
    });
}

#[test]
fn only_the_last_clone_leaves() {
    on_both_transports(2, |mut jobs| {
        jobs[1] = jobs[1].clone();
        assert_works(&jobs);
        jobs.pop();
        let error = jobs[0].barrier(None).unwrap_err();
        assert!(matches!(error, JobError::Left { rank: 1, .. }), "{error}");
        assert_eq!((jobs[0].peer(1), jobs[0].fault()), (PeerState::Left, None));
    });
}

#[test]
fn closing_releases_another_threads_wait() {
    on_both_transports(2, |jobs| {
        let waiter = jobs[0].clone();
        let waiter = std::thread::spawn(move || waiter.barrier(None));
        jobs[0].close();
        assert_eq!(waiter.join().unwrap(), Err(JobError::Closed));
    });
}

#[test]
fn a_panic_is_a_failure() {
    let mut jobs = over_tcp(2);
    let job = jobs.pop();
    let panicking = std::thread::spawn(move || assert!(job.is_none(), "on purpose"));
    panicking.join().unwrap_err();
    eventually(|| matches!(jobs[0].peer(1), PeerState::Failed { .. }));
}
