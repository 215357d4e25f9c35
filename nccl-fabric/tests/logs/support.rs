//! Writing logs and tables, and reading them back.

use nccl_fabric::Severity;
use nccl_fabric::logs::{Explanation, Reader};
use nccl_fabric::results::{Collective, Profile, Run};

pub const GIB: u64 = 1 << 30;
pub const HEALTHY: &str = include_str!("samples/healthy-pair.txt");
pub const RING: &str = include_str!("samples/ring-of-three.txt");

pub fn read_with(mut reader: Reader, text: impl AsRef<[u8]>) -> Explanation {
    reader.read(text.as_ref()).unwrap();
    reader.finish()
}

pub fn read(text: impl AsRef<[u8]>) -> Explanation {
    read_with(Reader::new(), text)
}

/// The only run in `text`, judged as a Spark's.
#[track_caller]
pub fn only_run(text: &str) -> Run {
    let mut runs = read_with(Reader::new().profile(Profile::Spark), text)
        .report
        .runs;
    assert_eq!(runs.len(), 1, "{text}");
    runs.remove(0)
}

/// The errors and warnings in order, each as `id` or `id@node`.
pub fn alarms(found: &Explanation) -> Vec<String> {
    let findings = found
        .report
        .findings
        .iter()
        .filter(|f| f.severity != Severity::Note);
    let name = |f: &nccl_fabric::Finding| {
        format!("{}@{}", f.id, f.node)
            .trim_end_matches('@')
            .to_owned()
    };
    findings.map(name).collect()
}

pub fn info(host: &str, messages: &[&str]) -> String {
    String::from_iter(
        messages
            .iter()
            .map(|text| format!("{host}:41:57 [0] NCCL INFO {text}\n")),
    )
}

pub fn warn(host: &str, text: &str) -> String {
    format!(
        "\n[2026-03-02 10:15:43] {host}:41:57 [0] misc/ibvwrap.cc:309 (wrap_ibv) NCCL WARN {text}\n"
    )
}

/// A number as nccl-tests prints it: with as many decimals as fit, up to two.
fn figure(value: f64, width: usize) -> String {
    let texts = [2, 1, 0].map(|digits| format!("{value:width$.digits$}"));
    texts
        .into_iter()
        .find(|text| text.len() <= width)
        .unwrap_or(format!("{value:.1e}"))
}

/// The row of floats that nccl-tests prints for `-b bytes` at this algorithm bandwidth.
pub fn row(collective: Collective, ranks: usize, bytes: u64, algbw: f64) -> String {
    use Collective::*;
    let (size, count) = match collective {
        AllReduce | Reduce | Broadcast | SendRecv => (bytes / 4 * 4, bytes / 4),
        _ => {
            let count = bytes / 4 / ranks as u64 / 4 * 4;
            (count * 4 * ranks as u64, count)
        }
    };
    let operator = match collective {
        AllReduce | Reduce | ReduceScatter | SendRecv => "sum",
        Hypercube => "",
        _ => "none",
    };
    let root = if collective.has_root() { 0 } else { -1 };
    let (time, busbw) = (
        size as f64 / algbw / 1e3,
        algbw * collective.bus_factor(ranks),
    );
    let half = format!(
        "  {}  {}  {}",
        figure(time, 7),
        figure(algbw, 6),
        figure(busbw, 6)
    );
    let last = if collective.checks_in_place() {
        "       0"
    } else {
        "    N/A"
    };
    format!("{size:12}  {count:12}     float  {operator:>6}  {root:6}{half}       0{half}{last}\n")
}

/// The row of a pair's all-gather at this bus bandwidth.
pub fn gather(bytes: u64, busbw: f64) -> String {
    row(Collective::AllGather, 2, bytes, busbw * 2.0)
}

/// Each line of `text`, changed.
pub fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    String::from_iter(text.lines().map(|line| change(line) + "\n"))
}

/// `text` as a terminal of this width shows it.
pub fn cut_at(text: &str, width: usize) -> String {
    each_line(text, |line| {
        let pieces = line.as_bytes().chunks(width).map(String::from_utf8_lossy);
        Vec::from_iter(pieces).join("\n")
    })
}

/// `text` as a mail program wraps it, between words.
pub fn folded_at(text: &str, width: usize) -> String {
    each_line(text, |mut line| {
        let mut folded = String::new();
        while let Some(space) = line.get(..=width).and_then(|start| start.rfind(' ')) {
            folded += &format!("{}\n", line[..space].trim_end());
            line = line[space..].trim_start();
        }
        folded + line
    })
}
