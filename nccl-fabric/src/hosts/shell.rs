//! Writing words that a shell reads back unchanged.

/// `text` as one shell word.
///
/// Unlike `shlex`, this leaves `NAME=a,b` bare, because `$(nccl-bench env --format mpirun)`
/// would pass quotes on as they are.
pub(super) fn quote(text: &str) -> String {
    let plain = |b: u8| b.is_ascii_alphanumeric() || b"_-+.,:/@%=".contains(&b);
    if !text.is_empty() && !text.starts_with('=') && text.bytes().all(plain) {
        text.to_owned()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

pub(super) fn export(name: &str, value: &str) -> String {
    format!("export {name}={}", quote(value))
}

/// The start of a command that changes `path`.
pub(super) fn sudo_for(path: &str) -> &'static str {
    if path.starts_with("/etc/") {
        "sudo "
    } else {
        ""
    }
}

pub(super) fn sed(script: &str, path: &str) -> String {
    format!("{}sed -i {} {}", sudo_for(path), quote(script), quote(path))
}

/// A command that replaces one line of a file.
pub(super) fn replace_line(path: &str, line: usize, text: &str) -> String {
    sed(&format!("{line}c {}", text.replace('\\', r"\\")), path)
}

/// A command that turns one line of a file into a comment.
pub(super) fn comment_out(path: &str, line: usize) -> String {
    sed(&format!("{line}s/^/#/"), path)
}

/// `a, b, c`.
pub(super) fn listed<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    joined(items, ", ")
}

/// The distinct items, in order.
pub(super) fn joined<T: AsRef<str>>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    let mut distinct: Vec<String> = Vec::new();
    for item in items {
        if !distinct.iter().any(|seen| seen == item.as_ref()) {
            distinct.push(item.as_ref().to_owned());
        }
    }
    distinct.join(separator)
}
