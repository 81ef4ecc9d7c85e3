//! The GPUs of an hwloc export: PCI devices, the runtimes' devices beneath them, and their links.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};

use super::cpus_of;
use super::xml::Element;
use crate::limits::MAX_GPUS;
use crate::node::names::pci_address;
use crate::node::pci_ids::{gpu_vendor, hex, id_pair, is_gpu_class};
use crate::node::{Gpu, NodeIndex, Part, Vendor};
use crate::units::CpuSet;

const LINK_MATRICES: [&str; 2] = ["NVLinkBandwidth", "XGMIBandwidth"];
/// A card has a device for each runtime and tile, and a matrix has switches and CPUs too.
const MAX_OBJECTS: usize = 16 * MAX_GPUS;

#[derive(Default)]
pub struct Gpus {
    cards: Vec<Card>,
    /// The place in `cards` for each `gp_index` of a runtime's device.
    card_of: HashMap<u64, usize>,
    links: BTreeSet<(usize, usize)>,
    /// The matrix being read: the card of each row, and how many values have been seen.
    rows: Vec<Option<usize>>,
    values: usize,
}

struct Card {
    gpu: Gpu,
    /// As the file spells it.
    bus_id: String,
    tiles: usize,
}

impl Gpus {
    pub fn enter(&mut self, element: &Element, open: &[Element]) -> Result<()> {
        match (element.name.as_str(), element.kind()) {
            ("object", "PCIDev") => self.pci_device(element, open)?,
            ("object", "OSDev") => self.runtime_device(element, open)?,
            ("info", _) => self.info(element, open),
            ("distances2" | "distances2hetero", _) => (self.rows, self.values) = (Vec::new(), 0),
            _ => {}
        }
        Ok(())
    }

    fn pci_device(&mut self, device: &Element, open: &[Element]) -> Result<()> {
        // `0302 [10de:1db1] [10de:1212] a1`
        let mut words = device.get("pci_type").unwrap_or_default().split([' ', '[', ']']);
        let (class, ids) = (words.next().and_then(hex), words.find_map(id_pair));
        let vendor = ids.and_then(|(vendor, device)| gpu_vendor(vendor, device));
        let Some(vendor) = vendor.filter(|_| class.is_some_and(is_gpu_class)) else {
            return Ok(());
        };
        ensure!(self.cards.len() < MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        let bus_id = device.get("pci_busid").unwrap_or_default().to_owned();
        let pci =
            pci_address(&bus_id).with_context(|| format!("{bus_id:?} is not a PCI address"))?;
        let above = open.iter().rev().find(|object| object.get("cpuset").is_some());
        let cpus = above.map(cpus_of).transpose()?.unwrap_or_default();
        let gpu = Gpu { vendor, pci: Some(pci), cpus, ..Gpu::default() };
        self.cards.push(Card { gpu, bus_id, tiles: 0 });
        Ok(())
    }

    fn enclosing_card(&mut self, open: &[Element]) -> Option<&mut Card> {
        let bus_id = open.iter().rev().find_map(|object| object.get("pci_busid"))?;
        self.cards.last_mut().filter(|card| card.bus_id == bus_id)
    }

    fn runtime_device(&mut self, device: &Element, open: &[Element]) -> Result<()> {
        let Some(card) = self.enclosing_card(open) else { return Ok(()) };
        let name = device.get("name").unwrap_or_default();
        // `ze0.1` is a tile. `opencl0d3` is the fourth in ROCm's order.
        card.tiles += usize::from(name.starts_with("ze") && name.contains('.'));
        if card.gpu.vendor == Vendor::Amd && name.starts_with("opencl") {
            card.gpu.order = name.rsplit('d').next().and_then(|place| place.parse().ok());
        }
        if let Some(id) = device.get("gp_index").and_then(|id| id.parse().ok()) {
            self.card_of.insert(id, self.cards.len() - 1);
        }
        ensure!(self.card_of.len() <= MAX_OBJECTS, "its GPUs have over {MAX_OBJECTS} devices");
        Ok(())
    }

    fn info(&mut self, info: &Element, open: &[Element]) {
        let Some((Card { gpu, .. }, value)) = self.enclosing_card(open).zip(info.get("value"))
        else {
            return;
        };
        match info.get("name").unwrap_or_default() {
            // A runtime's name for the model comes later than the PCI database's, and is better.
            "PCIDevice" | "GPUModel" | "LevelZeroModel" if !value.is_empty() => {
                *gpu = std::mem::take(gpu).with_model(Some(value));
            }
            "NVIDIAUUID" => gpu.uuid = Some(value.into()),
            "AMDUUID" if value != "0" => gpu.uuid = Some(format!("GPU-{value:0>16}")),
            _ => {}
        }
    }

    pub fn matrix_text(&mut self, text: &str, open: &[Element]) -> Result<()> {
        let [.., matrix, part] = open else { return Ok(()) };
        if !matrix.get("name").is_some_and(|name| LINK_MATRICES.contains(&name)) {
            return Ok(());
        }
        for word in text.split_whitespace() {
            if part.name == "indexes" {
                // `332`, or among objects of several types `OSDev:332`.
                let id = word.rsplit(':').next().and_then(|id| id.parse().ok());
                self.rows.push(id.and_then(|id| self.card_of.get(&id).copied()));
                ensure!(self.rows.len() <= MAX_OBJECTS, "a matrix has over {MAX_OBJECTS} rows");
            } else if part.name == "u64values" {
                let size = self.rows.len();
                ensure!(self.values < size * size, "a matrix has more values than its size");
                let ends = self.rows[self.values / size].zip(self.rows[self.values % size]);
                self.links.extend(ends.filter(|(from, to)| from != to && word != "0"));
                self.values += 1;
            }
        }
        Ok(())
    }

    /// In PCI order.
    pub fn finish(self, online: &CpuSet) -> Result<Vec<Gpu>> {
        let mut gpus: Vec<(usize, Gpu)> = Vec::new();
        for (place, Card { mut gpu, tiles, .. }) in self.cards.into_iter().enumerate() {
            ensure!(gpus.len() + tiles <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
            gpu.cpus = &gpu.cpus & online;
            match tiles {
                0 | 1 => gpus.push((place, gpu)),
                _ => gpus.extend((0..tiles).map(|tile| (place, gpu.part(Part::Tile(tile))))),
            }
        }
        gpus.sort_by(|a, b| a.1.bus_order().cmp(&b.1.bus_order()));
        let cards: Vec<usize> = gpus.iter().map(|(card, _)| *card).collect();
        let linked = |(card, gpu): (usize, Gpu)| {
            let peers = (0..cards.len()).filter(|&peer| self.links.contains(&(card, cards[peer])));
            Gpu { links: peers.map(NodeIndex).collect(), ..gpu }
        };
        Ok(gpus.into_iter().map(linked).collect())
    }
}
