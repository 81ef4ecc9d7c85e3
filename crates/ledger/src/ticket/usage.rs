//! Records the resources that a step has used, through the [`Ticket`] that the step got when it was
//! admitted.

use std::time::Duration;

use anyhow::{Context, Result};
use steprun_plan::Plan;
use steprun_plan::node::{Node, NodeIndex};

use super::Ticket;
use crate::usage::{self, GpuUsage, Measured, MeasuredGpu, Usage};
use crate::usage_log::{self, InterimRecord};

impl Ticket {
    /// Combines what the step was given with what it used, for the step's report and the usage log.
    pub fn usage(&self, node: &Node, plan: &Plan, measured: &Measured) -> Usage {
        let mut gpus = Vec::new();
        for (place, &index) in plan.gpus.iter().enumerate() {
            let measured_gpu = measured.gpus.get(place).copied().unwrap_or_default();
            gpus.push(gpu_usage(node, plan, index, measured_gpu));
        }
        Usage {
            version: usage::VERSION,
            step: self.step_id.clone(),
            name: self.name.clone(),
            command: Some(crate::shortened_command(&measured.command)),
            uid: self.uid,
            started: self.started,
            waited_seconds: seconds(self.waited),
            seconds: seconds(measured.wall_time),
            status: measured.status,
            ended_by: measured.ended_by,
            tasks: plan.tasks.len(),
            cpus: plan.cpus.len(),
            held_cpus: !plan.hold.cpus.is_empty(),
            cpu_seconds: measured.cpu_time.map(seconds),
            memory_limit_bytes: plan.memory.map(|bytes| bytes.0),
            held_memory: plan.hold.memory.0 > 0,
            peak_memory_bytes: measured.peak_memory.map(|bytes| bytes.0),
            oom_kills: measured.oom_kills,
            met_memory_limit: measured.met_memory_limit,
            held_gpus: Some(!plan.hold.gpus.is_empty()),
            gpus,
            ..Usage::default()
        }
    }

    /// Returns a file for what the step has used so far, which is read if the step is killed. Returns
    /// `None` for a step that runs without a record in the ledger.
    pub fn interim_record(&self) -> Option<InterimRecord> {
        let running = self.running.as_ref()?.borrow();
        let job = &running.record.name().job;
        Some(InterimRecord::new(&running.state, job, &self.step_id, self.started))
    }

    /// Appends `usage` to the job's usage log. If this fails, the calling function warns the user
    /// and leaves the step's exit status as it is.
    pub fn record_usage(&self, usage: &Usage) -> Result<()> {
        let Some(running) = &self.running else { return Ok(()) };
        let running = running.borrow();
        let job = &running.record.name().job;
        let appended = if running.record.is_removed() {
            // The state directory itself may have been removed together with the step's record in
            // it.
            usage_log::append(&running.state.reopen()?, job, usage)
        } else {
            usage_log::append(&running.state, job, usage)
        };
        appended.context("cannot record the step's usage")
    }
}

fn gpu_usage(node: &Node, plan: &Plan, index: NodeIndex, measured: MeasuredGpu) -> GpuUsage {
    let mut usage = GpuUsage {
        index,
        busy: measured.busy.map(thousandths),
        peak_memory_bytes: measured.peak_memory.map(|bytes| bytes.0),
        ..GpuUsage::default()
    };
    if let Some(part) = plan.hold.parts.get(&index) {
        usage.part_bytes = Some(part.0);
        if let Some(size) = node[index].memory
            && size.0 > 0
        {
            usage.part_share = Some(thousandths(part.0 as f64 / size.0 as f64));
        }
    } else if plan.hold.gpus.contains(&index) {
        usage.whole_bytes = measured.size.map(|bytes| bytes.0);
    }
    usage
}

/// Rounds a figure to three decimal places, which keeps the usage log short.
fn thousandths(figure: f64) -> f64 {
    (figure * 1000.0).round() / 1000.0
}

fn seconds(time: Duration) -> f64 {
    thousandths(time.as_secs_f64())
}
