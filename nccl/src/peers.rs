//! A communicator's ranks as the job knows them: messages between them, and their published status.

use std::hash::{Hash, Hasher};
use std::time::{Duration, Instant};

use crate::job::{Job, JobError, PeerState};
use crate::watch::Status;
use crate::{Error, Result};

/// How often a wait for a message looks for a reason to give up.
const SLICE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Hash)]
pub(crate) enum Topic {
    /// Collective calls, in order.
    Collective,
    /// Sends, in order.
    Transfer,
    /// Creating and shrinking, which must work whatever a failure left on the other topics.
    Membership,
}

#[derive(Debug)]
pub(crate) struct Peers {
    pub(crate) job: Job,
    /// The job's rank for each of the communicator's. One process may hold several.
    homes: Vec<usize>,
    pub(crate) rank: usize,
    /// Random and shared, to keep this communicator's channels apart from others'.
    key: u64,
}

impl Peers {
    pub(crate) fn new(job: Job, homes: Vec<usize>, rank: usize, key: u64) -> Self {
        Self {
            job,
            homes,
            rank,
            key,
        }
    }

    /// The peers of a child made of `members`, which include this rank.
    pub(crate) fn child(&self, members: &[usize], key: u64) -> Self {
        let homes = members.iter().map(|&member| self.homes[member]).collect();
        let rank = members
            .iter()
            .take_while(|&&member| member != self.rank)
            .count();
        Self::new(self.job.clone(), homes, rank, key)
    }

    pub(crate) fn size(&self) -> usize {
        self.homes.len()
    }

    pub(crate) fn all(&self) -> Vec<usize> {
        (0..self.size()).collect()
    }

    pub(crate) fn state(&self, rank: usize) -> PeerState {
        self.job.peer(self.homes[rank])
    }

    pub(crate) fn host(&self, rank: usize) -> &str {
        &self.job.members()[self.homes[rank]].host
    }

    fn channel(&self, topic: Topic, from: usize, to: usize) -> u64 {
        digest((self.key, topic, from, to))
    }

    pub(crate) fn post(&self, to: usize, topic: Topic, bytes: &[u8]) -> Result<()> {
        Ok(self
            .job
            .post(self.homes[to], self.channel(topic, self.rank, to), bytes)?)
    }

    /// The next message from `from`. It waits until `give_up` has an error, even for a rank that
    /// has gone, so that the caller is the one to explain it.
    pub(crate) fn take(
        &self,
        from: usize,
        topic: Topic,
        give_up: impl Fn() -> Option<Error>,
    ) -> Result<Vec<u8>> {
        let channel = self.channel(topic, from, self.rank);
        loop {
            match self
                .job
                .take(self.homes[from], channel, Some(Instant::now() + SLICE))
            {
                Ok(bytes) => return Ok(bytes),
                Err(JobError::Closed) => return Err(JobError::Closed.into()),
                Err(error) if error.is_timeout() => {}
                Err(_) => std::thread::sleep(SLICE),
            }
            if let Some(error) = give_up() {
                return Err(error);
            }
        }
    }

    /// Gives `bytes` to each rank of `among`, and returns theirs. `give_up` is told who is awaited.
    pub(crate) fn exchange(
        &self,
        among: &[usize],
        topic: Topic,
        bytes: &[u8],
        give_up: impl Fn(usize) -> Option<Error>,
    ) -> Result<Vec<Vec<u8>>> {
        among
            .iter()
            .try_for_each(|&to| self.post(to, topic, bytes))?;
        among
            .iter()
            .map(|&from| self.take(from, topic, || give_up(from)))
            .collect()
    }

    pub(crate) fn publish(&self, status: &Status) {
        // A peer that takes nothing more is about to be reported anyway.
        let bytes = serde_json::to_vec(status).unwrap_or_default();
        let _ = self.job.publish(digest((self.key, self.rank)), &bytes);
    }

    /// What `rank` last published; at first, nothing.
    pub(crate) fn status(&self, rank: usize) -> Status {
        let bytes = self.job.latest(self.homes[rank], digest((self.key, rank)));
        bytes
            .and_then(|bytes| serde_json::from_slice(&bytes).ok())
            .unwrap_or_default()
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let here = self.homes[self.rank];
        let alone = self.homes.iter().filter(|&&home| home == here).count() == 1;
        for from in 0..self.size() {
            for topic in [Topic::Collective, Topic::Transfer, Topic::Membership] {
                self.job.forget(self.channel(topic, from, self.rank));
            }
            if alone {
                self.job.forget(digest((self.key, from)));
            }
        }
    }
}

/// A hash that every rank computes alike, whichever compiler built it: 64-bit FNV-1a.
pub(crate) fn digest(value: impl Hash) -> u64 {
    struct Fnv(u64);

    impl Hasher for Fnv {
        fn write(&mut self, bytes: &[u8]) {
            for &byte in bytes {
                self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            }
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number that no other call, in any process, is likely to return.
pub(crate) fn nonce() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id())
}

/// Whole numbers as a message.
pub(crate) fn encode(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The first `N` numbers of a message, padded with zeros.
pub(crate) fn decode<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let (words, _) = bytes.as_chunks();
    std::array::from_fn(|index| words.get(index).map_or(0, |word| u64::from_le_bytes(*word)))
}
