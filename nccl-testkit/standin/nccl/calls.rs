//! The collectives, send and receive: argument checks, then a task for the group.

use std::sync::Arc;

use super::comm::Comm;
use super::config::{self, CollectiveConfig};
use super::engine::{Kind, Operation};
use super::launch::{self, Task};
use super::numeric::Type;
use super::{
    COLLECTIVE_CONFIG, INVALID_USAGE, fault, from_cuda, group, invalid, resources, since, warn,
};
use crate::cuda::event::Event;
use crate::cuda::stream::Stream;
use crate::ffi::{Code, In, Status, lock};
use crate::settings::settings;

/// From this release NCCL may give a reduce-scatter that scales to PAT, which only sums.
const UNSCALED_PAT: i32 = 23100;

/// The arguments that these calls share. Those a call lacks are zero.
#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub input: usize,
    pub output: usize,
    pub count: usize,
    pub datatype: i32,
    pub operator: i32,
    pub peer: i32,
    pub stream: usize,
    pub config: In<CollectiveConfig>,
}

impl Call {
    pub fn new(kind: Kind, stream: usize) -> Self {
        Self {
            kind,
            input: 0,
            output: 0,
            count: 0,
            datatype: 0,
            operator: 0,
            peer: 0,
            stream,
            config: In::NULL,
        }
    }

    pub fn operation(&self, comm: &Comm) -> Result<Operation, Code> {
        let Self {
            kind,
            input,
            output,
            count,
            datatype,
            operator,
            peer,
            ..
        } = *self;
        let (name, size) = (kind.name(), comm.size());
        if !(0..size as i32).contains(&peer) {
            return Err(invalid(&format!(
                "{name} : invalid root {peer} (root should be in the 0..{size} range)"
            )));
        }
        let element = Type::from_code(datatype)
            .ok_or_else(|| invalid(&format!("{name} : invalid type {datatype}")))?;
        let reduction = kind
            .reduces()
            .then(|| resources::reduction(comm, name, operator, element))
            .transpose()?;
        if element.is_fp8() && kind.reduces() && settings().capability < (9, 0) {
            return Err(invalid(
                "FP8 reduction support begins with sm90 capable devices.",
            ));
        }
        let bytes = count
            .checked_mul(element.size())
            .ok_or_else(|| invalid(&format!("{name} : count overflows")))?;
        Ok(Operation {
            kind,
            input,
            output,
            bytes,
            element,
            reduction,
            peer: peer as usize,
            fault: None,
        })
    }

    /// Adds the operation to the thread's group.
    pub fn add(&self, comm: &Arc<Comm>, mut operation: Operation) -> Status {
        let since = comm.port.interruptions();
        let event = config::launch_event(self.config)?;
        let launch_event = (event != 0)
            .then(|| Event::get(event))
            .transpose()
            .map_err(from_cuda)?;
        if operation.bytes == 0 && self.kind.is_collective() {
            return Ok(());
        }
        let stream = Stream::get_in(&comm.context, self.stream).map_err(from_cuda)?;
        if stream.context.device != comm.context.device {
            return Err(warn(
                super::CUDA_ERROR,
                "Cuda failure 'invalid resource handle': the stream is on another device",
            ));
        }
        operation.fault = fault::at_call(comm, self.kind.name(), comm.rank(), operation.bytes)?;
        if self.may_use_unscaled_pat(comm)
            && let Some(reduction) = &mut operation.reduction
        {
            (reduction.factor, reduction.divide) = (None, false);
        }
        let scaled = operation
            .reduction
            .as_ref()
            .is_some_and(|reduction| reduction.factor.is_some());
        let alone = comm.size() == 1 && self.kind.is_collective();
        if alone && scaled && operation.element.is_fp8() {
            return Err(invalid("NCCL has no one-rank kernel that scales FP8"));
        }
        let task = Task {
            comm: comm.clone(),
            stream,
            operation,
            launch_event,
            since,
        };
        if alone {
            // NCCL does not wait for the end of the group here.
            return launch::queue(vec![task]);
        }
        group::add_task(task);
        Ok(())
    }

    fn may_use_unscaled_pat(&self, comm: &Comm) -> bool {
        self.kind == Kind::ReduceScatter
            && settings().version >= UNSCALED_PAT
            && comm.size() > 1
            && lock(&comm.state).apart
            && config::allows_pat(self.config)
    }

    fn issue(self, comm: usize) -> Status {
        issue(comm, self.kind, &|comm| {
            self.add(comm, self.operation(comm)?)
        })
    }
}

/// Checks that the communicator can take work, then lets `add` add some.
pub fn issue(comm: usize, kind: Kind, add: &dyn Fn(&Arc<Comm>) -> Status) -> Status {
    let name = kind.name();
    let comm = Comm::enter(comm, name);
    group::within(|| {
        let comm = comm.as_ref().map_err(|&code| code)?;
        if lock(&comm.port.state).revoked {
            return Err(warn(
                INVALID_USAGE,
                &format!("{name}: communicator was revoked"),
            ));
        }
        let state = lock(&comm.state);
        let unusable = state.suspended || state.finalized;
        drop(state);
        if unusable {
            return Err(warn(
                INVALID_USAGE,
                &format!("{name}: communicator is suspended or finalized"),
            ));
        }
        let status = comm.ready().and_then(|()| add(comm));
        if let Err(code) = status
            && !comm.config.blocking
        {
            comm.update(|state| state.error = state.error.or(Some(code)));
        }
        status
    })
}

/// Exports a collective and its `Config` form. The trailing names are fields of [`Call`].
macro_rules! collective {
    ($plain:ident, $configured:ident, $kind:ident $(, $extra:ident)*) => {
        #[unsafe(no_mangle)]
        extern "C" fn $plain(
            input: usize, output: usize, count: usize, datatype: i32, $($extra: i32,)* comm: usize, stream: usize,
        ) -> Status {
            Call { input, output, count, datatype, $($extra,)* ..Call::new(Kind::$kind, stream) }.issue(comm)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $configured(
            input: usize, output: usize, count: usize, datatype: i32, $($extra: i32,)* comm: usize, stream: usize,
            config: In<CollectiveConfig>,
        ) -> Status {
            since(COLLECTIVE_CONFIG, stringify!($configured))?;
            Call { input, output, count, datatype, $($extra,)* config, ..Call::new(Kind::$kind, stream) }.issue(comm)
        }
    };
}

collective!(ncclAllReduce, ncclAllReduceConfig, AllReduce, operator);
collective!(ncclAllGather, ncclAllGatherConfig, AllGather);
collective!(
    ncclReduceScatter,
    ncclReduceScatterConfig,
    ReduceScatter,
    operator
);
collective!(ncclBroadcast, ncclBroadcastConfig, Broadcast, peer);
collective!(ncclReduce, ncclReduceConfig, Reduce, operator, peer);
collective!(ncclAlltoAll, ncclAlltoAllConfig, AlltoAll);
collective!(ncclGather, ncclGatherConfig, Gather, peer);
collective!(ncclScatter, ncclScatterConfig, Scatter, peer);

#[unsafe(no_mangle)]
extern "C" fn ncclBcast(
    buffer: usize,
    count: usize,
    datatype: i32,
    root: i32,
    comm: usize,
    stream: usize,
) -> Status {
    ncclBroadcast(buffer, buffer, count, datatype, root, comm, stream)
}

#[unsafe(no_mangle)]
extern "C" fn ncclSend(
    input: usize,
    count: usize,
    datatype: i32,
    peer: i32,
    comm: usize,
    stream: usize,
) -> Status {
    Call {
        input,
        count,
        datatype,
        peer,
        ..Call::new(Kind::Send, stream)
    }
    .issue(comm)
}

#[unsafe(no_mangle)]
extern "C" fn ncclRecv(
    output: usize,
    count: usize,
    datatype: i32,
    peer: i32,
    comm: usize,
    stream: usize,
) -> Status {
    Call {
        output,
        count,
        datatype,
        peer,
        ..Call::new(Kind::Recv, stream)
    }
    .issue(comm)
}
