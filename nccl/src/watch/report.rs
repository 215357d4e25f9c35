//! Reading all ranks' status: who is missing, and whether to go on waiting.

use std::time::Duration;

use super::{Launch, Status};
use crate::Error;
use crate::job::PeerState;
use crate::job::name_ranks;
use crate::peers::Peers;

/// A process that has sent no heartbeat for this long is stopped or cut off.
const SILENT: Duration = Duration::from_millis(1500);

/// Every rank's state at one moment.
#[derive(Debug)]
pub(crate) struct Survey {
    rank: usize,
    ranks: Vec<Rank>,
}

#[derive(Debug)]
struct Rank {
    host: String,
    state: PeerState,
    status: Status,
}

impl Rank {
    fn is_silent(&self) -> bool {
        matches!(self.state, PeerState::Alive { silent } if silent >= SILENT)
    }

    fn is_present(&self) -> bool {
        matches!(self.state, PeerState::Alive { .. }) && !self.is_silent() && !self.status.closed
    }

    fn is_dead(&self) -> bool {
        matches!(self.state, PeerState::Dead) && !self.status.closed
    }
}

impl Survey {
    pub(crate) fn take(peers: &Peers) -> Self {
        let look = |rank| {
            // The state comes first: a rank's last status arrives before its end does.
            let state = peers.state(rank);
            Rank {
                host: peers.host(rank).to_owned(),
                state,
                status: peers.status(rank),
            }
        };
        Self {
            rank: peers.rank,
            ranks: (0..peers.size()).map(look).collect(),
        }
    }

    fn others(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.ranks
            .iter()
            .enumerate()
            .filter(|(rank, _)| *rank != self.rank)
    }

    fn select(&self, test: impl Fn(&Rank) -> bool) -> Vec<usize> {
        self.others()
            .filter(|(_, other)| test(other))
            .map(|(rank, _)| rank)
            .collect()
    }

    /// The ranks that are dead, silent or have left.
    pub(crate) fn absent(&self) -> Vec<usize> {
        self.select(|other| !other.is_present())
    }

    pub(crate) fn silent(&self) -> Vec<usize> {
        self.select(Rank::is_silent)
    }

    /// The failure that another rank has announced.
    pub(crate) fn announced(&self) -> Option<Error> {
        let published = self
            .others()
            .find_map(|(_, other)| other.status.failure.clone());
        published.map(|failure| failure.on(self.rank)).or_else(|| {
            self.others().find_map(|(rank, other)| match &other.state {
                PeerState::Failed { reason, .. } if !other.status.closed => {
                    let report = format!("rank {rank} failed: {reason}");
                    Some(Error::PeerLost {
                        rank: self.rank,
                        ranks: vec![rank],
                        report,
                    })
                }
                _ => None,
            })
        })
    }

    /// The error for ranks that died, if any did.
    pub(crate) fn deaths(&self, ours: Option<Launch>) -> Option<Error> {
        self.lost(self.select(Rank::is_dead), ours)
    }

    /// The error for ranks that closed before they had entered `needed` collectives.
    pub(crate) fn desertions(&self, needed: u64, ours: Option<Launch>) -> Option<Error> {
        self.lost(
            self.select(|other| other.status.closed && other.status.entered < needed),
            ours,
        )
    }

    fn lost(&self, ranks: Vec<usize>, ours: Option<Launch>) -> Option<Error> {
        (!ranks.is_empty()).then(|| Error::PeerLost {
            rank: self.rank,
            report: self.describe(&ranks, ours),
            ranks,
        })
    }

    /// The ranks that keep `ours` from finishing.
    fn missing(&self, ours: Launch) -> Vec<usize> {
        if ours.signature.operation().is_collective() {
            let gone = |other: &Rank| !other.is_present() && !other.status.closed;
            // A rank that is behind because it waits for one that is gone is not at fault.
            let any_gone = self.others().any(|(_, other)| gone(other));
            let late = |other: &Rank| {
                other.status.entered < ours.number && !(any_gone && other.status.waiting.is_some())
            };
            return self.select(|other| gone(other) || late(other));
        }
        let gone = self.select(|other| other.is_silent() || other.is_dead());
        if gone.is_empty() && ours.more == 0 {
            vec![ours.signature.peer()]
        } else {
            gone
        }
    }

    /// If `ours` waits only for ranks that have queued their part behind other work: the most
    /// communicators that stand between one of them and a kernel.
    pub(crate) fn behind_compute(&self, ours: Launch) -> Option<u8> {
        let chain = |other: &Rank| other.status.computing.filter(|_| other.is_present());
        let excused = |&rank: &usize| ours.needs() == 0 && chain(&self.ranks[rank]).is_some();
        let longest = self.others().filter_map(|(_, other)| chain(other)).max();
        longest.filter(|_| self.missing(ours).iter().all(excused))
    }

    pub(crate) fn deadline(&self, after: Duration, ours: Launch) -> Error {
        let ranks = self.missing(ours);
        let mut report = self.describe(&ranks, Some(ours));
        if ranks.is_empty() {
            report += ". No rank is missing: if their calls differ, NCCL_RS_COMPARE_CALLS=1 names the \
                       odd one; if not, data is not moving, so run `nccl-bench check`";
        }
        Error::Deadline {
            rank: self.rank,
            after,
            ranks,
            report,
        }
    }

    /// Such as "rank 2 last entered #41; ranks 0 and 1 wait in #42 all_reduce f32[1000000]".
    fn describe(&self, culprits: &[usize], ours: Option<Launch>) -> String {
        let (blamed, rest): (Vec<_>, Vec<_>) =
            (0..self.ranks.len()).partition(|rank| culprits.contains(rank));
        let doing = |rank: usize| {
            let Rank {
                host,
                state,
                status,
            } = &self.ranks[rank];
            let entered = match status.entered {
                0 => "entered no collective".to_owned(),
                number => format!("last entered #{number}"),
            };
            let waiting = if rank == self.rank {
                ours.map(|ours| ours.to_string())
            } else {
                status.waiting.clone()
            };
            match (state, waiting) {
                _ if status.closed => format!("{entered}, then closed the communicator"),
                (PeerState::Dead, _) => format!("{entered}, then died on {host}"),
                (PeerState::Left | PeerState::Failed { .. }, _) => {
                    format!("{entered}, then left the job")
                }
                _ if self.ranks[rank].is_silent() => {
                    format!("{entered}, then went silent on {host}")
                }
                (_, Some(launch)) => format!("wait in {launch}"),
                _ if status.computing.is_some() => format!("{entered}, behind other GPU work"),
                _ => entered,
            }
        };
        let clauses = gather(
            blamed
                .into_iter()
                .chain(rest)
                .map(|rank| (rank, doing(rank))),
        );
        let clause = |(text, ranks): (String, Vec<usize>)| match text.strip_prefix("wait ") {
            Some(rest) if ranks.len() == 1 => format!("{} waits {rest}", name_ranks(&ranks)),
            _ => format!("{} {text}", name_ranks(&ranks)),
        };
        clauses
            .into_iter()
            .map(clause)
            .collect::<Vec<_>>()
            .join("; ")
    }
}

/// The ranks that share each value, sorted, in the order that the values first appear.
pub(crate) fn gather<T: PartialEq>(
    values: impl Iterator<Item = (usize, T)>,
) -> Vec<(T, Vec<usize>)> {
    let mut groups: Vec<(T, Vec<usize>)> = Vec::new();
    for (rank, value) in values {
        match groups.iter_mut().find(|(known, _)| *known == value) {
            Some((_, ranks)) => ranks.insert(ranks.partition_point(|&other| other < rank), rank),
            None => groups.push((value, vec![rank])),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::element::Reducer;
    use crate::op::Signature;
    use crate::{DataType, Operation, ReduceOp};

    fn launch() -> Launch {
        let sum = Reducer::BuiltIn(ReduceOp::Sum);
        Launch {
            number: 42,
            signature: Signature::new(Operation::AllReduce, DataType::F32, 1_000_000, sum, 0),
            more: 0,
            replay: false,
        }
    }

    /// Ranks 0 and 1 wait in `launch()`, and rank 2 is as given.
    fn survey(silent: u64, third: Status) -> Survey {
        let waiting = Status {
            entered: 42,
            waiting: Some(launch().to_string()),
            ..Status::default()
        };
        let rank = |silent, status| Rank {
            host: "c".to_owned(),
            state: PeerState::Alive {
                silent: Duration::from_secs(silent),
            },
            status,
        };
        Survey {
            rank: 0,
            ranks: vec![
                rank(0, waiting.clone()),
                rank(0, waiting),
                rank(silent, third),
            ],
        }
    }

    #[test]
    fn the_late_rank_is_named_first() {
        let error = survey(
            0,
            Status {
                entered: 41,
                ..Status::default()
            },
        )
        .deadline(Duration::from_secs(5), launch());
        assert_eq!(
            error.to_string(),
            "rank 0: deadline of 5s passed: rank 2 last entered #41; ranks 0 and 1 wait in #42 all_reduce f32[1000000]"
        );
        assert_eq!(error.ranks(), [2]);
    }

    #[test]
    fn only_a_live_rank_that_has_queued_its_part_is_waited_for() {
        let computing = |entered| Status {
            entered,
            computing: Some(0),
            ..Status::default()
        };
        assert!(survey(0, computing(42)).behind_compute(launch()).is_some());
        assert!(survey(0, computing(41)).behind_compute(launch()).is_none());
        assert!(survey(9, computing(42)).behind_compute(launch()).is_none());
        assert_eq!(
            survey(9, computing(42))
                .deadline(Duration::ZERO, launch())
                .ranks(),
            [2]
        );
    }

    #[test]
    fn a_rank_may_close_once_it_has_done_its_part() {
        let closed = |entered| Status {
            entered,
            closed: true,
            ..Status::default()
        };
        assert!(survey(0, closed(42)).desertions(42, None).is_none());
        assert_eq!(
            survey(0, closed(41)).desertions(42, None).unwrap().ranks(),
            [2]
        );
    }
}
