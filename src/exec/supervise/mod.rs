//! Seeing the tasks to their end: signals, time limits, and nothing left behind.

mod delivery;
pub mod descendants;
mod echo;
pub mod interim;
pub mod keeper;
mod leftovers;
pub mod messages;
pub mod signals;
pub mod tasks;
mod time_limit;
pub mod watch;

use std::time::Duration;

pub use self::time_limit::{AdvanceSignal, TimeLimit};

/// The flags that say when a step is ended.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Ending the step")]
pub struct EndingFlags {
    /// End the step after this long: minutes, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]
    #[arg(short, long, value_name = "TIME")]
    pub time: Option<TimeLimit>,
    /// Send the tasks SIG this long before --time or the Slurm job runs out [default: 60]
    #[arg(long, value_name = "SIG[@SECONDS]")]
    pub signal: Option<AdvanceSignal>,
    /// End the step as soon as a task fails
    #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1", value_parser = clap::value_parser!(u8).range(0..=1))]
    pub kill_on_bad_exit: Option<u8>,
    /// End the step this long after the first task has ended; 0 never does
    #[arg(short = 'W', long, value_name = "SECONDS")]
    pub wait: Option<u32>,
    /// When ending the step, how long tasks have between SIGTERM and SIGKILL [default: 30]
    #[arg(long, value_name = "SECONDS")]
    pub grace: Option<u32>,
}

/// When one set of processes is ended: the tasks, their prologs or their epilogs.
#[derive(Clone, Copy, Debug)]
pub struct EndPolicy {
    /// What its members are called in messages.
    pub noun: &'static str,
    /// Counted from the step's start.
    pub time_limit: Option<Duration>,
    pub end_on_failure: bool,
    pub wait_after_first: Option<Duration>,
    pub grace: Duration,
    /// Whether what its members leave running is ended with them.
    pub ends_leftovers: bool,
}

impl EndingFlags {
    pub fn policy(&self) -> EndPolicy {
        const DEFAULT_GRACE_SECONDS: u32 = 30;
        let seconds = |count: u32| Duration::from_secs(count.into());
        EndPolicy {
            noun: "task",
            time_limit: self.time.and_then(|limit| limit.0),
            end_on_failure: self.kill_on_bad_exit == Some(1),
            wait_after_first: self.wait.filter(|&count| count > 0).map(seconds),
            grace: seconds(self.grace.unwrap_or(DEFAULT_GRACE_SECONDS)),
            ends_leftovers: true,
        }
    }
}
