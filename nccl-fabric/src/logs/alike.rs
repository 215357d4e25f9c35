//! Passing over the rows of an endless table, by their likeness to one row with nothing wrong.

use std::ops::Range;

use super::row::{self, Parsed};

/// The width of the size column.
const SIZE: usize = 12;

/// Rows that follow one another and differ only in their sizes, counts, times and bandwidths.
pub(super) struct Alike<'a> {
    pub count: usize,
    /// Their bytes in all.
    pub length: usize,
    /// The line of the largest, without its ending.
    pub largest: &'a [u8],
}

/// The rows that `text` starts with, if its first line, of `end` bytes, is a row with nothing wrong.
pub(super) fn right_rows(text: &[u8], end: usize) -> Option<Alike<'_>> {
    let width = end + 1 + usize::from(text[end..].starts_with(b"\r\n"));
    if text.get(width + end) != text.get(end) {
        return None;
    }
    let pattern = Pattern::of(str::from_utf8(&text[..width]).ok()?, end)?;
    let (mut count, mut largest) = (0, (0, text));
    while let Some(line) = text.get(count * width..).filter(|line| pattern.fits(line)) {
        largest = std::cmp::max_by_key((pattern.rank(line), line), largest, |&(rank, _)| rank);
        count += 1;
    }
    (count > 1).then(|| Alike {
        count,
        length: count * width,
        largest: &largest.1[..end],
    })
}

/// For each byte of a line, the least value allowed and how much larger it may be.
struct Pattern {
    least: Vec<u8>,
    slack: Vec<u8>,
    size: Range<usize>,
}

impl Pattern {
    /// `line` has its ending, which starts at `end`.
    fn of(line: &str, end: usize) -> Option<Pattern> {
        let (start, columns) = row::find(&line[..end])?;
        let Parsed::Whole(parsed, rest) = row::parse(columns, false) else {
            return None;
        };
        let has_more = line.contains("NCCL") || rest.contains(char::is_alphabetic);
        if parsed.is_wrong() || parsed.large_error || has_more {
            return None;
        }
        let label = line[..start.offset].trim_end_matches(' ');
        let digits = line[start.offset..].find(|c: char| !c.is_ascii_digit());
        let size_end = start.offset + digits.filter(|&digits| digits > 0)?;
        let mut pattern = Pattern {
            least: line.into(),
            slack: vec![0; line.len()],
            size: label
                .len()
                .max(size_end.saturating_sub(SIZE))
                .min(start.offset)..size_end,
        };
        pattern.allow(pattern.size.clone(), b' ');
        // A label may hold the time of day.
        for (at, _) in label.match_indices(|c: char| c.is_ascii_digit()) {
            pattern.allow(at..at + 1, b'0');
        }
        // Each word may grow into all but the first of the spaces before it.
        let (mut gap, mut at) = (size_end, size_end);
        for word in line[size_end..end - rest.len()].split(' ') {
            let word_end = at + word.len();
            let is_number = word.bytes().all(|b| b.is_ascii_digit() || b == b'.');
            // Neither a root nor the `#wrong` of this row has decimals or five digits.
            let is_figure = gap == size_end || word.contains('.') || word.len() > 4;
            if !word.is_empty() {
                if is_number && is_figure {
                    pattern.allow(gap + 1..word_end, b' ');
                }
                gap = word_end;
            }
            at = word_end + 1;
        }
        // Whole vectors are quickest, so anything may follow the line.
        let padded = line.len().next_multiple_of(32);
        pattern.least.resize(padded, 0);
        pattern.slack.resize(padded, u8::MAX);
        Some(pattern)
    }

    /// Allows anything from `least` to `9` in these places.
    fn allow(&mut self, places: Range<usize>, least: u8) {
        self.least[places.clone()].fill(least);
        self.slack[places].fill(b'9' - least);
    }

    /// A number that grows with the size. Sizes are aligned to the right, so they sort as text.
    fn rank(&self, line: &[u8]) -> u128 {
        let bytes = line[self.size.start..].first_chunk().unwrap_or(&[0; 16]);
        u128::from_be_bytes(*bytes) >> (8 * 16usize.saturating_sub(self.size.len()))
    }

    /// Whether `text` starts with such a line, and is long enough to tell.
    fn fits(&self, text: &[u8]) -> bool {
        // Folding, with no early exit, lets the compiler use vector instructions.
        let bytes = text.iter().zip(&self.least).zip(&self.slack);
        let excess = bytes.fold(0, |any, ((byte, least), slack)| {
            any | byte.wrapping_sub(*least).saturating_sub(*slack)
        });
        excess == 0 && text.len() >= self.least.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROW: &str = "0: 1024 128 float none -1  20.00  0.05  0.03   0  181146  0.05  0.03  N/A\n";
    /// Where a later row may differ.
    const FREE: &str = "^ ^^^^^ ^^^               ^^^^^^ ^^^^^ ^^^^^     ^^^^^^^ ^^^^^ ^^^^^";

    fn changed(at: usize, byte: u8) -> Vec<u8> {
        let mut row = Vec::from(ROW);
        row[at] = byte;
        row
    }

    #[test]
    fn only_labels_and_figures_may_differ() {
        let marks = String::from_iter((0..ROW.len()).map(|at| {
            let text = [ROW.as_bytes(), &changed(at, b'7'), ROW.as_bytes()].concat();
            right_rows(&text, ROW.len() - 1).map_or(' ', |_| '^')
        }));
        assert_eq!(marks.trim_end(), FREE);
    }

    #[test]
    fn rows_with_any_byte_changed_are_counted_whole_or_not_at_all() {
        for (at, byte) in (0..ROW.len() - 1).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let row = changed(at, byte);
            let text = [row.repeat(3), vec![b'\n'; 32]].concat();
            if let Some(rows) = right_rows(&text, ROW.len() - 1) {
                assert_eq!((rows.count, rows.largest), (3, &row[..ROW.len() - 1]));
            }
        }
    }
}
