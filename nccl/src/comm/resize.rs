//! Communicators made from another: split, shrink and grow.

use std::ffi::c_int;
use std::ptr::null;
use std::time::{Duration, Instant};

use nccl_sys::{NCCL_SHRINK_DEFAULT, NCCL_SPLIT_NOCOLOR, Version};

use super::create::{self, Creation, trouble};
use super::shared::{Parts, Phase};
use super::{Communicator, UniqueId};
use crate::job::PeerState;
use crate::job::name_ranks;
use crate::library::newer;
use crate::op::Signature;
use crate::peers::{Peers, Topic, decode, digest, encode, nonce};
use crate::{Error, Operation, Result};

pub(super) const GROW: Version = Version::new(2, 29, 2);

impl Communicator {
    /// Makes one communicator for each `color`, with ranks ordered by `key` and then as here. A rank
    /// with no colour gets none. Children inherit the options and the deadline. Collective.
    ///
    /// # Errors
    /// If this communicator has failed. If the split fails, so does this communicator.
    #[doc(alias = "ncclCommSplit")]
    pub fn split(&self, color: Option<u16>, key: i32) -> Result<Option<Self>> {
        let shared = self.shared();
        let own = encode(&[
            color.map_or(u64::MAX, u64::from),
            i64::from(key) as u64,
            nonce(),
        ]);
        let heard = shared.together(Signature::plain(Operation::Split, 0), |_| {
            shared.exchange(&own)
        })?;
        let peers = shared
            .peers
            .as_ref()
            .zip(heard)
            .zip(color)
            .map(|((peers, heard), color)| {
                let heard: Vec<[u64; 3]> = heard.iter().map(|message| decode(message)).collect();
                let mut members: Vec<_> = (0..heard.len())
                    .filter(|&rank| heard[rank][0] == u64::from(color))
                    .collect();
                members.sort_by_key(|&rank| heard[rank][1] as i64);
                peers.child(&members, heard[members[0]][2])
            });

        let mut parts = self.child(shared.rank, shared.size, peers);
        let creation = Creation::new("split", &parts, Some(self.shared_arc()))?;
        let (parent, color) = (
            self.shared_arc().clone(),
            color.map_or(NCCL_SPLIT_NOCOLOR, c_int::from),
        );
        let handle = creation.run(
            &|_| shared.unfailed().err(),
            move |functions, handle, config| {
                // SAFETY: the parent is alive and locked; the handle's slot and the options are valid.
                unsafe { (functions.ncclCommSplit)(parent.handle.raw, color, key, handle, config) }
            },
        )?;
        let Some(handle) = handle else {
            return Ok(None);
        };
        let functions = handle.library.functions();
        for (query, answer) in [
            (functions.ncclCommUserRank, &mut parts.rank),
            (functions.ncclCommCount, &mut parts.size),
        ] {
            let mut number = 0;
            // SAFETY: the handle is new and ours alone, and `number` is writable.
            shared.settle("split", unsafe { query(handle.raw, &mut number) })?;
            *answer = number as usize;
        }
        creation.finish(parts, Some(handle)).map(Some)
    }

    /// Makes a communicator without the `excluded` ranks, which do not call this. The others keep
    /// their order, and all of them must call it with the same list.
    ///
    /// It works after a failure, which is how survivors go on; [`lost_ranks`](Self::lost_ranks) says
    /// who to exclude. Results of operations that were unfinished at the failure are lost.
    ///
    /// # Errors
    /// If the lists differ, or another survivor fails or does not come by the deadline.
    #[doc(alias = "ncclCommShrink")]
    pub fn shrink(&self, excluded: &[usize]) -> Result<Self> {
        let shared = self.shared();
        let survivors: Vec<_> = (0..shared.size)
            .filter(|rank| !excluded.contains(rank))
            .collect();
        if let Some(rank) = excluded
            .iter()
            .find(|&&rank| rank >= shared.size || rank == shared.rank)
        {
            return Err(shared.invalid(
                "shrink",
                format!("rank {rank} is not one of the other ranks"),
            ));
        }
        if !shared.is(Phase::Ready) {
            return Err(shared.invalid("shrink", "the communicator is suspended or finalized"));
        }
        let failed =
            shared.drain().is_err() || self.lost_ranks().iter().any(|rank| excluded.contains(rank));
        let (peers, reusable) = match &shared.peers {
            Some(peers) => self
                .agree_to_shrink(peers, &survivors, failed)
                .map(|(peers, reusable)| (Some(peers), reusable))?,
            None if failed => (None, self.quiesce()?),
            None => (None, true),
        };
        let rank = survivors.partition_point(|&other| other < shared.rank);
        let mut parts = self.child(rank, survivors.len(), peers);
        // Where NCCL cannot shrink, or there is nobody to exclude, a new communicator serves as well.
        if !reusable || survivors.len() == shared.size {
            return create::connect(parts, 1);
        }

        let creation = Creation::new("shrink", &parts, Some(self.shared_arc()))?;
        let (parent, peers) = (self.shared_arc().clone(), parts.peers.take());
        let mut excluded: Vec<_> = (0..shared.size)
            .filter(|rank| excluded.contains(rank))
            .map(|rank| rank as c_int)
            .collect();
        let give_up = |waited| trouble(peers.as_ref()?, "shrink", None, parts.timeout, waited);
        let handle = creation.run(&give_up, move |functions, handle, config| {
            let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
            // SAFETY: the parent is alive, locked and quiet; the list, the slot and the options are valid.
            unsafe {
                (functions.ncclCommShrink)(
                    parent.handle.raw,
                    list,
                    count,
                    handle,
                    config,
                    NCCL_SHRINK_DEFAULT,
                )
            }
        });
        let handle = handle.inspect_err(|error| {
            peers
                .iter()
                .for_each(|peers| create::announce(peers, error))
        })?;
        creation.finish(Parts { peers, ..parts }, handle)
    }

    /// Returns the child's peers, and whether every survivor still has a handle to shrink.
    fn agree_to_shrink(
        &self,
        peers: &Peers,
        survivors: &[usize],
        failed: bool,
    ) -> Result<(Peers, bool)> {
        let (rank, start, timeout) = (self.rank(), Instant::now(), self.timeout());
        let give_up = |from| {
            let (ranks, report) = (vec![from], format!("rank {from} did not come to shrink"));
            if !matches!(peers.state(from), PeerState::Alive { .. }) {
                return Some(Error::PeerLost {
                    rank,
                    ranks,
                    report: report + ": it has gone, so exclude it too",
                });
            }
            let after = timeout.filter(|&timeout| start.elapsed() >= timeout)?;
            Some(Error::Deadline {
                rank,
                after,
                ranks,
                report,
            })
        };
        let round = |words: &[u64]| -> Result<Vec<[u64; 3]>> {
            let heard = peers.exchange(survivors, Topic::Membership, &encode(words), give_up)?;
            Ok(heard.iter().map(|message| decode(message)).collect())
        };
        let heard = round(&[digest(survivors), failed.into(), nonce()])?;
        let odd = survivors
            .iter()
            .zip(&heard)
            .filter(|(_, heard)| heard[0] != digest(survivors));
        let ranks: Vec<_> = odd.map(|(&rank, _)| rank).collect();
        if !ranks.is_empty() {
            let report = format!(
                "{} called shrink with other ranks to exclude",
                name_ranks(&ranks)
            );
            return Err(Error::Mismatch {
                rank,
                ranks,
                report,
            });
        }
        let reusable = heard.iter().all(|heard| heard[1] == 0) || {
            let alive = self.quiesce().unwrap_or(false);
            round(&[alive.into()])?.iter().all(|heard| heard[0] != 0)
        };
        Ok((peers.child(survivors, heard[0][2]), reusable))
    }

    /// An id with which new ranks can [join](crate::Builder::build_grown) as this communicator
    /// [grows](Self::grow). One rank calls it, once for each growth. Needs NCCL 2.29.2.
    ///
    /// # Errors
    /// If the communicator has failed.
    #[doc(alias = "ncclCommGetUniqueId")]
    pub fn invite(&self) -> Result<UniqueId> {
        let invite = newer(
            self.library(),
            self.library().functions().ncclCommGetUniqueId,
            "invite",
            GROW,
        )?;
        let mut id = UniqueId::blank();
        self.shared().call("invite", |_, comm| {
            // SAFETY: the communicator is alive and locked, and `id` is writable.
            unsafe { invite(comm, &mut id) }
        })?;
        Ok(UniqueId::from_raw(id))
    }

    /// Makes a communicator of `size` ranks: these, with their numbers, and new ones. The rank that
    /// [invited](Self::invite) them passes the id. Collective, with the new ranks too.
    ///
    /// The new ranks are outside the job, so the result is as if
    /// [built from an id](crate::Builder::build_from_id).
    ///
    /// # Errors
    /// If calls must be compared. If growing fails, so does this communicator.
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(&self, size: usize, id: Option<UniqueId>) -> Result<Self> {
        let shared = self.shared();
        let grow = newer(
            self.library(),
            self.library().functions().ncclCommGrow,
            "grow",
            GROW,
        )?;
        let Some(count) = c_int::try_from(size).ok().filter(|_| size > shared.size) else {
            return Err(shared.invalid(
                "grow",
                format!("{} ranks cannot grow to {size}", shared.size),
            ));
        };
        if shared.policy.compare {
            return Err(shared.invalid(
                "grow",
                "the new ranks are outside the job, so calls could not be compared",
            ));
        }
        let heard = shared.together(Signature::plain(Operation::Grow, size as u64), |_| {
            let own = id.map(|id| id.to_bytes().to_vec()).unwrap_or_default();
            Ok(shared.exchange(&own)?.unwrap_or_else(|| vec![own]))
        })?;
        for id in heard.into_iter().filter_map(|id| id.try_into().ok()) {
            shared
                .policy
                .admit_without_job(UniqueId::from_bytes(id), size)?;
        }
        let parts = self.child(shared.rank, size, None);
        let creation = Creation::new("grow", &parts, Some(self.shared_arc()))?;
        let parent = self.shared_arc().clone();
        let handle = creation.run(
            &|_: Duration| shared.unfailed().err(),
            move |_, handle, config| {
                let id = id.map(UniqueId::raw);
                // SAFETY: the parent is alive and locked; the id, the slot and the options are valid.
                unsafe {
                    grow(
                        parent.handle.raw,
                        count,
                        id.as_ref().map_or(null(), |id| id),
                        -1,
                        handle,
                        config,
                    )
                }
            },
        )?;
        creation.finish(parts, handle)
    }

    fn child(&self, rank: usize, size: usize, peers: Option<Peers>) -> Parts {
        let shared = self.shared();
        Parts {
            rank,
            size,
            context: shared.context.clone(),
            policy: shared.policy.clone(),
            peers,
            timeout: shared.timeout(),
        }
    }
}
