//! Finds the CPUs and GPUs that the kernel lets this process use, whatever a resource manager says.

use anyhow::{Context, Result};
use steprun_plan::node::NodeIndex;
use steprun_plan::units::CpuSet;
use steprun_sys::placement;

use super::CpuSource;
use crate::machine::Machine;

/// What the kernel allows this process. Each `_source` field says in words how that was found out.
pub struct Kernel {
    pub host: String,
    pub cpus: CpuSet,
    pub cpus_source: &'static str,
    pub gpus: Vec<NodeIndex>,
    pub gpus_source: &'static str,
}

impl Kernel {
    pub fn ask(node: &Machine, cpu_source: CpuSource) -> Result<Self> {
        let (cpus, cpus_source) = match cpu_source {
            CpuSource::Process => (affinity(), "this process's affinity"),
            CpuSource::Cpuset => (cpuset(), "this process's cpuset"),
            CpuSource::Described => return Ok(Self::described(node)),
        };
        let host = nix::unistd::gethostname().context("cannot read the host's name")?;
        Ok(Self {
            host: host.to_string_lossy().into_owned(),
            cpus: &cpus.with_context(|| format!("cannot read {cpus_source}"))? & &node.cpus(),
            cpus_source,
            gpus: node.openable_gpus(),
            gpus_source: "the devices that this process can open",
        })
    }

    fn described(node: &Machine) -> Self {
        Self {
            host: String::new(),
            cpus: node.cpus(),
            cpus_source: "the described node",
            gpus: node.gpu_indices().collect(),
            gpus_source: "the described node",
        }
    }
}

/// Returns the CPUs that this process may run on now.
pub fn affinity() -> nix::Result<CpuSet> {
    placement::affinity().map(|mask| CpuSet::from_words(mask.into()))
}

/// Returns the CPUs in this process's cpuset, which is the widest affinity that it could set.
pub fn cpuset() -> nix::Result<CpuSet> {
    placement::cpuset().map(|mask| CpuSet::from_words(mask.into()))
}
