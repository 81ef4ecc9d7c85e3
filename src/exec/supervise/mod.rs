//! Seeing the tasks to their end: signals, time limits, and nothing left behind.

mod delivery;
pub mod descendants;
mod echo;
pub mod interim;
mod leftovers;
pub mod messages;
pub mod signals;
pub mod tasks;
pub mod watch;
