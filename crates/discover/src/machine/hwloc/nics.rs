//! The network cards of an hwloc export. Whether they were up then says nothing of today.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::{Nic, Node, pci_address};

use super::cpus_of;
use super::xml::Element;
use crate::machine::nics::{Bridges, beside_gpus};

const CRAY: &str = "[17db:";

#[derive(Default)]
pub struct Nics {
    cards: Vec<(Nic, Bridges)>,
    /// Of each device that may be a GPU, by its address.
    bridges: HashMap<String, Bridges>,
}

impl Nics {
    pub fn enter(&mut self, element: &Element, open: &[Element]) -> Result<()> {
        let bridges = || {
            let above = open.iter().filter(|object| object.kind() == "Bridge");
            Vec::from_iter(
                above.map(|it| format!("{:.40}", it.get("bridge_pci").unwrap_or_default())),
            )
        };
        let class_of = |device: &Element| device.get("pci_type").unwrap_or_default().to_owned();
        if element.kind() == "PCIDev"
            && !class_of(element).starts_with("02")
            && self.bridges.len() < 4 * MAX_GPUS
        {
            self.bridges
                .extend(element.get("pci_busid").and_then(pci_address).map(|it| (it, bridges())));
        }
        let device = open.last().filter(|it| element.kind() == "OSDev" && it.kind() == "PCIDev");
        let Some((device, name)) = device.zip(element.get("name")) else { return Ok(()) };
        // Its type is 3 in versions 1 and 2, and in version 3 a set of bits.
        let is_rdma = matches!(element.get("osdev_type"), Some("3" | "48"));
        let name = match name.strip_prefix("hsi").or(name.strip_prefix("hsn")) {
            Some(number) if class_of(device).contains(CRAY) => format!("cxi{number}"),
            _ if is_rdma => name.into(),
            _ => return Ok(()),
        };
        ensure!(self.cards.len() < MAX_GPUS, "it has more than {MAX_GPUS} network cards");
        let above = open.iter().rev().find(|object| object.get("cpuset").is_some());
        let cpus = above.map(cpus_of).transpose()?.unwrap_or_default();
        self.cards.push((Nic { name, cpus, ..Nic::default() }, bridges()));
        Ok(())
    }

    pub fn finish(self, node: &Node) -> Vec<Nic> {
        beside_gpus(self.cards, node, |address| self.bridges.get(address).cloned())
    }
}
