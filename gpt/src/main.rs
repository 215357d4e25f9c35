//! Trains a GPT on a text file, on one GPU or as one rank of many.

#![forbid(unsafe_code)]

mod model;
#[cfg(feature = "cuda")]
mod parallel;
mod recipe;
mod team;
mod text;
mod train;

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;

use recipe::Recipe;
use text::Text;

/// Trains a GPT on the bytes of a text file. Start one process a GPU with torchrun, mpirun or
/// srun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
#[derive(Debug, Parser)]
#[command(version)]
struct Args {
    /// The text; its last tenth is held out
    text: PathBuf,
    #[command(flatten)]
    recipe: Recipe,
    /// Train in this one process, on the CPU
    #[cfg(feature = "cuda")]
    #[arg(long)]
    cpu: bool,
    #[cfg(feature = "cuda")]
    #[command(flatten)]
    exchange: parallel::ExchangeArgs,
}

fn run(args: &Args) -> Result<()> {
    args.recipe.check()?;
    let text = Text::read(&args.text, args.recipe.context())?;
    #[cfg(feature = "cuda")]
    if !args.cpu {
        return parallel::run(&args.recipe, &args.exchange, &text);
    }
    train::train(&args.recipe, &text, &mut team::Alone)
}

fn main() -> ExitCode {
    let Err(error) = run(&Args::parse()) else {
        return ExitCode::SUCCESS;
    };
    let cause = error.downcast_ref::<std::io::Error>();
    if cause.is_none_or(|cause| cause.kind() != ErrorKind::BrokenPipe) {
        let _ = std::io::stderr().write_all(format!("nccl-gpt: {error:#}\n").as_bytes());
    }
    ExitCode::FAILURE
}
