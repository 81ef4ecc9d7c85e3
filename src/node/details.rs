//! Facts that cost too much to gather on every launch, and are fetched when a step needs them.

use anyhow::{Context, Result};

use super::tree::Tree;
use super::{Gpu, Node, NodeIndex, Part, Vendor, discover, nvml, spell_gpus};
use crate::message::{Notice, Refusal};
use crate::units::CpuSet;

impl Node {
    /// Fills in an outline, once. CPUs that share no core with those `wanted` still stand as cores.
    pub fn learn_layout(&mut self, wanted: &CpuSet) -> Result<()> {
        if self.is_outline {
            discover::cpus::fill_in(&Tree::live(), self, wanted)?;
            self.check_layout().context("sysfs")?;
        }
        Ok(())
    }

    /// How many cores have one of `cpus`, even in an outline.
    pub fn count_cores(&self, cpus: &CpuSet) -> Result<usize> {
        if self.is_outline {
            return discover::cpus::count_cores(&Tree::live(), cpus);
        }
        Ok(self.cores.iter().filter(|core| core.intersects(cpus)).count())
    }

    /// Fills in the UUIDs that NVIDIA's procfs leaves out until a GPU has been initialised.
    pub fn learn_uuids(&mut self) -> Result<(), Refusal> {
        for index in self.gpu_indices() {
            self.gpus[index.0].uuid = self.uuid_of(&self[index])?.map(str::to_owned);
        }
        Ok(())
    }

    /// A MIG instance also answers to its card's UUID, and to the name that drivers before R470 gave it.
    pub(super) fn uuids_of(&self, gpu: &Gpu) -> Result<Vec<String>, Refusal> {
        let mut uuids = Vec::from_iter(self.uuid_of(gpu)?.map(str::to_owned));
        if let Some(Part::Mig { gi, ci }) = gpu.part
            && let Some(card) = self.uuid_of(&Gpu { pci: gpu.pci.clone(), ..Gpu::default() })?
        {
            uuids.extend([card.to_owned(), format!("MIG-{card}/{gi}/{ci}")]);
        }
        Ok(uuids)
    }

    fn uuid_of<'a>(&self, gpu: &'a Gpu) -> Result<Option<&'a str>, Refusal> {
        if gpu.uuid.is_some() || !self.nvml_knows(gpu) {
            return Ok(gpu.uuid.as_deref());
        }
        Ok(nvml::facts_of(gpu, "learn the GPUs' UUIDs")?.map(|facts| facts.uuid.as_str()))
    }

    /// Fills in [`Gpu::links`]. They only choose among equals, so a step can go on without them:
    /// a failure comes back as a warning.
    pub fn learn_links(&mut self) -> Option<Notice> {
        if !self.may_learn_links() {
            return None;
        }
        let learnt =
            self.learn_nvlinks().and_then(|()| discover::amd::link(&Tree::live(), &mut self.gpus));
        let cause = format!("{:#}", learnt.err()?).replace('\n', "; ");
        Some(Notice::warning(format!("going on without the links between GPUs: {cause}")))
    }

    /// A warning for cards in MIG mode that have no instance, which procfs shows as whole GPUs.
    pub(super) fn unusable_cards(&self) -> Option<Notice> {
        let is_unusable = |gpu: &Gpu| {
            let facts = || nvml::facts_of(gpu, "learn the MIG mode").ok().flatten();
            self.nvml_knows(gpu) && !gpu.is_mig() && facts().is_some_and(|it| it.is_in_mig_mode)
        };
        let cards: Vec<_> = self.gpu_indices().filter(|&card| is_unusable(&self[card])).collect();
        (!cards.is_empty()).then(|| {
            Notice::warning(format!(
                "MIG is on with no instance on {}, which CUDA cannot use, and may not count; \
                 make instances or turn MIG off, and until then set gres.ids = \"uuid\"",
                spell_gpus(&cards)
            ))
        })
    }

    /// Whether there is a driver to ask.
    pub fn may_learn_links(&self) -> bool {
        self.live && self.gpus.iter().any(|gpu| gpu.pci.is_some() && gpu.vendor != Vendor::Intel)
    }

    fn learn_nvlinks(&mut self) -> Result<()> {
        let cards: Vec<NodeIndex> = self
            .gpu_indices()
            .filter(|&it| self.nvml_knows(&self[it]) && !self[it].is_mig())
            .collect();
        if cards.len() < 2 {
            return Ok(());
        }
        let mut peers = Vec::new();
        for &card in &cards {
            let facts = nvml::facts_of(&self[card], "find NVLinks")?;
            peers.push((card, facts.map_or(&[][..], |facts| &facts.peers)));
        }
        let is_gpu =
            |address: &String| self.gpus.iter().any(|gpu| gpu.pci.as_ref() == Some(address));
        let links_of = |&(card, ours): &(NodeIndex, &[String])| -> Vec<NodeIndex> {
            let is_linked = |&&(other, theirs): &&(NodeIndex, &[String])| {
                let is_direct = self[other].pci.as_ref().is_some_and(|pci| ours.contains(pci));
                let shares_a_switch =
                    ours.iter().any(|peer| theirs.contains(peer) && !is_gpu(peer));
                other != card && (is_direct || shares_a_switch)
            };
            peers.iter().filter(is_linked).map(|&(other, _)| other).collect()
        };
        let links: Vec<_> = peers.iter().map(links_of).collect();
        cards.into_iter().zip(links).for_each(|(card, links)| self.gpus[card.0].links = links);
        Ok(())
    }

    pub(super) fn nvml_knows(&self, gpu: &Gpu) -> bool {
        self.live && gpu.vendor == Vendor::Nvidia && gpu.pci.is_some()
    }
}
