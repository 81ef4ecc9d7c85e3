//! What a finished step used: its record, its report, and word of a kill for memory.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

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
    let reaped = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let reaped_time = Duration::from_micros(
        (reaped.user_time() + reaped.system_time()).num_microseconds() as u64,
    );
    let readings = supervisor.meter.take().map(|meter| meter.readings()).unwrap_or_default();
    let measured = Measured {
        wall_time: supervisor.started.elapsed(),
        cpu_time: counters.cpu_time.or(Some(reaped_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        oom_kills: counters.oom_kills,
        status,
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory })
            .collect(),
    };
    drop(supervisor);
    if counters.oom_kills > Some(0) {
        let figure = |bytes: Option<Bytes>| bytes.map_or("unknown".into(), Bytes::rounded);
        let (limit, peak) = (figure(step.plan.confinement.memory), figure(counters.peak_memory));
        step.voice.say(&Notice::warning(format!(
            "the step ran out of memory, and the kernel killed part of it: limit {limit}, peak {peak}; ask for more with --mem"
        )));
    }
    let usage = step.ticket.usage(&step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        step.voice.say(&Notice::warning(format!("{error:#}")));
    }
    if wants_report {
        let _ = io::stderr().write_all(report::usage::text(&usage).as_bytes());
    }
    Ok(())
}
