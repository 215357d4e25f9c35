//! Where the GPU is: behind other work, inside one of our launches, or done.
//!
//! The stream writes a word of pinned host memory just before and just after each launch. Reading
//! those words takes no driver call, so it works while the program is blocked in the driver or is
//! capturing, and the writes are replayed with a graph. Time spent in a kernel ahead of the launch,
//! or after it, never counts as time inside it.

use std::collections::VecDeque;
use std::fmt;
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use cudarc::driver::sys::{self, CU_MEMHOSTALLOC_DEVICEMAP, CU_MEMHOSTALLOC_PORTABLE, CUresult};
use cudarc::driver::{CudaStream, DriverError};

use crate::op::Signature;
use crate::sync::lock;

/// The most launches that may be unfinished. A further one waits, as it would in the driver.
const SLOTS: usize = 4096;
const QUEUED: u32 = 0;
const RUNNING: u32 = 1;
const DONE: u32 = 2;

/// After the slots come as many words for captured launches, which are zero except during a replay
/// of theirs. The watchdog changes `RUNNING` to `SEEN`, so that the next replay shows as progress.
const SEEN: u32 = 3;

/// One or more operations launched together, known by the first collective among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    /// How many more operations there are.
    pub(crate) more: usize,
    /// It is a whole graph, whose own launches have marks of their own.
    pub(crate) replay: bool,
}

impl Launch {
    /// How many collectives every rank must have entered for this to finish.
    pub(crate) fn needs(self) -> u64 {
        if self.signature.operation().is_collective() {
            self.number
        } else {
            0
        }
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.signature.operation().is_collective() {
            true => write!(f, "#{} {}", self.number, self.signature)?,
            false => write!(f, "{} after #{}", self.signature, self.number)?,
        }
        match self.more {
            0 => Ok(()),
            more => write!(f, " (with {more} more)"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activity {
    Idle,
    /// The launch is behind other work on its stream.
    Queued(Launch),
    /// The launch needs its peers. The number changes whenever there has been progress.
    Waiting(Launch, u64),
}

impl Activity {
    pub(crate) fn launch(self) -> Option<Launch> {
        match self {
            Self::Idle => None,
            Self::Queued(launch) | Self::Waiting(launch, _) => Some(launch),
        }
    }
}

/// A launch that has begun, to be ended on the same stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark(usize);

#[derive(Debug)]
pub(crate) struct Progress {
    words: *mut AtomicU32,
    /// The address of `words` on the GPU.
    address: u64,
    state: Mutex<State>,
}

// SAFETY: `words` points at atomics that only `free` frees.
unsafe impl Send for Progress {}
// SAFETY: as above.
unsafe impl Sync for Progress {}

#[derive(Debug, Default)]
struct State {
    /// Unfinished launches, oldest first, each with the id of its group. The first has slot `retired`.
    launches: VecDeque<(Launch, u64)>,
    retired: u64,
    captured: Vec<Launch>,
    captures: usize,
    /// A call that is waiting on the host.
    host: Option<Launch>,
    /// Counts replays seen and host waits begun.
    steps: u64,
    freed: bool,
}

impl Progress {
    /// The communicator's context must be current.
    pub(crate) fn new() -> Result<Self, DriverError> {
        let (mut words, mut address, len) = (null_mut(), 0, 2 * SLOTS);
        // SAFETY: `words` is writable.
        unsafe {
            sys::cuMemHostAlloc(
                &mut words,
                4 * len,
                CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE,
            )
        }
        .result()?;
        // SAFETY: that many words were just allocated.
        unsafe { words.cast::<u32>().write_bytes(0, len) };
        // SAFETY: the memory is mapped, and `address` is writable.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, words, 0) }.result()?;
        let state = State {
            launches: VecDeque::with_capacity(SLOTS),
            ..State::default()
        };
        Ok(Self {
            words: words.cast(),
            address,
            state: Mutex::new(state),
        })
    }

    /// Borrowing `state` proves that `free` is not running.
    fn word<'a>(&self, state: &'a State, index: usize) -> &'a AtomicU32 {
        static GONE: AtomicU32 = AtomicU32::new(0);
        if state.freed {
            &GONE
        } else {
            // SAFETY: callers pass one of the words, and the memory has not been freed.
            unsafe { &*self.words.add(index) }
        }
    }

    /// The word of the unfinished launch at `place`.
    fn phase(&self, state: &State, place: usize) -> u32 {
        self.word(state, (state.retired as usize + place) % SLOTS)
            .load(Acquire)
    }

    fn retire(&self, state: &mut State) {
        while !state.launches.is_empty() && self.phase(state, 0) == DONE {
            state.launches.pop_front();
            state.retired += 1;
        }
    }

    fn write(&self, stream: &CudaStream, index: usize, value: u32) -> Result<(), DriverError> {
        let (stream, address) = (stream.cu_stream(), self.address + 4 * index as u64);
        // SAFETY: the word is ours, and is not freed before the stream has passed it.
        match unsafe { sys::cuStreamWriteValue32_v2(stream, address, value, 0) } {
            CUresult::CUDA_SUCCESS => CUresult::CUDA_SUCCESS,
            // SAFETY: as above. Not every GPU has stream writes, but all can fill.
            _ => unsafe { sys::cuMemsetD32Async(address, value, 1, stream) },
        }
        .result()
    }

    /// Marks the start of `launch` on `stream`, whose context is current. `None` if there is no room
    /// yet. Launches with the same nonzero `group` start together.
    pub(crate) fn begin(
        &self,
        stream: &CudaStream,
        launch: Launch,
        group: u64,
        capturing: bool,
    ) -> Result<Option<Mark>, DriverError> {
        let mut state = lock(&self.state);
        let index = if capturing {
            let place = state.captures % SLOTS;
            state.captures += 1;
            match state.captured.get_mut(place) {
                Some(old) => *old = launch,
                None => state.captured.push(launch),
            }
            SLOTS + place
        } else {
            if state.launches.len() == SLOTS {
                self.retire(&mut state);
            }
            if state.launches.len() == SLOTS {
                return Ok(None);
            }
            let index = (state.retired as usize + state.launches.len()) % SLOTS;
            self.word(&state, index).store(QUEUED, Relaxed);
            state.launches.push_back((launch, group));
            index
        };
        drop(state);
        if !launch.replay {
            self.write(stream, index, RUNNING)?;
        }
        Ok(Some(Mark(index)))
    }

    pub(crate) fn end(&self, stream: &CudaStream, Mark(index): Mark) -> Result<(), DriverError> {
        self.write(stream, index, if index >= SLOTS { 0 } else { DONE })
    }

    /// Runs `wait`, which blocks on the host for other ranks, where the watchdog can see it.
    pub(crate) fn on_host<R>(&self, launch: Launch, wait: impl FnOnce() -> R) -> R {
        let mut state = lock(&self.state);
        state.host = Some(launch);
        state.steps += 1;
        drop(state);
        let result = wait();
        lock(&self.state).host = None;
        result
    }

    pub(crate) fn has_captured(&self) -> bool {
        lock(&self.state).captures > 0
    }

    /// How many launches have begun. They have all finished when [`finished`](Self::finished) says so.
    pub(crate) fn begun(&self) -> u64 {
        let state = lock(&self.state);
        state.retired + state.launches.len() as u64
    }

    pub(crate) fn finished(&self, begun: u64) -> bool {
        let mut state = lock(&self.state);
        self.retire(&mut state);
        state.retired >= begun
    }

    /// NCCL runs a communicator's launches in order, so only the oldest can be the one that waits.
    pub(crate) fn activity(&self) -> Activity {
        let mut state = lock(&self.state);
        self.retire(&mut state);
        let oldest = state.launches.front().copied();
        let mut replaying = None;
        for place in 0..state.captured.len() {
            let word = self.word(&state, SLOTS + place);
            if word.load(Acquire) != 0 {
                let fresh = word
                    .compare_exchange(RUNNING, SEEN, Relaxed, Relaxed)
                    .is_ok();
                state.steps += u64::from(fresh);
                replaying.get_or_insert(state.captured[place]);
            }
        }
        if let Some(captured) = replaying {
            let graph = oldest.filter(|(launch, _)| launch.replay);
            let number = graph.map_or(captured.number, |(launch, _)| launch.number);
            return Activity::Waiting(Launch { number, ..captured }, !state.steps);
        }
        let Some((launch, group)) = oldest else {
            return state.host.map_or(Activity::Idle, |launch| {
                Activity::Waiting(launch, !state.steps)
            });
        };
        let together = state
            .launches
            .iter()
            .take_while(|(_, other)| group != 0 && *other == group)
            .count();
        match (0..together.max(1)).any(|place| self.phase(&state, place) == QUEUED) {
            true => Activity::Queued(launch),
            false => Activity::Waiting(launch, state.retired),
        }
    }

    /// Frees the words, unless a stream has yet to write one. Returns whether it did.
    ///
    /// # Safety
    /// No launch begins from now on, and no graph that captured one is left.
    pub(crate) unsafe fn free(&self) -> bool {
        if !self.finished(self.begun()) {
            return false;
        }
        if !std::mem::replace(&mut lock(&self.state).freed, true) {
            // SAFETY: nothing on the GPU or the host uses the words any more.
            unsafe { sys::cuMemFreeHost(self.words.cast()) };
        }
        true
    }
}
