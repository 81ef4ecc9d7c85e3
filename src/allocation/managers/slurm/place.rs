//! Whether this process is a task of `srun`. Its variables alone cannot say: `sbatch` copies a
//! task's `SLURM_STEP_*` into the job that it submits.

use crate::allocation::cgroup_limits::Cgroups;
use crate::allocation::processes;
use crate::allocation::variables::Variables;

/// Ids from here up are those of the batch, extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// A batch script or an interactive shell.
    Job,
    /// The same, with the stale variables of the step that submitted the job.
    JobFromStep,
    Step,
}

impl Place {
    pub fn find(variables: &Variables) -> Self {
        let claimed = variables.get("SLURM_STEP_ID").or_else(|| variables.get("SLURM_STEPID"));
        let Some(claimed) = claimed else { return Self::Job };
        let job = super::job(variables).map(|job| job.value).unwrap_or_default();
        let step = step_by_cgroup(&job).or_else(|| step_by_daemon(&job)).unwrap_or(claimed);
        match step.parse::<u32>() {
            Ok(id) if id < FIRST_SPECIAL_STEP => Self::Step,
            _ => Self::JobFromStep,
        }
    }
}

/// `.../job_12/step_batch/...`
fn step_by_cgroup(job: &str) -> Option<String> {
    let before = format!("/job_{job}/step_");
    let step = |path: &str| Some(path.split_once(&before)?.1.split('/').next()?.to_owned());
    Cgroups::ours().paths().find_map(step)
}

/// `slurmstepd: [12.batch]`
fn step_by_daemon(job: &str) -> Option<String> {
    let title = processes::ancestors().find(|process| process.program == "slurmstepd")?.title()?;
    Some(title.split_once(&format!("[{job}."))?.1.split([']', ' ', '+']).next()?.to_owned())
}
