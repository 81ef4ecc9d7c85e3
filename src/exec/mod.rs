//! Starts the processes of an admitted step, and sees them to their end.
//!
//! The steprun that the user started is the step's `launcher`. It makes the cgroups and forks the
//! `keeper`, which forks the tasks (`launch`), passes their input and output on (`relay`) and waits
//! for them (`supervise`). Under `--per-rank` and `steprun-starter` there is no launcher: the process
//! becomes the task itself (`in_place`).

pub mod commands;
pub mod container_tasks;
pub mod environment;
pub mod in_place;
mod keeper;
mod keeper_watch;
pub mod launch;
pub mod launcher;
pub mod preflight;
pub mod relay;
pub mod supervise;

use steprun_ledger::Ticket;
use steprun_plan::Plan;

use self::supervise::messages::Messages;
use crate::containers::Containers;
use crate::multinode::World;
use crate::multinode::parallel::Peers;
use crate::step::Step;

/// A step that is ready to start: it has its plan, has reserved its resources, and has waited for
/// its other nodes to get as far.
pub struct AdmittedStep<'a> {
    pub step: Step<'a>,
    pub plan: Plan,
    /// Where this node's tasks stand among those of all the step's nodes.
    pub world: World,
    /// The number of tasks on each of the step's nodes.
    pub tasks_by_node: Vec<usize>,
    pub peers: Peers,
    /// The step's entry in the ledger. Dropping it releases the step's GPUs, CPUs and memory.
    pub ticket: Ticket,
}

impl AdmittedStep<'_> {
    /// Returns a writer of messages that names the step in each line, because steps that run side by
    /// side share a terminal or a log.
    pub fn messages(&self) -> Messages {
        let subject = format!("step {} ({})", self.ticket.step_id, self.step.spec.step_name());
        Messages::new(self.step.logger, subject)
    }

    /// Ends the step's containers, and then releases the step's GPUs, CPUs and memory. If a
    /// container may still be running, those stay reserved for as long as any process of the step
    /// lives.
    fn end_hold(self, containers: Option<Containers>) {
        if let Some(containers) = containers
            && let Err(warning) = containers.end()
        {
            self.messages().say(warning);
            std::mem::forget(self.ticket);
        }
    }
}
