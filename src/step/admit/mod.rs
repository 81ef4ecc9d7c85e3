//! From the facts to a step that has its plan and holds what it needs, after any wait.

pub mod containers;
pub mod dry_run;
mod free_gpus;
pub mod preflight;

use std::time::Duration;

use anyhow::{Result, ensure};
use steprun_ledger::{HoldRequest, Ledger, Ticket};
use steprun_plan::message::{Level, Notice, Refusal};
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, Plan};

pub use self::free_gpus::CheckedPlanner;
use crate::exec::launch::targets::Targets;
use crate::multinode::parallel;
use crate::multinode::parallel::nodes::NodeLayout;
use crate::render;
use crate::render::logger::Logger;
use crate::spec::{News, Start, StepSpec};
use crate::step::confine::Confiner;
use crate::step::facts::Facts;

pub fn admit(
    spec: &StepSpec,
    facts: &Facts,
    confiner: &Confiner,
    layout: &NodeLayout,
    targets: &Targets,
    request: &HoldRequest,
) -> Result<(Ticket, Plan)> {
    ensure_can_launch(spec)?;
    let enforceable = &confiner.enforceable();
    let planner = CheckedPlanner::new(facts, facts.inputs(&layout.request, enforceable))?;
    let look_for_mistakes = || {
        let (plan, user) = (planner.idle(), facts.user.as_ref());
        preflight::check_memory_nodes(&layout.request, plan)?;
        containers::check(spec, plan)?;
        preflight::preflight(spec, user, targets, plan, &layout.world(plan))
    };
    let is_first = spec.item.as_ref().map(|item| item.is_first);
    if is_first.unwrap_or(spec.sweep.detach) {
        look_for_mistakes()?;
    }
    let tell = |step: &str, start| {
        spec.listener.tell(&News { job: facts.allocation.job.clone(), step: step.into(), start })
    };
    let before_waiting = |id: &str| {
        confiner.disconnect();
        look_for_mistakes().inspect(|()| tell(id, None))
    };
    // A sweep's later items wait as a matter of course.
    let is_quiet = is_first == Some(false);
    let logger =
        if is_quiet { Logger { level: Level::Warning, ..spec.logger() } } else { spec.logger() };
    let (ticket, plan) = planner.hold(request, logger, &before_waiting)?;
    // A hold that is shared under a launch's name is handed to a copy, which marks its own processes.
    if request.launch.is_none() {
        ticket.mark_processes();
    }
    tell(
        &ticket.step_id,
        Some(Start::Here { holds: !plan.hold.is_empty(), tasks: plan.tasks.len() }),
    );
    if is_quiet && spec.step.verbose == 0 {
        preflight::check_memory_nodes(&layout.request, &plan)?;
    } else {
        announce(spec, facts, &layout.request, &plan, layout.sharing(&plan))?;
    }
    Ok((ticket, plan))
}

/// Whether the step would queue for other GPUs, while one that was slow to answer may be idle.
pub fn would_wait_beside_late_gpu(spec: &StepSpec, facts: &Facts) -> bool {
    let may_wait = spec.step.immediate.is_none() && !spec.is_dry_run();
    if !facts.node.has_late_gpus || !may_wait {
        return false;
    }
    let enforceable = &Enforceable::nothing("");
    CheckedPlanner::new(facts, facts.inputs(&facts.request, enforceable))
        .is_ok_and(|planner| planner.would_wait_for_gpus())
}

pub fn ledger(facts: &Facts) -> Result<Ledger<'_>> {
    Ledger::new(facts.config.state_dir.as_deref(), &facts.node, &facts.allocation)
}

/// Says what there is to say of a plan that will be carried out, and then `more`.
pub fn announce(
    spec: &StepSpec,
    facts: &Facts,
    request: &Request,
    plan: &Plan,
    more: Option<Notice>,
) -> Result<()> {
    let logger = spec.logger();
    logger.say_all(&preflight::check_memory_nodes(request, plan)?);
    let wrong_device = parallel::local_rank_warning(spec, &facts.config, plan);
    logger.say_all(plan.notices.iter().chain(&more).chain(&wrong_device));
    if spec.step.verbose > 0 {
        render::plan::table(plan).lines().for_each(|line| logger.say(&Notice::detail(line)));
    }
    Ok(())
}

pub fn hold_request(spec: &StepSpec) -> HoldRequest {
    HoldRequest {
        name: spec.step_name(),
        patience: spec.step.immediate.map(|seconds| Duration::from_secs(seconds.into())),
        launch: None,
        predecessor: None,
        time_limit: spec.ending().policy().time_limit,
        sweep: spec.item.as_ref().and_then(|item| item.sweep.clone()),
        gives_way: spec.item.as_ref().is_some_and(|item| !item.is_first),
        avoided_gpus: spec.item.iter().flat_map(|item| item.failed_gpus.clone()).collect(),
    }
}

pub fn ensure_can_launch(spec: &StepSpec) -> Result<()> {
    ensure!(
        !spec.step.json,
        Refusal::bad_flag("--json prints the plan of a dry run")
            .remedy("add --dry-run, or use --status-fd")
    );
    ensure!(
        !spec.command.is_empty(),
        Refusal::bad_flag("there is no command to run")
            .remedy("name one, or see the plan with --dry-run")
    );
    Ok(())
}
