//! Tells whether this process is in a task of `srun`, or in the job's script or shell. Variables
//! alone cannot tell, because `sbatch` copies a task's `SLURM_STEP_*` into the job that it submits.

use crate::cgroups::Cgroups;
use crate::job::variables::Variables;
use crate::processes;

/// Slurm gives step ids from this number upward to the batch, extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Which part of a Slurm job this process runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobPart {
    /// This process is in a Slurm job's batch script or interactive shell.
    Job,
    /// A batch script or an interactive shell that has the stale `SLURM_STEP_*` variables of the
    /// step from which the job was submitted.
    JobFromStep,
    /// This process is in a task that `srun` started.
    Step,
}

impl JobPart {
    pub fn find(variables: &Variables) -> Self {
        let claimed = variables.get("SLURM_STEP_ID").or_else(|| variables.get("SLURM_STEPID"));
        let Some(claimed) = claimed else { return Self::Job };
        let job = super::job(variables).map(|job| job.value).unwrap_or_default();
        let sluid = variables.get("SLURM_JOB_SLUID");
        let by_cgroup =
            Cgroups::of_this_process().paths().find_map(|it| step_in(it, &job, sluid.as_deref()));
        let step = by_cgroup.or_else(|| step_by_daemon(&job)).unwrap_or(claimed);
        match step.parse::<u32>() {
            Ok(id) if id < FIRST_SPECIAL_STEP => Self::Step,
            _ => Self::JobFromStep,
        }
    }
}

/// Returns the step's name in a cgroup path of this job: the `batch` of
/// `.../job_12/step_batch/...`. From Slurm 26.05, a cgroup v2 path names the job by its SLUID and
/// not by its id.
fn step_in(cgroup: &str, job: &str, sluid: Option<&str>) -> Option<String> {
    let mut names = cgroup.split('/');
    names.find(|&name| name.strip_prefix("job_") == Some(job) || Some(name) == sluid)?;
    names.next()?.strip_prefix("step_").map(str::to_owned)
}

/// Returns the step's name in the process title of the `slurmstepd` above this process: the `batch`
/// of `slurmstepd: [12.batch]`.
fn step_by_daemon(job: &str) -> Option<String> {
    let title = processes::ancestors().find(|process| process.program == "slurmstepd")?.title()?;
    Some(title.split_once(&format!("[{job}."))?.1.split([']', ' ', '+']).next()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::step_in;

    #[test]
    fn the_step_is_read_only_from_this_jobs_cgroup_under_either_name() {
        for (job, step) in [("job_12", true), ("sA1", true), ("job_123", false), ("sB2", false)] {
            let cgroup = format!("/system.slice/slurmstepd.scope/{job}/step_batch/user/task_0");
            let found = step_in(&cgroup, "12", Some("sA1"));
            assert_eq!(found.as_deref(), step.then_some("batch"), "{job}");
        }
    }
}
