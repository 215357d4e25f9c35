//! Turning what a sweep found into text and files.

pub mod dry_run;
mod numbers;
mod output;
pub mod stored;
mod summary;
mod table;
mod tests_json;

pub use output::Output;
