use std::net::TcpListener;
use std::thread;
use std::time::{Duration, Instant};

use crate::job::{Job, JobError, MAX_MESSAGE, PeerState};

fn over_tcp(world_size: usize) -> Vec<Job> {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let join = move |rank| {
        Job::builder()
            .rank_of(rank, world_size)
            .address("127.0.0.1", port)
            .join()
    };
    let threads: Vec<_> = (0..world_size)
        .map(|rank| thread::spawn(move || join(rank)))
        .collect();
    threads
        .into_iter()
        .map(|t| t.join().unwrap().unwrap())
        .collect()
}

fn on_both_transports(world_size: usize, test: impl Fn(Vec<Job>)) {
    test(Job::in_process(world_size));
    test(over_tcp(world_size));
}

fn patiently() -> Option<Instant> {
    Some(Instant::now() + Duration::from_secs(60))
}

#[test]
fn each_sender_and_channel_keeps_its_order() {
    on_both_transports(3, |jobs| {
        for n in 0..100 {
            for (from, job) in jobs.iter().enumerate() {
                job.post(1, u64::from(n % 2), &[from as u8, n]).unwrap();
            }
        }
        for from in [2, 1, 0] {
            for n in (1..100).step_by(2).chain((0..100).step_by(2)) {
                let message = jobs[1].take(from, u64::from(n % 2), patiently());
                assert_eq!(message.unwrap(), [from as u8, n]);
            }
        }
        let error = jobs[1].take(2, 0, Some(Instant::now())).unwrap_err();
        assert!(error.is_timeout());
        assert_eq!(error.ranks(), [2]);
    });
}

#[test]
fn last_words_outlive_their_sender_and_survivors_go_on() {
    on_both_transports(3, |mut jobs| {
        let first = jobs.remove(0);
        first.post(1, 7, b"bye").unwrap();
        (0..=255).for_each(|n| first.publish(8, &[n]).unwrap());
        assert_eq!(first.latest(0, 8).unwrap(), [255]);
        drop(first);
        assert_eq!(jobs[0].take(0, 7, patiently()).unwrap(), b"bye");
        let error = jobs[0].take(0, 7, None).unwrap_err();
        assert!(matches!(error, JobError::Left { rank: 0, .. }), "{error}");
        assert_eq!(jobs[0].latest(0, 8).unwrap(), [255]);
        assert_eq!(jobs[0].peer(0), PeerState::Left);

        jobs[0].post(0, 7, b"nobody reads this").unwrap();
        jobs[0].post(2, 7, b"still here").unwrap();
        assert_eq!(jobs[1].take(1, 7, patiently()).unwrap(), b"still here");
    });
}

#[test]
fn a_forgotten_channel_drops_stragglers() {
    on_both_transports(2, |jobs| {
        jobs[0].publish(1, b"early").unwrap();
        jobs[1].forget(1);
        jobs[0].publish(1, b"late").unwrap();
        jobs[0].post(1, 1, b"late").unwrap();
        jobs[0].post(1, 2, b"marker").unwrap();
        jobs[1].take(0, 2, patiently()).unwrap();
        assert_eq!(jobs[1].latest(0, 1), None);
        assert!(jobs[1].take(0, 1, Some(Instant::now())).is_err());
    });
}

#[test]
fn queues_are_bounded_and_taking_makes_room() {
    let jobs = Job::in_process(2);
    let large = vec![0; MAX_MESSAGE];
    (0..3).for_each(|_| jobs[0].post(1, 0, &large).unwrap());
    assert_eq!(
        jobs[0].post(1, 0, &large),
        Err(JobError::Backlog { rank: 1 })
    );
    jobs[1].take(0, 0, None).unwrap();
    jobs[0].post(1, 0, &large).unwrap();
    jobs[1].forget(0);
    (0..3).for_each(|_| jobs[0].post(1, 1, &large).unwrap());
}

#[test]
fn an_echo_names_its_cause() {
    on_both_transports(3, |jobs| {
        jobs[2].fail(3, "out of memory");
        let seen = jobs[1].take(2, 0, patiently()).unwrap_err();
        jobs[1].fail(1, "my peer went away");
        assert_eq!(jobs[0].take(1, 0, patiently()).unwrap_err(), seen);
        assert_eq!(seen.to_string(), "rank 2 failed: out of memory");
        assert_eq!(jobs[0].fault(), Some(seen));
    });
}
