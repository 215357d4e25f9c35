//! `check` on a real GPU. It is a module of the `gpu` tests.

use nccl_fabric::FindingId;
use nccl_fabric::results::Report;

#[test]
#[ignore = "needs a GPU"]
fn check_reports_two_ranks_over_loopback_as_a_tcp_fallback() {
    let mut command = crate::program();
    command.args(["check", "--np", "2", "--share-gpu", "--json"]);
    let output = command.env("NCCL_IB_HCA", "none").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    let report = Report::from_json(&String::from_utf8_lossy(&output.stdout)).unwrap();
    let mut errors = report.findings.iter().filter(|found| found.is_error());
    assert!(errors.any(|found| found.id == FindingId::TcpFallback));
    assert_eq!(report.extra["check"]["result"], "fail");
    assert_eq!(report.runs.len(), 1);
}
