//! Tests of the channels that only the communicator uses.
