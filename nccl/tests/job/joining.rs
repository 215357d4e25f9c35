use std::net::TcpListener;
use std::thread::sleep;
use std::time::Duration;

use nccl::job::{Job, JobError};

use crate::{assert_works, builder, free_port, joined, over_tcp, refused, start};

#[test]
fn ranks_start_in_any_order() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let port = free_port();
        let mut jobs = joined(order.map(|rank| {
            sleep(Duration::from_millis(50));
            start(builder(rank, 3, port))
        }));
        jobs.sort_by_key(Job::rank);
        assert_works(&jobs);
    }
}

#[test]
fn sixteen_ranks_link_up() {
    assert_works(&over_tcp(16));
}

#[test]
fn rank_0_is_found_by_any_form_of_its_address() {
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    let ipv6 = ["::1", "[::1]"].into_iter().filter(|_| has_ipv6);
    for host in ["localhost", "127.0.1.1", "::1, 127.0.0.1"]
        .into_iter()
        .chain(ipv6)
    {
        let port = free_port();
        assert_works(&joined(
            (0..3).map(|r| start(builder(r, 3, port).address(host, port))),
        ));
    }
}

#[test]
fn missing_ranks_are_named_on_every_rank_whichever_deadline_comes_first() {
    for impatient in [0, 2] {
        let port = free_port();
        let ranks = [0, 2, 3].map(|rank| match builder(rank, 5, port) {
            builder if rank == impatient => start(builder.timeout(Duration::from_secs(4))),
            builder => start(builder),
        });
        for error in refused(ranks) {
            assert!(error.is_timeout());
            assert!(
                error
                    .to_string()
                    .starts_with("ranks 1 and 4 did not join within"),
                "{error}"
            );
        }
    }
}

#[test]
fn a_missing_rank_0_is_named_with_the_address_tried() {
    let port = free_port();
    let error = builder(1, 2, port)
        .timeout(Duration::from_millis(200))
        .join()
        .unwrap_err();
    assert_eq!((error.is_timeout(), error.ranks()), (true, &[0][..]));
    assert!(
        error.to_string().contains(&format!("127.0.0.1:{port}: ")),
        "{error}"
    );
}

#[test]
fn a_duplicate_rank_is_named_on_all_sides() {
    for twin in [0, 1] {
        let port = free_port();
        for error in refused([0, 1, twin].map(|rank| start(builder(rank, 3, port)))) {
            assert!(
                matches!(error, JobError::Duplicate { rank, .. } if rank == twin),
                "{error}"
            );
        }
    }
}

#[test]
fn a_different_world_size_is_named_on_all_sides() {
    for (rank, size) in [(1, 3), (3, 4)] {
        let port = free_port();
        for error in refused([builder(0, 2, port), builder(rank, size, port)].map(start)) {
            let text = error.to_string();
            assert!(
                text.contains("different world size: rank 0 has 2"),
                "{text}"
            );
            assert!(text.contains(&format!("has {size};")), "{text}");
            assert_eq!(error.ranks(), [rank]);
        }
    }
}

#[test]
fn a_different_version_is_named_even_to_a_rank_that_comes_after() {
    let port = free_port();
    let with = |rank, version| start(builder(rank, 3, port).agree_on("NCCL version", version));
    let first = with(0, "2.28.9");
    let mut errors = refused([with(2, "2.29.7")]);
    errors.extend(refused([with(1, "2.28.9"), first]));
    for error in errors {
        let text = error.to_string();
        assert!(
            text.contains("different NCCL version: rank 0 has 2.28.9, but rank 2"),
            "{text}"
        );
        assert!(text.contains("has 2.29.7") && !error.is_timeout(), "{text}");
    }
}

#[test]
fn a_port_that_another_program_holds_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = holder.local_addr().unwrap().port();
    let error = builder(0, 2, port).join().unwrap_err().to_string();
    assert!(
        error.contains(&format!("port {port}")) && error.contains("in use"),
        "{error}"
    );
}

#[test]
fn bad_settings_are_refused_before_any_connection() {
    let port = free_port();
    for (builder, message) in [
        (builder(2, 2, port), "no rank 2"),
        (builder(0, 0, port), "world size must be"),
        (builder(0, usize::MAX, port), "world size must be"),
        (builder(0, 2, 0), "port must be"),
        (builder(0, 2, port).address("", port), "host name"),
        (
            builder(0, 2, port).token("x".repeat(5000)),
            "the limit is 4096",
        ),
    ] {
        let error = builder.join().unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn an_endless_timeout_does_not_overflow() {
    let port = free_port();
    let jobs = joined((0..2).map(|rank| start(builder(rank, 2, port).timeout(Duration::MAX))));
    for result in crate::on_each(&jobs, |job| job.barrier(Some(Duration::MAX))) {
        assert_eq!(result, Ok(()));
    }
}

#[test]
fn the_token_stays_out_of_debug_output() {
    assert!(!format!("{:?}", Job::builder().token("sesame")).contains("sesame"));
}
