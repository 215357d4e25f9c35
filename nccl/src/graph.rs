//! CUDA graphs that keep their memory and communicators alive.

use std::cell::RefCell;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUgraph, CUgraphExec, CUstreamCaptureMode};

use crate::launch::{Lane, Mode, launch};
use crate::memory::Allocation;
use crate::op::Call;
use crate::peers::digest;
use crate::registration::Registered;
use crate::{Communicator, DataType, Error, Operation, Result, cuda};

/// Work captured from a stream, to be replayed with one launch.
///
/// The graph shares ownership of every [`Buffer`](crate::Buffer), communicator and registration
/// that the capture used, so dropping or forgetting any of them, in any order, is harmless. Keep the
/// buffers to write inputs and read results between replays.
///
/// That covers what the capturing thread does with buffers. cudarc's own calls on a `CudaSlice`, and
/// graphs made with its `begin_capture`, keep nothing alive, here as anywhere.
///
/// ```no_run
/// # use nccl::{Buffer, Communicator, Graph, ReduceOp};
/// # let comm = Communicator::from_env()?;
/// let stream = comm.context().new_stream()?;
/// let mut data = Buffer::<f32>::zeros(&stream, 1024)?;
/// let mut graph = Graph::capture(&stream, || comm.all_reduce_in_place(&stream, &mut data, ReduceOp::Sum))?;
/// for step in 0..10 {
///     stream.memcpy_htod(&[step as f32; 1024], &mut data)?;
///     graph.launch()?;
/// }
/// comm.synchronize(&stream)?;
/// # Ok::<(), nccl::Error>(())
/// ```
#[derive(Debug)]
pub struct Graph {
    graph: CUgraph,
    executable: CUgraphExec,
    /// Dropped after the graph: NCCL cannot free a communicator before its graphs.
    contents: Contents,
}

// SAFETY: CUDA lets any thread use a graph, one at a time, and every use takes `&mut self`.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

#[derive(Debug)]
struct Contents {
    stream: Arc<CudaStream>,
    uses: Vec<Use>,
    memory: Vec<Arc<Allocation>>,
}

/// What a graph does on one communicator.
#[derive(Debug)]
struct Use {
    registrations: Vec<Arc<Registered>>,
    comm: Communicator,
    _counted: Arc<()>,
    /// A digest of its collectives and their numbers, which tells this graph from any other.
    collectives: Option<u64>,
    /// Its sends and receives, each with a type, a count and a peer.
    transfers: Vec<(Operation, DataType, usize, usize)>,
}

thread_local! {
    static CAPTURE: RefCell<Option<Contents>> = const { RefCell::new(None) };
}

impl Graph {
    /// Records what `work` queues on `stream`, kernels included, without running it. Collective if
    /// `work` is, and all ranks must capture the same operations.
    ///
    /// NCCL registers captured memory, so peers write it with their own counts. Calls are therefore
    /// [compared](crate::Builder::compare_calls) at capture and at each replay, unless the
    /// communicator [trusts](crate::Builder::trust_calls) them.
    ///
    /// # Errors
    /// Those of `work`, where an operation on a `CudaSlice` is refused because the graph could not
    /// keep it alive. CUDA cannot capture the default stream.
    pub fn capture<E: From<Error>>(
        stream: &Arc<CudaStream>,
        work: impl FnOnce() -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut capture = Capture::begin(stream)?;
        work()?;
        let mut graph = capture.end()?;
        // SAFETY: the graph is valid, and `executable` is writable.
        let status =
            unsafe { sys::cuGraphInstantiateWithFlags(&mut graph.executable, graph.graph, 0) };
        status
            .result()
            .map_err(|cause| Error::cuda("instantiating a graph", cause))?;
        Ok(graph)
    }

    /// Queues one replay on the stream that was captured. Collective if the captured work is. Each
    /// operation inside has its own deadline.
    ///
    /// # Errors
    /// As [`Communicator::run`].
    pub fn launch(&mut self) -> Result<()> {
        let Contents {
            stream,
            uses,
            memory,
        } = &self.contents;
        cuda::bind(stream.context())?;

        let mut homes: Vec<_> = memory
            .iter()
            .map(|memory| &memory.home)
            .filter(|&home| home != stream)
            .collect();
        homes.sort_by_key(|home| home.cu_stream());
        homes.dedup();
        for stream in homes.iter().chain([&stream]) {
            if cuda::is_capturing(stream)? {
                return Err(Error::invalid(
                    "replay",
                    "its stream, or its memory's, is being captured",
                ));
            }
        }
        homes.iter().try_for_each(|home| cuda::join(stream, home))?;

        let mut calls: Vec<_> = uses.iter().map(Use::calls).collect();
        let mut lanes: Vec<_> = uses
            .iter()
            .zip(&mut calls)
            .map(|(used, calls)| Lane::new(&used.comm, stream, calls))
            .collect();
        let replay = || {
            cuda::bind(stream.context())?;
            // SAFETY: the graph is valid, and the memory that our operations use is in `contents`.
            unsafe { sys::cuGraphLaunch(self.executable, stream.cu_stream()) }.result()
        };
        let launched = launch(&mut lanes, Mode::Replay(&replay));
        drop(lanes);
        homes.iter().try_for_each(|home| cuda::join(home, stream))?;
        launched
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = cuda::bind(self.contents.stream.context());
        if !self.executable.is_null() {
            // SAFETY: it is ours, and CUDA lets replays in flight finish first.
            unsafe { sys::cuGraphExecDestroy(self.executable) };
        }
        if !self.graph.is_null() {
            // SAFETY: it is ours.
            unsafe { sys::cuGraphDestroy(self.graph) };
        }
    }
}

impl Use {
    /// Calls that stand for a replay in the recorder and in comparisons.
    fn calls(&self) -> Vec<Call<'static>> {
        let whole = self
            .collectives
            .map(|digest| Call::plain(Operation::Replay, digest as usize));
        let transfer = |&(operation, data_type, count, peer)| Call {
            data_type,
            peer,
            ..Call::plain(operation, count)
        };
        whole
            .into_iter()
            .chain(self.transfers.iter().map(transfer))
            .collect()
    }
}

/// Ends the capture on every way out, a panic included.
struct Capture;

impl Capture {
    fn begin(stream: &Arc<CudaStream>) -> Result<Self> {
        if CAPTURE.with_borrow(Option::is_some) {
            return Err(Error::invalid(
                "capture",
                "this thread is already capturing a graph",
            ));
        }
        if cuda::is_default(stream) {
            return Err(Error::invalid(
                "capture",
                "a default stream cannot be captured; use `new_stream`",
            ));
        }
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        stream
            .begin_capture(mode)
            .map_err(|cause| Error::cuda("beginning a capture", cause))?;
        CAPTURE.set(Some(Contents {
            stream: stream.clone(),
            uses: Vec::new(),
            memory: Vec::new(),
        }));
        Ok(Self)
    }

    fn end(&mut self) -> Result<Graph> {
        let contents = CAPTURE
            .take()
            .ok_or_else(|| Error::invalid("capture", "it has already ended"))?;
        let mut graph = Graph {
            graph: null_mut(),
            executable: null_mut(),
            contents,
        };
        let stream = &graph.contents.stream;
        let bound = cuda::bind(stream.context());
        // SAFETY: the stream is alive, and `graph` is writable.
        let ended =
            unsafe { sys::cuStreamEndCapture(stream.cu_stream(), &mut graph.graph) }.result();
        if ended
            == Err(cudarc::driver::DriverError(
                sys::CUresult::CUDA_ERROR_ILLEGAL_STATE,
            ))
        {
            // The closure ended the capture itself, and holds a graph that may use all of this.
            std::mem::forget(graph);
            return Err(Error::invalid(
                "capture",
                "the closure ended the capture; what it used is leaked",
            ));
        }
        bound
            .and(ended)
            .map_err(|cause| Error::cuda("ending a capture", cause))?;
        Ok(graph)
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// Makes the graph that this thread is capturing, if any, share `allocation`.
pub(crate) fn keep_memory(allocation: &Arc<Allocation>) {
    let _ = CAPTURE.try_with(|capture| {
        if let Some(Contents { memory, .. }) = &mut *capture.borrow_mut()
            && !memory.iter().any(|kept| Arc::ptr_eq(kept, allocation))
        {
            memory.push(allocation.clone());
        }
    });
}

/// Decides whether `calls` may go on `stream`, which is being captured.
#[cold]
pub(crate) fn admit(comm: &Communicator, stream: &CudaStream, calls: &[Call<'_>]) -> Result<()> {
    let shared = comm.shared();
    let ours = CAPTURE.with_borrow(|capture| {
        capture
            .as_ref()
            .is_some_and(|capture| *capture.stream == *stream)
    });
    let reason = if ours
        && calls
            .iter()
            .flat_map(Call::regions)
            .any(|region| region.address().is_none())
    {
        "a graph cannot keep a CudaSlice alive; use a nccl::Buffer"
    } else if shared.policy.trusted {
        return Ok(());
    } else if calls
        .iter()
        .flat_map(Call::regions)
        .any(|region| region.is_foreign())
    {
        "a graph cannot keep a raw view's memory alive; use a nccl::Buffer, or Builder::trust_calls"
    } else if !ours {
        "the stream is being captured, but not by Graph::capture; use that, or Builder::trust_calls"
    } else if shared.size > 1 && shared.peers.is_none() {
        "captured calls must be compared, which needs a job; build with one, or use Builder::trust_calls"
    } else {
        return Ok(());
    };
    Err(shared.invalid("capture", reason))
}

/// Adds `calls`, which have been recorded and are about to be captured, to this thread's graph.
pub(crate) fn note(comm: &Communicator, stream: &CudaStream, calls: &[Call<'_>]) {
    calls
        .iter()
        .flat_map(Call::regions)
        .for_each(|region| region.keep_in_graph());
    CAPTURE.with_borrow_mut(|capture| {
        let Some(Contents { uses, .. }) = capture
            .as_mut()
            .filter(|ours| ours.stream.context() == stream.context())
        else {
            return;
        };
        let place = uses
            .iter()
            .position(|used| std::ptr::eq(used.comm.shared(), comm.shared()));
        let place = place.unwrap_or_else(|| {
            uses.push(Use {
                registrations: Vec::new(),
                comm: comm.clone(),
                _counted: comm.shared().graphs.clone(),
                collectives: None,
                transfers: Vec::new(),
            });
            uses.len() - 1
        });
        let used = &mut uses[place];
        comm.shared().registry.share(&mut used.registrations);
        for call in calls {
            if call.operation.is_collective() {
                let entered = comm.shared().recorder.entered();
                used.collectives = Some(digest((
                    used.collectives.unwrap_or(0),
                    call.signature().0,
                    entered,
                )));
            } else if matches!(call.operation, Operation::Send | Operation::Recv) {
                used.transfers
                    .push((call.operation, call.data_type, call.count, call.peer));
            }
        }
    });
}
