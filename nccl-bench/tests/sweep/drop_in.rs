//! What scripts written for nccl-tests rely on.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Printed, bench, command_of, expect};

/// A folder with nccl-tests' names in it.
struct Build(TempDir);

impl Build {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        expect(0, bench("links").arg(folder.path())).says("Linked 22 names");
        Self(folder)
    }

    fn command(&self, line: &str) -> Command {
        let (name, args) = line.split_once(' ').unwrap();
        let mut command = command_of(self.0.path().join(name), args);
        command.current_dir(&self.0);
        command
    }
}

fn average(printed: &Printed) -> f64 {
    let line = printed
        .stdout
        .lines()
        .find(|line| line.contains("bandwidth"))
        .unwrap();
    line.split_whitespace().nth(5).unwrap().parse().unwrap()
}

#[test]
fn the_text_has_nccl_tests_layout() {
    let printed = expect(
        0,
        &mut Build::new().command("sendrecv_perf_mpi --np 2 -b 1K -e 2K -f 2 -n 2"),
    );
    let lines: Vec<&str> = printed.stdout.lines().collect();
    assert_eq!(lines[1], "# Collective test starting: sendrecv_perf_mpi");
    assert_eq!(
        lines[2],
        "# nThread 1 nGpus 1 minBytes 1024 maxBytes 2048 step: 2(factor) warmup iters: 1 iters: 2 agg iters: 1 validation: 1 graph: 0 unalign: 0"
    );
    let table = &lines[lines
        .iter()
        .rposition(|line| line.contains("out-of-place"))
        .unwrap()..];
    assert_eq!(
        table[..3],
        [
            "#                                                              out-of-place                       in-place          ",
            "#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong ",
            "#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)         ",
        ]
    );
    assert!(table[3].starts_with("        1024           256     float     sum      -1  "));
    assert!(table[3].ends_with("    N/A") && table[3].len() == 117);
    assert_eq!(table[5], "# Out of bounds values : 0 OK");
    assert_eq!(
        table[7..9],
        ["#", "# Collective test concluded: sendrecv_perf_mpi"]
    );
    assert_eq!(
        Vec::from_iter(printed.rows().iter().map(Vec::len)),
        [13, 13]
    );
    assert!(
        average(&printed) > 0.0
            && !printed.stdout.contains("FAILED")
            && printed.stdout.ends_with("\n\n")
    );
}

#[test]
fn optional_columns_and_lines() {
    let printed = expect(
        0,
        &mut bench("all-reduce -b 4K -e 4K -n 3 -I 1 -S 1 -C 1 -M 1"),
    );
    printed
        .says("cputime")
        .says("in-place (+ per-iteration)")
        .says("i_cv%           timestamp")
        .says("| User-Allocated ");
    assert_eq!(printed.rows()[0].len(), 13 + 8 + 2);
    expect(
        0,
        &mut bench("all-reduce -b 4K -e 4K -n 3 -I 1 -G 1 -J x.txt"),
    )
    .says("-I is ignored")
    .says("-J is ignored");
}

#[test]
fn a_hypercube_of_three_is_skipped() {
    let printed = expect(
        0,
        &mut Build::new().command("hypercube_perf -g 3 -b 1K -e 1K"),
    );
    assert!(
        printed
            .says("nRanks 3 is not a power of 2")
            .rows()
            .is_empty()
            && average(&printed).is_nan()
    );
}

#[test]
fn a_size_that_does_not_fit_is_lowered() {
    let build = Build::new();
    let printed = expect(
        0,
        build
            .command("all_reduce_perf -b 1G -e 8G -c 0 -n 1")
            .env("NCCL_TESTKIT_MEMORY", "16M"),
    );
    printed
        .says("maxBytes 8589934592")
        .says("#\n# Reducing maxBytes to 6291456 due to memory limitation\n");
    assert_eq!(printed.rows()[0][0], "6291456");
}

#[test]
fn min_bw_and_failures_keep_their_words_and_statuses() {
    let build = Build::new();
    let command = || build.command("broadcast_perf -b 1K -e 1K");
    expect(7, command().env("NCCL_TESTS_MIN_BW", "1e9")).says(" FAILED\n#\n");
    expect(0, command().env("NCCL_TESTS_MIN_BW", "0")).says(" OK\n#\n");
    expect(3, command().env("NCCL_TESTKIT_FAULT", "fail")).says(": Test NCCL failure ");
}

#[test]
fn dash_j_has_nccl_tests_layout_and_no_secrets() {
    let build = Build::new();
    std::fs::write(build.0.path().join("out.json"), "kept").unwrap();
    let mut command = build.command("alltoall_perf --np 2 -b 1K -e 1K -n 4 -I 1 -K 1 -J out.json");
    command.env("HF_TOKEN", "hunter2").env("NCCL_ALGO", "Ring");
    assert!(
        expect(0, &mut command)
            .stdout
            .starts_with("# Writing JSON output to out.json.0\n")
    );
    assert_eq!(
        std::fs::read_to_string(build.0.path().join("out.json")).unwrap(),
        "kept"
    );

    let text = std::fs::read_to_string(build.0.path().join("out.json.0")).unwrap();
    assert!(
        text.contains("NCCL_ALGO=Ring")
            && !["TOKEN", "HOME=", "NCCL_DEBUG"]
                .iter()
                .any(|word| text.contains(word))
    );
    let document: Value = serde_json::from_str(&text).unwrap();
    let expected = [
        ("/version", json!(3)),
        ("/rehearsal", json!("stand-in library")),
        ("/config/step_bytes", json!(1 << 20)),
        ("/config/per_iter_timing", json!("true")),
        ("/config/devices/1/rank", json!(1)),
        ("/results/0/count", json!(128)),
        ("/results/0/root", json!("    -1")),
        ("/results/0/out_of_place/nwrong", json!(0.0)),
        ("/results/0/in_place/nwrong", json!(null)),
        ("/results/0/in_place_per_iter/skipped_iterations", json!(1)),
        ("/results/0/actual_iterations", json!(4)),
        ("/out_of_bounds", json!({"count": 0, "okay": "true"})),
        ("/average_bus_bandwidth/okay", json!("unchecked")),
    ];
    for (path, value) in expected {
        assert_eq!(document.pointer(path), Some(&value), "{path}");
    }
    assert!(
        document
            .pointer("/results/0/out_of_place_per_iter/per_process_max_times_us/1/3")
            .is_some()
    );
}

#[test]
fn links_never_destroy_another_program() {
    let build = Build::new();
    expect(0, bench("links").arg(build.0.path()));
    let path = build.0.path().join("gather_perf");
    std::fs::remove_file(&path).unwrap();
    std::fs::write(&path, "theirs").unwrap();
    expect(1, bench("links").arg(build.0.path())).says("--force");
    expect(0, bench("links --force").arg(build.0.path()));
    assert!(path.is_symlink());
    assert_eq!(
        std::fs::read_to_string(path.with_extension("original")).unwrap(),
        "theirs"
    );
}

mod wheels {
    use super::*;

    /// Runs the parser of Meta's cluster health checks alone: its module imports much else.
    const PARSE: &str = r#"
import ast, re, sys, types, typing
module = ast.parse(open("gcm/health_checks/checks/check_nccl.py").read())
module.body = [node for node in module.body if getattr(node, "name", "") == "get_avg_bus_bw"]
scope = {"re": re, "Optional": typing.Optional, "ShellCommandOut": object}
exec(compile(module, "check_nccl.py", "exec"), scope)
print(scope["get_avg_bus_bw"](types.SimpleNamespace(returncode=0, stdout=sys.argv[1])))
"#;

    #[test]
    #[ignore = "needs Python and PyPI"]
    fn gpucm_reads_the_average() {
        let build = Build::new();
        let python = || {
            let mut python = Command::new("python3");
            python.current_dir(&build.0);
            python
        };
        expect(
            0,
            python().args("-m pip install --quiet --no-deps --target . gpucm==0.0.2".split(' ')),
        );
        let printed = expect(
            0,
            &mut build.command("all_reduce_perf --np 2 -b 1M -e 2M -f 2 -n 2"),
        );
        let parsed = expect(0, python().args(["-c", PARSE, &printed.stdout]));
        assert_eq!(parsed.stdout.trim().parse(), Ok(average(&printed)));
    }
}
