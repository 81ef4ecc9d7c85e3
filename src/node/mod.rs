//! The machine: its CPUs, memory and GPUs, discovered or read from a description.
#![forbid(unsafe_code)]

pub mod visibility;

use std::fmt;
use std::ops::Index;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::config::GpuEntry;
use crate::units::{Bytes, CpuSet};

/// Cores, sockets and caches are disjoint, not empty, and ordered by their first CPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: Option<String>,
    pub memory: Option<Bytes>,
    pub cores: Vec<CpuSet>,
    /// These three may be empty, and need not cover every CPU.
    pub sockets: Vec<CpuSet>,
    pub l3: Vec<CpuSet>,
    pub numa: Vec<Numa>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Numa {
    pub id: usize,
    pub cpus: CpuSet,
}

/// What a step can be given: a card, a MIG instance or a tile.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    pub vendor: Vendor,
    /// The `TYPE` of `--gres=gpu:TYPE:N`.
    pub kind: Option<String>,
    pub model: Option<String>,
    /// As sysfs writes it: `0000:04:00.0`. Parts of one card share it.
    pub pci: Option<String>,
    pub uuid: Option<String>,
    /// The CPUs nearest to it; empty when unknown.
    pub cpus: CpuSet,
    /// What a process must open to use it. Parts of one card share some of these.
    pub devices: Vec<Device>,
    /// The GPUs that it has a direct link to.
    pub links: Vec<NodeIndex>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    #[default]
    Nvidia,
    Amd,
    Intel,
}

/// A character device. The file may not exist yet; the numbers are what a filter goes by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub file: PathBuf,
    pub major: u32,
    pub minor: u32,
}

/// A GPU's place in [`Node::gpus`]. Not its minor number, nor its place in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeIndex(pub usize);

impl fmt::Display for NodeIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Index<NodeIndex> for Node {
    type Output = Gpu;
    fn index(&self, index: NodeIndex) -> &Gpu {
        &self.gpus[index.0]
    }
}

impl Node {
    /// This machine. `configured` GPUs replace the discovered ones.
    pub fn discover(_configured: Option<&[GpuEntry]>) -> Result<Self> {
        bail!("not built yet")
    }

    /// What `--topology` names: JSON, hwloc XML or a recorded tree.
    pub fn load(_path: &Path) -> Result<Self> {
        bail!("not built yet")
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().collect()
    }

    pub fn gpu_indices(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.gpus.len()).map(NodeIndex)
    }

    /// The GPUs that the kernel lets this process open. Only for a discovered node.
    pub fn openable_gpus(&self) -> Vec<NodeIndex> {
        self.gpu_indices().collect() // not built yet
    }

    /// The GPU with this UUID, unique UUID prefix or PCI address.
    pub fn find_gpu(&self, _name: &str) -> Result<NodeIndex> {
        bail!("not built yet")
    }

    /// A name that every process on this machine agrees on: the UUID, PCI address or device.
    pub fn gpu_identity(&self, index: NodeIndex) -> String {
        index.to_string() // not built yet
    }
}
