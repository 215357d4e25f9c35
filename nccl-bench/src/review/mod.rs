//! The commands that read results: `explain`, `compare` and `report`.

mod changes;
mod chart;
mod compare;
mod csv;
mod explain;
mod input;
mod page;
mod report;

pub use self::compare::{CompareArgs, compare};
pub use self::csv::write_csv;
pub use self::explain::{ExplainArgs, explain};
pub use self::report::{ReportArgs, report};
