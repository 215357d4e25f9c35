//! Reading logs and tables.
