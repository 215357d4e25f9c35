//! Watching the ranks, and deciding when to end them and whose status counts.

use std::time::{Duration, Instant};

use super::process::{Ending, Process, TICK};
use super::signals::Signals;
use crate::exit::Exit;

/// How long the other ranks have to report a failure and leave by themselves.
const AFTER_FAILURE: Duration = Duration::from_secs(3);
/// How long they have after a rank has finished the run. Rank 0 may still be writing the report.
const AFTER_FINISH: Duration = Duration::from_secs(60);

pub(super) struct Outcome {
    pub exit: Exit,
    /// What the ranks could not say themselves.
    pub notes: Vec<String>,
}

/// Returns when no rank is left.
pub(super) fn supervise(mut ranks: Vec<Process>, signals: &Signals) -> Outcome {
    let mut running: Vec<usize> = (0..ranks.len()).collect();
    let mut ended: Vec<(usize, Ending)> = Vec::new();
    let mut deadline: Option<Instant> = None;
    while !running.is_empty() && signals.caught().is_none() {
        std::thread::sleep(TICK);
        running.retain(|&rank| {
            let Some(ending) = ranks[rank].ending() else {
                return true;
            };
            let grace = match ending.exit() {
                Exit::Fine | Exit::Missed => AFTER_FINISH,
                _ => AFTER_FAILURE,
            };
            deadline = deadline.into_iter().chain([Instant::now() + grace]).min();
            ended.push((rank, ending));
            false
        });
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            break;
        }
    }
    ranks.iter_mut().for_each(Process::hang_up);

    let name = |rank: usize| match &ranks[rank].remote {
        Some(host) => format!("rank {rank} on {host}"),
        None => format!("rank {rank}"),
    };
    let cause = root_cause(&ended);
    let mut notes = Vec::new();
    if let Some((rank, ending)) = cause
        && (!running.is_empty() || ending != Ending::Exited(ending.exit() as i32))
    {
        notes.push(format!("{} {ending}", name(rank)));
    }
    if !running.is_empty() {
        let names: Vec<_> = running.iter().map(|&rank| name(rank)).collect();
        notes.push(format!(
            "killed what was still running: {}",
            names.join(", ")
        ));
    }
    let exit = match cause {
        Some((_, ending)) => ending.exit(),
        None if running.is_empty() => Exit::Fine,
        None => Exit::Deadline,
    };
    Outcome { exit, notes }
}

/// A victim can exit before the culprit does, so order only breaks ties: a death comes first, then
/// a status that names a cause, then the status for anything else.
fn root_cause(ended: &[(usize, Ending)]) -> Option<(usize, Ending)> {
    let failures = ended
        .iter()
        .filter(|(_, ending)| ending.exit() != Exit::Fine);
    failures.copied().min_by_key(|(_, ending)| match ending {
        Ending::Exited(1) => 2,
        _ if ending.exit() == Exit::Failed => 0,
        _ => 1,
    })
}

#[cfg(test)]
mod tests {
    use super::super::signals::Signal;
    use super::*;

    #[test]
    fn the_culprit_outranks_victims_that_exit_first() {
        let culprit = |endings: &[Ending]| {
            let ended: Vec<_> = endings.iter().copied().enumerate().collect();
            root_cause(&ended).map(|(rank, _)| rank)
        };
        let [fine, failed, cuda, nccl, panicked] = [0, 1, 2, 3, 101].map(Ending::Exited);
        assert_eq!(culprit(&[fine, fine]), None);
        assert_eq!(culprit(&[fine, failed, failed]), Some(1));
        assert_eq!(culprit(&[failed, cuda, nccl]), Some(1));
        assert_eq!(culprit(&[nccl, panicked]), Some(1));
        assert_eq!(culprit(&[nccl, Ending::Killed(Signal(9))]), Some(1));
        assert_eq!(culprit(&[failed, Ending::Disconnected]), Some(1));
    }
}
