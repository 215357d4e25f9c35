//! The measuring commands, run as a user runs them, on the stand-in libraries.

mod corruption;
mod drop_in;
mod faults;
#[path = "../inject/mod.rs"]
mod inject;
mod judging;
mod measuring;
mod planning;

use std::ffi::OsStr;
use std::process::Command;

use nccl_fabric::results::{Report, Run};

const PROGRAM: &str = env!("CARGO_BIN_EXE_nccl-bench");

/// `program` with these space-separated arguments, and the stand-ins for a GPU and NCCL.
fn command_of(program: impl AsRef<OsStr>, args: &str) -> Command {
    let mut command = nccl_testkit::command(program);
    let inherited = std::env::vars_os().map(|(name, _)| name);
    for name in inherited.filter(|name| name.as_encoded_bytes().starts_with(b"NCCL_")) {
        command.env_remove(name);
    }
    command
        .args(args.split_whitespace())
        .envs(nccl_testkit::env().unwrap());
    command
}

fn bench(args: &str) -> Command {
    command_of(PROGRAM, args)
}

/// What a program printed.
struct Printed {
    stdout: String,
    stderr: String,
}

/// Runs `command`, which must exit with `status`.
#[track_caller]
fn expect(status: i32, command: &mut Command) -> Printed {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(
        output.status.code(),
        Some(status),
        "{command:?}\n{stdout}\n{stderr}"
    );
    Printed { stdout, stderr }
}

impl Printed {
    /// The words of each row of the table.
    fn rows(&self) -> Vec<Vec<&str>> {
        let rows = self
            .stdout
            .lines()
            .filter(|line| !line.starts_with('#') && !line.is_empty());
        rows.map(|line| line.split_whitespace().collect()).collect()
    }

    fn report(&self) -> Report {
        Report::from_json(&self.stdout).unwrap()
    }

    fn run(&self) -> Run {
        self.report().runs.remove(0)
    }

    /// Asserts that `text` was printed, on either stream.
    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }
}
