//! One row of an nccl-tests table, in the layout of any release.

use super::clean::is_digits;
use crate::results::{Measurement, Row, Spread};

const TYPES: [(&str, u64); 12] = [
    ("float", 4),
    ("half", 2),
    ("bfloat16", 2),
    ("double", 8),
    ("int8", 1),
    ("uint8", 1),
    ("int32", 4),
    ("uint32", 4),
    ("int64", 8),
    ("uint64", 8),
    ("f8e4m3", 1),
    ("f8e5m2", 1),
];
const OPERATORS: [&str; 7] = ["none", "sum", "prod", "max", "min", "avg", "mulsum"];

/// Bytes in one element of the type with this name.
pub(super) fn type_width(name: &str) -> Option<u64> {
    TYPES
        .iter()
        .find(|(known, _)| *known == name)
        .map(|&(_, width)| width)
}

/// The words of a line, with Markdown's table and emphasis marks counting as spaces.
#[derive(Clone)]
struct Words<'a>(&'a str);

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let gap = |byte: u8| matches!(byte, b' ' | b'|' | b'*' | b'`');
        let text = &self.0[self.0.bytes().position(|byte| !gap(byte))?..];
        let (word, rest) = text.split_at(text.bytes().position(gap).unwrap_or(text.len()));
        self.0 = rest;
        Some(word)
    }
}

/// The first three columns of a row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Start {
    pub size: u64,
    count: u64,
    datatype: &'static str,
    /// How many bytes of the line come before the size.
    pub offset: usize,
}

/// The start of the first row in `text`, and the text after it.
pub(super) fn find(text: &str) -> Option<(Start, &str)> {
    let mut words = Words(text);
    let (mut first, mut second) = (words.next()?, words.next()?);
    loop {
        let third = words.next()?;
        if is_digits(second)
            && let Some(&(datatype, _)) = TYPES.iter().find(|(name, _)| *name == third)
            // A label may touch the first column.
            && let Some(digits) = first.rsplit([':', '>', ']', ')', '"']).next()
            && let Ok(size) = digits.parse()
            && let Ok(count) = second.parse()
        {
            return Some((
                Start {
                    size,
                    count,
                    datatype,
                    offset: digits.as_ptr().addr() - text.as_ptr().addr(),
                },
                words.0,
            ));
        }
        (first, second) = (second, third);
    }
}

/// Whether `text` has a row's type, operator and root, whatever comes before them.
pub(super) fn resembles(text: &str) -> bool {
    let mut words = Words(text)
        .skip_while(|word| type_width(word).is_none())
        .skip(1);
    words.next().is_some_and(|word| OPERATORS.contains(&word))
        && words.next().is_some_and(|word| root(word).is_some())
}

/// Whether `text` starts with an operator, or with the part of one before a wrap.
pub(super) fn has_operator(text: &str) -> bool {
    let first = Words(text).next();
    first.is_some_and(|word| OPERATORS.iter().any(|operator| operator.starts_with(word)))
}

/// Whether `text` could be nothing but the later columns of a row, or pieces of them.
pub(super) fn is_values(text: &str) -> bool {
    let value = |(index, word): (usize, &str)| {
        word.bytes()
            .all(|b| b.is_ascii_digit() || b".,e+-N/A:".contains(&b))
            || index == 0 && OPERATORS.iter().any(|operator| operator.ends_with(word))
    };
    Words(text).next().is_some() && Words(text).enumerate().all(value)
}

/// Whether `text` ends in the four columns of one placement.
pub(super) fn ends_in_placement(text: &str) -> bool {
    let mut words = text.split_ascii_whitespace().rev();
    let mut last = || words.next().unwrap_or_default();
    check(last()).is_some()
        && bandwidth(last(), true).is_some()
        && bandwidth(last(), true).is_some()
        && time(last(), true).is_some()
}

/// The columns that `text` starts with, if other output begins right after one of them.
pub(super) fn before_other_output(text: &str) -> Option<&str> {
    let mut words = Words(text);
    optional(&mut words, |word| OPERATORS.contains(&word).then_some(()));
    let mut rest = words.0;
    loop {
        rest = rest.trim_start_matches(|c| matches!(c, '0'..='9' | ' ' | '.' | '-'));
        let marks = ["N/A", "e+", "e-"];
        match marks.iter().find_map(|mark| rest.strip_prefix(mark)) {
            Some(after) => rest = after,
            None => break,
        }
    }
    let own = &text[..text.len() - rest.len()];
    // Each piece that nccl-tests writes ends in a root or in a `#wrong` column.
    let last = Words(own).last().filter(|last| own.ends_with(last))?;
    let whole = root(last).is_some() || check(last).is_some();
    let other = rest.starts_with(|c: char| c.is_ascii_alphabetic() || "#(<".contains(c));
    (whole && other && !is_values(rest)).then_some(own)
}

/// How far the columns after a row's start could be read.
pub(super) enum Parsed<'a> {
    /// The whole row, and the text after it.
    Whole(Columns, &'a str),
    /// Right so far; the out-of-place half is there if it was complete.
    Unfinished(Columns),
    Invalid,
}

/// The columns after a row's start.
#[derive(Default)]
pub(super) struct Columns {
    redop: Option<&'static str>,
    root: Option<i64>,
    halves: [Option<Measurement>; 2],
    /// An old `error` column, which holds the largest difference and no count, reached 1.
    pub large_error: bool,
}

impl Columns {
    pub fn is_wrong(&self) -> bool {
        self.halves.iter().flatten().any(Measurement::is_wrong)
    }

    /// Whether one sweep could print this row after `last`.
    pub fn can_follow(&self, start: Start, last: &Row) -> bool {
        let reduces = |redop: Option<&str>| redop.is_some_and(|name| name != "none");
        let rooted = |root: Option<i64>| root.is_some_and(|root| root >= 0);
        let same_operation = reduces(self.redop) == reduces(last.redop.as_deref())
            && rooted(self.root) == rooted(last.root);
        let same_loop = last.datatype.as_deref() == Some(start.datatype)
            && (self.redop, self.root) == (last.redop.as_deref(), last.root);
        let blocks = |size: u64, count: u64| size.checked_div(count);
        let shapes = blocks(start.size, start.count).zip(blocks(last.size, last.count));
        // Small sizes may round to the same one.
        let grows = start.size > last.size || start.size == last.size && start.size < 1 << 16;
        // Only `alltoallv`, whose in-place half is never checked, has no fixed shape.
        let checked = self.halves[1]
            .as_ref()
            .is_some_and(|half| half.wrong.is_some());
        let same_shape = !checked || shapes.is_none_or(|(new, old)| new == old);
        same_operation && (!same_loop || grows && same_shape)
    }

    pub fn into_row(self, start: Start) -> Row {
        let [out_of_place, in_place] = self.halves;
        Row {
            datatype: Some(start.datatype.to_owned()),
            redop: self.redop.map(str::to_owned),
            root: self.root,
            out_of_place,
            in_place,
            ..Row::new(start.size, start.count)
        }
    }
}

/// Reads the columns after a row's start. With `exact`, as for text that was joined from several
/// lines, each figure must have the decimals that nccl-tests prints.
pub(super) fn parse(text: &str, exact: bool) -> Parsed<'_> {
    let mut columns = Columns::default();
    let mut words = Words(text);
    match read(&mut words, exact, &mut columns) {
        Ok(()) => Parsed::Whole(columns, words.0),
        Err(Stop::Ended) => Parsed::Unfinished(columns),
        Err(Stop::Invalid) => Parsed::Invalid,
    }
}

enum Stop {
    Ended,
    Invalid,
}

fn read(words: &mut Words, exact: bool, columns: &mut Columns) -> Result<(), Stop> {
    columns.redop = optional(words, |word| {
        OPERATORS.into_iter().find(|name| *name == word)
    });
    columns.root = optional(words, root);
    for half in 0..2 {
        let time = column(words, |word| time(word, exact))?;
        let algbw = column(words, |word| bandwidth(word, exact))?;
        let busbw = column(words, |word| bandwidth(word, exact))?;
        let mut measurement = Measurement::new(time, algbw, busbw);
        match column(words, check)? {
            Check::Count(count) => measurement.wrong = Some(count),
            Check::LargeError => columns.large_error = true,
            Check::None => {}
        }
        // `-I` adds four columns to each half. The last has decimals, which `#wrong` never has.
        let fourth = words.clone().nth(3);
        if fourth.is_some_and(|word| word.contains('.') && check(word).is_none())
            && (half == 0
                || columns.halves[0]
                    .as_ref()
                    .is_some_and(|m| m.spread.is_some()))
        {
            let mut next = || column(words, real).map(Some);
            measurement.spread = Some(Spread {
                min_us: next()?,
                max_us: next()?,
                p99_us: next()?,
                cv_pct: next()?,
                interval_us: None,
            });
        }
        columns.halves[half] = Some(measurement);
    }
    Ok(())
}

fn optional<T>(words: &mut Words, read: impl Fn(&str) -> Option<T>) -> Option<T> {
    let mut ahead = words.clone();
    let value = read(ahead.next()?)?;
    *words = ahead;
    Some(value)
}

fn column<T>(words: &mut Words, read: impl Fn(&str) -> Option<T>) -> Result<T, Stop> {
    read(words.next().ok_or(Stop::Ended)?).ok_or(Stop::Invalid)
}

/// Times under 10,000 are printed with decimals, so a small whole number is a root.
fn root(word: &str) -> Option<i64> {
    word.parse().ok().filter(|root| (-1..10_000).contains(root))
}

fn real(word: &str) -> Option<f64> {
    let digit = |byte: Option<u8>| byte.is_some_and(|byte| byte.is_ascii_digit());
    let shaped = digit(word.bytes().next()) && digit(word.bytes().next_back());
    word.parse()
        .ok()
        .filter(|value: &f64| shaped && value.is_finite())
}

fn time(word: &str, exact: bool) -> Option<f64> {
    real(word).filter(|&value| !exact || word.contains('.') || value >= 10_000.0)
}

fn bandwidth(word: &str, exact: bool) -> Option<f64> {
    let two_decimals = word.len() > 3 && word.as_bytes()[word.len() - 3] == b'.';
    real(word).filter(|&value| !exact || two_decimals || value >= 1000.0)
}

enum Check {
    Count(u64),
    LargeError,
    None,
}

fn check(word: &str) -> Option<Check> {
    // A JSON log closes its string right after the last column.
    let word = word.split('"').next()?;
    if word == "N/A" {
        return Some(Check::None);
    }
    if is_digits(word) {
        return word.parse().ok().map(Check::Count);
    }
    // `#wrong` takes an exponent from a million up. Below that, this is the old `error` column,
    // where rounding gives small values and the footer says whether they were too large.
    Some(match real(word).filter(|_| word.contains('e'))? {
        value if value >= 1e6 => Check::Count(value as u64),
        value if value >= 1.0 => Check::LargeError,
        _ => Check::Count(0),
    })
}
