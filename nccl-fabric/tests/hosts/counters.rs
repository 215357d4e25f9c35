use nccl_fabric::Severity;
use nccl_fabric::hosts::{Counters, Traffic};

use crate::cluster;
use crate::fixture::{DEVICES, Spark, joined};

fn reading(words: [&str; 4], timeouts: u64) -> Counters {
    let mut host = Spark::new(0);
    for (device, words) in DEVICES.iter().zip(words) {
        let port = format!("sys/class/infiniband/{device}/ports/1");
        host.file(
            &format!("{port}/counters/port_xmit_data"),
            format!("{words}\n"),
        );
        host.file(&format!("{port}/hw_counters/np_cnp_sent"), words);
    }
    host.file(
        "sys/class/infiniband/rocep1s0f1/ports/1/hw_counters/local_ack_timeout_err",
        timeouts.to_string(),
    );
    let directory = crate::fixture::scratch();
    host.write(directory.path(), true);
    Counters::from_root(directory.path()).unwrap()
}

fn run(words: [&str; 4], timeouts: u64) -> (Traffic, Vec<(String, Severity)>) {
    let traffic = reading(words, 5 + timeouts).since(&reading(["7"; 4], 5));
    let findings = cluster(&joined(2)).traffic_findings(std::slice::from_ref(&traffic));
    (
        traffic,
        findings
            .iter()
            .map(|finding| (finding.id.to_string(), finding.severity))
            .collect(),
    )
}

#[test]
fn counters_are_in_four_byte_words() {
    let (traffic, findings) = run(["7", "1000000007", "7", "1000000007"], 0);
    assert_eq!(
        traffic.to_string(),
        "roceP2p1s0f1 sent 4.0 GB, rocep1s0f1 sent 4.0 GB"
    );
    assert_eq!(findings, []);
}

#[test]
fn counters_show_one_rail_retries_and_tcp() {
    assert_eq!(
        run(["7", "1000000007", "7", "900"], 0).1,
        [("single-rail".into(), Severity::Warning)]
    );
    assert_eq!(
        run(["7", "9000", "7", "9000"], 3).1,
        [("rdma-retries".into(), Severity::Warning)]
    );
    assert_eq!(
        run(["7"; 4], 0).1,
        [("tcp-fallback".into(), Severity::Error)]
    );
}

#[test]
fn a_small_run_or_an_unreadable_counter_proves_nothing() {
    assert_eq!(run(["7", "9000", "7", "7"], 0).1, []);
    assert_eq!(run(["7", "1000000007", "7", "N/A (no PMA)"], 0).1, []);
    let (reset, findings) = run(["0"; 4], 0);
    assert_eq!(
        (reset.to_string().as_str(), findings),
        ("RDMA counters unreadable", vec![])
    );
}
