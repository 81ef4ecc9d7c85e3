//! A step of a Slurm job, which `srun` starts so that Slurm signals it and accounts for it.
//!
//! The steprun that the user started has `srun` start a copy of steprun on each of the step's nodes.
//! `crate::slurm` builds that call, and carries what the two say to each other.

use std::time::Instant;

use anyhow::{Result, ensure};
use steprun_ledger::{HoldRequest, Predecessor};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::named_gpus;

use super::{dry_run, stages};
use crate::exec::launcher;
use crate::multinode::outer::SrunHandoff;
use crate::multinode::parallel::nodes::{NodeLayout, Spread};
use crate::slurm::handover::{Caller, Handover};
use crate::slurm::spread::{ExactSize, SpreadCall};
use crate::slurm::this_node::{self, SrunOutcome};
use crate::step::Step;
use crate::step::admit::{Admission, hold_request, join_hold};
use crate::step::confine::{Confiner, SlurmLimits};
use crate::{exit, slurm};

/// Becomes the `srun` that starts a steprun on each of the step's nodes. Each of those places its
/// own tasks and waits for its own resources.
pub fn spread(
    step: Step<'_>,
    mut confiner: Confiner,
    layout: &NodeLayout,
    spread: &Spread,
    size: Option<ExactSize>,
) -> Result<u8> {
    let Step { spec, facts, logger, .. } = step;
    let SpreadCall { call, dry_run_note } =
        slurm::spread::call(spec, facts, &confiner, spread, size)?;
    logger.say(&call.description());
    if spec.is_dry_run() {
        logger.say_all(&dry_run_note);
        confiner.by_slurm = call.handoff.limits;
        return dry_run::show(step, &layout.request, &confiner.enforceable());
    }
    drop(confiner);
    slurm::spread::exec(step, &call)
}

/// Reserves the resources of a step that has only this node, and hands the step to a second steprun
/// that `srun` starts here.
pub fn start_here(step: Step<'_>, mut confiner: Confiner, layout: &NodeLayout) -> Result<u8> {
    let Step { spec, targets, facts, logger, .. } = step;
    confiner.by_slurm = this_node::limits(facts, &confiner);
    if spec.is_dry_run() {
        let enforceable = confiner.enforceable();
        let status = dry_run::show(step, &layout.request, &enforceable)?;
        let admission = Admission::new(step, &layout.request, &enforceable)?;
        logger.say(&this_node::call(spec, facts, &confiner, admission.idle_plan()).description());
        return Ok(status);
    }

    // The step's resources are reserved under a unique name, by which the steprun that `srun`
    // starts will share the reservation.
    let name = this_node::launch_name();
    let request = HoldRequest { launch: Some(name.clone()), ..hold_request(step) };
    let arrived = Instant::now();
    let (ticket, plan) = stages::admit(step, &confiner, layout, &request)?;
    let predecessor = Predecessor { step_id: ticket.step_id.clone(), waited: arrived.elapsed() };

    let call = this_node::call(spec, facts, &confiner, &plan);
    logger.say(&call.description());
    confiner.disconnect();
    let mut handover = Handover::new(plan, name, predecessor.clone());
    let mut ticket = Some(ticket);
    let second_call = call.with_every_gpu(facts);
    let mut outcome = this_node::run(spec, targets, call, &mut ticket, &mut handover)?;
    if let (SrunOutcome::Declined, Some(call)) = (&outcome, second_call) {
        let text = "no task has started; asking Slurm for the job's GPUs in another way";
        logger.say(&Notice::warning(text));
        outcome = this_node::run(spec, targets, call, &mut ticket, &mut handover)?;
    }
    match outcome {
        SrunOutcome::Ended(status) => return Ok(status),
        SrunOutcome::Declined => return Ok(exit::REFUSED),
        SrunOutcome::NotStarted => drop(ticket),
    }

    // `srun` failed, so this process starts the tasks itself. The first plan relied on limits that
    // Slurm would have enforced, so the step is planned again, under the same id.
    logger.say(&slurm::without_srun("srun did not start the step"));
    confiner.by_slurm = SlurmLimits::default();
    stages::admit_and_launch(Step { predecessor: Some(&predecessor), ..step }, &confiner, layout)
}

/// In a steprun that `srun` has started on the node of the steprun that called `srun`: runs the
/// step for which that first steprun has reserved resources.
pub fn take_over(step: Step<'_>, handoff: &SrunHandoff, caller: &Caller) -> Result<u8> {
    let facts = step.facts;
    let Handover { plan, launch, predecessor, .. } = &caller.handover;
    ensure!(
        plan.gpus.iter().all(|gpu| facts.allocation.gpus.contains(gpu)),
        Refusal::bad_job(format!(
            "the step is to have {}, and Slurm gave it {}",
            named_gpus(&plan.gpus),
            named_gpus(&facts.allocation.gpus)
        ))
        .remedy("start it with --local, and compare gres.conf with `stepctl node`")
    );
    let mut confiner = Confiner::find(&facts.config, &facts.node, None)?;
    confiner.by_slurm = handoff.limits;

    // The steprun that called `srun` has reserved the step's resources already. This request joins
    // that reservation, by giving the same name.
    let request = HoldRequest {
        launch: Some(launch.clone()),
        predecessor: Some(predecessor.clone()),
        ..hold_request(step)
    };
    let ticket = join_hold(step, &request, plan)?;
    caller.say_that_we_hold();

    let layout = NodeLayout::this_node(facts);
    launcher::run(stages::meet_other_nodes(step, &layout, ticket, plan.clone(), None)?, &confiner)
}
