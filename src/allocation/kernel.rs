//! What the kernel lets this process use, whatever anyone else says.

use anyhow::{Context, Result};

use super::Truth;
use crate::node::{Node, NodeIndex};
use crate::sys::affinity;
use crate::units::CpuSet;

pub struct Kernel {
    pub host: String,
    pub cpus: CpuSet,
    pub cpus_source: &'static str,
    pub gpus: Vec<NodeIndex>,
    pub gpus_source: &'static str,
}

impl Kernel {
    pub fn ask(node: &Node, truth: Truth) -> Result<Self> {
        let (cpus, cpus_source) = match truth {
            Truth::Process => (affinity::get(), "this process's affinity"),
            Truth::Cpuset => (affinity::cpuset(), "this process's cpuset"),
            Truth::Described => return Ok(Self::described(node)),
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

    fn described(node: &Node) -> Self {
        Self {
            host: String::new(),
            cpus: node.cpus(),
            cpus_source: "the described node",
            gpus: node.gpu_indices().collect(),
            gpus_source: "the described node",
        }
    }
}
