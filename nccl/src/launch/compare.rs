//! Comparing calls across ranks before they are launched.

use super::{Lane, Mode, on_hosts};
use crate::comm::Shared;
use crate::job::name_ranks;
use crate::op::{Call, Signature};
use crate::peers::{Peers, Topic, decode, encode};
use crate::watch::gather;
use crate::{Error, Operation, Result, graph};

/// A call, and where its memory lies in the communicator's windows.
type Claim = (Signature, u64);

/// Compares the calls of the lanes that must be compared, and notes captured ones in their graph.
#[inline(never)]
pub(super) fn lanes(lanes: &[Lane<'_, '_>], mode: Mode<'_>) -> Result<()> {
    let compared: Vec<_> = lanes.iter().filter(|lane| lane.compares(mode)).collect();
    let each = |step: fn(&Shared, &Peers, Claim) -> Result<()>| {
        for Lane { shared, calls, .. } in &compared {
            let Some(peers) = &shared.peers else { continue };
            for call in &**calls {
                step(shared, peers, claim(shared, call))?;
            }
        }
        Ok::<(), Error>(())
    };
    // One thread may drive several ranks, so everything is said before anything is awaited.
    on_hosts(&compared, &|| {
        each(|_, peers, claim| announce(peers, claim))?;
        each(verify)
    })?;
    for lane in lanes.iter().filter(|lane| lane.capturing) {
        graph::note(lane.comm, lane.stream, lane.calls);
    }
    Ok(())
}

/// Compares one call that launches nothing. The caller holds the lock and is being watched.
pub(crate) fn compare_one(shared: &Shared, signature: Signature) -> Result<()> {
    let Some(peers) = &shared.peers else {
        return Ok(());
    };
    announce(peers, (signature, 0))?;
    verify(shared, peers, (signature, 0))
}

fn claim(shared: &Shared, call: &Call<'_>) -> Claim {
    (call.signature(), shared.registry.places(call))
}

fn announce(peers: &Peers, (signature, places): Claim) -> Result<()> {
    let message = encode(&[signature.0[0], signature.0[1], places]);
    match signature.operation() {
        Operation::Send => peers.post(signature.peer(), Topic::Transfer, &message),
        operation if operation.is_collective() => {
            (0..peers.size()).try_for_each(|to| peers.post(to, Topic::Collective, &message))
        }
        _ => Ok(()),
    }
}

/// Only the receiver checks a transfer: its memory is the one at risk.
fn verify(shared: &Shared, peers: &Peers, (signature, _): Claim) -> Result<()> {
    let hear = |from, topic| {
        let [head, count, places] =
            decode(&peers.take(from, topic, || shared.failure.get().cloned())?);
        Ok::<Claim, Error>((Signature([head, count]), places))
    };
    let (rank, peer) = (shared.rank, signature.peer());
    let claims = match signature.operation() {
        Operation::Recv => match hear(peer, Topic::Transfer)? {
            (sent, _) if sent == signature.sent_to(rank) => return Ok(()),
            (sent, _) => vec![(peer, (sent, 0)), (rank, (signature, 0))],
        },
        operation if operation.is_collective() => (0..peers.size())
            .map(|from| Ok((from, hear(from, Topic::Collective)?)))
            .collect::<Result<_>>()?,
        _ => return Ok(()),
    };
    mismatch(rank, claims).map_or(Ok(()), Err)
}

fn mismatch(rank: usize, claims: Vec<(usize, Claim)>) -> Option<Error> {
    let mut groups = gather(claims.into_iter());
    if groups.len() == 1 {
        return None;
    }
    groups.sort_by_key(|(_, ranks)| ranks.len());
    let (usual, rest) = groups.split_last()?;
    let tie = rest.last()?.1.len() == usual.1.len();
    let mut ranks: Vec<_> = if tie { &groups[..] } else { rest }
        .iter()
        .flat_map(|(_, ranks)| ranks.clone())
        .collect();
    ranks.sort_unstable();
    let clause = |((signature, places), ranks): &(Claim, Vec<usize>)| {
        let elsewhere = *signature == usual.0.0 && *places != usual.0.1;
        let place = if elsewhere {
            " with another window or offset"
        } else {
            ""
        };
        format!("{} called {signature}{place}", name_ranks(ranks))
    };
    Some(Error::Mismatch {
        rank,
        ranks,
        report: groups.iter().map(clause).collect::<Vec<_>>().join("; "),
    })
}
