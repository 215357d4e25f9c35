//! `doctor` and `env`, and the snapshots of hosts that other commands use too.

mod doctor;
mod env;
mod local;
mod sources;

use std::io::{self, ErrorKind, Write};

pub use doctor::{DoctorArgs, doctor};
pub use env::{EnvArgs, env};
pub use local::snapshot;
pub use sources::{exchange, in_cable_order, remote_snapshots};

/// Writes to standard output. A reader that has left does not change the exit status.
fn print(text: &str) -> io::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
