//! Removes the cgroups that Slurm leaves when it kills a job while ours are still beneath them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::{Hierarchy, Membership, cgroup, files, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The `step_batch` or `step_N` that `cgroup` is in. From 26.05 a job's cgroup may be named by its SLUID.
pub fn step_of(cgroup: &Path) -> Option<&Path> {
    let name = |path: &Path, up| path.ancestors().nth(up).map(files::name).unwrap_or_default();
    cgroup.ancestors().find(|step| {
        name(step, 0).starts_with("step_")
            && (name(step, 1).starts_with("job_") || name(step, 2).ends_with("slurmstepd.scope"))
    })
}

/// As [`step_of`], but only in a job's cgroup that has a trusted owner. The step's own cgroup proves
/// nothing, because on v1 Slurm gives it to the job's user.
pub fn trusted_step_of(cgroup: &Path) -> Option<&Path> {
    let step = step_of(cgroup)?;
    files::has_trusted_owner(step.parent()?).then_some(step)
}

/// In each hierarchy: a Slurm step's cgroup, and the one that Slurm locks to make or remove a job's.
pub struct SlurmStep(Vec<(PathBuf, PathBuf)>);

impl SlurmStep {
    /// `None` inside a step of ours too, whose own maker sees to it.
    pub fn around(own: &Membership) -> Option<Self> {
        let mut trees = Vec::new();
        for hierarchy in ["freezer", "cpuacct"].map(Hierarchy::V1).into_iter().chain(Hierarchy::ALL)
        {
            let Ok(directory) = own.directory(hierarchy) else { continue };
            if cgroup::is_in_ours(&directory) {
                return None;
            }
            // `slurmstepd.scope/job_1/step_0` on v2, and `slurm/uid_0/job_1/step_0` in the root on v1.
            let depth = if hierarchy == Hierarchy::V2 { 2 } else { 4 };
            let tree = |step: &Path| Some((step.into(), step.ancestors().nth(depth)?.into()));
            trees.extend(trusted_step_of(&directory).and_then(tree));
        }
        (!trees.is_empty()).then_some(Self(trees))
    }

    /// Moves this process to where `slurmstepd` goes when its step has ended.
    pub fn leave(&self) -> Result<()> {
        self.0.iter().try_for_each(|(_, top)| match top.join("tasks").exists() {
            true => files::write(top, "tasks", "0"),
            false => files::write(&top.join("system"), "cgroup.procs", "0"),
        })
    }

    /// Waits for the step's end. The job's cgroup stays if it has another step's.
    pub fn remove(&self) {
        // `slurmstepd` is the last to leave, and has read its counters by then.
        while self.0.iter().any(|(step, _)| !cgroup::members(step).is_empty()) {
            sleep(POLL_INTERVAL);
        }
        // A dead process leaves its cgroup a moment after it leaves the list of members.
        sleep(POLL_INTERVAL);
        for (step, top) in &self.0 {
            // Any user can hold this lock. The empty cgroups are then left where they are.
            if let Ok(top) = File::open(top)
                && lock::with_timeout(|| Ok(top.try_lock()?)).is_ok()
            {
                let _ = cgroup::remove_tree(step);
                let _ = fs::remove_dir(step.with_file_name(""));
            }
        }
    }
}
