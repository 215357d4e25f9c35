//! A host that has this program and can run it.

use std::ffi::OsString;
use std::fs::File;
use std::net::IpAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};

use super::process::{Capture, Captured, Ending, Invocation, Process};
use super::{Host, say, ssh};
use crate::exit::Exit;

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
const COPY_TIMEOUT: Duration = Duration::from_secs(600);
/// sshd drops logins once ten are under way, and a jump host sees them all.
const AT_ONCE: usize = 8;
const CACHE: &str = "${XDG_CACHE_HOME:-$HOME/.cache}/nccl-bench";

/// A host on which this program can be run: this machine, or another over ssh.
#[derive(Clone, Debug)]
pub struct Remote {
    host: Host,
    /// The program's path there; `None` on this machine.
    program: Option<OsString>,
    addresses: Vec<String>,
}

/// This program, as other hosts get it.
struct Program {
    path: PathBuf,
    /// The name it was called by, which can select a subcommand.
    name: String,
    sha256: String,
}

impl Remote {
    pub(super) fn here() -> Remote {
        Remote {
            host: Host::localhost(),
            program: None,
            addresses: Vec::new(),
        }
    }

    /// Reaches all `hosts` and copies this program to those that lack it. The result is in the same
    /// order. It never prompts, and its error names every host that failed.
    pub fn connect_all(hosts: &[Host]) -> anyhow::Result<Vec<Remote>> {
        let mut distinct: Vec<&Host> = Vec::new();
        for host in hosts {
            if !distinct.contains(&host) && !host.is_here() {
                distinct.push(host);
            }
        }
        let mut reached = Vec::new();
        let mut errors = Vec::new();
        let mut own = Vec::new();
        if !distinct.is_empty() {
            own = own_addresses();
            let program = &Program::this()?;
            for batch in distinct.chunks(AT_ONCE) {
                std::thread::scope(|scope| {
                    let connect = |host| scope.spawn(move || Remote::connect(host, program));
                    for thread in Vec::from_iter(batch.iter().copied().map(connect)) {
                        match thread
                            .join()
                            .unwrap_or_else(|_| Err(anyhow!("a thread panicked")))
                        {
                            Ok(remote) => reached.push(remote),
                            Err(error) => errors.push(format!("{error:#}")),
                        }
                    }
                });
            }
        }
        ensure!(errors.is_empty(), errors.join("\n"));
        let find = |host: &Host| {
            let remote = reached.iter().find(|remote| remote.host == *host).cloned();
            remote.unwrap_or_else(|| Remote {
                host: host.clone(),
                program: None,
                addresses: reachable(own.iter().map(String::as_str), host),
            })
        };
        Ok(hosts.iter().map(find).collect())
    }

    /// The host as the user named it.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Runs this program there with NCCL's variables, as a process alone, and collects its output.
    /// It fails if ssh does, or if the program has not ended after `timeout`.
    pub fn run(&self, args: &[&str], timeout: Duration) -> anyhow::Result<Captured> {
        let invocation = Invocation {
            args: args.iter().map(OsString::from).collect(),
            ..Invocation::default()
        };
        collect(&self.host, timeout, |to| self.start(&invocation, Some(to)))
    }

    pub(super) fn is_here(&self) -> bool {
        self.program.is_none()
    }

    pub(super) fn is_same(&self, other: &Remote) -> bool {
        self.is_here() && other.is_here() || self.host.name() == other.host.name()
    }

    /// Where other hosts may reach it. The name that we used may mean nothing to them.
    pub(super) fn addresses(&self) -> &[String] {
        &self.addresses
    }

    pub(super) fn start(
        &self,
        invocation: &Invocation,
        capture: Option<&Capture>,
    ) -> anyhow::Result<Process> {
        if let Some(program) = &self.program {
            return ssh::start_script(&self.host, &ssh::rank_script(program, invocation)?, capture);
        }
        let path = std::env::current_exe().context("cannot find this program's file")?;
        let mut command = Command::new(&path);
        command.arg0(std::env::args_os().next().unwrap_or_default());
        command.args(&invocation.args).stdin(Stdio::null());
        for (name, value) in &invocation.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(capture) = capture {
            command.stdout(capture.stdout.try_clone()?);
            command.stderr(capture.stderr.try_clone()?);
        }
        Process::spawn(&mut command, None).with_context(|| format!("cannot run {}", path.display()))
    }

    fn connect(host: &Host, program: &Program) -> anyhow::Result<Remote> {
        let script = program.probe_script()?;
        let probe = collect(host, PROBE_TIMEOUT, |to| {
            ssh::start_script(host, &script, Some(to))
        })?;
        let lines: Vec<_> = probe.stdout.lines().collect();
        let [system, addresses, state, path] = lines[..] else {
            bail!(
                "{host} accepts the login, but runs no shell script; `ssh {host} sh -c true` shows \
                 why. Use an account with an ordinary shell and no forced command.\n{}",
                probe.stderr.trim()
            );
        };
        let ours = format!("Linux {}", std::env::consts::ARCH);
        ensure!(
            system == ours,
            "{host} is {system}, but this program is built for {ours}; start it from a host of that \
             kind, or install it on every host and use mpirun"
        );
        if state != "present" {
            say(format!("copying {} to {host}:{path}", program.name));
            let (command, file) = (program.copy_command(), File::open(&program.path)?);
            let copy = collect(host, COPY_TIMEOUT, |to| {
                ssh::start(host, &command, file.into(), Some(to))
            })?;
            ensure!(
                copy.exit == Exit::Fine,
                "cannot copy this program to {host}:{path} ({}); make room there, or install the \
                 same build at {}",
                copy.stderr.trim(),
                program.path.display()
            );
        }
        Ok(Remote {
            host: host.clone(),
            program: Some(path.into()),
            addresses: reachable(addresses.split_whitespace(), host),
        })
    }
}

impl Program {
    fn this() -> anyhow::Result<Program> {
        let path = std::env::current_exe().context("cannot find this program's file")?;
        let called = std::env::args_os().next().unwrap_or_default();
        let name = Path::new(&called)
            .file_name()
            .and_then(|name| name.to_str());
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let name = name.filter(|name| name.chars().all(is_plain));
        // The other hosts use sha256sum too.
        let sum = Command::new("sha256sum").stdin(File::open(&path)?).output();
        let sum = sum
            .context("cannot run sha256sum; install coreutils")?
            .stdout;
        let sha256 = sum
            .get(..64)
            .filter(|sum| sum.iter().all(u8::is_ascii_hexdigit));
        Ok(Program {
            name: name.unwrap_or("nccl-bench").to_owned(),
            sha256: String::from_utf8_lossy(sha256.context("sha256sum failed")?).into_owned(),
            path,
        })
    }

    /// Prints the system, its addresses, whether it has this build, and where that is or belongs.
    fn probe_script(&self) -> anyhow::Result<Vec<u8>> {
        let Program { name, sha256, .. } = self;
        let same_place = ssh::quote(self.path.with_file_name(name).as_os_str())?;
        let rest = format!(
            r#"
uname -sm
set -- $SSH_CONNECTION
echo $3 $(hostname -I 2>/dev/null)
state=absent
for file in "$file" "{CACHE}/{folder}/{name}"; do
    if [ -x "$file" ] && [ "$(sha256sum <"$file")" = "{sha256}  -" ]; then state=present; break; fi
done
printf '%s\n' $state "$file""#,
            folder = &sha256[..16]
        );
        Ok([b"file=", &*same_place, rest.as_bytes()].concat())
    }

    /// Stores standard input in the cache, or nothing at all. Copies that nobody has run for two
    /// weeks make room. It is one line with no `'`, `\` or `!`, so any login shell passes it on.
    fn copy_command(&self) -> String {
        let Program { name, sha256, .. } = self;
        let steps = [
            format!(
                r#"cache="{CACHE}"; dir="$cache/{}"; part="$dir/part.$$""#,
                &sha256[..16]
            ),
            r#"tidy() { rm -f "$part"; rmdir "$cache"/* "$cache" 2>/dev/null; }"#.to_owned(),
            r#"trap tidy EXIT; trap "exit 1" HUP INT TERM PIPE"#.to_owned(),
            r#"find "$cache" -mindepth 2 -maxdepth 2 -type f -atime +14 -delete 2>/dev/null"#
                .to_owned(),
            format!(
                r#"mkdir -p "$dir" && cat >"$part" && [ "$(sha256sum <"$part")" = "{sha256}  -" ] && chmod 755 "$part" && mv -f "$part" "$dir/{name}""#
            ),
        ];
        format!("exec sh -c '{}'", steps.join("; "))
    }
}

fn collect(
    host: &Host,
    timeout: Duration,
    start: impl FnOnce(&Capture) -> anyhow::Result<Process>,
) -> anyhow::Result<Captured> {
    let capture = Capture::new()?;
    let Some(ending) = start(&capture)?.wait(timeout) else {
        return Err(Exit::Deadline.because(format!("{host} did not finish within {timeout:?}")));
    };
    let captured = capture.finish(ending.exit())?;
    ensure!(
        ending != Ending::Disconnected,
        "ssh to {host} failed: {}\n`ssh {host} true` must work without a question: run it once to \
         accept the host's key, and `ssh-copy-id {host}` if it asks for a password",
        captured.stderr.trim()
    );
    Ok(captured)
}

pub(crate) fn own_addresses() -> Vec<String> {
    let output = Command::new("hostname").arg("-I").output();
    let text = output.map(|output| output.stdout).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    text.split_whitespace().map(str::to_owned).collect()
}

/// The host's name if it is an address, then those of `addresses` that another host could use; or
/// failing all, its name.
fn reachable<'a>(addresses: impl Iterator<Item = &'a str>, host: &'a Host) -> Vec<String> {
    let mut found = Vec::new();
    for address in [host.name()]
        .into_iter()
        .chain(addresses)
        .map(str::to_owned)
    {
        let is_usable = address.parse().is_ok_and(|ip: IpAddr| !ip.is_loopback());
        if is_usable && !found.contains(&address) && found.len() < 16 {
            found.push(address);
        }
    }
    if found.is_empty() {
        found.push(host.name().to_owned());
    }
    found
}
