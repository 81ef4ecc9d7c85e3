//! The GPUs of an hwloc export: PCI devices, the runtimes' devices beneath them, and their links.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor, pci_address};
use steprun_plan::units::CpuSet;

use super::cpus_of;
use super::xml::Element;
use crate::machine::pci::{gpu_vendor, hex, id_pair, is_gpu_class};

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

#[derive(Default)]
struct Card {
    /// The OpenCL platform whose devices are in `places`. Another may list the card again.
    platform: Option<String>,
    gpu: Gpu,
    /// As the file spells it.
    bus_id: String,
    tiles: usize,
    /// AMD: the UUID of each ROCm SMI device, and the place of each OpenCL device in ROCm's order.
    /// A card has one of each for each partition.
    uuids: Vec<Option<String>>,
    places: Vec<Option<usize>>,
}

impl Card {
    fn gpus(self) -> Vec<Gpu> {
        if self.tiles > 1 {
            return (0..self.tiles).map(|tile| self.gpu.part(Part::Tile(tile))).collect();
        }
        let count = self.uuids.len().max(self.places.len()).max(1);
        let partition = |number: usize| Gpu {
            part: (count > 1).then_some(Part::Partition(number)),
            uuid: self.uuids.get(number).cloned().unwrap_or(self.gpu.uuid.clone()),
            order: self.places.get(number).copied().flatten(),
            ..self.gpu.clone()
        };
        (0..count).map(partition).collect()
    }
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
        self.cards.push(Card { gpu, bus_id, ..Card::default() });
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
        if card.gpu.vendor == Vendor::Amd {
            if name.starts_with("rsmi") {
                card.uuids.push(None);
            } else if let Some((platform, place)) =
                name.strip_prefix("opencl").and_then(|it| it.split_once('d'))
                && card.platform.get_or_insert_with(|| platform.into()) == platform
            {
                card.places.push(place.parse().ok());
            }
        }
        let parts = card.tiles.max(card.uuids.len()).max(card.places.len());
        ensure!(parts <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        if let Some(id) = device.get("gp_index").and_then(|id| id.parse().ok()) {
            self.card_of.insert(id, self.cards.len() - 1);
        }
        ensure!(self.card_of.len() <= MAX_OBJECTS, "its GPUs have over {MAX_OBJECTS} devices");
        Ok(())
    }

    fn info(&mut self, info: &Element, open: &[Element]) {
        let Some((Card { gpu, uuids, .. }, value)) =
            self.enclosing_card(open).zip(info.get("value"))
        else {
            return;
        };
        // A driver that has no id for a GPU gives zeros.
        let is_id = !value.trim_start_matches("GPU").trim_matches(['0', '-']).is_empty();
        match info.get("name").unwrap_or_default() {
            // A runtime's name for the model comes later than the PCI database's, and is better.
            "PCIDevice" | "GPUModel" | "LevelZeroModel" if !value.is_empty() => {
                *gpu = std::mem::take(gpu).with_model(Some(value));
            }
            "NVIDIAUUID" if is_id => gpu.uuid = Some(value.into()),
            "AMDUUID" if is_id => {
                *uuids.last_mut().unwrap_or(&mut gpu.uuid) = Some(format!("GPU-{value:0>16}"));
            }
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
                let (from, to) = (self.values / size, self.values % size);
                let ends = self.rows[from].zip(self.rows[to]);
                self.links.extend(ends.filter(|_| from != to && word != "0"));
                self.values += 1;
            }
        }
        Ok(())
    }

    /// In PCI order.
    pub fn finish(self, online: &CpuSet) -> Result<Vec<Gpu>> {
        let mut gpus: Vec<(usize, Gpu)> = Vec::new();
        for (place, mut card) in self.cards.into_iter().enumerate() {
            card.gpu.cpus = &card.gpu.cpus & online;
            gpus.extend(card.gpus().into_iter().map(|gpu| (place, gpu)));
            ensure!(gpus.len() <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        }
        // Partitions can have their card's UUID, and an export that was made public one for all.
        let uuids: Vec<String> = gpus.iter().filter_map(|(_, gpu)| gpu.uuid.clone()).collect();
        for (_, gpu) in &mut gpus {
            gpu.uuid.take_if(|uuid| uuids.iter().filter(|other| *other == uuid).count() > 1);
        }
        gpus.sort_by(|a, b| a.1.bus_order().cmp(&b.1.bus_order()));
        let cards: Vec<usize> = gpus.iter().map(|(card, _)| *card).collect();
        let linked = |(index, (card, gpu)): (usize, (usize, Gpu))| {
            let is_peer =
                |&peer: &usize| peer != index && self.links.contains(&(card, cards[peer]));
            let peers = (0..cards.len()).filter(is_peer);
            Gpu { links: peers.map(NodeIndex).collect(), ..gpu }
        };
        Ok(gpus.into_iter().enumerate().map(linked).collect())
    }
}
