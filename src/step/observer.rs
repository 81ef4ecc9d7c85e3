//! Reports a step's progress to the program that started the step, such as the reader of
//! `--status-fd`.

use serde::Serialize;
use steprun_plan::{Allocation, Plan};

/// The program that started a step and follows its progress: the reader of `--status-fd`, the
/// `steprun --async` that waits to print the step's id, or the sweep of which the step is an item.
///
/// Each observer implements the events that it cares about. A method may block, which delays the
/// step, or end the process, which calls the step off.
#[expect(unused_variables, reason = "the default methods ignore their events")]
pub trait Observer {
    /// The step has its id, and is about to wait for other steps to release the resources that it
    /// needs.
    fn queued(&self, job: &Allocation, step_id: &str) {}

    /// The step has its plan and holds what it needs. No task has started yet.
    fn admitted(&self, job: &Allocation, step_id: &str, plan: &Plan) {}

    /// All the step's tasks have ended, and this is how one of them did.
    fn task_ended(&self, task: &TaskEnd) {}

    /// The tasks left background processes running, and steprun killed those processes.
    fn killed_leftovers(&self) {}

    /// The step ended because a signal asked it to.
    fn cancelled(&self) {}

    /// `--dry-run --json` is about to print `plan`, to which the observer may add keys.
    fn add_to_dry_run(&self, plan: &mut serde_json::Value) {}

    /// steprun refused the step, or could not start or supervise it.
    fn error(&self, error: &anyhow::Error) {}
}

/// The observer of a step that no program follows.
pub struct Unobserved;

impl Observer for Unobserved {}

/// How one task ended. The field names are keys of `--status-fd`'s JSON.
#[derive(Serialize)]
pub struct TaskEnd {
    pub rank: usize,
    pub status: u8,
    /// The signal that killed the task, if one did.
    pub signal: Option<i32>,
    pub ended_by_steprun: bool,
    pub out_of_memory: bool,
}
