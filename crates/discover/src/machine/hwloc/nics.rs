//! Collects the network cards of an hwloc export. The state of their ports is ignored, since a port
//! that was down at the time of the export may be up now.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::{Nic, Node, pci_address};

use super::cpus_of;
use super::xml::Element;
use crate::machine::nics::{Bridges, beside_gpus};

/// The start of the PCI ids of Cray's Slingshot cards, as hwloc writes those ids.
const CRAY: &str = "[17db:";

#[derive(Default)]
pub struct Nics {
    cards: Vec<(Nic, Bridges)>,
    /// The PCI bridges above each device that may be a GPU, by the device's PCI address.
    bridges: HashMap<String, Bridges>,
}

impl Nics {
    /// Takes note of one XML element. `open` has the elements that contain it, outermost first.
    pub fn enter(&mut self, element: &Element, open: &[Element]) -> Result<()> {
        match (element.kind(), open.last()) {
            ("PCIDev", _) => self.pci_device(element, open),
            ("OSDev", Some(device)) if device.kind() == "PCIDev" => {
                self.os_device(element, device, open)?
            }
            _ => {}
        }
        Ok(())
    }

    fn pci_device(&mut self, device: &Element, open: &[Element]) {
        let is_network_card = pci_type(device).starts_with("02");
        if !is_network_card
            && self.bridges.len() < 4 * MAX_GPUS
            && let Some(address) = device.get("pci_busid").and_then(pci_address)
        {
            self.bridges.insert(address, bridges_among(open));
        }
    }

    /// Records `interface` as a network card if it is an RDMA device or a Slingshot interface.
    /// `device` is the PCI device that the interface belongs to.
    fn os_device(&mut self, interface: &Element, device: &Element, open: &[Element]) -> Result<()> {
        let Some(name) = interface.get("name") else { return Ok(()) };
        // An RDMA device has the type 3 in versions 1 and 2 of hwloc's XML format, and 48 in
        // version 3.
        let is_rdma = matches!(interface.get("osdev_type"), Some("3" | "48"));
        let name = match name.strip_prefix("hsi").or(name.strip_prefix("hsn")) {
            Some(number) if pci_type(device).contains(CRAY) => format!("cxi{number}"),
            _ if is_rdma => name.into(),
            _ => return Ok(()),
        };
        ensure!(self.cards.len() < MAX_GPUS, "it has more than {MAX_GPUS} network cards");
        let above = open.iter().rev().find(|object| object.get("cpuset").is_some());
        let cpus = above.map(cpus_of).transpose()?.unwrap_or_default();
        self.cards.push((Nic { name, cpus, ..Nic::default() }, bridges_among(open)));
        Ok(())
    }

    pub fn finish(self, node: &Node) -> Vec<Nic> {
        beside_gpus(self.cards, node, |address| self.bridges.get(address).cloned())
    }
}

/// Returns the text that has a PCI device's class and then its ids.
fn pci_type(device: &Element) -> &str {
    device.get("pci_type").unwrap_or_default()
}

/// Returns the bus ranges of the PCI bridges among the enclosing XML elements `open`, outermost
/// first.
fn bridges_among(open: &[Element]) -> Bridges {
    let bridges = open.iter().filter(|object| object.kind() == "Bridge");
    bridges.map(|bridge| format!("{:.40}", bridge.get("bridge_pci").unwrap_or_default())).collect()
}
