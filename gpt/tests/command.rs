//! The trainer as a user runs it, on the CPU. `check.py` runs it on a GPU.

use std::process::{Command, Output};

fn train(text: &str, flags: &str) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_nccl-gpt"));
    command.args(cfg!(feature = "cuda").then_some("--cpu"));
    command
        .arg(file.path())
        .args(flags.split_whitespace())
        .output()
        .unwrap()
}

fn losses(output: &Output) -> Vec<f64> {
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        text.contains("tokens/s") && text.contains("checksum"),
        "{text}"
    );
    let after = text.split("loss ").skip(1);
    after
        .map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn it_learns_and_micro_batches_change_nothing() {
    let (text, flags) = (
        "abcd".repeat(100),
        "--steps 12 --context 4 --batch 2 --log-every 4",
    );
    let whole = losses(&train(&text, flags));
    assert!(
        (whole[0] - 256f64.ln()).abs() < 0.3 && whole[4] < 0.8 * whole[0],
        "{whole:?}"
    );
    let halves = losses(&train(&text, &format!("{flags} --accumulate 2")));
    assert_eq!(halves.len(), whole.len());
    assert!(
        whole.iter().zip(&halves).all(|(a, b)| (a - b).abs() < 1e-3),
        "{whole:?} {halves:?}"
    );
}

#[test]
fn bad_input_names_the_next_step() {
    let long = "x".repeat(1000);
    for (text, flags, advice) in [
        ("", "", "has 0 bytes, but sequences of 64 need 650"),
        (&long, "--context 65", "this --size allows 64"),
        (&long, "--batch 5 --accumulate 2", "try --batch 6"),
        (&long, "--learning-rate nan", "such as 3e-4"),
        (&long, "--steps 0", "not in 1..="),
    ] {
        let output = train(text, flags);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && message.contains(advice),
            "{flags}: {message}"
        );
    }
}
