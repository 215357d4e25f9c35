//! Every example runs on the stand-ins, at several world sizes.

use nccl_testkit::{Outcome, Ranks};

/// Runs an example, which `cargo test` builds beside the folder of this executable.
fn run(name: &str, ranks: usize) -> Outcome {
    let program = std::env::current_exe()
        .unwrap()
        .with_file_name("../examples")
        .join(name);
    assert!(
        program.exists(),
        "build the examples first: cargo build --examples"
    );
    Ranks::new(ranks)
        .spawn(&nccl_testkit::command(program))
        .unwrap()
        .wait()
        .unwrap()
}

#[test]
fn the_examples_succeed() {
    for size in 1..=3 {
        let expected = [
            (
                "smoke",
                format!("rank 0 of {size}: init OK\nrank 0 of {size}: all_reduce OK\n"),
            ),
            (
                "send_recv",
                format!("rank 0 received rank {}'s block\n", size - 1),
            ),
            ("graph", "rank 0: 5 replays OK\n".to_owned()),
        ];
        for (name, output) in expected {
            let outcome = run(name, size);
            outcome.assert_success();
            assert_eq!(outcome.ranks[0].stdout, output);
        }
    }
}

#[test]
fn two_survivors_of_three_finish_with_the_right_sums() {
    let outcome = run("recovery", 3);
    assert!(!outcome.ranks[2].status.success(), "{outcome}");
    for survivor in &outcome.ranks[..2] {
        assert!(survivor.status.success(), "{outcome}");
        for line in [
            "step 2 on 3 ranks sums to 6",
            "then died",
            "step 6 on 2 ranks sums to 12",
        ] {
            assert!(survivor.stdout.contains(line), "{outcome}");
        }
    }
}
