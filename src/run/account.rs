//! What a finished step used: its record, its report, and word of a kill for memory.

use anyhow::Result;
use steprun_ledger::{Measured, MeasuredGpu};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;

use super::Step;
use crate::confine::Counters;
use crate::report;
use crate::supervise::messages::Messages;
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
        command: report::shell_words(&step.options.command),
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory, size: gpu.size })
            .collect(),
    };
    warn_of_memory(step, &counters, &mut supervisor.messages);
    let usage = step.ticket.usage(&step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        supervisor.messages.say(Notice::warning(format!("{error:#}")));
    }
    let report = if wants_report { report::usage::text(&usage) } else { String::new() };
    supervisor.say_last(&report)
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
