//! The part of a step's confinement that Slurm enforces, where `srun` starts the step.

use serde::{Deserialize, Serialize};
use steprun_cgroup::{CgroupPaths, CgroupSpec, Hierarchy, Membership};
use steprun_discover::machine::Machine;
use steprun_plan::{Allocation, Plan};

/// The limits that steprun need not enforce itself, because it has asked Slurm to enforce them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SlurmLimits {
    /// Whether Slurm keeps the step from opening any GPU that is not the step's.
    pub devices: bool,
    /// Whether Slurm enforces the step's memory limit. A limit of steprun's own would need a cgroup
    /// beside that of Slurm's task, and Slurm would not count the memory and CPU time used there.
    pub memory: bool,
}

impl SlurmLimits {
    /// Returns the limits that really hold on this node. The steprun that called `srun` expected
    /// `self`, but Slurm does not filter devices here if `step` can open a GPU that is not its own.
    pub fn in_force_for(self, step: &Allocation) -> Self {
        let opens_only_own = step.openable_gpus.iter().all(|gpu| step.gpus.contains(gpu));
        Self { devices: self.devices && opens_only_own, ..self }
    }

    /// Removes from `spec` the limits that Slurm has already put in force for this process.
    pub(super) fn leave_out_of(self, spec: &mut CgroupSpec, plan: &Plan, node: &Machine) {
        if self.devices && node.openable_gpus().iter().all(|gpu| plan.gpus.contains(gpu)) {
            spec.denied.clear();
        }
        if self.memory {
            spec.memory_bytes = None;
        }
    }
}

/// Returns the cgroup, v1 or v2, that counts this process's memory.
pub(super) fn own_memory_cgroup() -> Option<CgroupPaths> {
    let own = Membership::ours();
    if let Ok(directory) = own.directory(Hierarchy::V1("memory")) {
        return Some(CgroupPaths { v1_memory: Some(directory), ..CgroupPaths::default() });
    }
    let directory = own.directory(Hierarchy::V2).ok()?;
    Some(CgroupPaths { v2: Some(directory), ..CgroupPaths::default() })
}
