//! The flags that say when a step is ended.

use std::time::Duration;

use super::time_limit::{AdvanceSignal, TimeLimit};

const DEFAULT_GRACE_SECONDS: u32 = 30;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Ending the step")]
pub struct EndingFlags {
    /// End the step after it has run this long: a time such as 30m, 2h, 1h30m or 1d, or as in srun
    /// MINUTES, MM:SS, HH:MM:SS or D-HH[:MM[:SS]]
    #[arg(short, long, value_name = "TIME")]
    pub time: Option<TimeLimit>,
    /// Warn the tasks with the signal SIG, SECONDS before the step's --time or the Slurm job's time
    /// runs out; SECONDS is 60 by default
    #[arg(long, value_name = "SIG[@SECONDS]")]
    pub signal: Option<AdvanceSignal>,
    /// End all the tasks as soon as one task fails, and end a sweep at its first failure
    #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "1", value_parser = clap::value_parser!(u8).range(0..=1))]
    pub kill_on_bad_exit: Option<u8>,
    /// End the remaining tasks this many seconds after the first task has ended; 0 lets them run on
    #[arg(short = 'W', long, value_name = "SECONDS")]
    pub wait: Option<u32>,
    /// When steprun ends the tasks, give them this many seconds between SIGTERM and SIGKILL
    /// [default: 30]
    #[arg(long, value_name = "SECONDS")]
    pub grace: Option<u32>,
}

/// The rules for ending one set of processes: the tasks, their prologs or their epilogs.
#[derive(Clone, Copy, Debug)]
pub struct EndPolicy {
    /// What messages call one of the processes, such as "task" or "task prolog".
    pub noun: &'static str,
    /// How long the tasks, their prologs or their epilogs may run, counted from the step's start.
    pub time_limit: Option<Duration>,
    /// Whether the failure of one task, prolog or epilog ends all the others
    /// (`--kill-on-bad-exit`).
    pub end_on_failure: bool,
    /// How long the other tasks, prologs or epilogs may run after the first of them has ended
    /// (`--wait`).
    pub wait_after_first: Option<Duration>,
    /// The time between `SIGTERM` and `SIGKILL` when steprun ends a step's processes.
    pub grace: Duration,
    /// Whether background processes that the tasks, prologs or epilogs leave running are ended with
    /// them.
    pub ends_leftovers: bool,
}

impl EndingFlags {
    /// Returns the rules for ending the step's tasks.
    pub fn policy(&self) -> EndPolicy {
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

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}
