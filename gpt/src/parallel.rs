//! Data parallelism: everything that the trainer does with `nccl` and `nccl-train`.

use std::{env, os::unix::process::CommandExt, process::Command, sync::Arc};

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, backprop::GradStore};
use nccl::{
    Communicator, ReduceOp,
    cudarc::driver::CudaStream,
    job::{Job, Placement},
};
use nccl_gpt::OnGpu;
use nccl_train::{Config, Gradients, Parameter, Wire};

use crate::{model::Gpt, recipe::Recipe, team::Team, text::Text, train};

#[derive(Debug, clap::Args)]
pub struct ExchangeArgs {
    /// How gradients travel: exact, bf16 or fp8
    #[arg(long, default_value = "exact")]
    wire: Wire,
    /// Send only between ring neighbours, as a switchless ring of four needs
    #[arg(long)]
    ring_only: bool,
    /// Put all ranks on this host's first GPU, talking over loopback: for trying it out
    #[arg(long)]
    share_gpu: bool,
}

struct Ranks<'a> {
    args: &'a ExchangeArgs,
    device: Device,
    stream: Arc<CudaStream>,
    exchange: Option<Gradients>,
    comm: Communicator,
}

pub fn run(recipe: &Recipe, args: &ExchangeArgs, text: &Text) -> Result<()> {
    if args.share_gpu {
        pose_as_a_host()?;
    }
    let flags = recipe.flags().into_iter();
    let job = flags
        .fold(Job::builder(), |job, (flag, value)| {
            job.agree_on(flag, value)
        })
        .agree_on("NCCL version", nccl::library()?.version())
        .agree_on(
            "text",
            format!(
                "checksum {:016x}",
                train::checksum(0, text.bytes().iter().map(|&byte| byte.into()))
            ),
        )
        .join()?;
    let outcome =
        Ranks::new(args, &job).and_then(|mut ranks| train::train(recipe, text, &mut ranks));
    outcome
        .map_err(advise)
        .inspect_err(|error| job.fail(1, &format!("{error:#}")))
}

/// Says what to do about a full GPU, which candle, cuBLAS and the driver each report in their own type.
fn advise(error: anyhow::Error) -> anyhow::Error {
    let text = format!("{error:#}");
    if text.contains("OUT_OF_MEMORY") || text.contains("ALLOC_FAILED") {
        error.context("the GPU's memory is full; raise --accumulate, or lower --context or --size")
    } else {
        error
    }
}

/// NCCL refuses two ranks of one host on one GPU, so this starts again with a host id of its own.
fn pose_as_a_host() -> Result<()> {
    let id = format!(
        "nccl-gpt-{}",
        Placement::from_env()?.map_or(0, |place| place.rank)
    );
    if env::var("NCCL_HOSTID").is_ok_and(|set| set == id) {
        return Ok(());
    }
    let mut again = Command::new(env::current_exe()?);
    again
        .args(env::args_os().skip(1))
        .env("NCCL_HOSTID", id)
        .env("NCCL_SOCKET_IFNAME", "lo");
    Err(again.exec()).context("cannot restart for --share-gpu")
}

impl<'a> Ranks<'a> {
    fn new(args: &'a ExchangeArgs, job: &Job) -> Result<Self> {
        let first = args.share_gpu || nccl::device_count()? == 1;
        let ordinal = nccl::device(if first { 0 } else { job.local_rank() })?.ordinal();
        let device = Device::new_cuda_with_stream(ordinal)?;
        let stream = device.as_cuda_device()?.cuda_stream();
        let comm = Communicator::builder().build(stream.context(), job)?;
        Ok(Ranks {
            args,
            device,
            stream,
            exchange: None,
            comm,
        })
    }
}

impl Team for Ranks<'_> {
    fn rank(&self) -> usize {
        self.comm.rank()
    }

    fn size(&self) -> usize {
        self.comm.size()
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn describe(&self) -> String {
        let gpu = self.comm.context().name().unwrap_or_default();
        format!(
            "{} rank(s) on {gpu}, {} gradients",
            self.size(),
            self.args.wire
        )
    }

    fn start(&mut self, model: &Gpt) -> Result<()> {
        let list: Vec<_> = model
            .parameters
            .iter()
            .map(|(name, var)| Parameter::new(name, var.dims()))
            .collect();
        let config = Config::new()
            .wire(self.args.wire)
            .ring_only(self.args.ring_only);
        let exchange =
            self.exchange
                .insert(Gradients::new(&self.comm, &self.stream, &list, &config)?);
        for (index, (_, var)) in model.parameters.iter().enumerate() {
            var.with_view_mut(|view| exchange.broadcast(index, view))?;
        }
        Ok(())
    }

    fn gradients(
        &mut self,
        model: &Gpt,
        micro_batches: usize,
        mut backward: impl FnMut(usize) -> Result<GradStore>,
    ) -> Result<GradStore> {
        let exchange = self.exchange.as_mut().context("training has not started")?;
        let mut store = GradStore::default();
        for micro_batch in 0..micro_batches {
            drop(store);
            store = backward(micro_batch)?;
            for (index, (name, var)) in model.parameters.iter().enumerate().rev() {
                let gradient = store
                    .get(var)
                    .with_context(|| format!("{name} has no gradient"))?;
                if micro_batch + 1 < micro_batches {
                    gradient.with_view(|view| exchange.accumulate(index, view))?;
                } else {
                    gradient.with_view(|view| exchange.reduce(index, view))?;
                }
            }
        }
        exchange.finish()?;
        let mut averages = GradStore::default();
        for (index, (_, var)) in model.parameters.iter().enumerate() {
            let average = var.zeros_like()?;
            average.with_view_mut(|view| exchange.copy_average(index, view))?;
            averages.insert(var, average);
        }
        Ok(averages)
    }

    fn mean(&self, scalar: &Tensor) -> Result<f32> {
        // Unlike all-reduce, these two follow the ring on any cluster.
        let (comm, stream, mean) = (&self.comm, &self.stream, (scalar / self.size() as f64)?);
        mean.with_view_mut::<f32, _>(|view| comm.reduce_in_place(stream, view, ReduceOp::Sum, 0))?;
        mean.with_view_mut::<f32, _>(|view| comm.broadcast_in_place(stream, view, 0))?;
        comm.synchronize(stream)?;
        Ok(mean.to_scalar()?)
    }

    fn gather(&self, value: u64) -> Result<Vec<u64>> {
        self.comm.synchronize(&self.stream)?;
        let values = self.comm.exchange(&value.to_le_bytes())?;
        values
            .iter()
            .map(|bytes| Ok(u64::from_le_bytes(bytes[..].try_into()?)))
            .collect()
    }
}
