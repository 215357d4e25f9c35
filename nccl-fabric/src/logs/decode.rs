//! Opening an input: its encoding, and the kinds of file that are not text.

use std::io::{self, Cursor, Read};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::ReadError;

/// How files that people attach in place of text begin, and what to do about each.
const NOT_TEXT: &[(&[u8], &str)] = &[
    (
        b"\x1f\x8b",
        "gzip data; pipe it in with `zcat FILE | nccl-bench explain -`",
    ),
    (
        b"\xfd7zXZ",
        "xz data; pipe it in with `xzcat FILE | nccl-bench explain -`",
    ),
    (
        b"\x28\xb5\x2f\xfd",
        "zstd data; pipe it in with `zstdcat FILE | nccl-bench explain -`",
    ),
    (
        b"PK\x03\x04",
        "a zip archive or an office document; unpack it, or save it as plain text",
    ),
    (b"\x89PNG", "a picture; copy the text from the terminal"),
    (
        b"\xff\xd8\xff",
        "a picture; copy the text from the terminal",
    ),
    (b"%PDF-", "a PDF document; copy the text from the terminal"),
    (b"{\\rtf", "rich text; save it as plain text"),
    (b"\xff\xfe\0\0", "UTF-32 text; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32 text; save it as UTF-8"),
];

/// `input` as UTF-8 if it is UTF-16, and otherwise as it is.
pub(super) fn open<'a>(mut input: impl Read + 'a) -> Result<Box<dyn Read + 'a>, ReadError> {
    let mut start = Vec::new();
    fill(&mut input, &mut start, 512)?;
    if let Some((_, what)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(ReadError::NotText(what));
    }
    let encoding = utf16(&start);
    let whole = Cursor::new(start).chain(input);
    Ok(match encoding {
        Some(_) => Box::new(
            DecodeReaderBytesBuilder::new()
                .encoding(encoding)
                .build(whole),
        ),
        None => Box::new(whole),
    })
}

/// Reads until `buffer` holds `length` bytes, and returns whether the input ended first.
pub(super) fn fill(input: &mut dyn Read, buffer: &mut Vec<u8>, length: usize) -> io::Result<bool> {
    let wanted = length.saturating_sub(buffer.len());
    Ok(input.take(wanted as u64).read_to_end(buffer)? < wanted)
}

fn utf16(start: &[u8]) -> Option<&'static Encoding> {
    if let Some((encoding, _)) = Encoding::for_bom(start) {
        return (encoding == UTF_16LE || encoding == UTF_16BE).then_some(encoding);
    }
    // With no byte-order mark: in mostly ASCII text, every other byte is zero.
    let mostly = |zero: usize| {
        let ascii = |pair: &&[u8]| pair[zero] == 0 && pair[1 - zero] != 0;
        start.chunks_exact(2).filter(ascii).count() * 3 > start.len()
    };
    if mostly(1) {
        Some(UTF_16LE)
    } else {
        mostly(0).then_some(UTF_16BE)
    }
}
