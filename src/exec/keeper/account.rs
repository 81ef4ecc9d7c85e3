//! Measures what a step has used, and writes the step's record for `stepctl usage`.

use std::time::Instant;

use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::{EndedBy, Invocation, Measured, MeasuredGpu, Usage, seconds_since_1970};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;
use steprun_sys::sender::Origin;

use super::KeeperContext;
use crate::exec::AdmittedStep;
use crate::exec::supervise::descendants;
use crate::exec::supervise::interim::Interim;
use crate::exec::supervise::messages::Messages;
use crate::exec::supervise::signals::Signals;
use crate::exec::supervise::tasks::Cause;
use crate::exec::supervise::watch::Supervisor;
use crate::exit;
use crate::multinode::outer::variable;
use crate::render;
use crate::step::confine::Counters;

/// Appends the record of a step that has ended with `status` to the usage log, and returns the
/// record. `cause` says why steprun ended the tasks, if it did.
pub fn record_usage(
    admitted: &AdmittedStep<'_>,
    supervisor: &mut Supervisor<'_>,
    status: u8,
    cause: Option<Cause>,
    context: KeeperContext<'_>,
) -> Usage {
    let counters = supervisor.cgroups.counters();
    let mut measured = Measured {
        cpu_time: counters.cpu_time.or(Some(supervisor.cpu_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        status,
        ended_by: ended_by(admitted, supervisor.signals, cause),
        ..measure(admitted, supervisor.started, supervisor.meter.as_ref(), &counters)
    };
    // A container that a daemon runs is outside the step's cgroups, so the figures miss its work.
    if context.containers.is_some_and(|containers| containers.are_outside) {
        measured.cpu_time = None;
        measured.peak_memory = None;
    }
    MemoryWarning::of(admitted).say_if_killed(&counters, &mut supervisor.messages);
    let mut usage = usage_record(admitted, context.invocation, &measured);
    if let Err(error) = admitted.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    supervisor.interim = None;
    supervisor.meter = None;
    // The text of `--report` has no use for steprun's command line, and this usage record may be
    // sent to another node.
    usage.invocation = None;
    usage
}

/// Makes `supervisor` keep a record of the step's usage so far. That record is all that is left if
/// the machine goes down, or if a resource manager sends `SIGKILL` to all the step's processes.
pub fn keep_interim_record<'a>(
    admitted: &'a AdmittedStep<'_>,
    invocation: Option<&'a Invocation>,
    supervisor: &mut Supervisor<'a>,
) {
    let Some(record) = admitted.ticket.interim_record() else { return };
    let is_in_a_job = admitted.step.facts.allocation.job.is_some();
    let sudden_end = if is_in_a_job { EndedBy::Kill } else { EndedBy::Lost };
    let Supervisor { cgroups, signals, started, .. } = *supervisor;
    let usage_if_killed_now = Box::new(move |meter: Option<&GpuMeter>, peak_resident: Bytes| {
        let counters = cgroups.counters();
        let measured = Measured {
            peak_memory: counters.peak_memory.or_else(|| resident_peak(meter, peak_resident)),
            status: exit::for_signal(libc::SIGKILL),
            ended_by: ended_by(admitted, signals, None).or(Some(sudden_end)),
            ..measure(admitted, started, meter, &counters)
        };
        usage_record(admitted, invocation, &measured)
    });
    supervisor.interim = Some(Interim::new(record, usage_if_killed_now));
    // A resource manager's job can be killed at any moment, so there the record of the step's usage
    // so far is written at once. Outside a job that record is on a disk, so the first write is put
    // off until the step has run for a while, and short steps pay nothing.
    if is_in_a_job {
        supervisor.update_interim_record();
    }
}

/// Builds the usage log's record from the step's plan, its measured figures and the way in which
/// steprun was called.
fn usage_record(
    admitted: &AdmittedStep<'_>,
    invocation: Option<&Invocation>,
    measured: &Measured,
) -> Usage {
    Usage {
        invocation: invocation.cloned(),
        sweep: admitted.step.item.and_then(|spec| spec.item.sweep.clone()),
        ..admitted.ticket.usage(&admitted.step.facts.node, &admitted.plan, measured)
    }
}

/// Returns the higher of `earlier_peak` and the memory that the step's processes have resident now.
/// Returns `None` before any of the step's processes has started.
fn resident_peak(meter: Option<&GpuMeter>, earlier_peak: Bytes) -> Option<Bytes> {
    let peak = earlier_peak.max(descendants::resident_memory(meter.and_then(GpuMeter::sampler)));
    if peak.0 > 0 { Some(peak) } else { None }
}

/// Returns the figures that the kernel and the GPU driver have counted since `started`.
fn measure(
    admitted: &AdmittedStep<'_>,
    started: Instant,
    meter: Option<&GpuMeter>,
    counters: &Counters,
) -> Measured {
    let readings = meter.map(GpuMeter::readings).unwrap_or_default();
    Measured {
        wall_time: started.elapsed(),
        cpu_time: counters.cpu_time,
        peak_memory: counters.peak_memory,
        oom_kills: counters.oom_kills,
        met_memory_limit: counters.met_own_limit,
        command: render::shell_words(&admitted.step.spec.command),
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory, size: gpu.size })
            .collect(),
        ..Measured::default()
    }
}

/// Whether a signal that asks the step to end counts as a cancellation, which fails the step. The
/// signal of `stepctl cancel` always counts. Any such signal counts for a detached step or a
/// sweep's item, because nobody is watching who could tell that the work was cut short.
pub fn is_cancelled(admitted: &AdmittedStep<'_>, signals: &Signals) -> bool {
    signals.was_cancelled() || admitted.step.spec.sweep.detach || admitted.step.item.is_some()
}

/// Returns what has ended the step, or `None` if the tasks ended by themselves.
fn ended_by(
    admitted: &AdmittedStep<'_>,
    signals: &Signals,
    cause: Option<Cause>,
) -> Option<EndedBy> {
    let is_in_a_job = admitted.step.facts.allocation.job.is_some();
    match (signals.end_origin(), cause) {
        (_, Some(Cause::OutOfTime)) => Some(EndedBy::TimeLimit),
        (Some(Origin::Root), _) if is_in_a_job && has_job_run_out() => Some(EndedBy::JobTimeLimit),
        (Some(Origin::Root), _) if is_in_a_job => Some(EndedBy::Manager),
        (Some(_), _) if is_cancelled(admitted, signals) => Some(EndedBy::Cancel),
        (Some(_), _) => Some(EndedBy::Signal),
        (None, Some(Cause::LauncherKilled)) => Some(EndedBy::Kill),
        (None, _) => None,
    }
}

/// Whether the Slurm job's time limit has passed. Slurm's signal does not say why it was sent, so
/// this compares the clock with the end time that the job had when the step started.
fn has_job_run_out() -> bool {
    let end = variable("SLURM_JOB_END_TIME").and_then(|time| time.parse::<u64>().ok());
    end.is_some_and(|end| seconds_since_1970() >= end)
}

/// What the warning about a kill for lack of memory needs to know of the step.
pub struct MemoryWarning {
    limit: Option<Bytes>,
    is_in_a_job: bool,
}

impl MemoryWarning {
    pub fn of(admitted: &AdmittedStep<'_>) -> Self {
        let is_in_a_job = admitted.step.facts.allocation.job.is_some();
        Self { limit: admitted.plan.confinement.memory, is_in_a_job }
    }

    /// Warns if the kernel has killed any of the step's processes for lack of memory.
    pub fn say_if_killed(&self, counters: &Counters, messages: &mut Messages) {
        let Some(met_own_limit) = counters.met_own_limit else { return };
        let limit = self.limit.map_or("unknown".into(), Bytes::rounded);
        let peak = counters.peak_memory.map_or("unknown".into(), Bytes::rounded);
        let text = if met_own_limit {
            format!(
                "the step ran out of memory, and the kernel killed part of it: limit {limit}, \
             peak {peak}; ask for more with --mem"
            )
        } else if self.is_in_a_job {
            format!(
                "the job or the node ran out of memory, and the kernel killed part of the step, \
             whose peak was {peak}; give the job more, or run less beside the step"
            )
        } else {
            format!(
                "the machine or your session ran out of memory, and the kernel killed part of the \
             step, whose peak was {peak}; run less beside the step"
            )
        };
        messages.say(Notice::warning(text));
    }
}
