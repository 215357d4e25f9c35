//! The fast path: passing over the lines of a large log that cannot matter.
//!
//! One vectorised search finds the words that any useful line holds. A hit is dropped by the bytes
//! around it, or because its host has logged the same message very many times. Only then is its
//! line cut out and read.

use std::io::{self, Read};
use std::sync::LazyLock;

use aho_corasick::Span;
use aho_corasick::packed::{Config, Searcher};
use memchr::{memchr2, memrchr, memrchr2};

use super::alike::right_rows;
use super::line::is_informative;

const BUFFER: usize = 128 << 10;
/// How far before and after a hit its line is followed.
const BEFORE: usize = 1 << 10;
const AFTER: usize = 3 << 10;
/// How often a host's message is read, counting those that differ only in digits as one.
const REPEATS: u32 = 512;

const TYPES: [&str; 7] = [
    " float",
    " half",
    " double",
    " int",
    " uint",
    " bfloat16",
    " f8e",
];
const OTHERS: [&str; 13] = [
    "Rank ",
    "nThread",
    "nccl-tests v",
    "Collective test",
    "Out of bounds",
    "Avg bus",
    "cputime",
    "_perf",
    "Last error",
    "SWITCHLESS",
    "RLIMIT_MEMLOCK",
    "Test CUDA",
    "Test timeout",
];

static SEARCHER: LazyLock<Option<Searcher>> = LazyLock::new(|| {
    let mut builder = Config::new().builder();
    builder.add("NCCL").extend(TYPES).extend(OTHERS).build()
});

/// What reads the lines that are kept.
pub(super) trait Sink {
    fn line(&mut self, line: &[u8]);
    /// Whether the next line matters whatever it holds.
    fn wants_next(&self) -> bool;
    /// Whether only a wrong or a larger row can still change the current table.
    fn is_table_full(&self) -> bool;
    /// Reads `count` rows, none of them wrong, of which `largest` is the largest.
    fn rows(&mut self, largest: &[u8], count: usize);
    /// Whether this warning can add anything to those read so far.
    fn wants_warning(&self, message: &[u8]) -> bool;
    /// Changes whenever a message already seen would mean something new.
    fn epoch(&self) -> u64;
}

pub(super) fn skim(input: &mut dyn Read, sink: &mut impl Sink) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    let mut seen = Seen(vec![(0, 0); 1 << 12]);
    let (mut length, mut at) = (0, 0);
    loop {
        let count = match input.read(&mut buffer[length..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        };
        length += count;
        let limit = if count == 0 {
            length
        } else {
            length.saturating_sub(AFTER)
        };
        at = scan(&buffer[..length], at, limit, &mut seen, sink);
        if count == 0 {
            return Ok(());
        }
        let dropped = at.saturating_sub(BEFORE);
        buffer.copy_within(dropped..length, 0);
        (length, at) = (length - dropped, at - dropped);
    }
}

/// Handles the hits from `at` up to `limit`, and returns where to go on.
fn scan(text: &[u8], mut at: usize, limit: usize, seen: &mut Seen, sink: &mut impl Sink) -> usize {
    while at < limit {
        let hit = match &*SEARCHER {
            Some(searcher) if !sink.wants_next() => {
                let found = searcher.find_in(text, Span::from(at..text.len()));
                let Some(found) = found.filter(|found| found.start() < limit) else {
                    return limit;
                };
                at = found.end();
                let (before, after) = (&text[..found.start()], &text[at..]);
                let matters = match found.pattern().as_usize() {
                    0 => message_matters(before, after, seen, sink),
                    kind if kind <= TYPES.len() => is_column(before),
                    kind if kind == TYPES.len() + 1 => is_device_line(after),
                    _ => true,
                };
                if !matters {
                    continue;
                }
                found.start()
            }
            // Where the processor has no vector instructions, every line is read.
            _ => at,
        };
        let floor = hit.saturating_sub(BEFORE);
        let start = memrchr2(b'\n', b'\r', &text[floor..hit]).map_or(floor, |i| floor + i + 1);
        let ceiling = text.len().min(hit + AFTER);
        let end = memchr2(b'\n', b'\r', &text[hit..ceiling]).map(|i| hit + i);
        if let Some(end) = end
            && sink.is_table_full()
            && let Some(rows) = right_rows(&text[start..], end - start)
        {
            sink.rows(rows.largest, rows.count);
            at = start + rows.length;
            continue;
        }
        if end != Some(start) {
            sink.line(&text[start..end.unwrap_or(ceiling)]);
        }
        at = match end {
            Some(end) => end + 1,
            None if ceiling == text.len() => ceiling,
            // In an endless line, a message that was cut short is found again.
            None => ceiling - BEFORE,
        };
    }
    at
}

/// Whether a type's name follows a number, as it does in a row.
fn is_column(before: &[u8]) -> bool {
    let last = before.iter().rev().take(32).find(|&&byte| byte != b' ');
    last.is_some_and(u8::is_ascii_digit)
}

fn is_device_line(after: &[u8]) -> bool {
    let skipped = after
        .iter()
        .take(12)
        .take_while(|b| matches!(b, b' ' | b'0'..=b'9'))
        .count();
    after[skipped..].starts_with(b"Group") || after[skipped..].starts_with(b"Pid")
}

/// Whether the line around an `NCCL` is worth reading.
fn message_matters(before: &[u8], after: &[u8], seen: &mut Seen, sink: &impl Sink) -> bool {
    let info = after.strip_prefix(b" INFO ");
    // A colour code hides the start of the message.
    if info.is_some_and(|message| !is_informative(message) && message.first() != Some(&0x1b))
        || after.starts_with(b"_")
        || after.starts_with(b" TRACE")
    {
        return false;
    }
    let line = &after[..after.len().min(256)];
    let line = &line[..memchr2(b'\n', b'\r', line).unwrap_or(line.len())];
    let seed = mix(sink.epoch(), host_key(before));
    // Messages about a communicator have its address in the middle, which is never the same.
    let hash = match info.is_some_and(is_about_communicator) && line.len() > 24 {
        true => shape(&line[line.len() - 8..], shape(&line[5..13], seed)),
        false => shape(line, seed),
    };
    seen.admit(hash) && (!line.starts_with(b" WARN ") || sink.wants_warning(&line[6..]))
}

fn is_about_communicator(message: &[u8]) -> bool {
    ["comm 0x", "ncclComm", "[Rank "]
        .iter()
        .any(|start| message.starts_with(start.as_bytes()))
}

/// The last bytes of the host's name, in `host:pid:tid [device] file:line `.
fn host_key(before: &[u8]) -> u64 {
    let near = &before[before.len().saturating_sub(128)..];
    let ids = &near[..memrchr(b'[', near).unwrap_or(0)];
    let mut colons = (0..ids.len()).rev().take(20).filter(|&at| ids[at] == b':');
    let name = &ids[..colons.nth(1).unwrap_or(0)];
    name.last_chunk()
        .map_or(0, |last| u64::from_le_bytes(*last))
}

/// A hash in which all digits are alike.
fn shape(message: &[u8], seed: u64) -> u64 {
    const EACH: u64 = u64::MAX / 255;
    let blind = |word: &[u8; 8]| {
        let word = u64::from_le_bytes(*word);
        // Of the printable bytes, 0x30 to 0x3f alone have bit 4 set and bit 6 clear.
        let digits = (word >> 4) & !(word >> 6) & EACH;
        word & !(digits * 0x0f)
    };
    let words = message.as_chunks().0.iter().chain(message.last_chunk());
    words.fold(seed, |hash, word| mix(hash, blind(word)))
}

fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Counts of recent messages. A message that is pushed out only gets read again.
struct Seen(Vec<(u64, u32)>);

impl Seen {
    fn admit(&mut self, hash: u64) -> bool {
        let slot = &mut self.0[(hash >> 52) as usize];
        if slot.0 != hash {
            *slot = (hash, 0);
        }
        slot.1 = slot.1.saturating_add(1);
        slot.1 <= REPEATS
    }
}
