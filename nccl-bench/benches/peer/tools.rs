//! Starting either tool in the same way, and reading its table.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nccl_fabric::results::Collective;

/// Each rank poses as a host of its own, which lets NCCL put them all on one GPU.
const SHARE_GPU: &str =
    r#"NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK NCCL_TESTS_DEVICE=0 NCCL_SOCKET_IFNAME=lo exec "$@""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Ours,
    Peer,
}

pub struct Tools {
    ours: PathBuf,
    peer: PathBuf,
    library: PathBuf,
    cluster: Option<Vec<String>>,
    /// The NCCL version that the first run printed.
    version: OnceLock<String>,
}

pub struct Row {
    /// Size, count, type, redop and root.
    pub columns: Vec<String>,
    pub size: u64,
    /// Out of place, in microseconds.
    pub time: f64,
    /// The mean of both placements, from the time column, which has more digits.
    pub busbw: f64,
}

pub struct Table {
    pub rows: Vec<Row>,
    /// Seconds until the first row, the last row and the exit.
    pub phases: [f64; 3],
}

impl Tools {
    pub fn new(folder: &Path, mpirun: Option<&str>) -> Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder", folder.display());
        let library = nccl_sys::Library::locate(None)?;
        let ours =
            std::env::var_os("NCCL_BENCH").unwrap_or(env!("CARGO_BIN_EXE_nccl-bench").into());
        let cluster = mpirun
            .map(|text| shlex::split(text).context("--mpirun has an open quote"))
            .transpose()?;
        println!("{} on {}\n", library.display(), nccl::device(0)?.name()?);
        Ok(Self {
            ours: ours.into(),
            peer: folder.into(),
            library,
            cluster,
            version: OnceLock::new(),
        })
    }

    fn command(&self, tool: Tool, collective: Collective, ranks: usize) -> Result<Command> {
        let name = format!("{}_perf", collective.tests_name());
        let mut command = Command::new("timeout");
        command.arg("600");
        if ranks > 1 {
            command.args(["mpirun", "-np", &ranks.to_string(), "--bind-to", "none"]);
            command.args(["-x", "LD_LIBRARY_PATH", "-x", "NCCL_RS_LIBRARY"]);
            match &self.cluster {
                Some(arguments) => command.args(arguments),
                None => command.args(["--oversubscribe", "sh", "-c", SHARE_GPU, "sh"]),
            };
        }
        if tool == Tool::Ours {
            command.arg(&self.ours).arg(name);
        } else {
            let mut programs = [format!("{name}_mpi"), name.clone()]
                .into_iter()
                .map(|name| self.peer.join(name));
            command.arg(
                programs
                    .find(|path| path.is_file())
                    .with_context(|| format!("{} has no {name}", self.peer.display()))?,
            );
        }
        let inherited = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders = self
            .library
            .parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(std::env::split_paths(&inherited));
        command
            .env("LD_LIBRARY_PATH", std::env::join_paths(folders)?)
            .env("NCCL_RS_LIBRARY", &self.library);
        Ok(command)
    }

    /// Runs a sweep, which must succeed, and so must have found no wrong element.
    pub fn run(
        &self,
        tool: Tool,
        collective: Collective,
        ranks: usize,
        flags: &str,
    ) -> Result<Table> {
        let mut command = self.command(tool, collective, ranks)?;
        let clock = Instant::now();
        let mut child = command
            .args(flags.split_whitespace())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let (mut text, mut rows, mut times) = (String::new(), Vec::new(), Vec::new());
        for line in BufReader::new(child.stdout.take().context("no output")?).lines() {
            let line = line?;
            if let Some(row) = parse(&line, collective.bus_factor(ranks)) {
                rows.push(row);
                times.push(clock.elapsed().as_secs_f64());
            }
            text += &(line + "\n");
        }
        let status = child.wait()?;
        let wall = clock.elapsed().as_secs_f64();
        ensure!(
            status.success(),
            "{tool:?} {collective} {flags} on {ranks} ranks: {status}\n{text}"
        );
        let version = text
            .split_whitespace()
            .find_map(|word| word.strip_prefix("nccl-library="));
        let version =
            version.context("the output names no library: use nccl-tests 2.17 or later")?;
        ensure!(
            self.version.get_or_init(|| version.into()) == version,
            "the tools loaded different libraries"
        );
        let [first, last] = [times.first(), times.last()].map(|time| time.copied().unwrap_or(wall));
        Ok(Table {
            rows,
            phases: [first, last, wall],
        })
    }

    /// Runs both tools `repeats` times, changing which goes first. Returns ours, then the peer's.
    pub fn in_turns(
        &self,
        collective: Collective,
        ranks: usize,
        flags: &str,
        repeats: u32,
    ) -> Result<[Vec<Table>; 2]> {
        let mut tables = [Vec::new(), Vec::new()];
        for repeat in 0..repeats {
            for tool in if repeat % 2 == 0 {
                [Tool::Peer, Tool::Ours]
            } else {
                [Tool::Ours, Tool::Peer]
            } {
                let table = self.run(tool, collective, ranks, flags)?;
                ensure!(!table.rows.is_empty(), "{tool:?} printed no rows");
                tables[tool as usize].push(table);
            }
        }
        Ok(tables)
    }
}

fn parse(line: &str, bus_factor: f64) -> Option<Row> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let (columns, figures) = words.split_at(words.len().checked_sub(8)?);
    let size: u64 = columns.first()?.parse().ok()?;
    let (time, in_place): (f64, f64) = (figures[0].parse().ok()?, figures[4].parse().ok()?);
    let busbw = size as f64 * bus_factor / 1e3 * time.recip().midpoint(in_place.recip());
    Some(Row {
        columns: columns.iter().map(|&word| word.into()).collect(),
        size,
        time,
        busbw,
    })
}
