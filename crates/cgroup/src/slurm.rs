//! Recognises Slurm's cgroups, and removes those that Slurm could not remove because of steprun.
//!
//! When Slurm kills a job, it tries once to remove the job's cgroups. That fails if a cgroup of
//! steprun's is still beneath them, and Slurm then leaves its own cgroups there for good.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::{Hierarchy, Membership, cgroup, files, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The v1 hierarchies that Slurm uses to track a step, and in which steprun makes no cgroup.
const SLURM_ONLY: [Hierarchy; 2] = [Hierarchy::V1("freezer"), Hierarchy::V1("cpuacct")];

/// Returns the cgroup of the Slurm step, such as `step_batch` or `step_0`, that `cgroup` is in.
/// Returns `None` unless the cgroup of that step's job has a trusted owner.
///
/// The owner of the step's own cgroup proves nothing, because on v1 Slurm gives it to the user.
pub fn trusted_step_of(cgroup: &Path) -> Option<&Path> {
    let step = cgroup.ancestors().find(|ancestor| is_named_as_a_step(ancestor))?;
    let job = step.parent()?;
    if files::has_trusted_owner(job) { Some(step) } else { None }
}

/// Whether `cgroup` has the name and the place of a Slurm step's cgroup. A job's cgroup is named
/// `job_ID`. From Slurm 26.05 it may have another name, and is then in `slurmstepd.scope`.
fn is_named_as_a_step(cgroup: &Path) -> bool {
    let Some(job) = cgroup.parent() else { return false };
    let is_in_job = files::name(job).starts_with("job_")
        || job.parent().is_some_and(|scope| files::name(scope).ends_with("slurmstepd.scope"));
    is_in_job && files::name(cgroup).starts_with("step_")
}

/// The cgroups of the Slurm step that a process is in, one for each hierarchy.
pub struct SlurmStep(Vec<SlurmStepCgroup>);

struct SlurmStepCgroup {
    step: PathBuf,
    /// The cgroup that Slurm locks while it makes or removes a job's cgroups. On v2 that is
    /// `slurmstepd.scope`, and on v1 the root of the hierarchy.
    top: PathBuf,
}

impl SlurmStep {
    /// Returns the Slurm step that the process is in. Returns `None` if the process is also inside
    /// a step of steprun's, since the process that made that outer step's cgroups removes any
    /// cgroups that Slurm leaves behind.
    pub fn around(process: &Membership) -> Option<Self> {
        let mut cgroups = Vec::new();
        for hierarchy in SLURM_ONLY.into_iter().chain(Hierarchy::ALL) {
            let Ok(directory) = process.directory(hierarchy) else { continue };
            if cgroup::is_in_a_step(&directory) {
                return None;
            }
            let Some(step) = trusted_step_of(&directory) else { continue };
            // A step is `slurmstepd.scope/job_1/step_0` on v2, and `/slurm/uid_0/job_1/step_0` on v1.
            let depth = if hierarchy == Hierarchy::V2 { 2 } else { 4 };
            let Some(top) = step.ancestors().nth(depth) else { continue };
            cgroups.push(SlurmStepCgroup { step: step.into(), top: top.into() });
        }
        if cgroups.is_empty() { None } else { Some(Self(cgroups)) }
    }

    /// Moves this process out of the Slurm step, so that Slurm does not kill it with the step. The
    /// process goes where `slurmstepd` itself goes when its step has ended.
    pub fn leave(&self) -> Result<()> {
        for SlurmStepCgroup { top, .. } in &self.0 {
            let is_v1 = top.join("tasks").exists();
            if is_v1 {
                files::write(top, "tasks", "0")?;
            } else {
                files::write(&top.join("system"), "cgroup.procs", "0")?;
            }
        }
        Ok(())
    }

    /// Waits until the Slurm step has no process, and then removes its cgroups. The job's cgroups
    /// are removed too, if they are empty. Kills no process.
    pub fn remove(&self) {
        // `slurmstepd` is the last process to leave the step, and has read the counters of the
        // step's cgroups by then.
        while self.0.iter().any(|cgroup| !cgroup::members(&cgroup.step).is_empty()) {
            sleep(POLL_INTERVAL);
        }
        // A cgroup stays busy for a moment after its last process has left the list of members.
        sleep(POLL_INTERVAL);

        for SlurmStepCgroup { step, top } in &self.0 {
            // Slurm's lock keeps the job's cgroup from being removed just as a new step starts in
            // it. Any user can hold that lock, and the empty cgroups are then left where they are.
            let Ok(top) = File::open(top) else { continue };
            if lock::with_timeout(|| Ok(top.try_lock()?)).is_err() {
                continue;
            }
            let _ = cgroup::remove_tree(step);
            // The kernel refuses to remove the job's cgroup while another Slurm step's cgroup is in
            // it.
            if let Some(job) = step.parent() {
                let _ = fs::remove_dir(job);
            }
        }
    }
}
