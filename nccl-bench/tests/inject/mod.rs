//! Every kind of corruption that the check claims to catch, injected between the program and NCCL.

use std::path::Path;
use std::process::Command;

use nccl_fabric::results::{Outcome, Report};

/// For each damage of `inject.c`, in order: the rank, the first bad index, how many elements are
/// wrong (`None` for nearly all) and the place named.
const CAUGHT: [(usize, u64, Option<u64>, &str); 10] = [
    (0, 16384 + 255, Some(1), ""),
    (0, 5, Some(1), "still holds the poison"),
    (0, 0, Some(1), "guard band after the buffer"),
    (0, 1023, Some(1), "guard band before the buffer"),
    (1, 7, Some(1), "input, which must not change"),
    (0, 8, Some(4), ""),
    (0, 0, None, ""),
    (0, 0, None, ""),
    (1, 9, Some(1), "output that this rank must not receive"),
    (0, 11, Some(1), "after the timed run"),
];

/// Runs `program`, which is `nccl-bench`, on two ranks with the damage layered over `library`.
pub fn every_corruption_is_caught(mut program: Command, library: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let (source, layer) = (
        folder.path().join("inject.c"),
        folder.path().join("libinject.so"),
    );
    std::fs::write(&source, include_str!("inject.c")).unwrap();
    let mut compile = Command::new("cc");
    compile
        .args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-o"])
        .args([&layer, &source])
        .arg(library);
    compile
        .arg(format!(
            "-Wl,-rpath,{}",
            library.parent().unwrap().display()
        ))
        .arg("-ldl");
    assert!(compile.status().unwrap().success());

    program.args(
        "reduce --np 2 --share-gpu --json -b 64K -e 74K -i 1K -w 0 -c 2 -n 3 --nccl-lib".split(' '),
    );
    let output = program.arg(&layer).output().unwrap();
    assert_eq!(
        output.status.code(),
        Some(7),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let report = Report::from_json(std::str::from_utf8(&output.stdout).unwrap()).unwrap();
    let run = &report.runs[0];
    assert_eq!(
        (run.verdict.result, run.rows.len()),
        (Outcome::Fail, 1 + CAUGHT.len())
    );
    assert_eq!(run.rows[0].out_of_place.as_ref().unwrap().wrong, Some(0));
    assert!(
        run.rows
            .iter()
            .all(|row| row.in_place.as_ref().unwrap().wrong == Some(0))
    );
    for (row, (rank, index, wrong, place)) in run.rows[1..].iter().zip(CAUGHT) {
        let measurement = row.out_of_place.as_ref().unwrap();
        let bad = measurement
            .first_bad
            .as_ref()
            .unwrap_or_else(|| panic!("missed in {row:?}"));
        assert_eq!(
            (bad.rank, bad.index, bad.place.as_deref().unwrap_or("")),
            (rank, index, place),
            "{row:?}"
        );
        let found = measurement.wrong.unwrap();
        assert!(
            wrong.map_or(found > row.count * 99 / 100, |wrong| wrong == found),
            "{row:?}"
        );
    }
}
