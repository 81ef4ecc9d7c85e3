//! The Slurm steps that a sweep's items run in: one on each of the job's nodes.

use anyhow::Result;
use steprun_plan::message::Notice;

use super::this_node;
use crate::multinode::outer::{Outer, SrunHandoff};
use crate::multinode::parallel::hosts::Hosts;
use crate::multinode::parallel::task_counts::idle_plan;
use crate::slurm::{self, SrunCall};
use crate::spec::StepSpec;
use crate::step::facts::Facts;

/// The nodes of a Slurm job that a sweep uses, and the `srun` call that starts steprun on each.
pub struct SlurmSteps {
    pub nodes: Vec<String>,
    /// For each node, the call of `srun` that starts the steprun which launches the sweep's items
    /// there.
    pub calls: Vec<SrunCall>,
    /// Whether the node that the sweep was started on is among `nodes`.
    pub has_ours: bool,
}

impl SlurmSteps {
    /// Plans one Slurm step on each node to run a sweep's items. Returns `None` if this process is
    /// to run the items itself. That is so outside a Slurm job, with `--local`, and where each item
    /// has several nodes and so is a Slurm step of its own.
    pub fn plan(spec: &StepSpec, facts: &Facts) -> Result<Option<Self>> {
        let asked_nodes = facts.request.nodes();
        if asked_nodes > Some(1)
            || !slurm::starts_steps(spec, facts)
            || Outer::find(&facts.allocation)?.is_some()
        {
            return Ok(None);
        }
        let hosts = Hosts::chosen(spec, facts)?;
        let plan = match idle_plan(facts, &facts.request) {
            Ok(plan) => plan,
            // As with `srun`, a request that one node cannot hold is spread over the job's nodes.
            Err(_) if asked_nodes.is_none() && hosts.count > 1 => return Ok(None),
            Err(refusal) => return Err(refusal.into()),
        };

        let nodes = hosts.names()?;
        let mut calls = SrunCall::for_each_host(spec, facts, &plan, &nodes)?;
        for call in &mut calls {
            call.handoff.sweep_from = Some(this_node(facts));
            // The variable by which one steprun instructs another through `srun` is unset for the
            // sweep's items, so that an item's tasks see a step of one node that no `srun` has
            // spread.
            call.handoff.variables.push((SrunHandoff::VARIABLE.into(), None));
        }
        Ok(Some(Self { nodes, calls, has_ours: hosts.has_ours }))
    }

    /// Returns what `--dry-run` and `--verbose` print about the sweep's Slurm steps.
    pub fn describe(&self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if self.nodes.len() > 1 {
            let nodes = self.nodes.join(", ");
            notices
                .push(Notice::detail(format!("each item runs on one of the nodes {nodes:.200}")));
        }
        notices.extend(self.calls.first().map(SrunCall::description));
        notices
    }
}
