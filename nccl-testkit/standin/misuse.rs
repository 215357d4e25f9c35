//! Reports of what would be undefined behaviour on the real libraries.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::settings::settings;

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub fn count() -> usize {
    COUNT.load(Ordering::SeqCst)
}

/// Writes one line on stderr, in a single write so that ranks do not interleave.
pub fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("nccl-testkit: {message}\n").as_bytes());
}

/// Counts and prints a misuse.
pub fn report(message: &str) {
    COUNT.fetch_add(1, Ordering::SeqCst);
    say(&format!("MISUSE: {message}"));
}

/// Reports a misuse that could crash the real library, and aborts unless told to go on.
pub fn fatal(message: &str) {
    report(message);
    if settings().abort_on_misuse {
        say("aborting; set NCCL_TESTKIT_MISUSE=report to go on instead");
        std::process::abort();
    }
}
