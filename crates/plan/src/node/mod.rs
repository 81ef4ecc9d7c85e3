//! Defines the description of a node: its CPUs, memory, GPUs and network cards.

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

/// A node's CPUs, memory, GPUs and network cards. Its serialized form is steprun's node file. Plan
/// only with a node that has been [`checked`](Self::checked).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    /// The format version of the node file that was read. It is 1 once the node has been checked.
    pub version: Option<u32>,
    /// The node's host name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The size of the node's main memory, not counting any GPU's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Bytes>,
    /// The hardware threads of each core. No set is empty, and no two sets overlap.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub cores: Vec<CpuSet>,
    /// The CPUs of each socket. The list may be empty, and need not cover every CPU.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub sockets: Vec<CpuSet>,
    /// The CPUs that share each L3 cache. The list may be empty, and need not cover every CPU.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub l3: Vec<CpuSet>,
    /// The NUMA nodes that have CPUs. The list may be empty, and need not cover every CPU.
    #[serde(deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub numa: Vec<Numa>,
    /// The ids of the NUMA nodes that have memory but no CPUs, such as a GPU's memory, CXL or HBM.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_CPUS>")]
    pub memory_only_numa: Vec<usize>,
    /// The GPUs that steps can be given, indexed by [`NodeIndex`].
    #[serde(deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub gpus: Vec<Gpu>,
    /// GPUs that no step is given but that tasks can open, and that CUDA or another runtime
    /// therefore counts. These are integrated graphics, other containers' GPUs, and GPUs that the
    /// config's `[[gpu]]` entries leave out.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub unlisted: Vec<Gpu>,
    /// The node's RDMA and Slingshot network cards, sorted by name.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "at_most::<_, _, MAX_GPUS>")]
    pub nics: Vec<Nic>,
    /// Whether this is the real node that the tasks will run on, and not a description from a file.
    #[serde(skip)]
    pub live: bool,
}

/// A NUMA node: the kernel's id for it, and its CPUs.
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
    /// Returns every online CPU of the node.
    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().collect()
    }

    /// Returns a message line for each distinct fault among `gpus`, naming the GPUs that have that
    /// fault.
    pub fn faults_of(&self, gpus: impl IntoIterator<Item = NodeIndex>) -> Vec<String> {
        let mut by_fault: BTreeMap<&str, Vec<NodeIndex>> = BTreeMap::new();
        for gpu in gpus {
            if let Some(fault) = &self[gpu].fault {
                by_fault.entry(fault).or_default().push(gpu);
            }
        }
        by_fault
            .into_iter()
            .map(|(fault, gpus)| format!("{} cannot be used: {fault}", named_gpus(&gpus)))
            .collect()
    }

    pub fn gpu_indices(&self) -> impl Iterator<Item = NodeIndex> + use<> {
        (0..self.gpus.len()).map(NodeIndex)
    }

    /// Returns a name for a GPU that every process on this machine agrees on. The PCI address is
    /// preferred, because the driver reveals a GPU's UUID only to some processes, at some times.
    pub fn gpu_identity(&self, index: NodeIndex) -> String {
        let gpu = &self[index];
        if let Some(address) = gpu.address() {
            address
        } else if let Some(device) = gpu.devices.last() {
            format!("char-{}:{}", device.major, device.minor)
        } else {
            gpu.uuid.clone().unwrap_or(index.to_string())
        }
    }
}

/// Names some GPUs for a message, such as `no GPU`, `GPU 2` or `GPUs 0-1,3`.
pub fn named_gpus(gpus: &[NodeIndex]) -> String {
    named("GPU", gpus.iter().map(|gpu| gpu.0).collect::<BTreeSet<_>>())
}
