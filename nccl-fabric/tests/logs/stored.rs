//! The stored format, which every later release must still read.

use nccl_fabric::logs::Reader;
use nccl_fabric::results::{Collective, Outcome, Profile, Report, ReportError};
use serde_json::{Value, json};

use crate::support::*;

const FROZEN: &str = include_str!("samples/schema-1.json");

fn minimal() -> Value {
    let half =
        |busbw: f64| json!({"time_us": 392016, "algbw": busbw * 2.0, "busbw": busbw, "wrong": 0});
    json!({
        "schema": 1,
        "topology": "direct",
        "runs": [{
            "collective": "all-gather", "ranks": 2, "memory_bytes": 25769803776u64, "avg_busbw": 22.2,
            "rows": [{"size": 16 * GIB, "count": 2 * GIB, "out_of_place": half(22.0), "in_place": half(22.5)}],
            "verdict": {"result": "fail", "busbw": 22.25}
        }],
        "findings": [{"id": "mtu-low", "severity": "warning", "node": "a", "evidence": "...", "fix": "..."}]
    })
}

#[test]
fn the_frozen_document_keeps_every_field() {
    let report = Report::from_json(FROZEN).unwrap();
    assert!(
        report.extra.is_empty() && report.runs[0].extra.is_empty(),
        "a field lost its name"
    );
    let written: Value = serde_json::from_str(&report.to_json()).unwrap();
    assert_eq!(written, serde_json::from_str::<Value>(FROZEN).unwrap());
}

#[test]
fn a_minimal_document_keeps_its_verdict_until_asked_for_another() {
    let found = read(minimal().to_string());
    assert_eq!(found.report.runs[0].verdict.result, Outcome::Fail);
    assert_eq!(alarms(&found), ["mtu-low@a"]);
    let again = read_with(
        Reader::new().profile(Profile::Nvidia),
        minimal().to_string(),
    );
    assert_eq!(again.report.runs[0].verdict.result, Outcome::Pass);
}

#[test]
fn later_fields_and_names_are_no_obstacle() {
    let mut document = minimal();
    document["later"] = json!([1]);
    document["topology"] = json!("torus");
    document["findings"][0]["id"] = json!("later-id");
    document["runs"][0]["collective"] = json!("later-operation");
    document["runs"][0]["verdict"]["profile"] = json!("later");
    document["runs"][0]["rows"][0]["in_place"]["later"] = json!({});
    document["runs"][0]["rows"][0]["out_of_place"]["busbw"] = Value::Null;
    let report = Report::from_json(&document.to_string()).unwrap();
    assert_eq!(report.extra["later"], json!([1]));
    assert_eq!(report.findings[0].id.as_str(), "later-id");
    assert_eq!(report.runs[0].judged(), Some((16 * GIB, 22.5)));
}

#[test]
fn a_later_schema_or_a_broken_file_is_refused_by_name() {
    assert!(matches!(
        Report::from_json(r#"{"runs": 5, "schema": 2}"#),
        Err(ReportError::Schema(2))
    ));
    let error = |text: &str| Reader::new().read(text.as_bytes()).unwrap_err().to_string();
    assert!(error(r#"{"schema": 2, "runs": 5}"#).contains("update nccl-bench"));
    assert!(error(&FROZEN[..900]).contains("not a complete"));
    assert!(error(&minimal().to_string()[..250]).contains("not a complete"));
    assert!(error(r#"{"schema": 1, "runs": [{"rows": 5}]}"#).contains("not a complete"));
}

#[test]
fn a_document_is_found_among_other_text_and_in_other_encodings() {
    let clean = read(FROZEN).report;
    let utf16 = Vec::from_iter(
        format!("\u{feff}{FROZEN}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for text in [
        utf16,
        format!("\u{feff}{}", FROZEN.replace('\n', "\r\n")).into_bytes(),
        format!("$ nccl-bench all-gather --json\n```json\n{FROZEN}```\n").into_bytes(),
    ] {
        assert_eq!(read(text).report, clean);
    }
    assert_eq!(read(FROZEN.repeat(2)).report.runs.len(), 2);
}

#[test]
fn what_explain_stores_reads_back_the_same() {
    for text in [HEALTHY, RING] {
        let first = read(text);
        let second = read(first.clone().into_report().to_json());
        assert_eq!(
            (second.report, second.notes, second.transport),
            (first.report, first.notes, first.transport)
        );
    }
}

#[test]
fn nccl_tests_json_is_judged_and_its_environment_left_behind() {
    let report = read(include_str!("samples/nccl-tests.json")).into_report();
    let run = &report.runs[0];
    assert_eq!(
        (run.collective, run.ranks),
        (Some(Collective::AllReduce), Some(2))
    );
    assert_eq!(
        (run.verdict.result, run.verdict.busbw, run.rows[0].root),
        (Outcome::Pass, Some(22.5), Some(-1))
    );
    assert!(!report.to_json().contains("hunter2"));
}
