//! The commands that read results: `explain`, `compare` and `report`.

mod csv;

pub use self::csv::write_csv;
