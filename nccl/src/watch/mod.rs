//! Knowing what each rank is waiting for, and ending waits that go on too long.

mod progress;
mod recorder;
mod report;
mod status;
mod watchdog;

pub(crate) use progress::{Activity, Launch, Mark, Progress};
pub(crate) use recorder::Recorder;
pub use recorder::{FlightRecord, RecordedOp};
pub(crate) use report::{Survey, gather};
pub(crate) use status::{Failure, Status};
pub(crate) use watchdog::{Control, now, watch};
