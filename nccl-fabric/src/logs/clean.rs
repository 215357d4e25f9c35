//! Undoing what terminals, launchers and web pages do to a line.

use std::borrow::Cow;

/// Escapes that web pages, Markdown and JSON logs leave in copied text.
const ESCAPES: &[(&str, &str)] = &[
    ("&gt;", ">"),
    ("&lt;", "<"),
    ("&amp;", "&"),
    ("&quot;", "\""),
    ("&nbsp;", " "),
    ("\\u003e", ">"),
    ("\\u003c", "<"),
    ("\\n", "\n"),
    ("\\r", "\n"),
    ("\\t", " "),
    ("\\_", "_"),
    ("\\#", "#"),
    ("\\[", "["),
    ("\\]", "]"),
    ("\\<", "<"),
    ("\\>", ">"),
    ("\\-", "-"),
];

/// The escape character, and the ways in which programs show it.
const ESC: &[&str] = &[
    "\x1b", "^[", "\u{241b}", "\\u001b", "\\x1b", "\\033", "#033",
];

/// `bytes` as plain text: no colour codes, escapes or unusual spaces, and `\n` ending each line.
pub(super) fn clean(bytes: &[u8]) -> Cow<'_, str> {
    let unusual = |byte: u8| {
        !(b' '..=b'~').contains(&byte) & (byte != b'\n') | matches!(byte, b'&' | b'\\' | b'^')
    };
    // Folding, with no early exit, lets the compiler use vector instructions.
    if !bytes.iter().fold(false, |any, &byte| any | unusual(byte))
        && let Ok(text) = std::str::from_utf8(bytes)
        && !text.contains("#033")
    {
        return Cow::Borrowed(text);
    }
    let mut plain = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        push_plain(chunk.valid(), &mut plain);
        // In a Windows code page, the likeliest stray byte is a no-break space.
        plain.extend(chunk.invalid().iter().map(|_| ' '));
    }
    Cow::Owned(plain)
}

fn push_plain(mut text: &str, plain: &mut String) {
    loop {
        let ordinary = |b: u8| (b' '..=b'~').contains(&b) && !b"&\\^#".contains(&b);
        let (run, rest) = text.split_at(text.bytes().take_while(|&b| ordinary(b)).count());
        plain.push_str(run);
        text = rest;
        let Some(c) = text.chars().next() else { return };
        if let Some(rest) = ESC.iter().find_map(|esc| text.strip_prefix(esc)) {
            text = after_control_sequence(rest);
            continue;
        }
        if let Some((from, to)) = ESCAPES.iter().find(|(from, _)| text.starts_with(from)) {
            plain.push_str(to);
            text = &text[from.len()..];
            continue;
        }
        text = &text[c.len_utf8()..];
        match c {
            '\r' if text.starts_with(['\n', '\r']) => {}
            '\r' | '\n' | '\u{85}' | '\u{2028}' | '\u{2029}' => plain.push('\n'),
            '\u{2010}'..='\u{2014}' | '\u{2212}' => plain.push('-'),
            '\u{2018}' | '\u{2019}' => plain.push('\''),
            '\u{201c}' | '\u{201d}' => plain.push('"'),
            '\u{2192}' => plain.push_str("->"),
            '\u{2502}' => plain.push('|'),
            '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' => {}
            c if c.is_whitespace() => plain.push(' '),
            c if c.is_control() => {}
            c => plain.push(c),
        }
    }
}

/// What follows a terminal control sequence, given what follows its escape character.
fn after_control_sequence(text: &str) -> &str {
    if let Some(rest) = text.strip_prefix('[') {
        let rest = rest.trim_start_matches(|c| (' '..='?').contains(&c));
        rest.strip_prefix(|c| ('@'..='~').contains(&c))
            .unwrap_or(rest)
    } else if text.starts_with(']') {
        text.trim_start_matches(|c| !matches!(c, '\x07' | '\x1b' | '\n' | '\r'))
    } else {
        text.strip_prefix("(B").unwrap_or(text)
    }
}

/// `line` without the quoting and launcher labels before it. Spaces after the last label stay.
pub(super) fn unlabelled(mut line: &str) -> &str {
    for _ in 0..8 {
        match after_label(line.trim_start()) {
            Some(rest) => line = rest,
            None => break,
        }
    }
    line
}

fn after_label(line: &str) -> Option<&str> {
    if let Some(rest) = line.strip_prefix('>') {
        return Some(rest.strip_prefix(' ').unwrap_or(rest));
    }
    let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
    if line.starts_with('[') {
        // mpirun's `[1,0]<stdout>:`, torchrun's `[default0]:` and kubectl's `[pod/name/main]`.
        let (inside, after) = line.split_once(']')?;
        let tags = [":", "<stdout>:", "<stderr>:"];
        let tagged = tags.iter().find_map(|tag| after.strip_prefix(tag));
        tagged.or(inside.starts_with("[pod/").then_some(after))
    } else if line.starts_with('(') {
        // Ray's `(Worker pid=1, ip=10.0.0.2)`.
        let (inside, after) = line.split_once(')')?;
        inside.contains("pid=").then_some(after)
    } else if word.starts_with(|c: char| c.is_ascii_digit()) {
        // srun's `0:`, and a container log's `2026-01-02T03:04:05Z`.
        let task = word.strip_suffix(':').is_some_and(is_digits);
        let stamp = word.len() >= 19 && word.as_bytes()[10] == b'T';
        (task || stamp).then_some(rest)
    } else {
        // Compose's `worker-1  |`.
        rest.trim_start().strip_prefix('|')
    }
}

/// Whether `text` is one or more ASCII digits.
pub(super) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// What follows the first `key` in `text`, without leading spaces.
pub(super) fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    // For text this short, building a searcher takes longer than the search.
    let (bytes, key) = (text.as_bytes(), key.as_bytes());
    let last = key.len().checked_sub(1)?;
    let ends = memchr::memchr_iter(key[last], bytes);
    let at = ends
        .filter_map(|end| end.checked_sub(last))
        .find(|&at| bytes[at] == key[0] && bytes[at..].starts_with(key))?;
    Some(text[at + key.len()..].trim_ascii_start())
}

/// The start of `text`, up to a space or a comma.
pub(super) fn word(text: &str) -> &str {
    text.split([' ', ',']).next().unwrap_or_default()
}

/// The number that `text` starts with.
pub(super) fn leading<T: std::str::FromStr>(text: &str) -> Option<T> {
    text[..text.bytes().take_while(u8::is_ascii_digit).count()]
        .parse()
        .ok()
}

/// The number that follows the first `key` in `text`.
pub(super) fn number_after<T: std::str::FromStr>(text: &str, key: &str) -> Option<T> {
    leading(after(text, key)?)
}

/// At most `limit` bytes of `text`.
pub(super) fn cut(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}
