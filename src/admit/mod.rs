//! From the facts to a step that has its plan and holds what it needs, after any wait.

pub mod dry_run;
pub mod preflight;

use std::time::Duration;

use anyhow::{Result, ensure};
use steprun_ledger::{HoldRequest, Ledger, Ticket};
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::request::Request;
use steprun_plan::{Plan, Planner};

use crate::confine::Confiner;
use crate::facts::Facts;
use crate::launch::targets::Targets;
use crate::options::Options;
use crate::parallel::nodes::NodeLayout;
use crate::{parallel, report};

pub fn admit(
    options: &Options,
    facts: &Facts,
    confiner: &Confiner,
    layout: &NodeLayout,
    targets: &Targets,
) -> Result<(Ticket, Plan)> {
    ensure_can_launch(options)?;
    let enforceable = &confiner.enforceable();
    let planner = Planner::new(facts.inputs(&layout.request, enforceable))?;
    let before_waiting = || {
        confiner.disconnect();
        let (plan, user) = (planner.idle(), facts.user.as_ref());
        preflight::check_memory_nodes(&layout.request, plan)?;
        preflight::preflight(options, user, targets, plan, &layout.world(plan))
    };
    let (say, plan) = (|notice: &_| options.logger().say(notice), |held: &_| planner.beside(held));
    let (ticket, plan) =
        ledger(facts)?.admit(&hold_request(options), &say, plan, &before_waiting)?;
    ticket.mark_processes();
    announce(options, facts, &layout.request, &plan, layout.sharing(&plan))?;
    Ok((ticket, plan))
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
