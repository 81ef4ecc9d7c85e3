//! What a finished step used: its record, its report, and word of a kill for memory.

use anyhow::Result;
use steprun_discover::brackets::without_domain;
use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::{EndedBy, Measured, MeasuredGpu, Usage, seconds_since_1970};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;
use steprun_sys::sender::Origin;

use super::Step;
use crate::confine::Counters;
use crate::outer::variable;
use crate::report::step_report::{self, NodeUsage, OfJob};
use crate::supervise::descendants;
use crate::supervise::interim::Interim;
use crate::supervise::messages::Messages;
use crate::supervise::tasks::Cause;
use crate::supervise::watch::Supervisor;
use crate::{exit, report};

/// Records the usage of a step that has ended with this status, and for this cause if we ended it.
pub fn account(
    step: &Step<'_>,
    mut supervisor: Supervisor<'_>,
    (status, cause): (u8, Option<Cause>),
    wants_report: bool,
) -> Result<()> {
    let counters = supervisor.cgroups.counters();
    let measured = Measured {
        cpu_time: counters.cpu_time.or(Some(supervisor.cpu_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        status,
        ended_by: ended_by(step, &supervisor, cause),
        ..measure(step, &supervisor, &counters)
    };
    warn_of_memory(step, &counters, &mut supervisor.messages);
    let usage = step.ticket.usage(&step.facts.node, &step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    supervisor.interim = None;
    supervisor.meter = None;
    let report = if wants_report { report(step, usage) } else { String::new() };
    supervisor.say_last(&report)
}

/// The text of `--report`.
fn report(step: &Step<'_>, usage: Usage) -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let ours = NodeUsage {
        host: without_domain(&host.to_string_lossy()).into(),
        // The launcher that carries the figures to another node has no need of the command.
        usage: Usage { command: None, ..usage },
        of_job: of_job(step),
    };
    step_report::text(&step.ticket.step_id, &[ours], step.world.nodes)
}

/// What the step had only because its job did. A step inside a task, a sweep's item and a step that
/// takes a share (`--exact`) are each one of several, and say little of what the job needs.
fn of_job(step: &Step<'_>) -> OfJob {
    let Step { plan, options, facts, .. } = step;
    let job = &facts.allocation;
    let is_one_of_several =
        job.parent_step.is_some() || options.item.is_some() || facts.request.exact;
    if job.job.is_none() || is_one_of_several {
        return OfJob::default();
    }
    let has_own_limit = plan.memory.is_some();
    OfJob {
        is_slurm: job.manager == Some("slurm"),
        cpus: plan.hold.cpus.is_empty()
            && plan.cpus.len() >= job.cpu_count.unwrap_or(job.cpus.len()),
        gpus: plan.hold.gpus.is_empty() && plan.gpus.len() == job.gpus.len(),
        memory_bytes: if has_own_limit { None } else { job.memory.map(|memory| memory.0) },
    }
}

/// A manager ends a job with `SIGKILL` for all its processes, which leaves none to record the
/// step's usage. So in a job, a record is written now and kept up to date.
pub fn keep_interim_record<'a>(step: &'a Step<'_>, supervisor: &mut Supervisor<'a>) {
    if step.facts.allocation.job.is_none() {
        return;
    }
    let Some(record) = step.ticket.interim_record() else { return };
    supervisor.interim = Some(Interim::new(record, Box::new(|it| usage_if_killed(step, it))));
    supervisor.update_interim_record();
}

/// The record that the step would deserve if it were killed now.
fn usage_if_killed(step: &Step<'_>, supervisor: &Supervisor<'_>) -> Usage {
    let counters = supervisor.cgroups.counters();
    let sampler = supervisor.meter.as_ref().and_then(GpuMeter::sampler);
    let resident = supervisor.peak_resident.max(descendants::resident_memory(sampler));
    let measured = Measured {
        peak_memory: counters.peak_memory.or((resident.0 > 0).then_some(resident)),
        status: exit::for_signal(libc::SIGKILL),
        ended_by: ended_by(step, supervisor, None).or(Some(EndedBy::Kill)),
        ..measure(step, supervisor, &counters)
    };
    step.ticket.usage(&step.facts.node, &step.plan, &measured)
}

/// The figures that the kernel and the GPUs' driver have counted so far.
fn measure(step: &Step<'_>, supervisor: &Supervisor<'_>, counters: &Counters) -> Measured {
    let readings = supervisor.meter.as_ref().map(GpuMeter::readings).unwrap_or_default();
    Measured {
        wall_time: supervisor.started.elapsed(),
        cpu_time: counters.cpu_time,
        peak_memory: counters.peak_memory,
        oom_kills: counters.oom_kills,
        met_memory_limit: counters.met_own_limit,
        command: report::shell_words(&step.options.command),
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory, size: gpu.size })
            .collect(),
        ..Measured::default()
    }
}

/// Whether a request to end, if one has come, means that the step's work is not done. Nobody
/// watches a detached step or a sweep's item, so for those any request does.
pub fn is_cancelled(step: &Step<'_>, supervisor: &Supervisor<'_>) -> bool {
    supervisor.signals.was_cancelled() || step.options.sweep.detach || step.options.item.is_some()
}

fn ended_by(step: &Step<'_>, supervisor: &Supervisor<'_>, cause: Option<Cause>) -> Option<EndedBy> {
    let is_in_a_job = step.facts.allocation.job.is_some();
    match (supervisor.signals.end_origin(), cause) {
        (_, Some(Cause::OutOfTime)) => Some(EndedBy::TimeLimit),
        (Some(Origin::Root), _) if is_in_a_job && has_job_run_out() => Some(EndedBy::JobTimeLimit),
        (Some(Origin::Root), _) if is_in_a_job => Some(EndedBy::Manager),
        (Some(_), _) if is_cancelled(step, supervisor) => Some(EndedBy::Cancel),
        (Some(_), _) => Some(EndedBy::Signal),
        (None, Some(Cause::LauncherKilled)) => Some(EndedBy::Kill),
        (None, _) => None,
    }
}

/// Slurm's signal does not say why it was sent, so this goes by the limit that the job began with.
fn has_job_run_out() -> bool {
    let end = variable("SLURM_JOB_END_TIME").and_then(|time| time.parse::<u64>().ok());
    end.is_some_and(|end| seconds_since_1970() >= end)
}

pub fn warn_of_memory(step: &Step<'_>, counters: &Counters, messages: &mut Messages) {
    let figures = [step.plan.confinement.memory, counters.peak_memory];
    let [limit, peak] = figures.map(|bytes| bytes.map_or("unknown".into(), Bytes::rounded));
    messages.say(Notice::warning(match counters.met_own_limit {
        None => return,
        Some(true) => format!(
            "the step ran out of memory, and the kernel killed part of it: limit {limit}, peak {peak}; ask for more with --mem"
        ),
        Some(false) => format!(
            "the job or the node ran out of memory, and the kernel killed part of the step, whose peak was {peak}; give the job more, or run less beside it"
        ),
    }));
}
