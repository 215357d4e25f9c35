//! Watches the processes of a job, and makes sure that none outlives it.

use std::fmt;
use std::io::{self, Read};
use std::marker::PhantomData;
use std::net::UdpSocket;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};

const POLL: Duration = Duration::from_millis(10);
/// How long the other ranks get to say why they fail, after the first has.
const GRACE: Duration = Duration::from_secs(1);
/// How much of each output is kept: the newest part, between one and two times this.
const KEPT: usize = 16 << 20;

#[derive(Debug)]
struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn start(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let shared = Arc::clone(&bytes);
        let reader = thread::spawn(move || {
            let mut chunk = [0; 8192];
            loop {
                let len = match pipe.read(&mut chunk) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Ok(0) | Err(_) => return,
                    Ok(len) => len,
                };
                let mut bytes = shared.lock().unwrap_or_else(PoisonError::into_inner);
                bytes.extend_from_slice(&chunk[..len]);
                if bytes.len() > 2 * KEPT {
                    bytes.drain(..KEPT);
                }
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap_or_else(PoisonError::into_inner))
            .into_owned()
    }
}

/// A rank. It is reaped only at the very end, so that its id cannot pass to another process.
#[derive(Debug)]
struct Process {
    child: Child,
    outputs: [Capture; 2],
}

impl Process {
    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Whether it ended well, once it has ended.
    fn ended(&self) -> Option<bool> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        match process::waitid(WaitId::Pid(self.pid()), options) {
            Ok(status) => status.map(|status| status.exit_status() == Some(0)),
            Err(_) => Some(false),
        }
    }

    fn is_silent(&self) -> bool {
        self.outputs
            .iter()
            .all(|output| output.reader.is_finished())
    }

    fn kill_group(&self) {
        let _ = process::kill_process_group(self.pid(), Signal::KILL);
        let _ = process::kill_process(self.pid(), Signal::KILL);
    }
}

/// The processes of a job. Dropping this kills them, and whatever they started in their process groups.
///
/// The kernel also kills them if the thread that started them ends, so this stays on that thread.
#[derive(Debug)]
pub struct Running {
    ranks: Vec<Process>,
    started: Instant,
    deadline: Duration,
    port: u16,
    _reservation: UdpSocket,
    _on_one_thread: PhantomData<*const ()>,
}

impl Running {
    pub(crate) fn new(deadline: Duration, port: u16, reservation: UdpSocket) -> Self {
        Self {
            ranks: Vec::new(),
            started: Instant::now(),
            deadline,
            port,
            _reservation: reservation,
            _on_one_thread: PhantomData,
        }
    }

    pub(crate) fn add(&mut self, mut command: Command) -> io::Result<()> {
        let ((stdout, out), (stderr, err)) = (io::pipe()?, io::pipe()?);
        command
            .stdin(Stdio::null())
            .stdout(out)
            .stderr(err)
            .process_group(0);
        let prepare = || {
            // A shell that starts the tests in the background makes them ignore SIGINT.
            // SAFETY: the default action runs no code of ours.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(process::set_parent_process_death_signal(Some(
                Signal::KILL,
            ))?)
        };
        // SAFETY: the closure makes only system calls and allocates nothing, as a forked child requires.
        unsafe { command.pre_exec(prepare) };
        let child = command.spawn().map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("cannot start {}: {error}", command.get_program().display()),
            )
        })?;
        self.ranks.push(Process {
            child,
            outputs: [Capture::start(stdout), Capture::start(stderr)],
        });
        Ok(())
    }

    /// The job's `MASTER_PORT`.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// A rank's process id, if there is such a rank.
    pub fn id(&self, rank: usize) -> Option<u32> {
        self.ranks.get(rank).map(|process| process.child.id())
    }

    fn process(&self, rank: usize) -> io::Result<&Process> {
        self.ranks.get(rank).ok_or_else(|| {
            io::Error::other(format!("a job of {} has no rank {rank}", self.ranks.len()))
        })
    }

    fn signal(&self, rank: usize, signal: Signal) -> io::Result<()> {
        Ok(process::kill_process(self.process(rank)?.pid(), signal)?)
    }

    /// Kills a rank with SIGKILL. Like the other signals, it fails only if there is no such rank.
    pub fn kill(&self, rank: usize) -> io::Result<()> {
        self.signal(rank, Signal::KILL)
    }

    /// Freezes a rank with SIGSTOP, so that it is silent while its sockets stay open.
    pub fn stop(&self, rank: usize) -> io::Result<()> {
        self.signal(rank, Signal::STOP)
    }

    /// Lets a stopped rank go on.
    pub fn resume(&self, rank: usize) -> io::Result<()> {
        self.signal(rank, Signal::CONT)
    }

    /// Sends a rank SIGINT, as Ctrl-C does.
    pub fn interrupt(&self, rank: usize) -> io::Result<()> {
        self.signal(rank, Signal::INT)
    }

    /// Returns false if the deadline came first.
    fn poll(&self, mut done: impl FnMut() -> bool) -> bool {
        while !done() {
            if self.started.elapsed() >= self.deadline {
                return false;
            }
            thread::sleep(POLL);
        }
        true
    }

    /// Waits until a rank has printed `text`, on stdout or stderr.
    ///
    /// # Errors
    /// If the rank ends or the deadline passes first. The error holds what it did print.
    pub fn wait_for_output(&self, rank: usize, text: &str) -> io::Result<()> {
        let process = self.process(rank)?;
        let printed = || {
            process
                .outputs
                .iter()
                .any(|output| output.text().contains(text))
        };
        self.poll(|| process.is_silent() || printed());
        if printed() {
            return Ok(());
        }
        let [stdout, stderr] = process.outputs.each_ref().map(Capture::text);
        Err(io::Error::other(format!(
            "rank {rank} did not print {text:?}; it printed:\n{stdout}{stderr}"
        )))
    }

    /// Waits until every rank has ended, or the deadline has passed and the rest are killed.
    ///
    /// # Errors
    /// Only if the system cannot report on a process.
    pub fn wait(self) -> io::Result<Outcome> {
        let all: Vec<usize> = (0..self.ranks.len()).collect();
        self.wait_for(&all)
    }

    /// As [`Running::wait`], but kills the others once these ranks have ended: for a job with a
    /// stopped rank.
    ///
    /// # Errors
    /// Also if one of them is not a rank.
    pub fn wait_for(self, ranks: &[usize]) -> io::Result<Outcome> {
        let awaited: Vec<&Process> = ranks
            .iter()
            .map(|&rank| self.process(rank))
            .collect::<io::Result<_>>()?;
        let in_time = self.poll(|| awaited.iter().all(|process| process.ended().is_some()));
        self.finish(in_time)
    }

    pub(crate) fn wait_for_success(self) -> io::Result<Outcome> {
        let mut failed = None;
        let in_time = self.poll(|| {
            let ends: Vec<_> = self.ranks.iter().map(Process::ended).collect();
            !ends.contains(&None)
                || (ends.contains(&Some(false))
                    && failed.get_or_insert_with(Instant::now).elapsed() > GRACE)
        });
        self.finish(in_time)
    }

    fn finish(mut self, in_time: bool) -> io::Result<Outcome> {
        let unfinished: Vec<bool> = self
            .ranks
            .iter()
            .map(|process| process.ended().is_none())
            .collect();
        self.ranks.iter().for_each(Process::kill_group);
        // A descendant that left its group can hold a pipe open for ever.
        let killed = Instant::now();
        while !self.ranks.iter().all(Process::is_silent) && killed.elapsed() < 10 * GRACE {
            thread::sleep(POLL / 10);
        }
        let mut ranks = Vec::new();
        for (mut process, unfinished) in self.ranks.drain(..).zip(unfinished) {
            let [stdout, stderr] = process.outputs.each_ref().map(Capture::text);
            ranks.push(RankOutput {
                status: process.child.wait()?,
                unfinished,
                stdout,
                stderr,
            });
        }
        Ok(Outcome {
            ranks,
            timed_out: !in_time,
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.ranks.iter().for_each(Process::kill_group);
        self.ranks
            .iter_mut()
            .for_each(|process| drop(process.child.wait()));
    }
}

/// How one rank ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankOutput {
    /// Its exit code or signal.
    pub status: ExitStatus,
    /// Whether it was still there when the wait ended, and was killed for that.
    pub unfinished: bool,
    /// What it printed. Beyond 32 MiB, the oldest part is dropped.
    pub stdout: String,
    /// The same for stderr.
    pub stderr: String,
}

/// How a job ended. Its `Display` form shows every rank's status and output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The ranks, in order.
    pub ranks: Vec<RankOutput>,
    /// Whether the deadline ended the wait.
    pub timed_out: bool,
}

impl Outcome {
    /// Whether every rank exited with 0 in time.
    pub fn success(&self) -> bool {
        !self.timed_out && self.ranks.iter().all(|rank| rank.status.success())
    }

    /// Panics with every rank's output unless the job was a [success](Outcome::success).
    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.success(), "the job failed\n{self}");
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.timed_out {
            writeln!(f, "the deadline passed")?;
        }
        for (rank, output) in self.ranks.iter().enumerate() {
            if output.unfinished {
                writeln!(f, "--- rank {rank}: still running, so it was killed")?;
            } else {
                writeln!(f, "--- rank {rank}: {}", output.status)?;
            }
            for line in output
                .stdout
                .lines()
                .chain(output.stderr.lines())
                .filter(|line| !line.is_empty())
            {
                writeln!(f, "[{rank}] {line}")?;
            }
        }
        Ok(())
    }
}
