//! One set of processes, from their release to the end of the last.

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

pub struct RunningTasks<'a> {
    pub policy: EndPolicy,
    pub released: &'a Released,
    pub running: HashMap<Pid, usize>,
    pub ends: Vec<Option<TaskEnd>>,
    pub cause: Option<Cause>,
    pub wait_until: Option<Instant>,
    pub kill_at: Option<Instant>,
    pub named_a_failure: bool,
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
            named_a_failure: false,
            summed_peaks: 0,
        }
    }

    /// A wrapper script dies of `SIGTERM` at once. The grace period is for the program under it too.
    pub fn goes_on(&self) -> bool {
        !self.running.is_empty()
            || (self.kill_at.is_some() && self.leaderless_groups().next().is_some())
    }

    /// While a child of ours is in such a group, its id cannot become another's.
    fn leaderless_groups(&self) -> impl Iterator<Item = Pid> {
        let ended = self.released.pids.iter().filter(|task| !self.running.contains_key(task));
        let has_members = ended.copied().filter(|&group| killpg(group, None).is_ok());
        has_members.filter(|&group| descendants::is_ours(Id::PGid(group)))
    }

    pub fn signal(&self, signal: i32) {
        self.running.keys().for_each(|&task| process::signal_group(task, signal));
        self.leaderless_groups().for_each(|group| process::signal_members(group, signal));
    }

    /// A stopped task is continued first, so that it can act on `SIGTERM`.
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

    pub fn still_running(&self) -> String {
        match self.running.len() {
            0 => format!("processes of the {}s", self.policy.noun),
            count => counted(count, self.policy.noun),
        }
    }

    pub fn outcome(self) -> Outcome {
        Outcome { tasks: self.ends.into_iter().flatten().collect(), cause: self.cause }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskEnd {
    pub end: End,
    /// We had begun to end the step, so its status says nothing about the task.
    pub by_us: bool,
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

/// Why we ended a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    OutOfTime,
    /// `-K`, `-W`, or a program that could not be run: the tasks' own statuses tell.
    TaskEnded,
    /// A task asked for it, with this status.
    Aborted(u8),
    OutputFailed,
    LauncherKilled,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// In the order of their local ranks.
    pub tasks: Vec<TaskEnd>,
    pub cause: Option<Cause>,
}

impl Outcome {
    pub fn status(&self) -> u8 {
        let of_tasks = self.tasks.iter().filter(|task| !task.by_us).map(TaskEnd::status).max();
        match self.cause {
            Some(Cause::OutOfTime) => exit::OUT_OF_TIME,
            Some(Cause::OutputFailed) => exit::REFUSED,
            Some(Cause::LauncherKilled) => exit::for_signal(libc::SIGKILL),
            Some(Cause::Aborted(status)) => status,
            Some(Cause::TaskEnded) | None => of_tasks.unwrap_or(0),
        }
    }
}
