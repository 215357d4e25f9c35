//! `gradients`.
