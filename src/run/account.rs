//! What a finished step used: its record, its report, and word of a kill for memory.

use anyhow::Result;
use steprun_ledger::{Measured, MeasuredGpu};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;

use super::Step;
use crate::confine::Counters;
use crate::report;
use crate::supervise::watch::Supervisor;

pub fn account(
    step: &Step<'_>,
    mut supervisor: Supervisor<'_>,
    status: u8,
    wants_report: bool,
) -> Result<()> {
    let counters = supervisor.cgroups.counters();
    let readings = supervisor.meter.take().map(|meter| meter.readings()).unwrap_or_default();
    let measured = Measured {
        wall_time: supervisor.started.elapsed(),
        cpu_time: counters.cpu_time.or(Some(supervisor.cpu_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        oom_kills: counters.oom_kills,
        met_memory_limit: counters.met_own_limit,
        status,
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory })
            .collect(),
    };
    if let Some(warning) = memory_warning(step.plan.confinement.memory, &counters) {
        supervisor.messages.say(Notice::warning(warning));
    }
    let usage = step.ticket.usage(&step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    let report = if wants_report { report::usage::text(&usage) } else { String::new() };
    supervisor.say_last(&report)
}

fn memory_warning(limit: Option<Bytes>, counters: &Counters) -> Option<String> {
    let figure = |bytes: Option<Bytes>| bytes.map_or("unknown".into(), Bytes::rounded);
    let peak = || figure(counters.peak_memory);
    match counters.oom_kills {
        Some(0) => None,
        Some(_) if counters.met_own_limit == Some(true) => Some(format!(
            "the step ran out of memory, and the kernel killed part of it: limit {}, peak {}; ask for more with --mem",
            figure(limit),
            peak()
        )),
        Some(_) => Some(format!(
            "the job or the node ran out of memory, and the kernel killed part of the step, whose peak was {}; give the job more, or run less beside it",
            peak()
        )),
        None => limit.map(|_| {
            "the memory limit was lifted while the step ran; under systemd, give the unit Delegate=yes".into()
        }),
    }
}
