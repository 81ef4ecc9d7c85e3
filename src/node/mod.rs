//! The machine: its CPUs, memory and GPUs, discovered or read from a description.
#![forbid(unsafe_code)]

mod access;
mod consistency;
mod details;
mod discover;
mod errand;
mod gpu;
pub mod gres_conf;
mod hwloc;
mod json;
pub mod meter;
mod names;
mod nvml;
mod nvml_cache;
mod pci_ids;
mod places;
mod tree;
pub mod visibility;

use std::collections::BTreeMap;
use std::ops::Index;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

pub use gpu::{Device, Gpu, NodeIndex, Part, Vendor};
pub use hwloc::bitmap as hwloc_bitmap;
pub use names::spell_gpus;
pub use places::Places;

use crate::config::GpuEntry;
use crate::input::{FileKind, read_text};
use crate::message::Notice;
use crate::units::{Bytes, CpuSet};
use discover::Effort;
use tree::Tree;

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
    /// NUMA nodes that have no CPU: a GPU's memory, CXL or HBM.
    pub memory_only_numa: Vec<usize>,
    /// The five above are still to be read, and until then each CPU stands as a core.
    pub is_outline: bool,
    pub gpus: Vec<Gpu>,
    /// GPUs that no step is given, but that tasks can open, so that their runtimes count them:
    /// integrated graphics, other containers' GPUs, and those that the `[[gpu]]` entries leave out.
    pub unlisted: Vec<Gpu>,
    /// Whether this is the machine that we run on, whose drivers can be asked for more.
    pub live: bool,
    /// Some GPU has a fault only because an outline does not wait long for its driver.
    pub has_late_gpus: bool,
    pub nvml: nvml::Answers,
    /// GPUs that are there but cannot be used, and why.
    pub notices: Vec<Notice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Numa {
    pub id: usize,
    pub cpus: CpuSet,
}

impl Index<NodeIndex> for Node {
    type Output = Gpu;
    fn index(&self, index: NodeIndex) -> &Gpu {
        &self.gpus[index.0]
    }
}

impl Node {
    /// This machine. `configured` GPUs replace the discovered ones.
    pub fn discover(configured: Option<&[GpuEntry]>) -> Result<Self> {
        discover::node(&Tree::live(), configured, Effort::Launch)
    }

    /// The same, less what [`Node::learn_layout`] adds: on a large node that is most of a launch.
    pub fn outline(configured: Option<&[GpuEntry]>) -> Result<Self> {
        discover::node(&Tree::live(), configured, Effort::Outline)
    }

    /// This machine, with all that its drivers can tell, however long they take.
    pub fn survey(configured: Option<&[GpuEntry]>) -> Result<Self> {
        let mut node = discover::node(&Tree::live(), configured, Effort::Survey)?;
        let failure = match node.learn_from_nvml("check the GPUs") {
            Ok(()) => node.learn_links(),
            Err(refusal) => Some(Notice::warning(one_line(refusal))),
        };
        let faults = node.faults_of(node.gpu_indices()).into_iter().map(Notice::warning);
        node.notices.extend(failure.into_iter().chain(faults));
        Ok(node)
    }

    /// What `--topology` names: JSON, hwloc XML or a recorded tree.
    pub fn load(path: &Path) -> Result<Self> {
        let node = if path.is_dir() {
            Tree::recorded(path).and_then(|tree| discover::node(&tree, None, Effort::Survey))
        } else {
            Self::parse(&read_text(path, FileKind::TOPOLOGY)?)
        };
        node.with_context(|| format!("topology {}", path.display()))
    }

    /// A description, in JSON or hwloc's XML.
    pub fn parse(text: &str) -> Result<Self> {
        match text.trim_start().chars().next() {
            Some('{') => json::read(text)?.checked(),
            Some('<') => hwloc::read(text)?.checked(),
            Some(first) => bail!(
                "it starts with {first:?}, so it is neither JSON nor XML\nwrite one with `stepctl node --json` or `lstopo --of xml`"
            ),
            None => bail!("it is empty\nwrite one with `stepctl node --json` or `lstopo --of xml`"),
        }
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().collect()
    }

    /// A line for those of `gpus` that have each fault.
    pub fn faults_of(&self, gpus: impl IntoIterator<Item = NodeIndex>) -> Vec<String> {
        let mut by_fault: BTreeMap<&str, Vec<NodeIndex>> = BTreeMap::new();
        for gpu in gpus {
            self[gpu].fault.iter().for_each(|fault| by_fault.entry(fault).or_default().push(gpu));
        }
        let line =
            |(fault, gpus): (_, Vec<_>)| format!("{} cannot be used: {fault}", spell_gpus(&gpus));
        by_fault.into_iter().map(line).collect()
    }

    pub fn gpu_indices(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.gpus.len()).map(NodeIndex)
    }
}

fn one_line(text: impl ToString) -> String {
    text.to_string().replace('\n', "; ")
}
