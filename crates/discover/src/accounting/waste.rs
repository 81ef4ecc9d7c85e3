//! Adds up the resources that Slurm jobs were allocated and left unused, in CPU, GPU and memory
//! hours.

use serde::Serialize;

use super::job::AccountedJob;

/// The CPU, GPU and memory hours that one or more jobs were allocated, and how many of those hours
/// are known to have gone unused. A figure of unused hours covers only the jobs whose use was
/// measured, and is `None` if no job's use was measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Waste {
    pub gpu_hours_held: f64,
    pub gpu_hours_unused: Option<f64>,
    pub cpu_hours_held: f64,
    pub cpu_hours_unused: Option<f64>,
    pub memory_gib_hours_held: f64,
    pub memory_gib_hours_unused: Option<f64>,
}

pub const SECONDS_PER_HOUR: f64 = 3600.0;

pub fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

impl Waste {
    pub fn of(job: &AccountedJob) -> Self {
        let hours = job.seconds / SECONDS_PER_HOUR;
        let gpu_hours = hours * job.gpus as f64;
        let cpu_hours = hours * job.cpus as f64;
        let memory_hours = hours * gibibytes(job.memory_bytes.unwrap_or(0));
        let used_memory = job.memory_bytes.and(job.peak_memory_bytes).map(gibibytes);
        Self {
            gpu_hours_held: gpu_hours,
            gpu_hours_unused: unused(gpu_hours, job.gpu_seconds_at_most.map(in_hours)),
            cpu_hours_held: cpu_hours,
            cpu_hours_unused: unused(cpu_hours, job.cpu_seconds.map(in_hours)),
            memory_gib_hours_held: memory_hours,
            memory_gib_hours_unused: unused(memory_hours, used_memory.map(|peak| peak * hours)),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.gpu_hours_held += other.gpu_hours_held;
        self.cpu_hours_held += other.cpu_hours_held;
        self.memory_gib_hours_held += other.memory_gib_hours_held;
        add_if_known(&mut self.gpu_hours_unused, other.gpu_hours_unused);
        add_if_known(&mut self.cpu_hours_unused, other.cpu_hours_unused);
        add_if_known(&mut self.memory_gib_hours_unused, other.memory_gib_hours_unused);
    }

    /// Sorts the largest waste first: by unused GPU hours, which cost the most, then by unused CPU
    /// hours and memory hours.
    pub fn worst_first(&self, other: &Self) -> std::cmp::Ordering {
        other.rank().partial_cmp(&self.rank()).unwrap_or(std::cmp::Ordering::Equal)
    }

    fn rank(&self) -> [f64; 3] {
        [self.gpu_hours_unused, self.cpu_hours_unused, self.memory_gib_hours_unused]
            .map(|hours| hours.unwrap_or(0.0))
    }
}

fn in_hours(seconds: f64) -> f64 {
    seconds / SECONDS_PER_HOUR
}

/// Returns how much of `held`, the amount of a resource that a job was allocated, was not used, or
/// `None` if the use is unknown.
pub fn unused(held: f64, used: Option<f64>) -> Option<f64> {
    used.map(|used| (held - used).max(0.0))
}

fn add_if_known(sum: &mut Option<f64>, figure: Option<f64>) {
    if let Some(figure) = figure {
        *sum = Some(sum.unwrap_or(0.0) + figure);
    }
}
