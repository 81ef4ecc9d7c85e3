//! Network cards, and the variables that name them to UCX and libfabric.

use serde::{Deserialize, Serialize};

use super::visibility::Variable;
use super::{Node, NodeIndex};
use crate::units::CpuSet;

/// An RDMA or Slingshot device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nic {
    /// The kernel's, such as `mlx5_0` or `cxi0`.
    pub name: String,
    /// The first that is up, if that is not 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u32>,
    /// The nearest CPUs.
    pub cpus: CpuSet,
    /// The GPUs that share a PCI bridge with it, and no lower one with another card.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<NodeIndex>,
}

impl Node {
    /// All that are equally near, since UCX would lose a rail if it were given only one.
    pub fn nics_near(&self, gpu: NodeIndex) -> Vec<&Nic> {
        let on_its_bridge = Vec::from_iter(self.nics.iter().filter(|nic| nic.gpus.contains(&gpu)));
        if on_its_bridge.is_empty() { self.nics_near_cpus(&self[gpu].cpus) } else { on_its_bridge }
    }

    /// Those beside the CPUs, or else on their sockets, or else all.
    fn nics_near_cpus(&self, cpus: &CpuSet) -> Vec<&Nic> {
        let sockets = self.sockets.iter().filter(|socket| socket.intersects(cpus)).collect();
        let beside =
            |cpus| Vec::from_iter(self.nics.iter().filter(|nic| nic.cpus.intersects(cpus)));
        let nearest = [cpus, &sockets].into_iter().map(beside).find(|nics| !nics.is_empty());
        nearest.unwrap_or_else(|| self.nics.iter().collect())
    }

    /// For a task. NCCL has none: it finds its own cards, and all ranks must see the same.
    pub(crate) fn nic_variables(&self, gpus: &[NodeIndex], cpus: &CpuSet) -> Vec<Variable> {
        let mut nics = Vec::from_iter(gpus.iter().flat_map(|&gpu| self.nics_near(gpu)));
        if gpus.is_empty() {
            nics = self.nics_near_cpus(cpus);
        }
        let (mut slingshot, mut efa, mut verbs) = (Vec::new(), Vec::new(), Vec::new());
        let mut first_of_verbs = None;
        for Nic { name, port, .. } in self.nics.iter().filter(|nic| nics.contains(nic)) {
            if name.starts_with("cxi") {
                slingshot.push(name.clone());
            } else if name.starts_with("efa") || name.starts_with("rdmap") {
                efa.push(name.clone());
            } else {
                verbs.push(format!("{name}:{}", port.unwrap_or(1)));
                first_of_verbs.get_or_insert(name.clone());
            }
        }
        let lists = [
            ("UCX_NET_DEVICES", verbs),
            ("FI_VERBS_DEVICE_NAME", Vec::from_iter(first_of_verbs)),
            ("FI_CXI_DEVICE_NAME", slingshot),
            ("FI_EFA_IFACE", efa),
        ];
        let used = lists.into_iter().filter(|(_, names)| !names.is_empty());
        used.map(|(variable, names)| (variable, Some(names.join(",")))).collect()
    }
}
