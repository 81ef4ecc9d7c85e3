//! Starts a step's tasks. Every task's process is forked and set up first, and only then is any of
//! them allowed to `exec`, so a failure starts none.

pub mod child;
pub mod export;
mod failure;
pub mod files;
pub mod gate;
pub mod multi_prog;
pub mod program;
pub mod streams;
