//! The report of `stepctl usage` on the steps that have ended in one job, or on one machine.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use steprun_discover::accounting::{SECONDS_PER_HOUR, Waste, gibibytes, unused};
use steprun_ledger::{Usage, UsageLog};
use steprun_plan::message::{counted, printable};

use super::advice::advice;
use super::columns;
use super::logger::user_name;
use super::table::terminal_width;
use super::usage::{self, UNKNOWN, clock_time, joined, labelled, percent, share, size, time};

/// The most steps that the table of `stepctl usage` lists, so that the text is short enough for a
/// mail.
const MAX_ROWS: usize = 50;

/// The width of the narrowest terminal that has room for all the columns of `stepctl usage`.
const WIDTH_FOR_ALL_COLUMNS: u16 = 110;

/// A job's steps and their sums. Serializing this value gives the output of `stepctl usage --json`.
#[derive(Serialize)]
pub struct JobUsage<'a> {
    version: u32,
    job: Option<&'a str>,
    /// False if the usage record of any step was unreadable, or has been dropped to keep the log
    /// small.
    complete: bool,
    total: Total,
    steps: &'a [Usage],
}

/// The sums over a job's steps. A measured figure counts only the steps in which it was measured,
/// and is `None` if it was measured in no step.
#[derive(Debug, Default, PartialEq, Serialize)]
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
    /// The largest memory limit of any one of the job's steps.
    memory_limit_bytes: Option<u64>,
    peak_memory_bytes: Option<u64>,
    gpu_peak_memory_bytes: Option<u64>,
    oom_kills: Option<u64>,
}

impl Total {
    fn of(steps: &[Usage]) -> Self {
        let cpu_holders = Holders::new(steps, |step| step.held_cpus);
        let gpu_holders = Holders::new(steps, Usage::holds_gpus);
        let mut total = Self::default();
        let mut cpu_use = MeasuredUse::default();
        let mut gpu_use = MeasuredUse::default();
        for step in steps {
            if cpu_holders.is_charged(step) {
                total.cpu_seconds_held += cpu_seconds_had(step);
            }
            if gpu_holders.is_charged(step) {
                total.gpu_seconds_held += gpu_seconds_had(step);
            }
            // A nested step's time and use are already counted in the figures of the step that it
            // ran in.
            if step.is_nested() {
                continue;
            }
            total.add(step);
            cpu_use.add(step.cpu_seconds, cpu_seconds_had(step));
            for gpu in &step.gpus {
                gpu_use.add(gpu.busy.map(|busy| busy * step.seconds), step.seconds);
            }
        }
        Self {
            seconds: thousandths(total.seconds),
            waited_seconds: thousandths(total.waited_seconds),
            cpu_seconds_had: thousandths(total.cpu_seconds_had),
            cpu_seconds_held: thousandths(total.cpu_seconds_held),
            cpu_seconds: cpu_use.used.map(thousandths),
            cpu_efficiency: cpu_use.share(),
            gpu_seconds_had: thousandths(total.gpu_seconds_had),
            gpu_seconds_held: thousandths(total.gpu_seconds_held),
            gpu_busy: gpu_use.share(),
            ..total
        }
    }

    /// Adds a step's times and counts to the job's sums, and its memory figures to the job's
    /// maximums.
    fn add(&mut self, step: &Usage) {
        self.steps += 1;
        self.failed_steps += usize::from(step.has_failed());
        self.seconds += step.seconds;
        self.waited_seconds += step.waited_seconds;
        self.cpu_seconds_had += cpu_seconds_had(step);
        self.gpu_seconds_had += gpu_seconds_had(step);
        self.memory_limit_bytes = self.memory_limit_bytes.max(step.memory_limit_bytes);
        self.peak_memory_bytes = self.peak_memory_bytes.max(step.peak_memory_bytes);
        for gpu in &step.gpus {
            self.gpu_peak_memory_bytes = self.gpu_peak_memory_bytes.max(gpu.peak_memory_bytes);
        }
        if let Some(kills) = step.oom_kills {
            self.oom_kills = Some(self.oom_kills.unwrap_or(0).saturating_add(kills));
        }
    }
}

/// How many CPU-seconds or GPU-seconds a job's steps had, and how many they used. Only the steps
/// whose use was measured count.
#[derive(Default)]
struct MeasuredUse {
    used: Option<f64>,
    had: f64,
}

impl MeasuredUse {
    fn add(&mut self, used: Option<f64>, had: f64) {
        if let Some(used) = used {
            self.used = Some(self.used.unwrap_or(0.0) + used);
            self.had += had;
        }
    }

    fn share(&self) -> Option<f64> {
        share(self.used?, self.had)
    }
}

/// Rounds a sum to three decimals, which is the precision of the figures in the usage log.
fn thousandths(figure: f64) -> f64 {
    (figure * 1000.0).round() / 1000.0
}

fn cpu_seconds_had(step: &Usage) -> f64 {
    step.seconds * step.cpus as f64
}

/// Returns a step's wall time multiplied by its GPUs. A quarter of a GPU counts as 0.25.
fn gpu_seconds_had(step: &Usage) -> f64 {
    step.gpus.iter().map(|gpu| step.seconds * gpu.share()).sum()
}

/// The steps that held one kind of resource: CPUs, GPUs or memory.
struct Holders<'a> {
    holds: fn(&Usage) -> bool,
    /// The uid and the id of each step that held one kind of resource: CPUs, GPUs or memory.
    ids: HashSet<(u32, &'a str)>,
}

impl<'a> Holders<'a> {
    fn new(steps: &'a [Usage], holds: fn(&Usage) -> bool) -> Self {
        let holders = steps.iter().filter(|step| holds(step));
        Self { holds, ids: holders.map(|step| (step.uid, step.step.as_str())).collect() }
    }

    /// Whether `step` held the resource, and is not nested in a step that also held it. A nested
    /// step only shares out what its outer step holds, so it is not counted a second time.
    fn is_charged(&self, step: &Usage) -> bool {
        let mut outer_ids = step.step.match_indices('.').map(|(end, _)| &step.step[..end]);
        (self.holds)(step) && !outer_ids.any(|id| self.ids.contains(&(step.uid, id)))
    }
}

/// Returns, for each step, its user's name and the hours that the step held and left unused.
pub fn waste_of_each(steps: &[Usage]) -> Vec<(String, Waste)> {
    let cpu_holders = Holders::new(steps, |step| step.held_cpus);
    let gpu_holders = Holders::new(steps, Usage::holds_gpus);
    let memory_holders = Holders::new(steps, |step| step.held_memory);
    let mut user_names = HashMap::new();
    let mut wastes = Vec::new();
    for step in steps {
        let hours = step.seconds / SECONDS_PER_HOUR;
        let mut waste = Waste::default();
        if gpu_holders.is_charged(step) {
            let busy: Option<f64> = step.gpus.iter().map(|gpu| gpu.busy).sum();
            waste.gpu_hours_held = gpu_seconds_had(step) / SECONDS_PER_HOUR;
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
        let user = user_names.entry(step.uid).or_insert_with(|| user_name(step.uid));
        wastes.push((user.clone(), waste));
    }
    wastes
}

impl<'a> JobUsage<'a> {
    /// `job` is the job's id, or `None` for the steps of a machine with no resource manager.
    pub fn new(job: Option<&'a str>, log: &'a UsageLog) -> Self {
        let complete = log.unreadable == 0 && !log.is_trimmed;
        Self { version: 1, job, complete, total: Total::of(&log.steps), steps: &log.steps }
    }

    /// Formats the report of `stepctl usage`: the sums over a job's steps, one line of advice, and
    /// a table of the latest steps.
    pub fn text(&self) -> String {
        let subject = match self.job {
            Some(id) => format!("job {}", printable(id)),
            None => "this machine".into(),
        };
        if self.steps.is_empty() {
            return format!("{subject}: no step has finished\n");
        }
        let steps = counted(self.total.steps, "step");
        let mut text = format!("{subject}: {steps}, {} failed\n", self.total.failed_steps);
        text += &self.sums();
        if let Some(advice) = self.advice_for_longest_step() {
            text += &labelled("advice", &advice);
        }
        text += "\n";
        let left_out = self.steps.len().saturating_sub(MAX_ROWS);
        if left_out > 0 {
            text += &format!("The last {MAX_ROWS} steps; --json has them all:\n");
        }
        let header: [&str; 11] =
            joined(&[&["STEP", "NAME", "USER", "STARTED"], &usage::COLUMNS, &["COMMAND"]]);
        let rows = self.steps[left_out..].iter().map(row);
        if terminal_width().is_some_and(|width| width < WIDTH_FOR_ALL_COLUMNS) {
            text += &columns(without_figures(header), rows.map(without_figures));
            return text
                + "For each step's CPU, memory and GPU use, widen the terminal or add `| less -S`.\n";
        }
        text + &columns(header, rows)
    }

    /// Formats the totals of a job's steps, with a line each for the time, the CPUs, the memory and
    /// any GPUs.
    fn sums(&self) -> String {
        let total = &self.total;
        let times =
            format!("{} running, {} waiting", time(total.seconds), time(total.waited_seconds));
        let cpus = format!(
            "held {}, had {}, efficiency {}, CPU time {}",
            time(total.cpu_seconds_held),
            time(total.cpu_seconds_had),
            percent(total.cpu_efficiency),
            total.cpu_seconds.map_or(UNKNOWN.into(), time)
        );
        let memory = format!(
            "largest limit {}, highest peak {}",
            total.memory_limit_bytes.map_or("none".into(), |limit| size(Some(limit))),
            size(total.peak_memory_bytes)
        );
        let mut text = labelled("time", &times);
        text += &labelled("CPUs", &cpus);
        text += &labelled("memory", &memory);
        if self.steps.iter().any(|step| !step.gpus.is_empty()) {
            let gpus = format!(
                "held {}, had {}, busy {}, highest peak memory {}",
                time(total.gpu_seconds_held),
                time(total.gpu_seconds_had),
                percent(total.gpu_busy),
                size(total.gpu_peak_memory_bytes)
            );
            text += &labelled("GPUs", &gpus);
        }
        text
    }

    /// Returns the advice on what to request for the longest-running step that gets any advice.
    fn advice_for_longest_step(&self) -> Option<String> {
        let advised = self.steps.iter().filter(|step| advice(step).is_some());
        let longest = advised.max_by(|one, other| one.seconds.total_cmp(&other.seconds))?;
        Some(format!("step {}: {}", printable(&longest.step), advice(longest)?))
    }
}

/// Leaves the figures on CPUs, memory and GPUs out of the header or a row of the table of
/// `stepctl usage`.
fn without_figures<Cell>(cells: [Cell; 11]) -> [Cell; 7] {
    let [step, name, user, started, status, time, .., command] = cells;
    [step, name, user, started, status, time, command]
}

fn row(step: &Usage) -> [String; 11] {
    let identity =
        [step.step.clone(), step.name.clone(), user_name(step.uid), clock_time(step.started)];
    let command = step.command.as_ref().map_or("-".into(), |command| format!("{command:.60}"));
    joined(&[&identity, &usage::cells(step), &[command]])
}

#[cfg(test)]
mod tests {
    use super::*;
    use steprun_ledger::GpuUsage;
    use steprun_plan::node::NodeIndex;

    fn step(id: &str, seconds: f64, cpu_seconds: Option<f64>, busy: Option<f64>) -> Usage {
        let gpus = vec![GpuUsage { index: NodeIndex(0), busy, ..GpuUsage::default() }];
        Usage { step: id.into(), seconds, cpus: 4, cpu_seconds, gpus, ..Usage::default() }
    }

    #[test]
    fn sums_leave_out_what_is_unknown_and_what_is_nested() {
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
