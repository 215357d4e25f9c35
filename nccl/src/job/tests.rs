//! Tests of what the public interface does not reach: channels, and each launcher's variables.

mod channels;
mod launchers;
