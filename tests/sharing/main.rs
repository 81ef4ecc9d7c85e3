//! Steps side by side: holds, the queue, the state directory, and what `stepctl` shows of them.

extern crate support;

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
mod signals;
mod state_directory;
mod stress;
mod sweep;
mod usage;
mod users;

use support::cgroups as job;
