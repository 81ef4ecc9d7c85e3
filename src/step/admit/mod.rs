//! Admission: a step waits until it fits beside the other steps, and then reserves its GPUs, CPUs
//! and memory.
//!
//! Every step that holds anything goes through [`Admission::take_hold`], whether it is a plain step,
//! a sweep's item, a rank of `--per-rank` or a whole job under `steprun-starter`. When a step that
//! was admitted there passes to another steprun process, that process calls [`join_hold`].

mod free_gpus;
pub mod notices;
mod recent_plans;

use std::time::Duration;

use anyhow::{Result, bail};
use steprun_discover::machine::driver;
use steprun_ledger::{Calls, HoldRequest, Ledger, SleepHook, Ticket, clash, describe};
use steprun_plan::message::{Level, Notice, Refusal};
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, Held, NoPlan, Plan};

use self::free_gpus::CheckedPlanner;
use super::Step;
use super::facts::Facts;
use crate::render::logger::Logger;

/// A step that would fit if nothing else were running, and has not been admitted yet.
pub struct Admission<'a> {
    step: Step<'a>,
    planner: CheckedPlanner<'a>,
}

/// The result of admitting a process that will become its program by `exec`.
pub struct AdmittedInPlace {
    pub plan: Plan,
    /// The step's reservation in the ledger. It is `None` if the step reserves no GPUs, CPUs or
    /// memory.
    pub ticket: Option<Ticket>,
    /// The part of `STEPRUN_CONTEXT` that tells a nested step which steps enclose it.
    pub lineage: String,
}

impl<'a> Admission<'a> {
    /// Plans `request` as if nothing else were running. A refusal here is final, since no wait would
    /// make the step fit. Neither the ledger nor the GPU driver is asked.
    pub fn new(
        step: Step<'a>,
        request: &'a Request,
        enforceable: &'a Enforceable,
    ) -> Result<Self, Refusal> {
        let planner = CheckedPlanner::new(step.facts, step.facts.inputs(request, enforceable))?;
        if let Some(asked) = step.spec.ending().time {
            step.site_time_limits(planner.idle()).ensure_allows(asked)?;
        }
        Ok(Self { step, planner })
    }

    /// Returns the admission of one `item` of the sweep that `self` was made for. All the items ask
    /// for the same resources, so they share their plans.
    pub fn of_item<'i>(&self, item: Step<'i>) -> Admission<'i>
    where
        'a: 'i,
    {
        Admission { step: item, planner: self.planner.clone() }
    }

    /// Returns the plan that the step would get if nothing else were running.
    pub fn idle_plan(&self) -> &Plan {
        self.planner.idle()
    }

    /// Waits until the step fits, and reserves its resources in the ledger.
    ///
    /// `before_waiting` is called once if the step has to queue, and an error from it refuses the
    /// step. The resources stay reserved until the ticket is dropped.
    pub fn admit(
        &self,
        request: &HoldRequest,
        before_waiting: &dyn Fn() -> Result<()>,
    ) -> Result<(Ticket, Plan)> {
        let Step { facts, observer, .. } = self.step;
        let on_queued = |step_id: &str| {
            before_waiting()?;
            observer.queued(&facts.allocation, step_id);
            Ok(())
        };
        let admitted = self.take_hold(&ledger(facts)?, request, &on_queued, None);

        // If `request.launch` is set, the step's resources are shared with another process, which
        // runs the tasks. That process will tie the resources to its own life, and measure the GPUs
        // if need be.
        match &admitted {
            Ok((ticket, _)) if request.launch.is_none() => tie_hold_to_this_process(facts, ticket),
            _ => driver::release(),
        }
        let (ticket, plan) = admitted?;
        observer.admitted(&facts.allocation, &ticket.step_id, &plan);
        Ok((ticket, plan))
    }

    /// Returns the step's `--time`, or else the time limit that the config gives the step.
    fn time_limit(&self) -> Option<Duration> {
        self.step.end_policy(self.idle_plan()).time_limit
    }

    /// Tells the user of a time limit that comes from the config, so that the step's end is no surprise.
    fn announce_site_time_limit(&self, logger: Logger) {
        if self.step.spec.ending().time.is_none()
            && let Some((limit, key)) = self.step.site_time_limits(self.idle_plan()).implied()
        {
            let limit = humantime::format_duration(limit);
            let text =
                format!("the step has no --time, so it ends after {limit} ({key} in the config)");
            logger.say(&Notice::note(text));
        }
    }

    /// Waits until the step fits and reserves its resources, as a sweep does for each of its items.
    /// Unlike [`Self::admit`], this does not tie the resources to the life of any process, and
    /// leaves running the child that calls the GPU driver. While the step waits, `sleep` is called
    /// in place of the usual sleep.
    pub fn take_hold(
        &self,
        ledger: &Ledger,
        request: &HoldRequest,
        on_queued: &dyn Fn(&str) -> Result<()>,
        sleep: Option<SleepHook>,
    ) -> Result<(Ticket, Plan)> {
        let logger = self.logger_of_waiting();
        let calls = Calls {
            say: &|notice: &Notice| logger.say(notice),
            before_waiting: on_queued,
            gpus: Some(&self.planner),
            sleep,
        };
        let request = HoldRequest { time_limit: self.time_limit(), ..request.clone() };
        driver::keep();
        let admitted = ledger.admit(&request, calls, |held| self.planner.beside(held))?;
        self.announce_site_time_limit(logger);
        Ok(admitted)
    }

    /// Admits a process that will replace itself with the task's program by `exec`. All the
    /// processes that give the same `launch_name` share one reservation of GPUs, CPUs and memory,
    /// and get the same plan.
    pub fn admit_in_place(&self, launch_name: String) -> Result<AdmittedInPlace> {
        if !self.idle_plan().hold.is_empty() {
            let request = HoldRequest { launch: Some(launch_name), ..hold_request(self.step) };
            let (ticket, plan) = self.admit(&request, &|| Ok(()))?;
            return Ok(AdmittedInPlace { plan, lineage: ticket.lineage(), ticket: Some(ticket) });
        }

        // Ranks that reserve no resources have no record in the ledger through which to share a
        // plan. Each rank plans by itself, so for the plans to agree, they must depend as little as
        // possible on what can change, such as the GPUs' current use.
        driver::release();
        let facts = self.step.facts;
        let ledger = ledger(facts)?;
        let by_other_users = ledger.held_now(facts.uid()).unwrap_or_default().by_other_users;
        match self.planner.beside(&Held { by_other_users, ..Held::default() }) {
            Ok(plan) => Ok(AdmittedInPlace { plan, lineage: ledger.lineage(), ticket: None }),
            Err(NoPlan::Refused(refusal)) => bail!(refusal),
            Err(NoPlan::Busy(_)) => bail!(Refusal::busy("other users hold what this rank needs")),
        }
    }

    /// Returns what the step would get if it arrived now, for `--dry-run`. Nothing is held.
    pub fn preview(&self) -> Result<Result<Plan, NoPlan>> {
        if !self.step.facts.node.live {
            return Ok(self.planner.beside(&Held::default()));
        }
        let outcome = self.plan_now();
        driver::release();
        outcome
    }

    /// Whether the step needs GPUs, and would have to queue if it arrived now.
    pub fn would_wait_for_gpus(&self) -> bool {
        !self.idle_plan().gpus.is_empty() && matches!(self.plan_now(), Ok(Err(NoPlan::Busy(_))))
    }

    fn plan_now(&self) -> Result<Result<Plan, NoPlan>> {
        let facts = self.step.facts;
        let plan_beside = |held: &Held| self.planner.beside(held);
        Ok(ledger(facts)?.plan_now(facts.uid(), self.time_limit(), &self.planner, &plan_beside)?)
    }

    /// A sweep's items after the first are expected to wait for resources, so they do not print
    /// that they wait.
    fn logger_of_waiting(&self) -> Logger {
        if self.step.is_later_item() {
            Logger { level: Level::Warning, ..self.step.logger }
        } else {
            self.step.logger
        }
    }
}

/// Makes this process a holder of the resources that another steprun has reserved for `plan`, under
/// the name in `request.launch`. If that reservation is gone, as when the other steprun was killed,
/// the resources are reserved anew, or the step is refused if another step has taken them.
pub fn join_hold(step: Step<'_>, request: &HoldRequest, plan: &Plan) -> Result<Ticket> {
    let facts = step.facts;
    let (ticket, _) =
        ledger(facts)?.admit(request, Calls::saying(&|it| step.logger.say(it)), |held| {
            if !clash(&facts.node, &held.all, &plan.hold) {
                return Ok(plan.clone());
            }
            let cause = format!(
                "the step has lost its hold on {}, and another step has started there",
                describe(&plan.hold)
            );
            Err(NoPlan::Refused(Refusal::busy(cause).remedy("start the step again")))
        })?;
    tie_hold_to_this_process(facts, &ticket);
    Ok(ticket)
}

/// Gives a step an id and a record in the ledger that reserves nothing, so that `stepctl` can list and
/// cancel the step. A sweep has such a record, and so has a step that waits for `--dependency`.
pub fn list_without_hold(step: Step<'_>, dependency: Option<String>) -> Result<Ticket> {
    let request = HoldRequest {
        name: step.spec.step_name(),
        predecessor: step.predecessor.cloned(),
        dependency,
        ..HoldRequest::default()
    };
    let ledger = ledger(step.facts)?;
    let (ticket, _) = ledger
        .admit(&request, Calls::saying(&|it| step.logger.say(it)), |_| Ok(Plan::default()))?;
    Ok(ticket)
}

/// Keeps the resources of `ticket` reserved for as long as this process, or any process that it
/// starts, lives. This process also lets go of the GPU driver, unless the step's GPUs are to be
/// measured.
pub fn tie_hold_to_this_process(facts: &Facts, ticket: &Ticket) {
    facts.finish_with_driver();
    ticket.mark_processes();
}

/// Opens the ledger, the files in which steps record the resources that they hold. It is the job's
/// ledger, or this machine's if there is no job.
pub fn ledger(facts: &Facts) -> Result<Ledger<'_>> {
    Ledger::new(facts.config.state_dir.as_deref(), &facts.node, &facts.allocation)
}

/// Returns what the ledger needs to know of a step besides its plan.
pub fn hold_request(step: Step<'_>) -> HoldRequest {
    let spec = step.spec;
    let mut request = HoldRequest {
        name: spec.step_name(),
        patience: spec.step.immediate.map(|seconds| Duration::from_secs(seconds.into())),
        predecessor: step.predecessor.cloned(),
        gives_way: step.is_later_item(),
        narrowed_by: step.facts.allocation.narrowed_by,
        ..HoldRequest::default()
    };
    if let Some(item) = step.item {
        request.sweep = item.item.sweep.clone();
        request.label = Some(item.item.values.public_label());
        request.avoided_gpus = item.item.failed_gpus.clone();
    }
    request
}
