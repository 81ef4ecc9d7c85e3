//! From the facts to a step that has its plan and holds what it needs, after any wait.

use std::time::Duration;

use anyhow::{Result, ensure};
use nix::unistd::getuid;

use super::enforcement::Enforcement;
use super::facts::Facts;
use super::nodes::Span;
use super::{Options, idle_plan, memory_nodes, mpi, rehearsal};
use crate::allocation::Allocation;
use crate::hold::{Applicant, Ledger, Ticket};
use crate::launch::targets::Targets;
use crate::message::{Notice, Refusal};
use crate::plan::{Held, Inputs, Plan};
use crate::report;

pub fn admit(
    options: &Options,
    facts: &Facts,
    enforcement: &Enforcement<'_>,
    span: &Span,
    targets: &Targets,
) -> Result<(Ticket, Plan)> {
    let (Facts { config, node, allocation, .. }, voice) = (facts, options.voice());
    ensure_can_launch(options, allocation)?;
    let applicant = applicant(options, allocation);
    let planner = |held: &Held| enforcement.plan(&span.request, held);
    let before_waiting = || match allocation.user {
        Some(_) => Ok(()),
        None => {
            let plan = idle_plan(Inputs { request: &span.request, ..enforcement.inputs() })?;
            memory_nodes::check(&span.request, &plan)?;
            rehearsal::rehearse(options, targets, &plan, &span.world(&plan))
        }
    };
    let ledger = Ledger::new(config.state_dir.as_deref(), node, allocation)?;
    let (ticket, plan) = ledger.admit(&applicant, voice, planner, &before_waiting)?;
    ticket.mark_processes();
    voice.say_all(&memory_nodes::check(&span.request, &plan)?);

    let astray = mpi::devices_astray(options, config, &plan);
    voice.say_all(plan.notices.iter().chain(&span.sharing(&plan)).chain(&astray));
    if options.step.verbose > 0 {
        report::plan::table(&plan).lines().for_each(|line| voice.say(&Notice::detail(line)));
    }
    Ok((ticket, plan))
}

pub fn applicant(options: &Options, allocation: &Allocation) -> Applicant {
    Applicant {
        name: options.step_name(),
        uid: allocation.user.as_ref().map_or(getuid().as_raw(), |user| user.uid),
        patience: options.step.immediate.map(|seconds| Duration::from_secs(seconds.into())),
        launch: None,
    }
}

pub fn ensure_can_launch(options: &Options, allocation: &Allocation) -> Result<()> {
    ensure!(
        !options.step.json,
        Refusal::new("--json prints the plan of a dry run")
            .remedy("add --dry-run, or use --status-fd")
    );
    ensure!(
        !options.command.is_empty(),
        Refusal::new("there is no command to run")
            .remedy("name one, or see the plan with --dry-run")
    );
    ensure!(
        allocation.user.is_none() || getuid().is_root(),
        Refusal::new("the allocation names a user, and only root can run as another")
            .remedy("leave \"user\" out")
    );
    Ok(())
}
