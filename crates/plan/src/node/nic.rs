//! Network cards, and the variables that name them to UCX and libfabric.

use std::collections::BTreeMap;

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
    /// The number of the card's first active port. `None` means port 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u32>,
    /// That port's link layer, as sysfs names it: `InfiniBand`, or `Ethernet` for RoCE.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_layer: Option<String>,
    /// That port's speed, in whole gigabits a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gbps: Option<u32>,
    /// The nearest CPUs.
    pub cpus: CpuSet,
    /// The GPUs that share a PCI bridge with it, and no lower one with another card.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<NodeIndex>,
}

/// The interface through which programs use a card.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Provider {
    Verbs,
    Efa,
    Slingshot,
}

impl Nic {
    fn provider(&self) -> Provider {
        if self.name.starts_with("cxi") {
            Provider::Slingshot
        } else if self.name.starts_with("efa") || self.name.starts_with("rdmap") {
            Provider::Efa
        } else {
            Provider::Verbs
        }
    }

    /// Cards that differ in any of these are taken to be on different networks. The ports that
    /// manage an NVSwitch differ from a node's real InfiniBand cards only in speed.
    fn fabric(&self) -> (Provider, Option<&str>, Option<u32>) {
        (self.provider(), self.link_layer.as_deref(), self.gbps)
    }

    /// Returns those of `cards` that are on the fastest fabric: the one whose cards have the most
    /// speed in sum or, where a speed is unknown, the one with the most cards. Ranks on different
    /// fabrics could not reach each other.
    pub fn on_fastest_fabric(cards: &[Self]) -> Vec<&Self> {
        let speeds_are_known = cards.iter().all(|card| card.gbps.is_some());
        let mut totals = BTreeMap::new();
        for card in cards {
            let speed = if speeds_are_known { card.gbps.unwrap_or(0) } else { 1 };
            *totals.entry(card.fabric()).or_insert(0) += u64::from(speed);
        }
        // Between equal sums, Slingshot or EFA wins, then faster cards, then InfiniBand over RoCE.
        let fastest =
            totals.into_iter().max_by_key(|&((provider, _, gbps), total)| (total, provider, gbps));
        let fastest = fastest.map(|(fabric, _)| fabric);
        cards.iter().filter(|card| Some(card.fabric()) == fastest).collect()
    }
}

impl Node {
    /// Returns the cards of the fastest fabric that are nearest to `gpu`. These are all that are
    /// equally near, since UCX would lose a rail if it were given only one.
    pub fn nics_near(&self, gpu: NodeIndex) -> Vec<&Nic> {
        let mut on_its_bridge = Nic::on_fastest_fabric(&self.nics);
        on_its_bridge.retain(|nic| nic.gpus.contains(&gpu));
        if on_its_bridge.is_empty() { self.nics_near_cpus(&self[gpu].cpus) } else { on_its_bridge }
    }

    /// Returns the fastest fabric's cards beside `cpus`, or else on their sockets, or else all.
    fn nics_near_cpus(&self, cpus: &CpuSet) -> Vec<&Nic> {
        let sockets = self.sockets.iter().filter(|socket| socket.intersects(cpus)).collect();
        let mut nics = Nic::on_fastest_fabric(&self.nics);
        for near in [cpus, &sockets] {
            if nics.iter().any(|nic| nic.cpus.intersects(near)) {
                nics.retain(|nic| nic.cpus.intersects(near));
                break;
            }
        }
        nics
    }

    /// For a task. NCCL has none: it finds its own cards, and all ranks must see the same.
    pub(crate) fn nic_variables(&self, gpus: &[NodeIndex], cpus: &CpuSet) -> Vec<Variable> {
        let mut nics = Vec::from_iter(gpus.iter().flat_map(|&gpu| self.nics_near(gpu)));
        if gpus.is_empty() {
            nics = self.nics_near_cpus(cpus);
        }
        let mut names = Vec::new();
        let mut ports = Vec::new();
        for nic in self.nics.iter().filter(|nic| nics.contains(nic)) {
            names.push(nic.name.as_str());
            ports.push(format!("{}:{}", nic.name, nic.port.unwrap_or(1)));
        }
        match nics.first().map(|nic| nic.provider()) {
            None => Vec::new(),
            Some(Provider::Slingshot) => vec![("FI_CXI_DEVICE_NAME", Some(names.join(",")))],
            Some(Provider::Efa) => vec![("FI_EFA_IFACE", Some(names.join(",")))],
            Some(Provider::Verbs) => vec![
                ("UCX_NET_DEVICES", Some(ports.join(","))),
                ("FI_VERBS_DEVICE_NAME", Some(names[0].into())),
            ],
        }
    }
}
