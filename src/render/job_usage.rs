//! `stepctl usage`: the sums over a job's finished steps.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use steprun_ledger::{Usage, UsageLog};
use steprun_plan::message::{counted, printable};

use super::advice::advice;
use super::columns;
use super::usage::{UNKNOWN, cpu_efficiency, gpu_loads, percent, share, size, status, time};
use crate::render::logger::user_name;
use steprun_discover::accounting::{SECONDS_PER_HOUR, Waste, gibibytes, unused};

/// The text lists only the latest steps, to stay fit for a mail.
const MAX_ROWS: usize = 50;

#[derive(Serialize)]
pub struct JobUsage<'a> {
    version: u32,
    job: Option<&'a str>,
    /// False if any record was unreadable, or has been dropped.
    complete: bool,
    total: Total,
    steps: &'a [Usage],
}

/// A figure counts the steps where it was measured, and is `None` if that is none of them. Nested
/// steps are left out, since their parents' figures include them, but for what only they held.
#[derive(Debug, PartialEq, Serialize)]
struct Total {
    steps: usize,
    failed_steps: usize,
    seconds: f64,
    waited_seconds: f64,
    cpu_seconds_had: f64,
    cpu_seconds_held: f64,
    cpu_seconds: Option<f64>,
    cpu_efficiency: Option<f64>,
    gpu_seconds_had: f64,
    gpu_seconds_held: f64,
    gpu_busy: Option<f64>,
    /// The largest of any one step, or of any one GPU.
    memory_limit_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
    gpu_peak_memory_bytes: Option<u64>,
    oom_kills: Option<u64>,
}

impl Total {
    fn of(all: &[Usage]) -> Self {
        let steps = || all.iter().filter(|step| !step.is_nested());
        let gpus = || steps().flat_map(|step| step.gpus.iter().map(|gpu| (step.seconds, gpu)));
        let cpus_had = |step: &Usage| step.seconds * step.cpus as f64;
        let cpu =
            used_and_had(steps().filter_map(|step| Some((step.cpu_seconds?, cpus_had(step)))));
        let gpu = used_and_had(gpus().filter_map(|(time, gpu)| Some((gpu.busy? * time, time))));
        let cpu_holders = Holders::new(all, |step| step.held_cpus);
        let gpu_holders = Holders::new(all, Usage::holds_gpus);
        Self {
            steps: steps().count(),
            failed_steps: steps().filter(|step| step.has_failed()).count(),
            seconds: sum(steps().map(|step| step.seconds)),
            waited_seconds: sum(steps().map(|step| step.waited_seconds)),
            cpu_seconds_had: sum(steps().map(cpus_had)),
            cpu_seconds_held: sum(cpu_holders.of(all).map(cpus_had)),
            cpu_seconds: cpu.map(|(used, _)| sum([used])),
            cpu_efficiency: cpu.and_then(|(used, had)| share(used, had)),
            gpu_seconds_had: sum(steps().map(gpu_seconds)),
            gpu_seconds_held: sum(gpu_holders.of(all).map(gpu_seconds)),
            gpu_busy: gpu.and_then(|(used, had)| share(used, had)),
            memory_limit_bytes: steps().filter_map(|step| step.memory_limit_bytes).max(),
            peak_memory_bytes: steps().filter_map(|step| step.peak_memory_bytes).max(),
            gpu_peak_memory_bytes: gpus().filter_map(|(_, gpu)| gpu.peak_memory_bytes).max(),
            oom_kills: steps().filter_map(|step| step.oom_kills).reduce(u64::saturating_add),
        }
    }
}

/// A part of a GPU counts as its share of the card.
fn gpu_seconds(step: &Usage) -> f64 {
    step.gpus.iter().map(|gpu| step.seconds * gpu.share()).sum()
}

/// The steps that held one kind of resource.
struct Holders<'a> {
    holds: fn(&Usage) -> bool,
    /// Each one's user and id.
    ids: HashSet<(u32, &'a str)>,
}

impl<'a> Holders<'a> {
    fn new(steps: &'a [Usage], holds: fn(&Usage) -> bool) -> Self {
        let holders = steps.iter().filter(|step| holds(step));
        Self { holds, ids: holders.map(|step| (step.uid, &*step.step)).collect() }
    }

    /// Whether `step` held the resource, and did not take it from a step around it.
    fn is_charged(&self, step: &Usage) -> bool {
        let mut ancestors = step.step.match_indices('.').map(|(end, _)| &step.step[..end]);
        (self.holds)(step) && !ancestors.any(|id| self.ids.contains(&(step.uid, id)))
    }

    fn of(&self, steps: &'a [Usage]) -> impl Iterator<Item = &'a Usage> {
        steps.iter().filter(|step| self.is_charged(step))
    }
}

/// Each step's user, and what the step held and left unused.
pub fn waste_of_each(steps: &[Usage]) -> Vec<(String, Waste)> {
    let cpu_holders = Holders::new(steps, |step| step.held_cpus);
    let gpu_holders = Holders::new(steps, Usage::holds_gpus);
    let memory_holders = Holders::new(steps, |step| step.held_memory);
    let mut names = HashMap::new();
    let mut all = Vec::new();
    for step in steps {
        let hours = step.seconds / SECONDS_PER_HOUR;
        let mut waste = Waste::default();
        if gpu_holders.is_charged(step) {
            let busy: Option<f64> = step.gpus.iter().map(|gpu| gpu.busy).sum();
            waste.gpu_hours_held = gpu_seconds(step) / SECONDS_PER_HOUR;
            waste.gpu_hours_unused = unused(waste.gpu_hours_held, busy.map(|busy| busy * hours));
        }
        if cpu_holders.is_charged(step) {
            let used = step.cpu_seconds.map(|seconds| seconds / SECONDS_PER_HOUR);
            waste.cpu_hours_held = hours * step.cpus as f64;
            waste.cpu_hours_unused = unused(waste.cpu_hours_held, used);
        }
        if memory_holders.is_charged(step) {
            let used = step.peak_memory_bytes.map(|peak| hours * gibibytes(peak));
            waste.memory_gib_hours_held = hours * gibibytes(step.memory_limit_bytes.unwrap_or(0));
            waste.memory_gib_hours_unused = unused(waste.memory_gib_hours_held, used);
        }
        let user = names.entry(step.uid).or_insert_with(|| user_name(step.uid));
        all.push((user.clone(), waste));
    }
    all
}

/// To the thousandth, like the records.
fn sum(figures: impl IntoIterator<Item = f64>) -> f64 {
    (figures.into_iter().fold(0.0, |sum, figure| sum + figure) * 1000.0).round() / 1000.0
}

fn used_and_had(pairs: impl Iterator<Item = (f64, f64)>) -> Option<(f64, f64)> {
    pairs.reduce(|sums, pair| (sums.0 + pair.0, sums.1 + pair.1))
}

impl<'a> JobUsage<'a> {
    pub fn new(job: Option<&'a str>, log: &'a UsageLog) -> Self {
        let complete = log.unreadable == 0 && !log.is_trimmed;
        Self { version: 1, job, complete, total: Total::of(&log.steps), steps: &log.steps }
    }

    pub fn text(&self) -> String {
        let job = self.job.map_or("this node".into(), |id| format!("job {}", printable(id)));
        if self.steps.is_empty() {
            return format!("{job}: no step has finished\n");
        }
        let total = &self.total;
        let mut lines = vec![
            format!("{job}: {}, {} failed", counted(total.steps, "step"), total.failed_steps),
            format!(
                "  time    {} running, {} waiting",
                time(total.seconds),
                time(total.waited_seconds)
            ),
            format!(
                "  CPUs    held {}, had {}, efficiency {}, CPU time {}",
                time(total.cpu_seconds_held),
                time(total.cpu_seconds_had),
                percent(total.cpu_efficiency),
                total.cpu_seconds.map_or(UNKNOWN.into(), time)
            ),
            format!(
                "  memory  largest limit {}, highest peak {}",
                total.memory_limit_bytes.map_or("none".into(), |limit| size(Some(limit))),
                size(total.peak_memory_bytes)
            ),
        ];
        if self.steps.iter().any(|step| !step.gpus.is_empty()) {
            lines.push(format!(
                "  GPUs    held {}, had {}, busy {}, highest peak memory {}",
                time(total.gpu_seconds_held),
                time(total.gpu_seconds_had),
                percent(total.gpu_busy),
                size(total.gpu_peak_memory_bytes)
            ));
        }
        let advised = self.steps.iter().filter_map(|step| Some((step, advice(step)?)));
        if let Some((step, advice)) = advised.max_by(|a, b| a.0.seconds.total_cmp(&b.0.seconds)) {
            lines.push(format!("  advice  step {}: {advice}", printable(&step.step)));
        }
        let left_out = self.steps.len().saturating_sub(MAX_ROWS);
        lines.push(match left_out {
            0 => String::new(),
            _ => format!("\nThe last {MAX_ROWS} steps; --json has them all:"),
        });
        let header = [
            "STEP", "NAME", "USER", "STATUS", "TIME", "CPUS", "CPU USE", "PEAK MEM", "GPU USE",
            "COMMAND",
        ];
        lines.join("\n") + "\n" + &columns(header, self.steps[left_out..].iter().map(row))
    }
}

fn row(step: &Usage) -> [String; 10] {
    [
        step.step.clone(),
        step.name.clone(),
        user_name(step.uid),
        status(step),
        time(step.seconds),
        step.cpus.to_string(),
        percent(cpu_efficiency(step)),
        size(step.peak_memory_bytes),
        gpu_loads(step),
        step.command.as_ref().map_or("-".into(), |command| format!("{command:.60}")),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;
    use steprun_ledger::GpuUsage;
    use steprun_plan::node::NodeIndex;

    #[test]
    fn sums_leave_out_what_is_unknown_and_what_is_nested() {
        let step = |id: &str, seconds, cpu_seconds, busy| Usage {
            step: id.into(),
            seconds,
            cpus: 4,
            cpu_seconds,
            gpus: vec![GpuUsage { index: NodeIndex(0), busy, ..GpuUsage::default() }],
            ..Usage::default()
        };
        let total = Total::of(&[
            step("0", 10.0, Some(40.0), Some(1.0)),
            step("0.0", 10.0, Some(40.0), Some(1.0)),
            step("1", 30.0, Some(0.0), Some(0.0)),
            step("2", 60.0, None, None),
        ]);
        let expected = Total {
            steps: 3,
            failed_steps: 0,
            seconds: 100.0,
            waited_seconds: 0.0,
            cpu_seconds_had: 400.0,
            cpu_seconds_held: 0.0,
            cpu_seconds: Some(40.0),
            cpu_efficiency: Some(0.25),
            gpu_seconds_had: 100.0,
            gpu_seconds_held: 0.0,
            gpu_busy: Some(0.25),
            memory_limit_bytes: None,
            peak_memory_bytes: None,
            gpu_peak_memory_bytes: None,
            oom_kills: None,
        };
        assert_eq!(total, expected);
    }
}
