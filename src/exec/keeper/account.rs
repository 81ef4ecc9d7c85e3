//! What a finished step used: its record, and word of a kill for memory.

use std::time::Instant;

use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::{EndedBy, Measured, MeasuredGpu, Usage, seconds_since_1970};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;
use steprun_sys::sender::Origin;

use crate::containers::Containers;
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

/// Records the usage of a step that has ended with `status`, and for `cause` if we ended it.
pub fn record_usage(
    admitted: &AdmittedStep<'_>,
    supervisor: &mut Supervisor<'_>,
    status: u8,
    cause: Option<Cause>,
    containers: Option<&Containers>,
) -> Usage {
    let counters = supervisor.cgroups.counters();
    let mut measured = Measured {
        cpu_time: counters.cpu_time.or(Some(supervisor.cpu_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        status,
        ended_by: ended_by(admitted, supervisor.signals, cause),
        ..measure(admitted, supervisor.started, supervisor.meter.as_ref(), &counters)
    };
    if containers.is_some_and(|containers| containers.are_outside) {
        measured.cpu_time = None;
        measured.peak_memory = None;
    }
    warn_of_memory(admitted, &counters, &mut supervisor.messages);
    let usage = admitted.ticket.usage(&admitted.step.facts.node, &admitted.plan, &measured);
    if let Err(error) = admitted.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    supervisor.interim = None;
    supervisor.meter = None;
    usage
}

/// A manager ends a job with `SIGKILL` for all its processes, which leaves none to record the
/// step's usage. So in a job, a record is written now and kept up to date.
pub fn keep_interim_record<'a>(admitted: &'a AdmittedStep<'_>, supervisor: &mut Supervisor<'a>) {
    if admitted.step.facts.allocation.job.is_none() {
        return;
    }
    let Some(record) = admitted.ticket.interim_record() else { return };
    let Supervisor { cgroups, signals, started, .. } = *supervisor;
    // The record that the step would deserve if it were killed now.
    let describe = Box::new(move |meter: Option<&GpuMeter>, peak_resident: Bytes| {
        let counters = cgroups.counters();
        let measured = Measured {
            peak_memory: counters.peak_memory.or_else(|| resident_peak(meter, peak_resident)),
            status: exit::for_signal(libc::SIGKILL),
            ended_by: ended_by(admitted, signals, None).or(Some(EndedBy::Kill)),
            ..measure(admitted, started, meter, &counters)
        };
        admitted.ticket.usage(&admitted.step.facts.node, &admitted.plan, &measured)
    });
    supervisor.interim = Some(Interim::new(record, describe));
    supervisor.update_interim_record();
}

/// The higher of `earlier` and what the step's processes have now. `None` before any has started.
fn resident_peak(meter: Option<&GpuMeter>, earlier: Bytes) -> Option<Bytes> {
    let peak = earlier.max(descendants::resident_memory(meter.and_then(GpuMeter::sampler)));
    (peak.0 > 0).then_some(peak)
}

/// The figures that the kernel and the GPUs' driver have counted since `started`.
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

/// Whether a request to end, if one has come, means that the step's work is not done. Nobody
/// watches a detached step or a sweep's item, so for those any request does.
pub fn is_cancelled(admitted: &AdmittedStep<'_>, signals: &Signals) -> bool {
    signals.was_cancelled() || admitted.step.spec.sweep.detach || admitted.step.item.is_some()
}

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

/// Slurm's signal does not say why it was sent, so this goes by the limit that the job began with.
fn has_job_run_out() -> bool {
    let end = variable("SLURM_JOB_END_TIME").and_then(|time| time.parse::<u64>().ok());
    end.is_some_and(|end| seconds_since_1970() >= end)
}

pub fn warn_of_memory(admitted: &AdmittedStep<'_>, counters: &Counters, messages: &mut Messages) {
    let figures = [admitted.plan.confinement.memory, counters.peak_memory];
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
