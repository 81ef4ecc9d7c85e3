//! The part of a step's confinement that Slurm enforces, where `srun` starts the step.

use serde::{Deserialize, Serialize};
use steprun_cgroup::{CgroupPaths, CgroupSpec, Hierarchy, Membership};
use steprun_plan::node::NodeIndex;
use steprun_plan::{Allocation, Plan};

/// What steprun need not enforce itself, because it has asked Slurm to.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SlurmLimits {
    /// Slurm can keep the step from opening any GPU that is not the step's.
    pub devices: bool,
    /// Slurm limits the step to its memory. A limit of steprun's own would need a cgroup beside
    /// Slurm's task, whose memory and CPU time Slurm would not count.
    pub memory: bool,
}

impl SlurmLimits {
    /// These limits, which another node expected, less what is seen not to hold for `step` here.
    pub fn in_force_for(self, step: &Allocation) -> Self {
        let opens_only_own = step.openable_gpus.iter().all(|gpu| step.gpus.contains(gpu));
        Self { devices: self.devices && opens_only_own, ..self }
    }

    /// Removes from `spec` what Slurm has already put in force for this process, which can open
    /// the GPUs `openable`.
    pub(super) fn leave_out_of(self, spec: &mut CgroupSpec, plan: &Plan, openable: &[NodeIndex]) {
        if self.devices && openable.iter().all(|gpu| plan.gpus.contains(gpu)) {
            spec.denied.clear();
        }
        if self.memory {
            spec.memory_bytes = None;
        }
    }
}

/// The cgroup that counts this process's memory.
pub(super) fn own_memory_cgroup() -> Option<CgroupPaths> {
    let own = Membership::ours();
    if let Ok(directory) = own.directory(Hierarchy::V1("memory")) {
        return Some(CgroupPaths { v1_memory: Some(directory), ..CgroupPaths::default() });
    }
    let directory = own.directory(Hierarchy::V2).ok()?;
    Some(CgroupPaths { v2: Some(directory), ..CgroupPaths::default() })
}
