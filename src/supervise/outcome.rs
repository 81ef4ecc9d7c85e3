//! How tasks and steps end, and the exit status that comes of it.

use std::fmt;

use super::signals;
use crate::exit;
use crate::sys::process::End;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskEnd {
    pub end: End,
    /// We had begun to end the step, so its status says nothing about the task.
    pub by_us: bool,
    pub out_of_memory: bool,
}

impl TaskEnd {
    pub fn status(&self) -> u8 {
        match self.end {
            End::Exited(status) => status,
            End::Killed(signal) => exit::for_signal(signal),
        }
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
