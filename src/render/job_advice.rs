//! Advice on what a job asks its manager for, from one step's use or from the whole job's.

use steprun_plan::message::counted;
use steprun_plan::units::Bytes;

use super::advice::{LITTLE, TELLING_SECONDS, smaller_memory, tidy};

/// What the job had of a resource on one node, and what was used of it.
#[derive(Clone, Copy)]
pub struct Use<Had, Used> {
    pub had: Had,
    pub used: Used,
}

/// The busiest node of a job. A resource is `None` if nothing can be said of the job's request for it.
#[derive(Default)]
pub struct JobUse {
    /// Whether the advice can be given as flags of `sbatch`.
    pub is_slurm: bool,
    /// Whether the figures are of one step, which may not be the job's most demanding.
    pub is_of_one_step: bool,
    pub seconds: f64,
    pub has_failed: bool,
    /// The job's memory, if that was too little.
    pub exhausted_memory: Option<Bytes>,
    pub tasks: usize,
    pub gpus: Option<Use<usize, usize>>,
    pub memory: Option<Use<Bytes, Bytes>>,
    pub cpus: Option<Use<usize, f64>>,
}

impl JobUse {
    /// A line for each resource of which the job had far too much, or too little.
    pub fn advice(&self) -> Vec<String> {
        if let Some(had) = self.exhausted_memory {
            let more = tidy(had.times(2));
            let remedy = self.remedy(format!("--mem={more}"), format!("{more}"));
            return vec![format!("the job's {} was not enough: {remedy}", had.rounded())];
        }
        // A run that failed may not have got as far as its real work.
        if self.has_failed {
            return Vec::new();
        }
        [self.gpu_advice(), self.memory_advice(), self.cpu_advice()].into_iter().flatten().collect()
    }

    fn gpu_advice(&self) -> Option<String> {
        let Use { had, used } = self.gpus?;
        if used >= had || self.seconds < TELLING_SECONDS {
            return None;
        }
        let remedy = match used {
            0 => "try a job with no GPU".into(),
            _ => self.remedy(format!("--gres=gpu:{used}"), counted(used, "GPU")),
        };
        Some(self.line(&counted(had, "GPU"), &used.to_string(), &remedy))
    }

    fn memory_advice(&self) -> Option<String> {
        let Use { had, used } = self.memory?;
        let enough = smaller_memory(had, used)?;
        let remedy = self.remedy(format!("--mem={enough}"), format!("{enough}"));
        Some(self.line(&had.rounded(), &used.rounded(), &remedy))
    }

    fn cpu_advice(&self) -> Option<String> {
        let Use { had, used } = self.cpus?;
        // One core of two threads is the least that most sites give.
        if had <= 2 || used > had as f64 * LITTLE || self.seconds < TELLING_SECONDS {
            return None;
        }
        let tasks = self.tasks.max(1);
        let each = ((used / tasks as f64).ceil() as usize).max(1);
        let remedy = if had / tasks > each.max(2) {
            let flag = format!("--cpus-per-task={each}, for {} a node", counted(tasks, "task"));
            self.remedy(flag, counted(each * tasks, "CPU"))
        } else if tasks > 1 {
            "try fewer tasks".into()
        } else {
            return None;
        };
        Some(self.line(&counted(had, "CPU"), &format!("{used:.1}"), &remedy))
    }

    fn line(&self, had: &str, used: &str, remedy: &str) -> String {
        let user = if self.is_of_one_step { "this step " } else { "" };
        format!("the job had {had} a node, and {user}used {used}: {remedy}")
    }

    fn remedy(&self, sbatch_flag: String, amount: String) -> String {
        if self.is_slurm {
            format!("try #SBATCH {sbatch_flag}")
        } else {
            format!("ask for {amount}")
        }
    }
}
