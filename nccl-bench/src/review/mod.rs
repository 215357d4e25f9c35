//! `explain`, `compare` and `report`.
