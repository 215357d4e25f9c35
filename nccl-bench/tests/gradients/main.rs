//! `nccl-bench gradients` as a user runs it, on the stand-in.

use std::process::Output;

use serde_json::Value;

fn gradients(flags: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = nccl_testkit::command(env!("CARGO_BIN_EXE_nccl-bench"));
    command
        .envs(nccl_testkit::env().unwrap())
        .envs(variables.iter().copied());
    command
        .args(["gradients", "-n", "2", "-w", "1", "-T", "600"])
        .args(flags.split_whitespace());
    command.output().unwrap()
}

fn document(output: &Output) -> Value {
    let mut document: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    document["gradients"].take()
}

#[test]
fn every_format_is_measured_and_checked() {
    let output = gradients("--np 2 --model 20k --bucket-size 32K --json", &[]);
    assert!(output.status.success(), "{output:?}");
    let found = document(&output);
    assert_eq!(
        (&found["values"], &found["stand_in"]),
        (&20_000.into(), &true.into())
    );
    let rows = found["formats"].as_array().unwrap();
    let column = |name: &str| {
        rows.iter()
            .map(|row| row[name].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(column("sent_bytes"), [80_000.0, 40_000.0, 20_156.0]);
    assert_eq!(column("buckets"), [3.0, 2.0, 1.0]);
    let errors = column("error");
    assert!(
        errors[0] < 1e-6 && errors[1] > 1e-3 && errors[2] > 1e-2,
        "{errors:?}"
    );
}

#[test]
fn the_text_says_what_ran() {
    let output = gradients(
        "--np 4 --share-gpu --model 9k --ring-only --sharded --kernels --wire FP8",
        &[],
    );
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    for words in [
        "4 rank(s)",
        "sharded",
        "ring links only",
        "not measurements",
        "\nfp8  ",
        "bf16 add+decode",
    ] {
        assert!(text.contains(words), "no {words:?} in {text}");
    }
}

#[test]
fn wrong_data_is_status_7() {
    for (wire, fault) in [
        ("exact", "unwritten,rank=1"),
        ("bf16", "unwritten,rank=1"),
        ("fp8", "unwritten"),
    ] {
        let output = gradients(
            &format!("--np 2 --model 8192 --wire {wire}"),
            &[("NCCL_TESTKIT_FAULT", fault)],
        );
        assert_eq!(output.status.code(), Some(7), "{output:?}");
        assert!(String::from_utf8_lossy(&output.stdout).contains("WRONG"));
    }
}

#[test]
fn failures_have_their_status_and_a_next_step() {
    for (flags, variable, status, advice) in [
        ("--np 2 --model llama", None, 64, "give gpt2, gpt2-medium"),
        ("--wire fp4", None, 64, "choose exact, bf16 or fp8"),
        ("--bucket-size 25", None, 64, "25 MiB is 25M"),
        ("--model 70B", None, 1, "The most that fits is --model"),
        (
            "--np 2 --model 1k",
            Some(("NCCL_TESTKIT_DEVICES", "1")),
            5,
            "add --share-gpu",
        ),
        (
            "--np 2 --model 1k",
            Some(("NCCL_TESTKIT_FAULT", "fail")),
            3,
            "all_reduce",
        ),
    ] {
        let output = gradients(flags, variable.as_slice());
        assert_eq!(output.status.code(), Some(status), "{flags}: {output:?}");
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(advice),
            "{flags}: {output:?}"
        );
    }
}
