//! Past the first mebibyte a faster reader takes over, and what is kept is bounded.

use std::io::Read;

use nccl_fabric::logs::Reader;
use nccl_fabric::results::{Outcome, Profile};

use crate::support::*;

/// More than the part of an input that is read as a paste.
fn filler() -> String {
    format!("{}\n", "training ".repeat(400)).repeat(300)
}

/// Gives its bytes a few at a time, as a pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let length = buffer
            .len()
            .min(if self.0.len() > 20_000 { 4096 } else { 61 });
        self.0.read(&mut buffer[..length])
    }
}

#[test]
fn late_text_reads_the_same_as_early_text() {
    let log = info("spark-a", &["Connected all trees"]);
    let split_rows = HEALTHY.replace("none      -1", &format!("none      -1{log}"));
    let exception = "Last error:\nCall to ibv_reg_mr failed with error Cannot allocate memory\n";
    for text in [
        HEALTHY,
        RING,
        exception,
        &split_rows.replace('\n', "\r\n"),
        &HEALTHY.replace("NCCL", "\x1b[31mNCCL\x1b[m"),
    ] {
        let mut reader = Reader::new();
        reader.read(Trickle((filler() + text).as_bytes())).unwrap();
        assert_eq!(reader.finish().report, read(text).report, "{text}");
    }
}

#[test]
fn a_fault_is_found_after_a_flood_and_inside_an_endless_line() {
    let fault = warn(
        "b",
        "Call to ibv_reg_mr failed with error Cannot allocate memory",
    );
    let flood = String::from_iter(
        (0..3000).map(|n| warn(&format!("host{}", n % 400), &format!("Odd thing {n}"))),
    );
    let found = read(format!("{}{flood}{fault}", filler()));
    assert_eq!(found.report.findings[0].id.as_str(), "memory-registration");

    let endless = format!("{0}{fault} {0}", filler()).replace('\n', " ");
    assert_eq!(alarms(&read(endless)), ["memory-registration@b"]);
}

#[test]
fn an_endless_table_keeps_its_largest_and_its_wrong_row() {
    let rows = String::from_iter((1..=10_500).map(|n| gather(n << 20, 23.5)));
    let wrong = gather(10_501 << 20, 23.5).replace("       0\n", "       7\n");
    let largest = [GIB, 16 * GIB, 9 * GIB]
        .map(|size| gather(size, 22.0))
        .concat();
    let run = only_run(&format!("{rows}{wrong}{largest}"));
    assert!(run.verdict.lines().concat().contains("Of the 503 rows"));
    assert_eq!(run.rows.len(), 10_002);
    assert_eq!(
        (run.judged(), run.has_wrong_data()),
        (Some((16 * GIB, 22.0)), true)
    );
}

#[test]
fn among_endless_runs_the_failed_one_is_kept() {
    let run = |busbw| gather(16 * GIB, busbw) + "# Avg bus bandwidth : 1\n";
    let text = run(23.5).repeat(600) + &run(20.0) + &run(23.5).repeat(100);
    let found = read_with(Reader::new().profile(Profile::Spark), text);
    assert_eq!(found.report.runs.len(), 502);
    let failed = found
        .report
        .runs
        .iter()
        .find(|run| run.verdict.result == Outcome::Fail)
        .unwrap();
    assert_eq!(failed.label.as_deref(), Some("number 601 in the text"));
    assert!(found.notes[0].contains("701 runs"));
}
