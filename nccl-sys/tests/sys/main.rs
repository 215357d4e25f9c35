//! Tests of loading and inspecting libraries: small fakes by default, NVIDIA's own when ignored
//! tests are run.

mod fake;
mod inspect;
mod load;
mod wheels;
