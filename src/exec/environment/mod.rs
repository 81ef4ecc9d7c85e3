//! Builds the environment variables that each task gets on top of the user's own.

mod slurm;
mod torch;

use std::fmt::{Display, Write};

use steprun_discover::job::Job;
use steprun_plan::Plan;
use steprun_plan::node::Node;
use steprun_plan::node::visibility::Variable;

use crate::exec::launch::export::Environment;
use crate::multinode::World;
use crate::multinode::parallel::Peers;

/// The facts about a step from which its tasks' variables are made.
#[derive(Clone, Copy)]
pub struct StepVariables<'a> {
    pub node: &'a Node,
    pub allocation: &'a Job,
    pub plan: &'a Plan,
    pub world: &'a World,
    pub step_id: &'a str,
    /// The part of `STEPRUN_CONTEXT` by which a nested step finds this step's record in the ledger.
    pub lineage: &'a str,
}

impl StepVariables<'_> {
    /// Returns all the variables that steprun sets or unsets for the task of this local rank, with those
    /// by which the task finds its `peers`. `inherited` is the environment that the task starts from.
    pub fn with_peers(&self, rank: usize, peers: &Peers, inherited: &Environment) -> Vec<Variable> {
        let mut variables = self.variables(rank);
        variables.extend(peers.variables(|name| inherited.get(name).is_some()));
        if let Some(master) = peers.torch_master() {
            variables.extend(self.torch_variables(rank, &master.address, master.port));
            let defaults = self.torch_defaults(rank);
            variables.extend(defaults.filter(|(name, _)| inherited.get(name).is_none()));
        }
        variables
    }

    /// Returns the variables to set or unset for the task of this local rank.
    pub fn variables(&self, rank: usize) -> Vec<Variable> {
        let task = &self.plan.tasks[rank];
        let memory = self.plan.memory.or(self.allocation.memory);
        let mut context = self.allocation.surroundings.clone() + self.lineage;
        // Tell a nested step which of the job's GPUs this step left out, so that it can still ask
        // for them. If the task is bound to only some of the step's GPUs, its nested steps may use
        // only the task's GPUs.
        if task.gpus.len() == self.plan.gpus.len() {
            for gpu in &self.plan.left_out_gpus {
                let _ = write!(context, " left_out={gpu}");
            }
        }
        let sharing = tasks_sharing_memory(self.allocation, self.plan);
        if memory.is_some() && sharing > 1 {
            let _ = write!(context, " {SHARING_MEMORY}{sharing}");
        }
        let mut variables = vec![
            set("STEPRUN_RANK", self.world.global_rank(rank)),
            set("STEPRUN_LOCAL_RANK", rank),
            set("STEPRUN_NTASKS", self.world.tasks),
            set("STEPRUN_JOB_ID", self.allocation.job.as_deref().unwrap_or_default()),
            set("STEPRUN_STEP_ID", self.step_id),
            set("STEPRUN_CPUS", &task.cpus),
            set("STEPRUN_GPUS", comma_separated(&task.gpus)),
            ("STEPRUN_MEMORY", memory.map(|memory| memory.to_string())),
            set("STEPRUN_CONTEXT", context),
        ];
        if let Some(job) = &self.allocation.slurm {
            slurm::add(&mut variables, self, job, rank);
        }
        variables.extend_from_slice(&task.env);
        variables
    }
}

/// The prefix of the word in `STEPRUN_CONTEXT` that says how many tasks share the limit in
/// `STEPRUN_MEMORY`. The word is present only if several do.
const SHARING_MEMORY: &str = "sharing_memory=";

/// Returns how many tasks on this node share the step's memory limit. A nested step with no limit
/// of its own shares the enclosing step's, and every task of the enclosing step is assumed to start
/// such a nested step.
pub fn tasks_sharing_memory(allocation: &Job, plan: &Plan) -> u64 {
    let own_tasks = plan.tasks.len() as u64;
    if plan.memory.is_some() || allocation.parent_step.is_none() {
        return own_tasks;
    }
    let context = std::env::var("STEPRUN_CONTEXT").unwrap_or_default();
    let outer_tasks =
        context.split(' ').find_map(|word| word.strip_prefix(SHARING_MEMORY)?.parse().ok());
    own_tasks.saturating_mul(outer_tasks.unwrap_or(1).max(1))
}

fn set(name: &'static str, value: impl ToString) -> Variable {
    (name, Some(value.to_string()))
}

fn comma_separated(items: impl IntoIterator<Item: Display>) -> String {
    let mut list = String::new();
    for item in items {
        let _ = write!(list, "{item},");
    }
    list.pop();
    list
}
