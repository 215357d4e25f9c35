//! Calls that all ranks make together. Each is one message from every rank to every rank, so a rank
//! that waits in vain knows exactly whom it waits for.

use std::fmt;
use std::time::{Duration, Instant};

use super::frame::{Frame, Lane};
use super::mailbox::State;
use super::{Job, JobError, check_size, deadline_after};
use crate::sync::lock;

/// How long a call outlives the fault of a rank that has already done its part. That rank may have
/// finished the call, and then the other parts are on their way.
const GRACE: Duration = Duration::from_secs(1);

/// Ends every message, so that ranks which disagree on the call find out.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    number: u64,
    /// A broadcast's root, or one of the two constants.
    call: u64,
}

const BARRIER: u64 = u64::MAX;
const ALL_GATHER: u64 = u64::MAX - 1;

impl Job {
    /// Waits until every rank has called it. All ranks must call it.
    ///
    /// This and the other collective calls fail when `timeout` passes, naming the ranks that have not
    /// called, and when any rank has died, failed or left, naming the first cause. A call that timed
    /// out still counts as made. Calls from several threads take turns.
    pub fn barrier(&self, timeout: Option<Duration>) -> Result<(), JobError> {
        self.exchange(BARRIER, &[], timeout).map(drop)
    }

    /// Returns every rank's `bytes`, in rank order. Their lengths may differ, up to
    /// [`MAX_MESSAGE`](super::MAX_MESSAGE). All ranks must call it; it fails as [`Job::barrier`] does.
    pub fn all_gather(
        &self,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<Vec<u8>>, JobError> {
        self.exchange(ALL_GATHER, bytes, timeout)
    }

    /// Returns `root`'s `bytes`; those of the other ranks are ignored. All ranks must call it, with
    /// the same `root`; it waits for all of them and fails as [`Job::barrier`] does.
    pub fn broadcast(
        &self,
        root: usize,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<u8>, JobError> {
        self.check_rank(root)?;
        let bytes = if root == self.rank() { bytes } else { &[] };
        let mut parts = self.exchange(root as u64, bytes, timeout)?;
        Ok(parts.swap_remove(root))
    }

    fn exchange(
        &self,
        call: u64,
        bytes: &[u8],
        timeout: Option<Duration>,
    ) -> Result<Vec<Vec<u8>>, JobError> {
        check_size(bytes)?;
        let began = Instant::now();
        let deadline = deadline_after(timeout);
        let mailbox = &self.0.mailbox;
        let mut calls = lock(&self.0.calls);
        mailbox.state().check_open()?;
        *calls += 1;
        let number = *calls;
        let stamp = Stamp { number, call };
        let message = [bytes, &number.to_le_bytes(), &call.to_le_bytes()].concat();
        self.0
            .send_to_all(&Frame::Post(Lane::Collective, &message))?;

        let mut parts = vec![Vec::new(); self.world_size()];
        let mut awaited: Vec<usize> = (0..self.world_size()).collect();
        let mut grace_ends = None;
        let mut state = mailbox.state();
        loop {
            for rank in std::mem::take(&mut awaited) {
                match stamp.part_from(rank, &mut state)? {
                    Some(part) => parts[rank] = part,
                    None => awaited.push(rank),
                }
            }
            if awaited.is_empty() {
                return Ok(parts);
            }
            let now = Instant::now();
            let fault = state.fault();
            if let Some(error) = awaited
                .iter()
                .find_map(|&r| state.expect_more_from(r).err())
            {
                return Err(fault.filter(|_| error != JobError::Closed).unwrap_or(error));
            }
            let late = deadline.is_some_and(|deadline| now >= deadline);
            if let Some(fault) = fault
                && (late || now >= *grace_ends.get_or_insert(now + GRACE))
            {
                return Err(fault);
            }
            if late {
                return Err(JobError::Timeout {
                    operation: stamp.operation(),
                    ranks: awaited,
                    waited: began.elapsed(),
                });
            }
            state = mailbox.wait(state, deadline.into_iter().chain(grace_ends).min());
        }
    }
}

impl Stamp {
    /// `rank`'s part in this call, skipping its parts in calls that this rank gave up on.
    fn part_from(self, rank: usize, state: &mut State) -> Result<Option<Vec<u8>>, JobError> {
        while let Some(mut part) = state.pop(rank, Lane::Collective) {
            match Stamp::split_from(&mut part) {
                Some(theirs) if theirs == self => return Ok(Some(part)),
                Some(theirs) if theirs.number >= self.number => {
                    return Err(JobError::OutOfStep {
                        rank,
                        ours: self.to_string(),
                        theirs: theirs.to_string(),
                    });
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn split_from(message: &mut Vec<u8>) -> Option<Stamp> {
        let (rest, call) = message.split_last_chunk()?;
        let (rest, number) = rest.split_last_chunk()?;
        let stamp = Stamp {
            number: u64::from_le_bytes(*number),
            call: u64::from_le_bytes(*call),
        };
        message.truncate(rest.len());
        Some(stamp)
    }

    fn operation(self) -> &'static str {
        match self.call {
            BARRIER => "barrier",
            ALL_GATHER => "all_gather",
            _ => "broadcast",
        }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} {}", self.number, self.operation())?;
        match self.call {
            BARRIER | ALL_GATHER => Ok(()),
            root => write!(f, " from rank {root}"),
        }
    }
}
