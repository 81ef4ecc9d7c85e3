//! Tracks the state of a step's tasks, or of their prologs or epilogs, from their start until the
//! last has ended.

use std::collections::HashMap;
use std::fmt;
use std::time::Instant;

use nix::sys::signal::killpg;
use nix::sys::wait::Id;
use nix::unistd::Pid;
use steprun_plan::message::counted;
use steprun_sys::process::{self, End};

use super::{descendants, signals};
use crate::exec::launch::gate::Released;
use crate::exit;
use crate::spec::EndPolicy;

/// One process for each local rank, each of which leads a process group.
pub struct RunningTasks<'a> {
    pub policy: EndPolicy,
    pub released: &'a Released,
    /// The local rank of each process that has not been reaped.
    pub running: HashMap<Pid, usize>,
    /// How each local rank's process ended, once it has.
    pub ends: Vec<Option<TaskEnd>>,
    /// Why steprun is ending the tasks, if it is.
    pub cause: Option<Cause>,
    /// When `--wait` runs out. This is set when the first task ends.
    pub wait_until: Option<Instant>,
    /// When the grace period after `SIGTERM` runs out, and `SIGKILL` is due.
    pub kill_at: Option<Instant>,
    /// Whether a message has named a failed task. Only the first failure is named.
    pub has_named_failure: bool,
    /// The sum of the peak resident memory of the ended tasks, in bytes.
    pub summed_peaks: u64,
}

impl<'a> RunningTasks<'a> {
    pub fn new(released: &'a Released, policy: EndPolicy) -> Self {
        Self {
            policy,
            released,
            running: released.pids.iter().copied().zip(0..).collect(),
            ends: vec![None; released.pids.len()],
            cause: None,
            wait_until: None,
            kill_at: None,
            has_named_failure: false,
            summed_peaks: 0,
        }
    }

    /// Whether anything is left to wait for. During the grace period that includes the rest of an
    /// ended task's process group: a wrapper script dies of `SIGTERM` at once, while the program
    /// under it may still be saving its work.
    pub fn is_any_left(&self) -> bool {
        !self.running.is_empty()
            || (self.kill_at.is_some() && self.leaderless_groups().next().is_some())
    }

    /// Returns the process groups of ended tasks that still hold a child of this process. That
    /// child keeps the group's id from being reused, so the group is safe to signal.
    fn leaderless_groups(&self) -> impl Iterator<Item = Pid> {
        let ended = self.released.pids.iter().filter(|task| !self.running.contains_key(task));
        let has_members = ended.copied().filter(|&group| killpg(group, None).is_ok());
        has_members.filter(|&group| descendants::has_child(Id::PGid(group)))
    }

    /// Sends a signal to each task's whole process group.
    pub fn signal(&self, signal: i32) {
        for &task in self.running.keys() {
            process::signal_group(task, signal);
        }
        for group in self.leaderless_groups() {
            process::signal_members(group, signal);
        }
    }

    /// Sends the tasks `SIGTERM` and starts their grace period, unless that was done before.
    /// `SIGCONT` goes first, so that a stopped task can act on the signal.
    pub fn end(&mut self, cause: Cause) {
        if self.cause.is_none() {
            self.cause = Some(cause);
            self.kill_at = Some(Instant::now() + self.policy.grace);
            self.signal(libc::SIGCONT);
            self.signal(libc::SIGTERM);
        }
    }

    pub fn kill(&mut self) {
        self.kill_at = None;
        self.signal(libc::SIGKILL);
    }

    /// Returns words for the processes that are still running, such as "3 tasks", for messages.
    pub fn still_running(&self) -> String {
        match self.running.len() {
            0 => format!("processes of the {}s", self.policy.noun),
            count => counted(count, self.policy.noun),
        }
    }

    pub fn outcome(self) -> StepOutcome {
        StepOutcome { tasks: self.ends.into_iter().flatten().collect(), cause: self.cause }
    }
}

/// How one task ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskEnd {
    pub end: End,
    /// Whether steprun was already ending the step. The task's status then does not count toward
    /// the step's.
    pub ended_by_steprun: bool,
    pub out_of_memory: bool,
}

impl TaskEnd {
    pub fn status(&self) -> u8 {
        exit::for_end(self.end)
    }
}

impl fmt::Display for TaskEnd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.end {
            _ if self.out_of_memory => f.write_str("was killed for memory"),
            End::Exited(status) => write!(f, "exited with status {status}"),
            End::Killed(signal) => write!(f, "was killed by {}", signals::name(signal)),
        }
    }
}

/// Why steprun ended a step's tasks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// The step reached its `--time`.
    OutOfTime,
    /// A task ended under `-K` or `-W`, or its program could not be run. The step's status then comes
    /// from the tasks that ended by themselves.
    TaskEnded,
    /// The step is to exit with this status, because a task called `MPI_Abort` or used more than
    /// its part of a GPU.
    Aborted(u8),
    /// A relay of the tasks' input or output failed, such as on a full disk.
    OutputFailed,
    /// The steprun process that the user started was killed.
    LauncherKilled,
}

/// How all of a step's tasks on this node ended.
#[derive(Clone, Debug)]
pub struct StepOutcome {
    /// How each task ended, in the order of the local ranks.
    pub tasks: Vec<TaskEnd>,
    pub cause: Option<Cause>,
}

impl StepOutcome {
    /// Returns the step's exit status. Unless steprun ended the step for a reason with a status of its
    /// own, this is the highest status of the tasks that ended by themselves.
    pub fn status(&self) -> u8 {
        let of_tasks =
            self.tasks.iter().filter(|task| !task.ended_by_steprun).map(TaskEnd::status).max();
        match self.cause {
            Some(Cause::OutOfTime) => exit::OUT_OF_TIME,
            Some(Cause::OutputFailed) => exit::REFUSED,
            Some(Cause::LauncherKilled) => exit::for_signal(libc::SIGKILL),
            Some(Cause::Aborted(status)) => status,
            Some(Cause::TaskEnded) | None => of_tasks.unwrap_or(0),
        }
    }
}
