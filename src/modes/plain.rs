//! Runs one ordinary step through all its stages, from choosing its nodes to its exit status.

use anyhow::Result;
use steprun_helper::call::RootHandover;
use steprun_plan::Enforceable;

use super::stages::{admit, meet_other_nodes};
use super::{dry_run, slips, through_srun};
use crate::exec::launcher;
use crate::multinode::outer::{NodeBarrier, SrunHandoff};
use crate::multinode::parallel::nodes::NodeLayout;
use crate::slurm;
use crate::slurm::spread::ExactSize;
use crate::step::Step;
use crate::step::admit::hold_request;
use crate::step::confine::Confiner;

/// What connects a step to the process that started it. A step that a user typed has none of these.
#[derive(Default)]
pub struct Surroundings<'a> {
    /// What the steprun that called `srun` has told this node of the step.
    pub handoff: Option<&'a SrunHandoff>,
    /// The connection by which the step's nodes start together or not at all.
    pub barrier: Option<NodeBarrier>,
    /// If a resource manager has run steprun as root, the connection to the process that stayed
    /// root.
    pub from_root: Option<RootHandover>,
}

/// Decides which nodes the step has and whether `srun` starts it, and runs it.
pub fn run(step: Step<'_>, surroundings: Surroundings<'_>) -> Result<u8> {
    let Surroundings { handoff, barrier, from_root } = surroundings;
    let facts = step.facts;
    if !facts.node.live {
        let layout = NodeLayout::settle(step, None)?;
        return dry_run::show(step, &layout.request, &Enforceable::nothing(Enforceable::NO_HOST));
    }
    let mut layout = NodeLayout::settle(step, handoff)?;
    let (channel, waiting) = from_root.map(|root| (root.channel, root.waiting)).unzip();
    let mut confiner = if step.spec.sweep.is_sweep() && handoff.is_none() {
        Confiner::for_many_steps(&facts.config, &facts.node)?
    } else {
        Confiner::find(&facts.config, &facts.node, channel)?
    };

    if let Some(spread) = &layout.spread {
        let size = ExactSize::of(facts, spread);
        if !spread.may_stay || size.is_some() {
            return through_srun::spread(step, confiner, &layout, spread, size);
        }
        layout = NodeLayout::this_node(facts);
    }
    step.logger.say_all(&confiner.warning);
    let stands_alone = layout.outer.is_none() && !step.spec.sweep.is_sweep();
    if stands_alone && slurm::starts_steps(step.spec, facts) {
        return through_srun::start_here(step, confiner, &layout);
    }
    if let Some(handoff) = handoff {
        confiner.by_slurm = handoff.limits.in_force_for(&facts.allocation);
    }
    if step.spec.is_dry_run() {
        return dry_run::show(step, &layout.request, &confiner.enforceable());
    }

    if facts.allocation.job.is_none() {
        step.logger.say_all(&slips::note(step.spec));
    }
    let (ticket, plan) = admit(step, &confiner, &layout, &hold_request(step))?;
    let admitted = meet_other_nodes(step, &layout, ticket, plan, barrier)?;
    // If a resource manager has run steprun as root, one process has stayed root. Closing this
    // descriptor tells that process that the step has left the queue, and starts that process's
    // clock for `--time`.
    drop(waiting);
    launcher::run(admitted, &confiner)
}
