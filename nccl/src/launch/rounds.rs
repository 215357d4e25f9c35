//! Keeping apart reductions that older releases confuse.
//!
//! Before 2.29.2 a kernel holds one reduction argument for all its threads. The argument is what
//! tells a minimum from a maximum, and one factor from another, so in a group with both, threads
//! that lag overwrite it for those that lead, and results are silently wrong. Such calls go in
//! consecutive groups, which every rank forms alike from its communicator's collectives.

use nccl_sys::Version;

use super::Lane;
use crate::ReduceOp;
use crate::comm::Shared;
use crate::element::Reducer::{BuiltIn, PreMulSum};
use crate::op::Call;

const SEPARATE_ARGUMENTS: Version = Version::new(2, 29, 2);

/// The round of each call of `lanes`, in order; or nothing if all can go in one.
pub(super) fn rounds(lanes: &[Lane<'_, '_>]) -> Vec<usize> {
    let calls = || {
        lanes
            .iter()
            .flat_map(|lane| lane.calls.iter().map(|call| (lane.shared, call)))
    };
    let movable = |call: &Call<'_>| matches!(call.reducer, BuiltIn(ReduceOp::Min) | PreMulSum(_));
    if !calls()
        .any(|(shared, call)| movable(call) && shared.handle.library.version() < SEPARATE_ARGUMENTS)
    {
        return Vec::new();
    }
    let round = |(index, (shared, call)): (usize, (&Shared, &Call<'_>))| {
        let alike = calls().enumerate().filter(|(_, (other_shared, other))| {
            std::ptr::eq(shared, *other_shared)
                && (other.operation, other.data_type) == (call.operation, call.data_type)
        });
        let mut reducers = alike.map(|(place, (_, other))| (place, other.reducer));
        match call.reducer {
            BuiltIn(ReduceOp::Min) => reducers
                .any(|(_, other)| matches!(other, BuiltIn(ReduceOp::Max)))
                .into(),
            // Factors differ between ranks, so no two may be assumed equal.
            PreMulSum(_) => {
                let (averages, earlier) = reducers.fold(
                    (false, 0),
                    |(averages, earlier), (place, other)| match other {
                        BuiltIn(op) => (averages || op == ReduceOp::Avg, earlier),
                        PreMulSum(_) => (averages, earlier + usize::from(place < index)),
                    },
                );
                earlier + usize::from(averages)
            }
            BuiltIn(_) => 0,
        }
    };
    calls().enumerate().map(round).collect()
}
