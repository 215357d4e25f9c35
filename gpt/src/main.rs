//! Trains a GPT on a text file, on one GPU or as one rank of many.

#![forbid(unsafe_code)]

mod model;
#[cfg(feature = "cuda")]
mod parallel;
mod team;
mod text;
mod train;

use std::{
    io::{ErrorKind, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, builder::RangedU64ValueParser};

use model::Size;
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

/// What every rank must agree on.
#[derive(Debug, clap::Args)]
struct Recipe {
    #[arg(long, value_enum, default_value = "tiny")]
    size: Size,
    #[arg(long, default_value_t = 500, value_parser = count())]
    steps: usize,
    /// Sequences in a step, over all ranks and micro-batches
    #[arg(long, default_value_t = 24, value_parser = count())]
    batch: usize,
    /// Micro-batches that each rank adds up before it communicates
    #[arg(long, default_value_t = 1, value_parser = count())]
    accumulate: usize,
    /// Tokens in a sequence [default: the most that the size allows]
    #[arg(long, value_parser = count())]
    context: Option<usize>,
    /// The peak learning rate [default: one that suits the size]
    #[arg(long, value_parser = rate)]
    learning_rate: Option<f64>,
    /// Decides the first weights and the order of the text, whatever the number of ranks
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Steps between lines of output
    #[arg(long, default_value_t = 50, value_parser = count())]
    log_every: usize,
}

impl Recipe {
    fn context(&self) -> usize {
        self.context.unwrap_or(self.size.shape().context)
    }
}

fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=10_000_000)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| *rate > 0.0 && *rate <= 1.0);
    rate.ok_or("give a number above 0 and at most 1, such as 3e-4")
}

fn run(args: &Args) -> Result<()> {
    let (context, most) = (args.recipe.context(), args.recipe.size.shape().context);
    anyhow::ensure!(
        context <= most,
        "--context {context} is too long: this --size allows {most}"
    );
    let text = Text::read(&args.text, context)?;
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
