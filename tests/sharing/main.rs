//! Tests of steps that run side by side: how they reserve resources and queue for them, the state
//! directory in which they record that, and `stepctl`.

mod background;
mod churn;
mod endings;
mod history;
mod holds;
mod nested;
mod orphans;
mod per_rank;
mod pinning;
mod queue;
mod released;
mod rerun;
mod signals;
mod state_directory;
mod stress;
mod sweep;
mod time_limits;
mod turns;
mod usage;
mod users;
