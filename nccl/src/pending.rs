//! Operations on a side stream, and the handle that owns their memory meanwhile.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaStream};

use crate::comm::Shared;
use crate::cuda::{self, Backoff};
use crate::launch::{Lane, Mode, launch};
use crate::sync::lock;
use crate::{Communicator, Error, Op, Result};

impl Communicator {
    /// Runs an operation on the communicator's side stream, behind what `stream` has queued so far
    /// but beside whatever it queues next. Collective or paired as the operation is.
    ///
    /// The handle owns `data` until the operation is over, so forgetting it only leaks. `op` can
    /// therefore use no other memory:
    ///
    /// ```compile_fail,E0597
    /// # use nccl::{Buffer, Communicator, Op, cudarc::driver::CudaStream};
    /// # fn f(comm: &Communicator, stream: &CudaStream, input: Buffer<f32>, output: Buffer<f32>) {
    /// let pending = comm.spawn(stream, output, |output| Op::all_gather(&input, output));
    /// # }
    /// ```
    /// ```no_run
    /// # use nccl::{Buffer, Communicator, Op, cudarc::driver::CudaStream};
    /// # fn f(comm: &Communicator, stream: &CudaStream, input: Buffer<f32>, output: Buffer<f32>) {
    /// let pending = comm.spawn(stream, (input, output), |(input, output)| Op::all_gather(&*input, output));
    /// # }
    /// ```
    /// Nor can `data` be a borrow:
    /// ```compile_fail,E0597
    /// # use nccl::{Buffer, Communicator, Op, cudarc::driver::CudaStream};
    /// # fn f(comm: &Communicator, stream: &CudaStream, mut data: Buffer<f32>) {
    /// std::mem::forget(comm.spawn(stream, &mut data, |data| Op::recv(&mut **data, 0)));
    /// # }
    /// ```
    /// ```no_run
    /// # use nccl::{Buffer, Communicator, Op, cudarc::driver::CudaStream};
    /// # fn f(comm: &Communicator, stream: &CudaStream, mut data: Buffer<f32>) {
    /// std::mem::forget(comm.spawn(stream, Box::new(data), |data| Op::recv(&mut **data, 0)));
    /// # }
    /// ```
    ///
    /// # Errors
    /// As [`run`](Self::run), and if `stream` is being captured. `data` is dropped then.
    pub fn spawn<D: 'static>(
        &self,
        stream: &CudaStream,
        mut data: D,
        op: impl for<'a> FnOnce(&'a mut D) -> Op<'a>,
    ) -> Result<Pending<D>> {
        let shared = self.shared();
        shared.on_device("spawn", "the stream", stream.context())?;
        cuda::bind(&shared.context)?;
        if cuda::is_capturing(stream)? {
            return Err(shared.invalid("spawn", "the stream is being captured; use `run`"));
        }
        let side = shared.side.stream(shared)?;
        let done = Arc::new(side.context().new_event(None)?);

        let mut op = op(&mut data);
        let calls = op.calls()?;
        let mut homes: Vec<_> = calls
            .iter()
            .flat_map(|call| call.regions())
            .map(|region| region.home().clone())
            .collect();
        homes.dedup();
        side.join(stream)?;
        let launched = launch(&mut [Lane::new(self, &side, calls)], Mode::Owned);
        drop(op);
        // SAFETY: the event and the stream are alive, and share the context that is current.
        let recorded =
            unsafe { cudarc::driver::result::event::record(done.cu_event(), side.cu_stream()) };
        if let Err(cause) = recorded {
            std::mem::forget(data);
            return Err(shared.fail_unless_refused(Error::cuda("spawn", cause)));
        }
        let pending = Pending {
            data: Some(data),
            homes,
            done,
            comm: self.clone(),
            waker: None,
        };
        launched.map(|()| pending)
    }
}

/// An operation on a side stream, from [`Communicator::spawn`]. All its methods are local.
///
/// A stream can [`join`](Self::join) it, a thread can [`wait`](Self::wait) for it, and any async
/// runtime can `.await` it. Each gives the data back. Dropping it drops the data, which is freed
/// only when the operation is over.
#[derive(Debug)]
#[must_use = "dropping the handle drops the operation's result"]
pub struct Pending<D> {
    data: Option<D>,
    /// The streams that the data's memory belongs to.
    homes: Vec<Arc<CudaStream>>,
    done: Arc<CudaEvent>,
    comm: Communicator,
    waker: Option<Arc<Mutex<Waker>>>,
}

impl<D> Pending<D> {
    /// Makes `stream` wait for the operation, without blocking this thread. The operation may still
    /// fail afterwards, which [`Communicator::synchronize`] reports.
    ///
    /// # Errors
    /// If the communicator has failed.
    pub fn join(mut self, stream: &CudaStream) -> Result<D> {
        stream.wait(&self.done)?;
        self.comm.shared().unfailed()?;
        self.take()
    }

    /// Blocks until the operation is over.
    ///
    /// # Errors
    /// If the communicator has failed, or fails meanwhile.
    pub fn wait(mut self) -> Result<D> {
        let backoff = Backoff::new();
        while !self.is_finished()? {
            backoff.pause();
        }
        self.take()
    }

    /// Whether the operation is over. It never blocks on a peer.
    ///
    /// # Errors
    /// If the communicator has failed.
    pub fn is_finished(&self) -> Result<bool> {
        self.comm.after(self.done.try_is_complete())
    }

    /// Gives up the data, once its streams wait for the operation. If they cannot, it is leaked.
    fn take(&mut self) -> Result<D> {
        let data = self
            .data
            .take()
            .ok_or_else(|| Error::invalid("await", "the handle has already finished"))?;
        let wait = |home: &Arc<CudaStream>| cuda::wait(home, self.done.cu_event());
        if let Err(cause) = self.homes.iter().try_for_each(wait) {
            std::mem::forget(data);
            return Err(Error::cuda("ordering a finished operation", cause));
        }
        Ok(data)
    }
}

impl<D> Drop for Pending<D> {
    fn drop(&mut self) {
        if self.data.is_some() {
            let _ = self.take();
        }
    }
}

impl<D> Unpin for Pending<D> {}

impl<D> Future for Pending<D> {
    type Output = Result<D>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        // The waker is replaced first, so that an end between the two steps still wakes this one.
        if let Some(waker) = &this.waker {
            lock(waker).clone_from(context.waker());
        }
        if this.is_finished()? {
            return Poll::Ready(this.take());
        }
        if this.waker.is_none() {
            let waker = this
                .waker
                .insert(Arc::new(Mutex::new(context.waker().clone())));
            Side::wake_later(this.comm.shared_arc(), this.done.clone(), waker.clone())?;
        }
        Poll::Pending
    }
}

/// A communicator's side stream, and the tasks that await it.
#[derive(Debug, Default)]
pub(crate) struct Side {
    stream: Mutex<Option<Arc<CudaStream>>>,
    /// While there are any, a thread polls them.
    sleepers: Mutex<VecDeque<Sleeper>>,
}

type Sleeper = (Arc<CudaEvent>, Arc<Mutex<Waker>>);

impl Side {
    /// Made at first use, because a second stream switches cudarc's event tracking on.
    fn stream(&self, shared: &Shared) -> Result<Arc<CudaStream>> {
        match &mut *lock(&self.stream) {
            Some(stream) => Ok(stream.clone()),
            empty => Ok(empty.insert(shared.context.new_stream()?).clone()),
        }
    }

    fn wake_later(
        shared: &Arc<Shared>,
        done: Arc<CudaEvent>,
        waker: Arc<Mutex<Waker>>,
    ) -> Result<()> {
        let mut sleepers = lock(&shared.side.sleepers);
        if sleepers.is_empty() {
            let owner = shared.clone();
            cuda::spawn("nccl-waker", &shared.context, move || {
                while owner.side.wake_finished(&owner) {}
            })?;
        }
        sleepers.push_back((done, waker));
        Ok(())
    }

    /// Returns whether any task still sleeps.
    fn wake_finished(&self, shared: &Shared) -> bool {
        std::thread::sleep(Duration::from_micros(50));
        let mut sleepers = lock(&self.sleepers);
        let failed = shared.failure.get().is_some();
        let (over, rest): (VecDeque<_>, _) = sleepers
            .drain(..)
            .partition(|(done, _)| failed || done.try_is_complete() != Ok(false));
        *sleepers = rest;
        let more = !sleepers.is_empty();
        drop(sleepers);
        for (_, waker) in over {
            let waker = lock(&waker).clone();
            waker.wake();
        }
        more
    }
}
