//! Results and verdicts.
