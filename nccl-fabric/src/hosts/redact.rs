//! Keeping only what a diagnosis needs, so that a snapshot holds no secret.

/// Variables of other libraries that choose a network interface.
pub(super) const COMPANIONS: [&str; 5] = [
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "UCX_NET_DEVICES",
    "OMPI_MCA_btl_tcp_if_include",
    "OMPI_MCA_oob_tcp_if_include",
];

/// What stands for a configuration file in UTF-16, none of which NCCL can read.
pub(super) const WIDE_TEXT: &str = "\0";

pub(super) fn is_setting(name: &str) -> bool {
    let secret = [
        "TOKEN",
        "SECRET",
        "PASS",
        "CREDENTIAL",
        "AUTH",
        "_KEY",
        "APIKEY",
        "COOKIE",
    ];
    let upper = name.to_ascii_uppercase();
    let wanted = upper.starts_with("NCCL_") && !upper.starts_with("NCCL_RS_");
    (wanted || COMPANIONS.contains(&name))
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
        && !secret.iter().any(|word| upper.contains(word))
}

/// The settings and `HOME`, each ended by a NUL. An `env > environ` made by hand reads too.
pub(super) fn environ(text: &str) -> String {
    let entries: Vec<&str> = if text.contains('\0') {
        text.split('\0').collect()
    } else {
        text.trim_start_matches('\u{feff}')
            .split(['\n', '\r'])
            .collect()
    };
    let wanted = |name: &str| name == "HOME" || is_setting(name);
    entries
        .into_iter()
        .filter(|entry| entry.split_once('=').is_some_and(|(name, _)| wanted(name)))
        .flat_map(|entry| [entry, "\0"])
        .collect()
}

/// The variable that a line of `nccl.conf` was meant to set, and the text after its name.
pub(super) fn meant_name(line: &str) -> Option<(&str, &str)> {
    let line =
        line.trim_start_matches(|c: char| c.is_whitespace() || "\u{feff}\u{200b}\"'$".contains(c));
    let line = ["export", "set", "ENV", "-x", "-e"]
        .iter()
        .find_map(|word| line.strip_prefix(word)?.strip_prefix(char::is_whitespace))
        .map_or(line, str::trim_start);
    let end = line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let (name, rest) = line.split_at(end.unwrap_or(line.len()));
    is_setting(name).then_some((name, rest))
}

/// Where a shell would see a comment begin.
pub(super) fn comment_start(line: &str) -> Option<usize> {
    let mut marks = line.match_indices('#').map(|(at, _)| at);
    marks.find(|&at| line[..at].ends_with(char::is_whitespace))
}

/// The file with every line that is not a setting emptied, so that line numbers hold.
pub(super) fn conf(text: &str) -> String {
    if text.contains('\0') {
        return WIDE_TEXT.to_owned();
    }
    let mut kept = String::new();
    for piece in text.split_inclusive(['\n', '\r']) {
        let line = piece.trim_end_matches(['\n', '\r']);
        if meant_name(line).is_some() {
            kept += &line[..comment_start(line).unwrap_or(line.len())];
            kept.extend(comment_start(line).map(|_| "# ..."));
        } else if !line.is_empty() {
            kept += "#";
        }
        kept += &piece[line.len()..];
    }
    kept
}

/// The lines that hold one of `words`.
pub(super) fn lines_with(text: &str, words: &[&str]) -> String {
    let wanted = |line: &&str| words.iter().any(|word| line.contains(word));
    text.lines()
        .filter(wanted)
        .take(64)
        .flat_map(|line| [line, "\n"])
        .collect()
}

/// The kernel parameters that bear on memory registration.
pub(super) fn cmdline(text: &str) -> String {
    let wanted = |word: &&str| word.starts_with("kho=") || word.starts_with("cma=");
    text.split_whitespace()
        .filter(wanted)
        .collect::<Vec<_>>()
        .join(" ")
}
