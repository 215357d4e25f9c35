//! Launches `kernels/wire.cu`, or runs its CPU reference where the driver is a stand-in.

use std::sync::Arc;

use cudarc::{
    driver::{
        CudaContext, CudaFunction, CudaStream, DriverError, LaunchArgs, LaunchConfig,
        PushKernelArg, result,
    },
    nvrtc::Ptx,
};

use crate::{Result, Wire, config::GROUP, error::Doing, reference};

const THREADS: u32 = 256;

/// Device addresses of a sum's terms and of its destination, each aligned to 16 bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operands {
    /// `groups` of f32, or 0 for none.
    pub own: u64,
    pub weight: f32,
    /// `parts` adjacent arrays of `groups` in the wire format.
    pub received: u64,
    pub parts: u32,
    /// `groups` in the wire format when encoding, and of f32 when decoding.
    pub out: u64,
    pub groups: usize,
}

impl Operands {
    /// A launch with the arguments that every encoder and decoder starts with.
    fn launch_builder<'a>(
        &'a self,
        stream: &'a CudaStream,
        kernel: &'a CudaFunction,
    ) -> LaunchArgs<'a> {
        let mut launch = stream.launch_builder(kernel);
        launch
            .arg(&self.own)
            .arg(&self.weight)
            .arg(&self.received)
            .arg(&self.parts)
            .arg(&self.out);
        launch
    }
}

#[derive(Debug)]
pub(crate) struct Kernels {
    wire: Wire,
    /// `None` on the stand-in, which runs no GPU code.
    gpu: Option<Functions>,
}

#[derive(Debug)]
struct Functions {
    encode: CudaFunction,
    decode: CudaFunction,
    accumulate: CudaFunction,
}

impl Kernels {
    pub(crate) fn load(context: &Arc<CudaContext>, wire: Wire) -> Result<Kernels> {
        let load = || {
            let module = context.load_module(Ptx::from_src(include_str!("../kernels/wire.ptx")))?;
            Ok(Functions {
                encode: module.load_function(&format!("encode_{wire}"))?,
                decode: module.load_function(&format!("decode_{wire}"))?,
                accumulate: module.load_function("accumulate")?,
            })
        };
        let gpu = load().doing("load the gradient kernels")?;
        let gpu = (!nccl::library()?.is_stand_in()).then_some(gpu);
        Ok(Kernels { wire, gpu })
    }

    /// Queues the encoding of a sum.
    ///
    /// # Safety
    /// The addresses are as [`Operands`] says, on `stream`'s GPU, until the kernel has run. In a
    /// format with feedback, so are `groups` of f32 at `residual` and a `u32` at `stale`.
    pub(crate) unsafe fn encode(
        &self,
        stream: &CudaStream,
        sum: &Operands,
        residual: u64,
        stale: u64,
    ) -> Result<()> {
        let outcome = match &self.gpu {
            Some(gpu) => {
                let mut launch = sum.launch_builder(stream, &gpu.encode);
                // SAFETY: these are the kernel's arguments, and each CTA stays within its group.
                unsafe { launch.arg(&residual).arg(&stale).launch(grid(sum.groups)) }.map(drop)
            }
            None => Host(stream).encode(self.wire, sum, residual, stale),
        };
        outcome.doing("encode gradients")
    }

    /// Queues the decoding of a sum.
    ///
    /// # Safety
    /// As for [`encode`](Self::encode), with a `u32` at `overflowed`.
    pub(crate) unsafe fn decode(
        &self,
        stream: &CudaStream,
        sum: &Operands,
        overflowed: u64,
    ) -> Result<()> {
        let outcome = match &self.gpu {
            Some(gpu) => {
                let mut launch = sum.launch_builder(stream, &gpu.decode);
                // SAFETY: these are the kernel's arguments, and each CTA stays within its group.
                unsafe { launch.arg(&overflowed).launch(grid(sum.groups)) }.map(drop)
            }
            None => Host(stream).decode(self.wire, sum, overflowed),
        };
        outcome.doing("decode gradients")
    }

    /// Queues `total += more`.
    ///
    /// # Safety
    /// Both start `len` of f32, more than none, on `stream`'s GPU, until the kernel has run.
    pub(crate) unsafe fn accumulate(
        &self,
        stream: &CudaStream,
        total: u64,
        more: u64,
        len: usize,
    ) -> Result<()> {
        let outcome = match &self.gpu {
            Some(gpu) => {
                let (count, mut launch) = (len as u64, stream.launch_builder(&gpu.accumulate));
                // SAFETY: these are the kernel's arguments, and it stops at `count`.
                unsafe {
                    launch
                        .arg(&total)
                        .arg(&more)
                        .arg(&count)
                        .launch(grid(len.div_ceil(GROUP)))
                }
                .map(drop)
            }
            None => Host(stream).accumulate(total, more, len),
        };
        outcome.doing("accumulate a gradient")
    }
}

fn grid(groups: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (groups as u32, 1, 1),
        block_dim: (THREADS, 1, 1),
        shared_mem_bytes: 0,
    }
}

/// The kernels' work done by the calling thread, in the stream's order.
/// Invariant: it is given only addresses that the unsafe functions above were promised.
struct Host<'a>(&'a CudaStream);

impl Host<'_> {
    fn encode(
        &self,
        wire: Wire,
        sum: &Operands,
        residual: u64,
        stale: u64,
    ) -> Result<(), DriverError> {
        let total = self.sum(wire, sum)?;
        if !wire.has_feedback() {
            return self.write(sum.out, &reference::encode(wire, &total));
        }
        let mut lost = self.read(residual, total.len())?;
        let stale = self.read::<u32>(stale, 1)? != [0];
        self.write(
            sum.out,
            &reference::encode_with_feedback(wire, total, &mut lost, stale),
        )?;
        self.write(residual, &lost)
    }

    fn decode(&self, wire: Wire, sum: &Operands, overflowed: u64) -> Result<(), DriverError> {
        let total = self.sum(wire, sum)?;
        if wire.has_feedback() && total.iter().any(|x| !x.is_finite()) {
            self.write(overflowed, &[1u32])?;
        }
        self.write(sum.out, &total)
    }

    fn accumulate(&self, total: u64, more: u64, len: usize) -> Result<(), DriverError> {
        let mut values = self.read(total, len)?;
        reference::accumulate(&mut values, &self.read(more, len)?);
        self.write(total, &values)
    }

    fn sum(&self, wire: Wire, sum: &Operands) -> Result<Vec<f32>, DriverError> {
        let len = sum.groups * GROUP;
        let own = (sum.own != 0)
            .then(|| self.read(sum.own, len))
            .transpose()?;
        let received = self.read(
            sum.received,
            sum.parts as usize * sum.groups * wire.group_bytes(),
        )?;
        Ok(reference::sum(
            wire,
            own.as_deref(),
            sum.weight,
            &received,
            len,
        ))
    }

    fn read<T: nccl::Element + Default>(
        &self,
        address: u64,
        len: usize,
    ) -> Result<Vec<T>, DriverError> {
        let mut values = vec![T::default(); len];
        self.0.context().bind_to_thread()?;
        // SAFETY: the invariant covers `address`, and `values` outlives the wait below.
        unsafe { result::memcpy_dtoh_async(&mut values, address, self.0.cu_stream()) }?;
        self.0.synchronize().map(|()| values)
    }

    fn write<T: nccl::Element>(&self, address: u64, values: &[T]) -> Result<(), DriverError> {
        // SAFETY: the invariant covers `address`, and `values` outlives the wait below.
        unsafe { result::memcpy_htod_async(address, values, self.0.cu_stream()) }?;
        self.0.synchronize()
    }
}
