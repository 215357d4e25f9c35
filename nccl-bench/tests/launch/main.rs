//! Starting and ending the ranks of `nccl-bench`, on the stand-ins.

mod local;
mod mpirun;
#[path = "../../../nccl/tests/job/namespaces.rs"]
mod namespaces;
mod sshd;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

const BENCH: &str = env!("CARGO_BIN_EXE_nccl-bench");
const BRIEF: [&str; 9] = [
    "all-gather",
    "-b",
    "4K",
    "-e",
    "4K",
    "-n",
    "2",
    "--json",
    "--share-gpu",
];
const ENDLESS: [&str; 10] = [
    "all-reduce",
    "-b",
    "4096",
    "-e",
    "4096",
    "-n",
    "2",
    "-N",
    "0",
    "--share-gpu",
];

/// A command under way. Every process that comes from it carries its mark, on any host.
struct Run {
    child: Child,
    mark: String,
    stdout: File,
    stderr: File,
}

impl Run {
    fn start(command: &mut Command) -> Run {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        let mark = format!(
            "{}-{}",
            std::process::id(),
            RUNS.fetch_add(1, Ordering::Relaxed)
        );
        let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let stand_ins = nccl_testkit::env_in(env!("CARGO_TARGET_TMPDIR").as_ref()).unwrap();
        command.envs(stand_ins).env("NCCL_MARK", &mark);
        command.stdin(Stdio::null()).process_group(0);
        // A shell that starts the tests in the background makes them ignore SIGINT.
        let heed_ctrl_c = || {
            // SAFETY: the default action runs no code of ours.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(heed_ctrl_c) };
        command
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap());
        Run {
            child: command.spawn().unwrap(),
            mark,
            stdout,
            stderr,
        }
    }

    /// Starts an [`ENDLESS`] sweep and waits for its first row.
    fn measuring(command: &mut Command) -> Run {
        let mut run = Run::start(command);
        eventually(|| {
            assert_eq!(run.child.try_wait().unwrap(), None, "{}", run.stderr());
            run.stdout()
                .lines()
                .any(|line| line.trim_start().starts_with("4096 "))
        });
        run
    }

    /// Each living process with its variables.
    fn processes(&self) -> Vec<(Pid, Vec<String>)> {
        let read = |entry: std::fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let variables = std::fs::read(entry.path().join("environ")).ok()?;
            let variables = Vec::from_iter(
                String::from_utf8_lossy(&variables)
                    .split('\0')
                    .map(str::to_owned),
            );
            variables
                .contains(&format!("NCCL_MARK={}", self.mark))
                .then_some((pid, variables))
        };
        std::fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(read)
            .collect()
    }

    fn rank(&self, rank: usize) -> (Pid, Vec<String>) {
        let names = [
            format!("RANK={rank}"),
            format!("OMPI_COMM_WORLD_RANK={rank}"),
        ];
        let mut processes = self.processes().into_iter();
        processes
            .find(|(_, variables)| variables.iter().any(|v| names.contains(v)))
            .unwrap()
    }

    fn signal_rank(&self, rank: usize, signal: Signal) {
        kill_process(self.rank(rank).0, signal).unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Waits for the command, and then for all that it started to be gone.
    fn finish(&mut self) -> ExitStatus {
        eventually(|| self.child.try_wait().unwrap().is_some());
        eventually(|| self.processes().is_empty());
        self.child.wait().unwrap()
    }

    #[track_caller]
    fn assert_ends(&mut self, code: i32, message: &str) {
        assert_eq!(self.finish().code(), Some(code), "{}", self.stderr());
        assert!(self.stderr().contains(message), "{}", self.stderr());
    }

    /// For a [`BRIEF`] sweep.
    #[track_caller]
    fn assert_measures(&mut self, ranks: usize) {
        self.assert_ends(0, "");
        let report: serde_json::Value = serde_json::from_str(&self.stdout()).unwrap();
        assert_eq!(report["runs"][0]["ranks"], ranks);
        assert_eq!(report["runs"][0]["rows"][0]["out_of_place"]["wrong"], 0);
    }

    fn stdout(&self) -> String {
        text(&self.stdout)
    }

    fn stderr(&self) -> String {
        text(&self.stderr)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        for (pid, _) in self.processes() {
            let _ = kill_process(pid, Signal::KILL);
        }
        let _ = self.child.wait();
    }
}

fn text(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < Duration::from_secs(180),
            "it never came true"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
}
