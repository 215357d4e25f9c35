//! What a rank tells the others about itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    /// How many collectives it has entered.
    pub(crate) entered: u64,
    /// The launch that it waits in.
    pub(crate) waiting: Option<String>,
    /// Its oldest launch is behind a kernel, through a chain of this many other communicators.
    pub(crate) computing: Option<u8>,
    /// All its launches finished, and it will make no more.
    pub(crate) closed: bool,
    pub(crate) failure: Option<Failure>,
}

/// A rank's error, in a form that lets every rank report the same cause.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: Kind,
    ranks: Vec<usize>,
    report: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Deadline(Duration),
    Mismatch,
    Lost,
}

impl Failure {
    pub(crate) fn new(rank: usize, error: &Error) -> Self {
        let (kind, report) = match error {
            Error::Deadline { after, report, .. } => (Kind::Deadline(*after), report.clone()),
            Error::Mismatch { report, .. } => (Kind::Mismatch, report.clone()),
            Error::PeerLost { report, .. } => (Kind::Lost, report.clone()),
            own => {
                let (text, prefix) = (own.to_string(), format!("rank {rank}: "));
                let report = format!(
                    "rank {rank} failed: {}",
                    text.strip_prefix(&prefix).unwrap_or(&text)
                );
                return Self {
                    kind: Kind::Lost,
                    ranks: vec![rank],
                    report,
                };
            }
        };
        Self {
            kind,
            ranks: error.ranks().to_vec(),
            report,
        }
    }

    /// The same failure as an error of `rank`.
    pub(crate) fn on(self, rank: usize) -> Error {
        let Self {
            kind,
            ranks,
            report,
        } = self;
        match kind {
            Kind::Deadline(after) => Error::Deadline {
                rank,
                after,
                ranks,
                report,
            },
            Kind::Mismatch => Error::Mismatch {
                rank,
                ranks,
                report,
            },
            Kind::Lost => Error::PeerLost {
                rank,
                ranks,
                report,
            },
        }
    }
}
