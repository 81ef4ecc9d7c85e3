//! Collects the GPUs of an hwloc export, from its PCI devices, the runtimes' devices beneath those,
//! and its matrices of links.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor, pci_address};
use steprun_plan::units::CpuSet;

use super::cpus_of;
use super::xml::Element;
use crate::machine::forget_shared_uuids;
use crate::machine::pci::{gpu_vendor, hex, id_pair, is_gpu_class};

/// The names of the hwloc distance matrices that describe links between GPUs.
const LINK_MATRICES: [&str; 2] = ["NVLinkBandwidth", "XGMIBandwidth"];
/// The most GPU runtime devices, and the most rows in a matrix of links, that an hwloc export may
/// have. It is well above the limit on GPUs, since a card has a device for each runtime and tile,
/// and a matrix also has rows for switches and CPUs.
const MAX_OBJECTS: usize = 16 * MAX_GPUS;

/// The GPUs and links that have been seen so far in an hwloc export.
#[derive(Default)]
pub struct Gpus {
    cards: Vec<Card>,
    /// Maps hwloc's `gp_index` of each GPU runtime's device, such as `cuda0`, to the position of
    /// that device's card in `cards`.
    card_of: HashMap<u64, usize>,
    /// The pairs of GPU cards that an NVLink or XGMI link joins, each card given by its position in
    /// `cards`.
    links: BTreeSet<(usize, usize)>,
    /// For each row of hwloc's matrix of GPU links that is being read, the position of its card in
    /// `cards`.
    rows: Vec<Option<usize>>,
    /// How many values have been read so far from the current matrix of GPU links.
    values: usize,
}

/// A PCI device that is a GPU card. A card with tiles or partitions becomes several GPUs.
#[derive(Default)]
struct Card {
    /// The OpenCL platform whose devices give this card's position in ROCm's order. Other platforms
    /// may list the same card again, and are ignored.
    platform: Option<String>,
    gpu: Gpu,
    /// The card's PCI address, as hwloc's XML export spells it.
    bus_id: String,
    tiles: usize,
    /// For an AMD card, the UUID of each of its ROCm SMI devices. There is one device for each
    /// partition.
    uuids: Vec<Option<String>>,
    /// For an AMD card, the position in ROCm's order of each of its OpenCL devices. There is one
    /// device for each partition.
    places: Vec<Option<usize>>,
}

impl Card {
    fn gpus(self) -> Vec<Gpu> {
        if self.tiles > 1 {
            return (0..self.tiles).map(|tile| self.gpu.part(Part::Tile(tile))).collect();
        }
        let count = self.uuids.len().max(self.places.len()).max(1);
        let mut gpus = Vec::new();
        for number in 0..count {
            gpus.push(Gpu {
                part: if count > 1 { Some(Part::Partition(number)) } else { None },
                uuid: self.uuids.get(number).cloned().unwrap_or(self.gpu.uuid.clone()),
                order: self.places.get(number).copied().flatten(),
                ..self.gpu.clone()
            });
        }
        gpus
    }
}

impl Gpus {
    /// Takes note of one XML element. `open` has the elements that contain it, outermost first.
    pub fn enter(&mut self, element: &Element, open: &[Element]) -> Result<()> {
        match (element.name.as_str(), element.kind()) {
            ("object", "PCIDev") => self.pci_device(element, open)?,
            ("object", "OSDev") => self.runtime_device(element, open)?,
            ("info", _) => self.info(element, open),
            ("distances2" | "distances2hetero", _) => {
                self.rows.clear();
                self.values = 0;
            }
            _ => {}
        }
        Ok(())
    }

    fn pci_device(&mut self, device: &Element, open: &[Element]) -> Result<()> {
        // `pci_type` has the class, then the vendor and device ids: `0302 [10de:1db1] [10de:1212]
        // a1`.
        let mut words = device.get("pci_type").unwrap_or_default().split([' ', '[', ']']);
        if !words.next().and_then(hex).is_some_and(is_gpu_class) {
            return Ok(());
        }
        let ids = words.find_map(id_pair);
        let vendor = ids.and_then(|(vendor, device)| gpu_vendor(vendor, device));
        let Some(vendor) = vendor else {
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

    /// Returns the GPU card of the innermost PCI device among the enclosing XML elements `open`, or
    /// `None` if that device is not a GPU.
    fn enclosing_card(&mut self, open: &[Element]) -> Option<&mut Card> {
        let bus_id = open.iter().rev().find_map(|object| object.get("pci_busid"))?;
        self.cards.last_mut().filter(|card| card.bus_id == bus_id)
    }

    fn runtime_device(&mut self, device: &Element, open: &[Element]) -> Result<()> {
        let Some(card) = self.enclosing_card(open) else { return Ok(()) };
        let name = device.get("name").unwrap_or_default();
        // Level Zero names a tile as in `ze0.1`. OpenCL's `opencl0d3` is the fourth GPU in ROCm's
        // order.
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

    /// Takes a card's model or UUID from an `<info>` element.
    fn info(&mut self, info: &Element, open: &[Element]) {
        let Some((Card { gpu, uuids, .. }, value)) =
            self.enclosing_card(open).zip(info.get("value"))
        else {
            return;
        };
        // A driver that has no UUID for a GPU reports a UUID of all zeros.
        let is_id = !value.trim_start_matches("GPU").trim_matches(['0', '-']).is_empty();
        match info.get("name").unwrap_or_default() {
            // The GPU runtime's name for a GPU model is better than the PCI database's. The
            // runtime's name comes later in the hwloc export, so it replaces the database's.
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

    /// Reads the text inside a matrix of links: first the ids of its rows, then its values.
    pub fn matrix_text(&mut self, text: &str, open: &[Element]) -> Result<()> {
        let [.., matrix, part] = open else { return Ok(()) };
        if !matrix.get("name").is_some_and(|name| LINK_MATRICES.contains(&name)) {
            return Ok(());
        }
        for word in text.split_whitespace() {
            if part.name == "indexes" {
                // In an hwloc matrix, a row's id is written as `332`, or as `OSDev:332` in a matrix
                // of several types of object.
                let id = word.rsplit(':').next().and_then(|id| id.parse().ok());
                self.rows.push(id.and_then(|id| self.card_of.get(&id).copied()));
                ensure!(self.rows.len() <= MAX_OBJECTS, "a matrix has over {MAX_OBJECTS} rows");
            } else if part.name == "u64values" {
                let size = self.rows.len();
                ensure!(self.values < size * size, "a matrix has more values than its size");
                let from = self.values / size;
                let to = self.values % size;
                if from != to && word != "0" {
                    self.links.extend(self.rows[from].zip(self.rows[to]));
                }
                self.values += 1;
            }
        }
        Ok(())
    }

    /// Returns the GPUs of an hwloc export in PCI order, with their links.
    pub fn finish(self, online: &CpuSet) -> Result<Vec<Gpu>> {
        let mut gpus: Vec<(usize, Gpu)> = Vec::new();
        for (place, mut card) in self.cards.into_iter().enumerate() {
            card.gpu.cpus = &card.gpu.cpus & online;
            gpus.extend(card.gpus().into_iter().map(|gpu| (place, gpu)));
            ensure!(gpus.len() <= MAX_GPUS, "it has more than {MAX_GPUS} GPUs");
        }
        // The partitions of a card can all have the card's UUID, and an anonymised export can have
        // one UUID for every GPU.
        forget_shared_uuids(gpus.iter_mut().map(|(_, gpu)| gpu).collect());
        gpus.sort_by(|a, b| a.1.bus_order().cmp(&b.1.bus_order()));
        let cards: Vec<usize> = gpus.iter().map(|(card, _)| *card).collect();
        for (index, (card, gpu)) in gpus.iter_mut().enumerate() {
            for (peer, &peer_card) in cards.iter().enumerate() {
                if peer != index && self.links.contains(&(*card, peer_card)) {
                    gpu.links.push(NodeIndex(peer));
                }
            }
        }
        Ok(gpus.into_iter().map(|(_, gpu)| gpu).collect())
    }
}
