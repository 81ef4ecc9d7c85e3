//! Supervises running tasks until they end: passes signals on, keeps time limits, and ends whatever
//! the tasks leave running. The event loop is in `watch`.

mod delivery;
pub mod descendants;
mod echo;
pub mod interim;
mod leftovers;
pub mod messages;
pub mod signals;
pub mod tasks;
pub mod watch;
