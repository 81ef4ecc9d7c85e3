//! Advice on the resources that a job requests from its resource manager, where the job used far
//! less or needed more. The figures are those of one step, or of the whole job.

use steprun_plan::message::counted;
use steprun_plan::units::Bytes;

use super::advice::{LITTLE, TELLING_SECONDS, smaller_memory, tidy};

/// How much of a resource a job had on one node, and how much the job used.
#[derive(Clone, Copy)]
pub struct Use<Had, Used> {
    pub had: Had,
    pub used: Used,
}

/// What a job had and used on its busiest node. A resource that is `None` gets no advice.
#[derive(Default)]
pub struct JobUse {
    /// Whether the advice can be given as flags of `sbatch`.
    pub is_slurm: bool,
    /// Whether the figures come from a single step. Another step of the job may need more.
    pub is_of_one_step: bool,
    pub seconds: f64,
    pub has_failed: bool,
    /// The job's memory limit, if the job ran out of memory.
    pub exhausted_memory: Option<Bytes>,
    pub tasks: usize,
    pub gpus: Option<Use<usize, usize>>,
    pub memory: Option<Use<Bytes, Bytes>>,
    pub cpus: Option<Use<usize, f64>>,
}

impl JobUse {
    /// Returns a line of advice for each resource of which the job had far too much, or too little.
    pub fn advice(&self) -> Vec<String> {
        if let Some(had) = self.exhausted_memory {
            let more = tidy(had.times(2));
            let remedy = self.remedy(format!("--mem={more}"), format!("{more}"));
            return vec![format!("the job's {} was not enough: {remedy}", had.rounded())];
        }
        // A job that failed may have stopped before its real work, so its low use proves nothing.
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
        // Most sites give a job at least one core, which has two hardware threads.
        if had <= 2 || used > had as f64 * LITTLE || self.seconds < TELLING_SECONDS {
            return None;
        }
        let tasks = self.tasks.max(1);
        let cpus_per_task = ((used / tasks as f64).ceil() as usize).max(1);
        let remedy = if had / tasks > cpus_per_task.max(2) {
            let flag =
                format!("--cpus-per-task={cpus_per_task}, for {} a node", counted(tasks, "task"));
            self.remedy(flag, counted(cpus_per_task * tasks, "CPU"))
        } else if tasks > 1 {
            "try fewer tasks".into()
        } else {
            return None;
        };
        Some(self.line(&counted(had, "CPU"), &format!("{used:.1}"), &remedy))
    }

    fn line(&self, had: &str, used: &str, remedy: &str) -> String {
        let subject = if self.is_of_one_step { "this step " } else { "" };
        format!("the job had {had} a node, and {subject}used {used}: {remedy}")
    }

    /// Words a suggestion as a line of a batch script under Slurm, and as a plain amount elsewhere.
    fn remedy(&self, sbatch_flag: String, amount: String) -> String {
        if self.is_slurm {
            format!("try #SBATCH {sbatch_flag}")
        } else {
            format!("ask for {amount}")
        }
    }
}
