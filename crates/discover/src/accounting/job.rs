//! One job, as Slurm's accounting knows it.

use serde::Serialize;

/// One run of a job. A figure of use is `None` until the job has ended, and where the site does
/// not gather it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct AccountedJob {
    /// As `sacct` shows it: `4711`, `4711_3` in an array, or `4711+1` in a heterogeneous job.
    pub job: String,
    pub name: String,
    pub user: String,
    /// Slurm's word, such as `COMPLETED` or `TIMEOUT`.
    pub state: String,
    /// Unix time. `None` until the job has ended.
    pub ended: Option<u64>,
    pub waited_seconds: f64,
    pub seconds: f64,
    pub time_limit_seconds: Option<u64>,
    pub nodes: usize,
    /// Of the step that had the most.
    pub tasks: usize,
    /// On all nodes together, as are `memory_bytes` and `gpus`.
    pub cpus: usize,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// The sum of the nodes' peaks, and the highest of them.
    pub peak_memory_bytes: Option<u64>,
    pub node_peak_memory_bytes: Option<u64>,
    /// Whether the kernel killed a process of any step for memory.
    pub ran_out_of_memory: bool,
    pub gpus: usize,
    /// Slurm keeps only each step's highest load, so the true figure is at most this.
    pub gpu_seconds_at_most: Option<f64>,
    /// Of the task that used the most.
    pub gpu_peak_memory_bytes: Option<u64>,
}

impl AccountedJob {
    pub fn has_failed(&self) -> bool {
        self.ended.is_some() && self.state != "COMPLETED"
    }
}
