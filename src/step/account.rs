//! What a finished step used: its record, its report, and word of a kill for memory.

use anyhow::Result;

use super::Step;
use crate::hold::{Measured, MeasuredGpu};
use crate::message::Notice;
use crate::report;
use crate::supervise::watch::Supervisor;
use crate::units::Bytes;

pub fn account(
    step: &Step<'_>,
    mut supervisor: Supervisor<'_>,
    status: u8,
    wants_report: bool,
) -> Result<()> {
    let counters = supervisor.cgroups.map(|cgroups| cgroups.counters()).unwrap_or_default();
    let readings = supervisor.meter.take().map(|meter| meter.readings()).unwrap_or_default();
    let measured = Measured {
        wall_time: supervisor.started.elapsed(),
        cpu_time: counters.cpu_time.or(Some(supervisor.cpu_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        oom_kills: counters.oom_kills,
        status,
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory })
            .collect(),
    };
    if counters.oom_kills > Some(0) {
        let figure = |bytes: Option<Bytes>| bytes.map_or("unknown".into(), Bytes::rounded);
        let (limit, peak) = (figure(step.plan.confinement.memory), figure(counters.peak_memory));
        supervisor.messages.say(Notice::warning(format!(
            "the step ran out of memory, and the kernel killed part of it: limit {limit}, peak {peak}; ask for more with --mem"
        )));
    }
    let usage = step.ticket.usage(&step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    let report = if wants_report { report::usage::text(&usage) } else { String::new() };
    supervisor.say_last(&report)
}
