//! The kernels' work done on the CPU, in parallel.

use rayon::prelude::*;

use super::Pattern;

/// Bytes that one task handles.
const TASK: usize = 1 << 16;

/// Writes `pattern` into `data`, starting at its chunk `first`.
pub fn fill(data: &mut [u8], pattern: &Pattern, first: u64) {
    data.par_chunks_mut(TASK)
        .enumerate()
        .for_each(|(task, part)| {
            let first = first + (task * TASK / 16) as u64;
            for (chunk, index) in part.chunks_mut(16).zip(first..) {
                chunk.copy_from_slice(&pattern.chunk(index)[..chunk.len()]);
            }
        });
}

/// Counts the elements of `data` that differ from `pattern`, and gives the byte offset of the
/// first. `None` when all agree.
pub fn check(data: &[u8], pattern: &Pattern, first: u64) -> Option<(u64, u64)> {
    let merge = |x: (u64, u64), y: (u64, u64)| (x.0 + y.0, x.1.min(y.1));
    let width = pattern.width();
    let check_task = |(task, part): (usize, &[u8])| {
        let check_chunk = |(chunk, index): (&[u8], u64)| {
            let wanted = pattern.chunk(first + index);
            if *chunk == wanted[..chunk.len()] {
                return None;
            }
            let lanes = chunk.chunks(width).zip(wanted.chunks(width)).enumerate();
            lanes
                .filter(|(_, (found, wanted))| found != wanted)
                .map(|(lane, _)| (1, 16 * index + (lane * width) as u64))
                .reduce(merge)
        };
        part.chunks(16)
            .zip((task * TASK / 16) as u64..)
            .filter_map(check_chunk)
            .reduce(merge)
    };
    data.par_chunks(TASK)
        .enumerate()
        .filter_map(check_task)
        .reduce_with(merge)
}
