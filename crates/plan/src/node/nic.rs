//! Describes a node's fast network cards, and works out the environment variables that select cards
//! for UCX and libfabric.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::visibility::Variable;
use super::{Node, NodeIndex};
use crate::units::CpuSet;

/// An RDMA or Slingshot network card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nic {
    /// The kernel's name for the network card, such as `mlx5_0` or `cxi0`.
    pub name: String,
    /// The number of the network card's first active port. `None` means port 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u32>,
    /// The link layer of the network card's first active port, as sysfs names it: `InfiniBand`, or
    /// `Ethernet` for RoCE.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link_layer: Option<String>,
    /// The speed of the network card's first active port, in whole gigabits a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gbps: Option<u32>,
    /// The CPUs that are nearest to the network card.
    pub cpus: CpuSet,
    /// The GPUs that are behind the same PCI bridge as this network card, and have no nearer
    /// network card.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<NodeIndex>,
}

/// The libfabric provider through which programs use a network card.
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

    /// Returns a key that is equal for network cards that are taken to be on the same network.
    /// Speed is part of the key, because the ports that manage an NVSwitch differ from a node's
    /// real InfiniBand cards only in speed.
    fn fabric(&self) -> (Provider, Option<&str>, Option<u32>) {
        (self.provider(), self.link_layer.as_deref(), self.gbps)
    }

    /// Returns the `cards` that are on the fastest network, because ranks on different networks
    /// could not reach each other. The fastest network is the one whose cards have the greatest
    /// total speed or, if a speed is unknown, the one with the most cards.
    pub fn on_fastest_fabric(cards: &[Self]) -> Vec<&Self> {
        let speeds_are_known = cards.iter().all(|card| card.gbps.is_some());
        let mut totals = BTreeMap::new();
        for card in cards {
            let speed = if speeds_are_known { card.gbps.unwrap_or(0) } else { 1 };
            *totals.entry(card.fabric()).or_insert(0) += u64::from(speed);
        }
        // Between networks of equal total speed, Slingshot or EFA wins, then the network with
        // faster cards, and then InfiniBand over RoCE.
        let fastest =
            totals.into_iter().max_by_key(|&((provider, _, gbps), total)| (total, provider, gbps));
        let fastest = fastest.map(|(fabric, _)| fabric);
        cards.iter().filter(|card| Some(card.fabric()) == fastest).collect()
    }
}

impl Node {
    /// Returns the network cards of the fastest network that are nearest to `gpu`. All the cards
    /// that are equally near are returned, since UCX would lose a rail if it were given only one.
    pub fn nics_near(&self, gpu: NodeIndex) -> Vec<&Nic> {
        let mut on_its_bridge = Nic::on_fastest_fabric(&self.nics);
        on_its_bridge.retain(|nic| nic.gpus.contains(&gpu));
        if on_its_bridge.is_empty() { self.nics_near_cpus(&self[gpu].cpus) } else { on_its_bridge }
    }

    /// Returns the network cards of the fastest network that are beside `cpus`. If there are none,
    /// returns the cards on the same sockets as `cpus`, and failing that all the cards.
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

    /// Returns the UCX or libfabric variables that select the network cards nearest to a task's
    /// GPUs or, if it has none, to its CPUs. No variable is set for NCCL, which finds its own cards
    /// and needs all ranks to see the same ones.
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
