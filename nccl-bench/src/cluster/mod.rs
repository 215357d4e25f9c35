//! `doctor` and `env`.
