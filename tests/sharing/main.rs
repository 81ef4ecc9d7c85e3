//! Steps side by side: holds, the queue, the state directory, and what `stepctl` shows of them.

#[path = "../confinement/job.rs"]
#[allow(dead_code, reason = "the confinement tests use the rest")]
mod job;
#[path = "../support/mod.rs"]
mod support;

mod accounting;
mod background;
mod churn;
mod endings;
mod holds;
mod nested;
mod orphans;
mod per_rank;
mod pinning;
mod queue;
mod released;
mod signals;
mod state_directory;
mod stress;
mod sweep;
mod usage;
mod users;
