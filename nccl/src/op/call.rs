//! One call into NCCL: its checks, its addresses, and the call itself.

use std::ffi::{c_int, c_void};

use cudarc::driver::{CudaStream, DriverError};
use nccl_sys::{
    Library, Version, ncclComm_t, ncclRedOp_t, ncclResult_t, ncclScalarResidence_t,
    ncclWaitSignalDesc_t, ncclWindow_t,
};

use super::{Detour, Operation, Signature};
use crate::element::Reducer;
use crate::memory::{Claim, Region};
use crate::{DataType, ReduceOp};

/// The first release with one-sided operations.
pub(crate) const ONE_SIDED: Version = Version::new(2, 29, 2);

/// Earlier releases skip a one-rank pre-multiplied sum's last elements, unless their thread blocks
/// divide it evenly. A multiple of a block's bytes is divided evenly, and so is less than one.
const WHOLE_ONE_RANK_SUM: Version = Version::new(2, 29, 7);
const ONE_RANK_BLOCK: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Call<'a> {
    pub(crate) operation: Operation,
    pub(crate) data_type: DataType,
    pub(crate) reducer: Reducer,
    /// The root or peer.
    pub(crate) peer: usize,
    pub(crate) form: Form,
    pub(crate) input: Option<Region<'a>>,
    pub(crate) output: Option<Region<'a>>,
    /// NCCL's count. For calls with regions, [`measure`](Self::measure) sets it.
    pub(crate) count: usize,
    /// The addresses of the input and output, once claimed.
    pub(crate) claims: [Claim; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Form {
    /// The input and output are different memory.
    Apart,
    /// The output holds the input too.
    InPlace,
    /// The count and addresses are given.
    Given,
    /// One of the transfers of a variable all-to-all among this many ranks.
    Among(usize),
    /// A put, with its target and the communicator that the window belongs to.
    Into {
        window: ncclWindow_t,
        offset: usize,
        owner: ncclComm_t,
    },
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(crate) fn new(operation: Operation, data_type: DataType, form: Form) -> Self {
        Self {
            operation,
            data_type,
            reducer: Reducer::BuiltIn(ReduceOp::Sum),
            peer: 0,
            form,
            input: None,
            output: None,
            count: 0,
            claims: [Claim::at(0); 2],
        }
    }

    /// A call that moves no elements, with a number that ranks must agree on.
    pub(crate) fn plain(operation: Operation, count: usize) -> Self {
        Self {
            count,
            ..Self::new(operation, DataType::U8, Form::Given)
        }
    }

    #[inline(always)]
    pub(crate) fn signature(&self) -> Signature {
        Signature::new(
            self.operation,
            self.data_type,
            self.count,
            self.reducer,
            self.peer,
        )
    }

    #[inline(always)]
    pub(crate) fn regions(&self) -> impl Iterator<Item = &Region<'a>> {
        self.input.iter().chain(&self.output)
    }

    /// Checks the root and the lengths, and works out NCCL's count. Memory that this rank's part
    /// does not use is let go.
    #[inline(always)]
    pub(crate) fn measure(&mut self, rank: usize, size: usize) -> Result<(), String> {
        use Operation::*;
        let (operation, peer) = (self.operation, self.peer);
        if peer >= size {
            let role = if operation.is_rooted() {
                "root"
            } else {
                "peer"
            };
            return Err(format!("{role} {peer} is not one of the {size} ranks"));
        }
        let shift = self.data_type.size().trailing_zeros();
        let len = |region: &Option<Region>| region.as_ref().map(|region| region.bytes >> shift);
        let blocks = |len: usize| match len % size {
            0 => Ok(len / size),
            _ => Err(format!("{len} elements do not divide among {size} ranks")),
        };
        match self.form {
            Form::Given => return Ok(()),
            Form::Among(counts) if counts != size => {
                return Err(format!("all_to_all_v got {counts} counts for {size} ranks"));
            }
            Form::InPlace => {
                let len = len(&self.output).unwrap_or(0);
                self.count = if matches!(operation, AllReduce | Broadcast | Reduce) {
                    len
                } else {
                    blocks(len)?
                };
                return Ok(());
            }
            _ => {}
        }
        match operation {
            Broadcast | Scatter if rank != peer => self.input = None,
            Reduce | Gather if rank != peer => self.output = None,
            _ => {}
        }
        let (input, output) = match (len(&self.input), len(&self.output)) {
            (Some(input), Some(output)) => (input, output),
            _ if operation.is_rooted() && rank == peer => {
                return Err("the root must pass both an input and an output".to_owned());
            }
            (input, output) => {
                self.count = input.or(output).unwrap_or(0);
                return Ok(());
            }
        };
        let (count, fits) = match operation {
            AllGather | Gather => (input, input.checked_mul(size) == Some(output)),
            ReduceScatter | Scatter => (output, output.checked_mul(size) == Some(input)),
            AllToAll => (blocks(input)?, input == output),
            _ => (input, input == output),
        };
        if !fits {
            return Err(wrong_lengths(operation, input, output, size));
        }
        self.count = count;
        Ok(())
    }

    /// Orders `stream` behind earlier uses of the memory. Returns whether cudarc waited for events,
    /// which makes the context current.
    #[inline(always)]
    pub(crate) fn claim(
        &mut self,
        stream: &CudaStream,
        capturing: bool,
    ) -> Result<bool, DriverError> {
        if let Some(region) = &mut self.input {
            self.claims[0] = region.claim(stream, capturing)?;
        }
        if let Some(region) = &mut self.output {
            self.claims[1] = region.claim(stream, capturing)?;
        }
        Ok(self.claims[0].has_event() || self.claims[1].has_event())
    }

    /// Notes that the call is now queued on `stream`, whose context is current.
    #[inline(always)]
    pub(crate) fn release(&self, stream: &CudaStream, rejoin: bool) -> Result<(), DriverError> {
        let mut result = Ok(());
        if let Some(region) = &self.input {
            result = region.release(self.claims[0], stream, rejoin);
        }
        if let Some(region) = &self.output {
            result = result.and(region.release(self.claims[1], stream, rejoin));
        }
        result
    }

    /// The addresses that NCCL reads and writes.
    #[inline(always)]
    fn addresses(&self, rank: usize) -> (u64, u64) {
        let [input, output] = self.claims.map(|claim| claim.address);
        let own_block = || output + (rank * self.count * self.data_type.size()) as u64;
        match (self.form, self.operation) {
            (Form::InPlace, Operation::AllGather | Operation::Gather) => (own_block(), output),
            (Form::InPlace, Operation::ReduceScatter | Operation::Scatter) => (output, own_block()),
            (Form::InPlace, _) => (output, output),
            _ => (input, output),
        }
    }

    /// Hands the call to NCCL.
    ///
    /// # Safety
    /// The call was measured and claimed for `to`, whose communicator is alive and used by no other
    /// thread.
    #[inline(always)]
    pub(crate) unsafe fn issue(&self, to: Target<'_>) -> ncclResult_t {
        if self.count == 0 && self.operation.moves_data() && self.operation != Operation::Put {
            // An empty send would still connect to its peer, which a switchless ring may not reach.
            return ncclResult_t::ncclSuccess;
        }
        let (input, output) = self.addresses(to.rank);
        let op = match self.reducer {
            // The same result, without the kernel that drops its tail.
            Reducer::BuiltIn(ReduceOp::Avg) if to.size == 1 => ReduceOp::Sum,
            Reducer::BuiltIn(op) => op,
            // SAFETY: the caller's promise.
            Reducer::PreMulSum(factor) => return unsafe { self.bare().issue_scaled(to, factor) },
        };
        // SAFETY: the caller's promise.
        unsafe { self.enter(to, input, output, self.count, op.raw()) }
    }

    /// A copy without the regions, for a slow path: if the original's address were taken, the
    /// compiler could no longer keep its fields in registers.
    #[inline(always)]
    fn bare(&self) -> Self {
        Self {
            input: None,
            output: None,
            ..*self
        }
    }

    /// # Safety
    /// As [`issue`](Self::issue).
    unsafe fn issue_scaled(&self, to: Target<'_>, mut factor: u64) -> ncclResult_t {
        let (functions, mut op) = (to.library.functions(), ncclRedOp_t::ncclSum);
        let (data_type, on_host) = (
            self.data_type.raw(),
            ncclScalarResidence_t::ncclScalarHostImmediate,
        );
        // SAFETY: `factor` starts with one element, which is read before the call returns.
        let mut status = unsafe {
            (functions.ncclRedOpCreatePreMulSum)(
                &mut op,
                (&raw mut factor).cast(),
                data_type,
                on_host,
                to.comm,
            )
        };
        if status != ncclResult_t::ncclSuccess {
            return status;
        }
        let ((input, output), size) = (self.addresses(to.rank), self.data_type.size());
        let drops_tail = to.size == 1 && to.library.version() < WHOLE_ONE_RANK_SUM;
        let tail = if drops_tail {
            self.count % (ONE_RANK_BLOCK / size)
        } else {
            0
        };
        for (skip, count) in [(0, self.count - tail), (self.count - tail, tail)] {
            if count > 0 && status == ncclResult_t::ncclSuccess {
                let skip = (skip * size) as u64;
                // SAFETY: the caller's promise; with one rank the input and output are equally long.
                status = unsafe { self.enter(to, input + skip, output + skip, count, op) };
            }
        }
        // SAFETY: it was made above for this communicator, and NCCL has copied what it needs.
        unsafe { (functions.ncclRedOpDestroy)(op, to.comm) };
        status
    }

    /// # Safety
    /// As [`issue`](Self::issue), with addresses that hold what `count` implies.
    #[inline(always)]
    unsafe fn enter(
        &self,
        to: Target<'_>,
        input: u64,
        output: u64,
        count: usize,
        op: ncclRedOp_t,
    ) -> ncclResult_t {
        use Operation::*;
        let (f, comm, stream) = (
            to.library.functions(),
            to.comm,
            to.stream.cu_stream().cast(),
        );
        let (input, output) = (input as *const c_void, output as *mut c_void);
        let (ty, peer, absent) = (
            self.data_type.raw(),
            self.peer as c_int,
            ncclResult_t::ncclInvalidArgument,
        );
        // SAFETY: exactly one call is made. `measure` compared the lengths with the count and the
        // peer with the size, the launcher compared the devices, and the claims keep the memory
        // alive until the stream has run the call. Raw operations and puts carry their maker's promise.
        unsafe {
            match (self.operation, self.form) {
                (AllReduce | Barrier, _) => {
                    (f.ncclAllReduce)(input, output, count, ty, op, comm, stream)
                }
                (AllGather, _) => (f.ncclAllGather)(input, output, count, ty, comm, stream),
                (ReduceScatter, _) => match to.detour {
                    Some(detour) if self.reducer.scales() && to.size > 1 => {
                        detour.reduce_scatter(to, (input, output), count, self.data_type, op)
                    }
                    _ => (f.ncclReduceScatter)(input, output, count, ty, op, comm, stream),
                },
                (Broadcast, _) => (f.ncclBroadcast)(input, output, count, ty, peer, comm, stream),
                (Reduce, _) => (f.ncclReduce)(input, output, count, ty, op, peer, comm, stream),
                (Gather, _) => (f.ncclGather)(input, output, count, ty, peer, comm, stream),
                (Scatter, _) => (f.ncclScatter)(input, output, count, ty, peer, comm, stream),
                (AllToAll, _) => (f.ncclAlltoAll)(input, output, count, ty, comm, stream),
                (Send, _) => (f.ncclSend)(input, count, ty, peer, comm, stream),
                (Recv, _) => (f.ncclRecv)(output, count, ty, peer, comm, stream),
                (Put, Form::Into { window, offset, .. }) => f.ncclPutSignal.map_or(absent, |put| {
                    put(
                        input, count, ty, peer, window, offset, 0, 0, 0, comm, stream,
                    )
                }),
                (Signal, _) => f
                    .ncclSignal
                    .map_or(absent, |signal| signal(peer, 0, 0, 0, comm, stream)),
                (WaitSignal, _) => f.ncclWaitSignal.map_or(absent, |wait| {
                    let mut what = ncclWaitSignalDesc_t {
                        opCnt: count as c_int,
                        peer,
                        sigIdx: 0,
                        ctx: 0,
                    };
                    wait(1, &mut what, comm, stream)
                }),
                _ => absent,
            }
        }
    }
}

#[cold]
fn wrong_lengths(operation: Operation, input: usize, output: usize, size: usize) -> String {
    let rule = match operation {
        Operation::AllGather | Operation::Gather => {
            format!("the output must be {size} times the input")
        }
        Operation::ReduceScatter | Operation::Scatter => {
            format!("the input must be {size} times the output")
        }
        _ => "they must be equal".to_owned(),
    };
    format!("the input has {input} elements and the output {output}, but {rule}")
}

/// Where a call goes.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) library: &'a Library,
    pub(crate) comm: ncclComm_t,
    pub(crate) stream: &'a CudaStream,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) detour: Option<Detour>,
}
