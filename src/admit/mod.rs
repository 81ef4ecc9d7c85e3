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
use crate::confine::Confiner;
use crate::facts::Facts;
use crate::launch::targets::Targets;
use crate::logger::Logger;
use crate::options::{News, Options, Start};
use crate::parallel::nodes::NodeLayout;
use crate::{parallel, report};

pub fn admit(
    options: &Options,
    facts: &Facts,
    confiner: &Confiner,
    layout: &NodeLayout,
    targets: &Targets,
    request: &HoldRequest,
) -> Result<(Ticket, Plan)> {
    ensure_can_launch(options)?;
    let enforceable = &confiner.enforceable();
    let planner = CheckedPlanner::new(facts, facts.inputs(&layout.request, enforceable))?;
    let look_for_mistakes = || {
        let (plan, user) = (planner.idle(), facts.user.as_ref());
        preflight::check_memory_nodes(&layout.request, plan)?;
        containers::check(options, plan)?;
        preflight::preflight(options, user, targets, plan, &layout.world(plan))
    };
    let is_first = options.item.as_ref().map(|item| item.is_first);
    if is_first.unwrap_or(options.sweep.detach) {
        look_for_mistakes()?;
    }
    let tell = |step: &str, start| {
        options.listener.tell(&News { job: facts.allocation.job.clone(), step: step.into(), start })
    };
    let before_waiting = |id: &str| {
        confiner.disconnect();
        look_for_mistakes().inspect(|()| tell(id, None))
    };
    // A sweep's later items wait as a matter of course.
    let is_quiet = is_first == Some(false);
    let logger = if is_quiet {
        Logger { level: Level::Warning, ..options.logger() }
    } else {
        options.logger()
    };
    let (ticket, plan) = planner.hold(request, logger, &before_waiting)?;
    // A hold that is shared under a launch's name is handed to a copy, which marks its own processes.
    if request.launch.is_none() {
        ticket.mark_processes();
    }
    tell(
        &ticket.step_id,
        Some(Start::Here { holds: !plan.hold.is_empty(), tasks: plan.tasks.len() }),
    );
    if is_quiet && options.step.verbose == 0 {
        preflight::check_memory_nodes(&layout.request, &plan)?;
    } else {
        announce(options, facts, &layout.request, &plan, layout.sharing(&plan))?;
    }
    Ok((ticket, plan))
}

/// Whether the step would queue for other GPUs, while one that was slow to answer may be idle.
pub fn would_wait_beside_late_gpu(options: &Options, facts: &Facts) -> bool {
    let may_wait = options.step.immediate.is_none() && !options.is_dry_run();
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
    options: &Options,
    facts: &Facts,
    request: &Request,
    plan: &Plan,
    more: Option<Notice>,
) -> Result<()> {
    let logger = options.logger();
    logger.say_all(&preflight::check_memory_nodes(request, plan)?);
    let wrong_device = parallel::local_rank_warning(options, &facts.config, plan);
    logger.say_all(plan.notices.iter().chain(&more).chain(&wrong_device));
    if options.step.verbose > 0 {
        report::plan::table(plan).lines().for_each(|line| logger.say(&Notice::detail(line)));
    }
    Ok(())
}

pub fn hold_request(options: &Options) -> HoldRequest {
    HoldRequest {
        name: options.step_name(),
        patience: options.step.immediate.map(|seconds| Duration::from_secs(seconds.into())),
        launch: None,
        predecessor: None,
        time_limit: options.ending().policy().time_limit,
        sweep: options.item.as_ref().and_then(|item| item.sweep.clone()),
        gives_way: options.item.as_ref().is_some_and(|item| !item.is_first),
        avoided_gpus: options.item.iter().flat_map(|item| item.failed_gpus.clone()).collect(),
    }
}

pub fn ensure_can_launch(options: &Options) -> Result<()> {
    ensure!(
        !options.step.json,
        Refusal::bad_flag("--json prints the plan of a dry run")
            .remedy("add --dry-run, or use --status-fd")
    );
    ensure!(
        !options.command.is_empty(),
        Refusal::bad_flag("there is no command to run")
            .remedy("name one, or see the plan with --dry-run")
    );
    Ok(())
}
