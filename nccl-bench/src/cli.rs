//! The command line: subcommands, and how errors become exit statuses.

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::exit::{Exit, Failure};

#[derive(Debug, Parser)]
#[command(name = "nccl-bench", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Find what is wrong with a cluster's cabling, hosts and settings
    Doctor(crate::cluster::DoctorArgs),
    /// Print the settings that suit a cluster
    Env(crate::cluster::EnvArgs),
    /// Give the verdict and the cause from NCCL logs and nccl-tests output
    Explain(crate::review::ExplainArgs),
    /// Show what changed between two results, and fail on a regression
    Compare(crate::review::CompareArgs),
    /// Draw bandwidth and latency against size, as HTML or SVG
    Report(crate::review::ReportArgs),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn dispatch(command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Doctor(args) => crate::cluster::doctor(args),
        Command::Env(args) => crate::cluster::env(args),
        Command::Explain(args) => crate::review::explain(args),
        Command::Compare(args) => crate::review::compare(args),
        Command::Report(args) => crate::review::report(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            let mut cli = <Cli as clap::CommandFactory>::command();
            clap_complete::generate(shell, &mut cli, "nccl-bench", &mut script);
            std::io::stdout().write_all(&script)?;
            Ok(Exit::Fine)
        }
    }
}

/// Runs the program on the process's arguments.
pub fn main() -> ExitCode {
    let exit = match Cli::try_parse() {
        Ok(cli) => dispatch(cli.command).unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "nccl-bench: {error:#}");
            error
                .downcast_ref::<Failure>()
                .map_or(Exit::Failed, |failure| failure.exit)
        }),
        Err(error) => {
            let _ = error.print();
            if error.use_stderr() {
                Exit::Usage
            } else {
                Exit::Fine
            }
        }
    };
    ExitCode::from(exit as u8)
}
