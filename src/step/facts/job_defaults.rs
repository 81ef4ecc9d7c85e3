//! Carries the settings of a Slurm job that its script can read, and a task of `srun` cannot, to
//! the stepruns that `srun` starts.

use serde::{Deserialize, Serialize};
use steprun_discover::job::Job;
use steprun_plan::InheritedFlag;
use steprun_plan::units::Bytes;

/// The settings of a Slurm job that a steprun passes to the copies of itself that `srun` starts.
/// Inside a Slurm step, Slurm's variables describe that step and no longer the job.
#[derive(Clone, Deserialize, Serialize)]
pub struct JobDefaults {
    /// Each flag that the job gives its steps by default: its name, its value, and the variable that
    /// it came from.
    inherited: Vec<(String, String, String)>,
    /// The job's memory on each node.
    job_memory: Option<Bytes>,
}

impl JobDefaults {
    pub fn of(job: &Job) -> Self {
        let mut inherited = Vec::new();
        for InheritedFlag { flag, value, source } in &job.inherited {
            inherited.push((flag.to_string(), value.clone(), source.clone()));
        }
        Self { inherited, job_memory: job.memory }
    }

    /// Gives `job`, as read inside a Slurm step, the default flags and the memory size that the
    /// job's batch script saw.
    pub fn restore(&self, job: &mut Job) {
        job.inherited.clear();
        for (flag, value, source) in self.inherited.iter().cloned() {
            job.inherited.push(InheritedFlag { flag: flag.leak(), value, source });
        }
        job.memory = self.job_memory.and_then(|of_job| job.memory.max(Some(of_job)));
    }
}
