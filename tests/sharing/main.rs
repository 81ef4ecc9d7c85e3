//! Tests of steps that run side by side: holds, the queue, the state directory and `stepctl`.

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
