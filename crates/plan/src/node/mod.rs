//! A machine's CPUs, memory and GPUs.

mod consistency;
mod gpu;
mod names;
mod nic;
pub mod visibility;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use serde::{Deserialize, Serialize};

pub use self::gpu::{Device, Gpu, NodeIndex, Part, Vendor};
pub use self::names::{pci_address, type_of_model};
pub use self::nic::Nic;
use crate::limits::{MAX_CPUS, MAX_GPUS, at_most};
use crate::message::named;
use crate::units::{Bytes, CpuSet};

/// Its serialised form is steprun's node file. Plan only with one that is [`checked`](Self::checked).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    /// Of the file that it was read from; 1 once it is checked.
    pub version: Option<u32>,
    /// The host's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Not counting the GPUs'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// Each core's threads. These sets are disjoint and not empty, as are those of the next three.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub cores: Vec<CpuSet>,
    /// This and the next two may be empty, and need not cover every CPU.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub sockets: Vec<CpuSet>,
    /// The CPUs that share each L3 cache.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub l3: Vec<CpuSet>,
    /// The NUMA nodes that have CPUs.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub numa: Vec<Numa>,
    /// The ids of the others: a GPU's memory, CXL or HBM.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub memory_only_numa: Vec<usize>,
    /// By [`NodeIndex`].
    #[serde(deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub gpus: Vec<Gpu>,
    /// GPUs that no step is given, but that tasks can open, so that their runtimes count them:
    /// integrated graphics, other containers' GPUs, and those that the `[[gpu]]` entries leave out.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub unlisted: Vec<Gpu>,
    /// The fast network cards, by name.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub nics: Vec<Nic>,
    /// Whether tasks will run on it, as they will not on a mere description.
    #[serde(skip)]
    pub live: bool,
}

/// A NUMA node, by the kernel's id.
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
    /// Every online CPU.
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
            |(fault, gpus): (_, Vec<_>)| format!("{} cannot be used: {fault}", named_gpus(&gpus));
        by_fault.into_iter().map(line).collect()
    }

    pub fn gpu_indices(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.gpus.len()).map(NodeIndex)
    }

    /// A name that every process on this machine agrees on. The PCI address comes first because
    /// the driver tells a UUID only to some processes, at some times.
    pub fn gpu_identity(&self, index: NodeIndex) -> String {
        let gpu = &self[index];
        let device = || gpu.devices.last().map(|it| format!("char-{}:{}", it.major, it.minor));
        gpu.address().or_else(device).or_else(|| gpu.uuid.clone()).unwrap_or(index.to_string())
    }
}

/// `no GPU`, `GPU 2`, `GPUs 0-1,3`.
pub fn named_gpus(gpus: &[NodeIndex]) -> String {
    named("GPU", gpus.iter().map(|gpu| gpu.0).collect::<BTreeSet<_>>())
}
