//! Whether this process is a task of `srun`. Its variables alone cannot say: `sbatch` copies a
//! task's `SLURM_STEP_*` into the job that it submits.

use crate::job::cgroup_limits::Cgroups;
use crate::job::variables::Variables;
use crate::processes;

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
        let sluid = variables.get("SLURM_JOB_SLUID");
        let by_cgroup = Cgroups::ours().paths().find_map(|it| step_in(it, &job, sluid.as_deref()));
        let step = by_cgroup.or_else(|| step_by_daemon(&job)).unwrap_or(claimed);
        match step.parse::<u32>() {
            Ok(id) if id < FIRST_SPECIAL_STEP => Self::Step,
            _ => Self::JobFromStep,
        }
    }
}

/// `.../job_12/step_batch/...`. From Slurm 26.05, cgroup v2 names the job by its SLUID.
fn step_in(cgroup: &str, job: &str, sluid: Option<&str>) -> Option<String> {
    let is_ours = |name: &str| name.strip_prefix("job_") == Some(job) || Some(name) == sluid;
    let below = cgroup.split('/').skip_while(|name| !is_ours(name)).nth(1)?;
    below.strip_prefix("step_").map(str::to_owned)
}

/// `slurmstepd: [12.batch]`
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
