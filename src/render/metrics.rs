//! The output of `stepctl metrics`: the GPUs and the steps, in Prometheus's text format.

use std::collections::BTreeMap;

use steprun_ledger::StepView;

use super::gpus::{GpuView, MachineView};
use super::steps::{owner, seconds_in_state};

/// The words that `stepctl gpus` has for the state of a GPU.
const GPU_STATES: [&str; 7] = ["free", "held", "shared", "outsider", "fault", "managed", "unseen"];

/// Formats the metrics of the GPUs and the steps for Prometheus. No metric has a step's name or
/// command in it.
pub fn text(machine: &MachineView, steps: &[StepView]) -> String {
    let gpus = &machine.gpus;
    let gauges = [
        gpu_info(gpus),
        gpu_states(gpus),
        gauge_of_gpus(
            Gauge::new("gpu_memory_total_bytes", "The GPU's total memory."),
            gpus,
            |gpu| Some(gpu.total_bytes()? as f64),
        ),
        gauge_of_gpus(
            Gauge::new("gpu_memory_used_bytes", "The GPU memory that any program is using."),
            gpus,
            |gpu| Some(gpu.used_bytes()? as f64),
        ),
        gauge_of_gpus(Gauge::new("gpu_busy_ratio", "The GPU's load, from 0 to 1."), gpus, |gpu| {
            Some(gpu.busy_percent()? as f64 / 100.0)
        }),
        gpus_held(gpus),
        step_counts(steps),
        longest_wait(steps),
    ];
    gauges.iter().map(Gauge::text).collect()
}

/// One metric of the type `gauge`, with a value for each set of labels.
struct Gauge {
    name: &'static str,
    help: &'static str,
    /// The Prometheus gauge's values, each keyed by its labels as they are printed.
    values: BTreeMap<String, f64>,
}

impl Gauge {
    fn new(name: &'static str, help: &'static str) -> Self {
        Self { name, help, values: BTreeMap::new() }
    }

    /// Adds `amount` to the Prometheus gauge's value that has these labels.
    fn add(&mut self, labels: &[(&str, &str)], amount: f64) {
        let pairs: Vec<String> =
            labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).collect();
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        *self.values.entry(labels).or_default() += amount;
    }

    fn text(&self) -> String {
        let Self { name, help, values } = self;
        let mut text = format!("# HELP steprun_{name} {help}\n# TYPE steprun_{name} gauge\n");
        for (labels, value) in values {
            text += &format!("steprun_{name}{labels} {value}\n");
        }
        text
    }
}

/// Escapes the three characters that Prometheus's text format does not allow in a label's value.
fn escaped(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

fn gpu_info(gpus: &[GpuView]) -> Gauge {
    let mut gauge = Gauge::new("gpu_info", "Always 1. The labels give the GPU's type and UUID.");
    for view in gpus {
        let kind = view.gpu.kind.as_deref().unwrap_or_default();
        let uuid = view.gpu.uuid.as_deref().unwrap_or_default();
        gauge.add(&[("gpu", &view.index.to_string()), ("type", kind), ("uuid", uuid)], 1.0);
    }
    gauge
}

fn gpu_states(gpus: &[GpuView]) -> Gauge {
    let mut gauge = Gauge::new("gpu_state", "1 for the state that the GPU is in, and otherwise 0.");
    for gpu in gpus {
        let index = gpu.index.to_string();
        for state in GPU_STATES {
            gauge.add(&[("gpu", &index), ("state", state)], 0.0);
        }
        gauge.add(&[("gpu", &index), ("state", gpu.state())], 1.0);
    }
    gauge
}

/// Fills `gauge` with one figure of each GPU. A GPU whose figure is unknown is left out.
fn gauge_of_gpus(mut gauge: Gauge, gpus: &[GpuView], figure: fn(&GpuView) -> Option<f64>) -> Gauge {
    for gpu in gpus {
        if let Some(value) = figure(gpu) {
            gauge.add(&[("gpu", &gpu.index.to_string())], value);
        }
    }
    gauge
}

fn gpus_held(gpus: &[GpuView]) -> Gauge {
    let help = "The GPUs that the user's steps hold. A quarter of a GPU counts as 0.25.";
    let mut gauge = Gauge::new("gpus_held", help);
    for gpu in gpus {
        for step in &gpu.holders {
            // A step that was started inside another step only shares out what that outer step
            // holds, so it is not counted again.
            if gpu.holders.iter().any(|outer| step.id.starts_with(&format!("{}.", outer.id))) {
                continue;
            }
            let share = match (gpu.part_held_by(step), gpu.total_bytes()) {
                (Some(part), Some(total)) => part.0 as f64 / total as f64,
                _ => 1.0,
            };
            gauge.add(&[("user", &owner(step))], share);
        }
    }
    gauge
}

fn step_counts(steps: &[StepView]) -> Gauge {
    let help = "The user's steps in this state. A sweep counts as its running and waiting items.";
    let mut gauge = Gauge::new("steps", help);
    for step in steps.iter().filter(|step| step.progress.is_none()) {
        gauge.add(&[("user", &owner(step)), ("state", step.state)], 1.0);
    }
    gauge
}

fn longest_wait(steps: &[StepView]) -> Gauge {
    let help = "How long the step that has waited longest for resources has waited so far.";
    let mut gauge = Gauge::new("longest_wait_seconds", help);
    let waiting = steps.iter().filter(|step| step.is_waiting && !step.uses.is_empty());
    gauge.add(&[], waiting.filter_map(seconds_in_state).max().unwrap_or(0) as f64);
    gauge
}
