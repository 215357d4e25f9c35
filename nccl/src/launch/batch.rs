//! Runs of operations that share one pair of marks.

use std::sync::Mutex;

use cudarc::driver::CudaStream;

use crate::cuda;
use crate::sync::lock;
use crate::watch::{Launch, Mark};
use crate::{Communicator, Error, Result};

/// The open batches of one communicator. They change only under its lock.
#[derive(Debug, Default)]
pub(crate) struct Batches(Mutex<Vec<Batch>>);

#[derive(Debug)]
struct Batch {
    /// The stream's handle, and whether it is being captured.
    key: (usize, bool),
    /// Made by the first operation.
    mark: Option<Mark>,
}

impl Batches {
    pub(crate) fn any_open(&self) -> bool {
        !lock(&self.0).is_empty()
    }

    /// The mark that the launch must end itself, unless it is part of a batch.
    pub(super) fn begin(
        &self,
        stream: &CudaStream,
        capturing: bool,
        launch: Launch,
        begin: impl FnOnce() -> Result<Mark>,
    ) -> Result<Option<Mark>> {
        let (mut batches, key) = (lock(&self.0), (stream.cu_stream().addr(), capturing));
        match batches.iter_mut().find(|batch| batch.key == key) {
            Some(batch) if !launch.replay => {
                if batch.mark.is_none() {
                    batch.mark = Some(begin()?);
                }
                Ok(None)
            }
            _ => begin().map(Some),
        }
    }
}

impl Communicator {
    /// Runs `calls`, and watches all that it queues on `stream` as one operation. Local.
    ///
    /// With more than one rank, each operation normally has two small stream writes around it, which
    /// tell the watchdog exactly when it runs. A batch has one pair in all, so a long run of tiny
    /// operations costs only what the C calls do. In return the deadline covers the whole batch,
    /// from its first operation on, with any kernels and host time in between.
    ///
    /// # Errors
    /// Those of `calls`, and a stream on another GPU.
    pub fn batch<R, E: From<Error>>(
        &self,
        stream: &CudaStream,
        calls: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let _open = Open::new(self, stream)?;
        calls()
    }
}

/// Ends a batch, on a panic too.
struct Open<'a> {
    comm: &'a Communicator,
    stream: &'a CudaStream,
    key: (usize, bool),
}

impl<'a> Open<'a> {
    /// `None` inside another batch on the same stream.
    fn new(comm: &'a Communicator, stream: &'a CudaStream) -> Result<Option<Self>> {
        let shared = comm.shared();
        shared.on_device("batch", "the stream", stream.context())?;
        cuda::bind(&shared.context)?;
        let key = (stream.cu_stream().addr(), cuda::is_capturing(stream)?);
        let (_calls, mut batches) = (shared.enter()?, lock(&shared.batches.0));
        if batches.iter().any(|batch| batch.key == key) {
            return Ok(None);
        }
        batches.push(Batch { key, mark: None });
        Ok(Some(Self { comm, stream, key }))
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        let shared = self.comm.shared();
        let (_calls, mut batches) = (shared.enter(), lock(&shared.batches.0));
        let mark = batches
            .extract_if(.., |batch| batch.key == self.key)
            .find_map(|batch| batch.mark);
        let end = |mark| {
            cuda::bind(&shared.context).and_then(|()| shared.progress.end(self.stream, mark))
        };
        if let Some(Err(cause)) = mark.map(end) {
            shared.fail(Error::cuda("ending a batch", cause));
        }
    }
}
