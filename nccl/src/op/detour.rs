//! Keeping reduce-scatters that scale away from the PAT algorithm.
//!
//! PAT only sums. Since 2.31 NCCL may choose it all the same for an average or a pre-multiplied
//! sum, when each rank has a host to itself, and the result is silently the plain sum.

use std::ffi::{c_int, c_void};

use nccl_sys::{Version, ncclCollConfig_t, ncclRedOp_t, ncclResult_t};

use super::Target;
use crate::DataType;
use crate::handle::{grouped, is_failure};

const UNSCALED_PAT: Version = Version::new(2, 31, 0);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detour {
    /// Ask for any algorithm but PAT.
    WithoutPat,
    /// One reduce for each rank, since NCCL ignores that request when a variable limits its choice.
    Reduces,
}

impl Detour {
    /// The detour that a communicator made now needs. `variable` reads the environment, into which
    /// NCCL has by then copied its configuration files.
    pub(crate) fn choose(
        version: Version,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        let given = |name| variable(name).filter(|value| !value.is_empty());
        if version < UNSCALED_PAT || given("NCCL_ALGO").is_some_and(|list| excludes_pat(&list)) {
            return None;
        }
        // A plugin can give NCCL either variable unseen.
        let limited = ["NCCL_ALGO", "NCCL_PROTO", "NCCL_ENV_PLUGIN"]
            .into_iter()
            .any(|name| given(name).is_some());
        Some(if limited {
            Self::Reduces
        } else {
            Self::WithoutPat
        })
    }

    /// # Safety
    /// As `ncclReduceScatter` with these arguments, on a communicator that no other thread uses.
    pub(super) unsafe fn reduce_scatter(
        self,
        to: Target<'_>,
        (input, output): (*const c_void, *mut c_void),
        count: usize,
        data_type: DataType,
        op: ncclRedOp_t,
    ) -> ncclResult_t {
        let (f, ty, comm) = (to.library.functions(), data_type.raw(), to.comm);
        let stream = to.stream.cu_stream().cast();
        if let (Self::WithoutPat, Some(configured)) = (self, f.ncclReduceScatterConfig) {
            let config = ncclCollConfig_t {
                algSelection: c"^PAT".as_ptr(),
                ..ncclCollConfig_t::initializer()
            };
            // SAFETY: the caller's promise. NCCL copies `config`, whose string is static.
            return unsafe { configured(input, output, count, ty, op, comm, stream, &config) };
        }
        let reduce = |root: usize| {
            let block = input.wrapping_byte_add(root * count * data_type.size());
            // SAFETY: the input holds a block of `count` for each rank, and only the root writes.
            unsafe { (f.ncclReduce)(block, output, count, ty, op, root as c_int, comm, stream) }
        };
        grouped(to.library, || {
            (0..to.size)
                .map(reduce)
                .find(|&status| is_failure(status))
                .unwrap_or(ncclResult_t::ncclSuccess)
        })
    }
}

/// Whether a value of `NCCL_ALGO`, such as `ring;allreduce:^tree`, keeps reduce-scatters from PAT.
fn excludes_pat(algorithms: &str) -> bool {
    let algorithms = algorithms.to_ascii_lowercase();
    let last = algorithms
        .rsplit(';')
        .find_map(|entry| match entry.split_once(':') {
            Some((collective, list)) => (collective == "reducescatter").then_some(list),
            None => Some(entry).filter(|entry| !entry.is_empty()),
        });
    let has_pat = |list: &str| list.split(',').any(|name| name == "pat");
    last.is_some_and(|list| list.strip_prefix('^').map_or(!has_pat(list), has_pat))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_release_and_the_variables_choose_the_detour() {
        for (minor, set, expected) in [
            (30, ("NCCL_PROTO", "Simple"), None),
            (31, ("NCCL_DEBUG", "INFO"), Some(Detour::WithoutPat)),
            (32, ("NCCL_PROTO", ""), Some(Detour::WithoutPat)),
            (32, ("NCCL_ALGO", "Ring"), None),
            (32, ("NCCL_ALGO", "^PAT"), None),
            (32, ("NCCL_ALGO", "^Tree"), Some(Detour::Reduces)),
            (32, ("NCCL_ALGO", "Ring,PAT"), Some(Detour::Reduces)),
            (32, ("NCCL_PROTO", "Simple"), Some(Detour::Reduces)),
            (32, ("NCCL_ALGO", "Tree;ReduceScatter:Ring"), None),
            (32, ("NCCL_ALGO", "Ring;allgather:PAT;"), None),
            (
                32,
                ("NCCL_ALGO", "Ring;reducescatter:PAT"),
                Some(Detour::Reduces),
            ),
            (32, ("NCCL_ALGO", "allreduce:Ring"), Some(Detour::Reduces)),
            (32, ("NCCL_ENV_PLUGIN", "site"), Some(Detour::Reduces)),
        ] {
            let variable = |name: &str| (name == set.0).then(|| set.1.to_owned());
            let chosen = Detour::choose(Version::new(2, minor, 2), variable);
            assert_eq!(chosen, expected, "2.{minor} with {set:?}");
        }
    }
}
