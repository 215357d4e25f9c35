//! The usual launch in straight-line code: one call, on its memory's own stream, with no comparison
//! and no capture. It inlines into each collective, where the operation and type are constants.

use cudarc::driver::CudaStream;
use nccl_sys::ncclResult_t;

use super::begin;
use crate::comm::Shared;
use crate::library::outcome;
use crate::memory::Region;
use crate::op::Call;
use crate::watch::Launch;
use crate::{Error, Operation, Result, cuda};

/// `None`, with nothing done, if the call needs the general path, which also words every refusal.
#[inline(always)]
pub(crate) fn direct(
    shared: &Shared,
    stream: &CudaStream,
    call: &mut Call<'_>,
) -> Option<Result<()>> {
    let usual = call.operation.moves_data()
        && call.operation != Operation::Put
        && !shared.policy.compare
        && stream.context().cu_ctx() == shared.context.cu_ctx()
        && at_home(&call.input, stream)
        && at_home(&call.output, stream)
        && call.measure(shared.rank, shared.size).is_ok()
        && cuda::is_capturing(stream) == Ok(false);
    if !usual {
        return None;
    }
    let _calls = shared.calls.try_lock().ok()?;
    if !shared.is_ready() {
        return None;
    }
    let signature = call.signature();
    let number = shared
        .recorder
        .record(signature, call.operation.is_collective());
    let launch = move || Launch {
        number,
        signature,
        more: 0,
        replay: false,
    };

    let mut claimed = call.claim(stream, false);
    if claimed == Ok(false) {
        claimed = cuda::bind(&shared.context).map(|()| true);
    }
    if let Err(cause) = claimed {
        return Some(Err(shared.fail_unless_refused(Error::cuda(launch(), cause))));
    }
    let mark = match (shared.size > 1).then(|| begin(shared, stream, launch(), 0, false)) {
        Some(Err(error)) => return Some(Err(shared.fail_unless_refused(error))),
        Some(Ok(mark)) => mark,
        None => None,
    };
    // SAFETY: the call was checked and claimed, and the lock is held on a live communicator.
    let status = shared
        .handle
        .settle(unsafe { call.issue(shared.target(stream)) });
    let ended = mark.map_or(Ok(()), |mark| shared.progress.end(stream, mark));
    let released = ended.and(call.release(stream, false));
    if status != ncclResult_t::ncclSuccess || released.is_err() {
        let result = outcome(shared.handle.library, status, launch(), Some(shared.rank));
        let result = result.and(released.map_err(|cause| Error::cuda(launch(), cause)));
        return Some(result.map_err(|error| shared.fail_unless_refused(error)));
    }
    Some(shared.unfailed())
}

#[inline(always)]
fn at_home(region: &Option<Region<'_>>, stream: &CudaStream) -> bool {
    let Some(region) = region else { return true };
    region.is_home(stream) && region.home().context().cu_ctx() == stream.context().cu_ctx()
}
