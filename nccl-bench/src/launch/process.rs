//! A child that cannot outlive this process, and what it wrote.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rustix::process::{getpid, getppid, set_parent_process_death_signal};

use super::signals::Signal;
use crate::exit::{self, Exit};

/// How often children are looked at.
pub(super) const TICK: Duration = Duration::from_millis(5);
/// How long ssh may take to confirm that the remote program is gone.
const HANG_UP: Duration = Duration::from_secs(3);
const MAX_CAPTURE: u64 = 256 << 20;

/// This program's arguments, and changes to its variables (`None` unsets).
#[derive(Clone, Debug, Default)]
pub(super) struct Invocation {
    pub args: Vec<OsString>,
    pub variables: BTreeMap<String, Option<OsString>>,
}

impl Invocation {
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.variables.insert(name.to_owned(), Some(value.into()));
    }
}

/// The status and the output of a run, up to 256 MiB on each stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Captured {
    /// How it ended. A signal or a lost connection is [`Exit::Failed`].
    pub exit: Exit,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

/// Nameless files that children write to. Unlike pipes they need no reader and no end of stream.
pub(super) struct Capture {
    pub stdout: File,
    pub stderr: File,
}

impl Capture {
    pub fn new() -> anyhow::Result<Capture> {
        let file = || tempfile::tempfile().context("cannot create a temporary file; set TMPDIR");
        let (stdout, stderr) = (file()?, file()?);
        Ok(Capture { stdout, stderr })
    }

    pub fn finish(self, exit: Exit) -> anyhow::Result<Captured> {
        let text = |mut file: File| {
            ensure!(
                file.metadata()?.len() <= MAX_CAPTURE,
                "the run wrote more than {} MiB; lower NCCL_DEBUG",
                MAX_CAPTURE >> 20
            );
            let mut bytes = Vec::new();
            file.rewind()?;
            file.read_to_end(&mut bytes)?;
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        Ok(Captured {
            exit,
            stdout: text(self.stdout)?,
            stderr: text(self.stderr)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Exited(i32),
    Killed(Signal),
    /// ssh itself failed.
    Disconnected,
}

impl Ending {
    pub fn exit(self) -> Exit {
        match self {
            Ending::Exited(code) => u8::try_from(code).map_or(Exit::Failed, exit::from_code),
            _ => Exit::Failed,
        }
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Ending::Exited(code) => write!(f, "exited with status {code}"),
            Ending::Killed(signal) => write!(f, "was killed by {signal}"),
            Ending::Disconnected => f.write_str("lost its ssh connection"),
        }
    }
}

/// A running child. Dropping it ends it.
pub(crate) struct Process {
    pub child: Child,
    /// The host, if the child is ssh.
    pub remote: Option<String>,
    /// Copies the child's output.
    pub relay: Option<JoinHandle<()>>,
    hung_up: Option<Instant>,
}

impl Process {
    /// The child is killed when the calling thread ends, however it ends.
    pub fn spawn(command: &mut Command, remote: Option<String>) -> io::Result<Process> {
        let parent = getpid();
        let is_ssh = remote.is_some();
        let tie_to_parent = move || {
            if is_ssh {
                // With no terminal nothing can prompt, not even a jump host's ssh.
                rustix::process::setsid()?;
            }
            set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            if getppid() != Some(parent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(())
        };
        // SAFETY: between fork and exec the closure makes only system calls, and does not allocate.
        unsafe { command.pre_exec(tie_to_parent) };
        Ok(Process {
            child: command.spawn()?,
            remote,
            relay: None,
            hung_up: None,
        })
    }

    pub fn ending(&mut self) -> Option<Ending> {
        let Ok(status) = self.child.try_wait() else {
            // SIGCHLD is ignored, so the child has gone without leaving a status.
            return Some(Ending::Exited(1));
        };
        let status = status?;
        Some(match (status.code(), self.remote.is_some()) {
            (Some(255) | None, true) => Ending::Disconnected,
            (Some(code @ 129..), true) => Ending::Killed(Signal(code - 128)),
            (Some(code), _) => Ending::Exited(code),
            (None, false) => Ending::Killed(Signal(status.signal().unwrap_or_default())),
        })
    }

    /// `None` if it is still running after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> Option<Ending> {
        let began = Instant::now();
        while self.ending().is_none() && began.elapsed() < timeout {
            std::thread::sleep(TICK);
        }
        self.ending()
    }

    /// Begins to end it. The far side of ssh kills its program when its input ends.
    pub fn hang_up(&mut self) {
        self.hung_up.get_or_insert_with(Instant::now);
        self.child.stdin = None;
        if self.remote.is_none() {
            let _ = self.child.kill();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.hang_up();
        let waited = self
            .hung_up
            .map(|since| since.elapsed())
            .unwrap_or_default();
        if self.wait(HANG_UP.saturating_sub(waited)).is_none() {
            let _ = self.child.kill();
            // A process that is releasing GPU memory dies slowly, and one stuck in a driver never.
            self.wait(10 * HANG_UP);
        }
        if let Some(relay) = self.relay.take() {
            let _ = relay.join();
        }
    }
}
