//! Rank discovery and rendezvous.
