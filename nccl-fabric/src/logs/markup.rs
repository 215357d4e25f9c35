//! Removing the tags that web pages and mpirun leave inside a pasted line.

use std::borrow::Cow;

use super::clean::is_digits;

/// HTML elements that end a line, and those that only decorate it.
const BREAKS: [&str; 5] = ["br", "p", "div", "pre", "tr"];
const INLINE: [&str; 10] = [
    "span",
    "code",
    "b",
    "i",
    "em",
    "strong",
    "mark",
    "font",
    "a",
    "blockquote",
];
/// A longer tag or character reference is taken for text.
const MAX_TAG: usize = 256;

/// `text` without HTML's tags and numbered character references.
pub(super) fn without_html(text: &[u8]) -> Cow<'_, [u8]> {
    let mut plain = Vec::new();
    let mut done = 0;
    for at in memchr::memchr2_iter(b'<', b'&', text) {
        let near = &text[at..text.len().min(at + MAX_TAG)];
        if at >= done
            && let Some((length, meaning)) = tag(near).or_else(|| reference(near))
        {
            plain.extend_from_slice(&text[done..at]);
            plain.extend(meaning.map(String::from).unwrap_or_default().bytes());
            done = at + length;
        }
    }
    if done == 0 {
        return Cow::Borrowed(text);
    }
    plain.extend_from_slice(&text[done..]);
    Cow::Owned(plain)
}

/// The length of the tag that `text` starts with, and what it stands for.
fn tag(text: &[u8]) -> Option<(usize, Option<char>)> {
    let rest = text.strip_prefix(b"<")?;
    let end = memchr::memchr3(b'>', b'<', b'\n', rest).filter(|&end| rest[end] == b'>')?;
    let inside = std::str::from_utf8(&rest[..end]).ok()?;
    let name = inside.trim_matches('/').split(' ').next()?;
    let is = |names: &[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
    (is(&BREAKS) || is(&INLINE)).then(|| (end + 2, is(&BREAKS).then_some('\n')))
}

/// The same for `&#160;` or `&#xa0;`.
fn reference(text: &[u8]) -> Option<(usize, Option<char>)> {
    let rest = text.strip_prefix(b"&#")?;
    let end = rest.iter().take(8).position(|&byte| byte == b';')?;
    let number = std::str::from_utf8(&rest[..end]).ok()?;
    let code = match number.strip_prefix(['x', 'X']) {
        Some(hex) => u32::from_str_radix(hex, 16),
        None => number.parse(),
    };
    Some((end + 3, Some(char::from_u32(code.ok()?)?)))
}

/// `text` without any `[1,0]<stdout>:`. mpirun tags each piece that a rank writes, and a row is
/// written in three.
pub(super) fn without_stream_tags(text: &str) -> Cow<'_, str> {
    const END: &str = "]<stdout>:";
    if memchr::memchr(b'<', text.as_bytes()).is_none() {
        return Cow::Borrowed(text);
    }
    let pieces = text.split_inclusive(END).map(|piece| {
        let tagged = piece
            .strip_suffix(END)
            .and_then(|rest| rest.rsplit_once('['));
        tagged
            .filter(|(_, job)| job.rsplit(',').next().is_some_and(is_digits))
            .map_or(piece, |(before, _)| before)
    });
    Cow::Owned(pieces.collect())
}
