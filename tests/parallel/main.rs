//! Parallel programs, outer launchers and steps on several nodes.

#[path = "../support/mod.rs"]
mod support;

mod protocol;
