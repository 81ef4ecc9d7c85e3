//! Defines the facts that Slurm's accounting has about one job.

use serde::Serialize;

/// One run of a job. A figure of resource use, such as peak memory, is `None` until the job has
/// ended, and where the site does not gather it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct AccountedJob {
    /// The job's id as `sacct` shows it: `4711`, `4711_3` in an array, or `4711+1` in a
    /// heterogeneous job.
    pub job: String,
    pub name: String,
    pub user: String,
    /// The job's state as Slurm names it, such as `COMPLETED` or `TIMEOUT`.
    pub state: String,
    /// When the job ended, in Unix time. `None` while the job is pending or running.
    pub ended: Option<u64>,
    pub waited_seconds: f64,
    pub seconds: f64,
    pub time_limit_seconds: Option<u64>,
    pub nodes: usize,
    /// The number of tasks in the job's largest step.
    pub tasks: usize,
    /// The number of the job's CPUs. This, `memory_bytes` and `gpus` are each a total over all the
    /// job's nodes.
    pub cpus: usize,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// The sum of the peak memory use on each of the job's nodes.
    pub peak_memory_bytes: Option<u64>,
    /// The highest peak memory use on any one of the job's nodes.
    pub node_peak_memory_bytes: Option<u64>,
    /// Whether the kernel's OOM killer ended a process in any of the job's steps.
    pub ran_out_of_memory: bool,
    pub gpus: usize,
    /// An upper bound on the time that the job kept GPUs busy. Slurm records only each step's
    /// highest load.
    pub gpu_seconds_at_most: Option<f64>,
    /// The peak GPU memory of the task that used the most.
    pub gpu_peak_memory_bytes: Option<u64>,
}

impl AccountedJob {
    pub fn has_failed(&self) -> bool {
        self.ended.is_some() && self.state != "COMPLETED"
    }
}
