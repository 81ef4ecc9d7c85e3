//! Facts that cost too much to gather on every launch, and are fetched when a step needs them.

use std::collections::BTreeSet;

use anyhow::Result;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor};
use steprun_plan::units::Bytes;

use super::driver::Failure;
use super::tree::Tree;
use super::{Machine, nvml, one_line, sysfs};

impl Machine {
    /// Fills in the UUIDs that NVIDIA's procfs leaves out until a GPU has been initialised.
    pub fn learn_uuids(&mut self, gpus: &[NodeIndex]) -> Result<(), Refusal> {
        if gpus.iter().any(|&gpu| self[gpu].uuid.is_none() && self.nvml_knows(&self[gpu])) {
            self.learn_from_nvml("learn the GPUs' UUIDs")?;
        }
        Ok(())
    }

    /// Finds the cards that failed to start. procfs gives such a card no UUID, which is also true of
    /// a sound card that has not been used yet. Only NVML tells the two apart.
    pub fn learn_failed_cards(&mut self) -> Option<Notice> {
        let refusal = self.learn_uuids(&Vec::from_iter(self.gpu_indices())).err()?;
        Some(Notice::detail(one_line(refusal)))
    }

    /// Fills in the sizes that neither the config nor discovery has given. A failure of NVML comes
    /// back as a detail, and leaves the sizes unknown.
    pub fn learn_sizes(&mut self, gpus: &[NodeIndex]) -> Option<Notice> {
        const PURPOSE: &str = "learn the GPUs' sizes";
        let mut unknown = gpus.to_vec();
        unknown.retain(|&gpu| self[gpu].memory.is_none());
        let mut failure = None;
        if unknown.iter().any(|&gpu| self.nvml_knows(&self[gpu])) {
            failure = self.learn_from_nvml(PURPOSE).err();
        }
        // A whole NVIDIA card's size is among the answers that are kept for the rest of the boot.
        for &gpu in &unknown {
            if let Ok(Some(Ok(card))) = self.nvml_answer(&self[gpu], PURPOSE)
                && !self[gpu].is_mig()
            {
                self.node.gpus[gpu.0].memory = card.size.map(Bytes);
            }
        }
        unknown.retain(|&gpu| self[gpu].memory.is_none() && self[gpu].fault.is_none());
        unknown.retain(|&gpu| failure.is_none() || self[gpu].vendor != Vendor::Nvidia);
        for (gpu, activity) in unknown.iter().zip(self.activity(&unknown)) {
            let size = activity.ok().and_then(|it| it.total_bytes).filter(|&bytes| bytes > 0);
            self.node.gpus[gpu.0].memory = size.map(Bytes);
        }
        failure.map(|refusal| Notice::detail(one_line(refusal)))
    }

    /// Takes a snapshot of the GPUs that this process can open, and notes the faults that it shows.
    pub fn learn_health(&mut self) {
        let gpus = self.openable_gpus();
        for (gpu, activity) in gpus.iter().zip(self.activity(&gpus)) {
            if let Err(failure) = activity {
                self.node.gpus[gpu.0].fault = Some(one_line(failure));
            }
        }
    }

    /// Returns the NVIDIA GPUs whose cards have a persistence mode that is turned off.
    pub fn gpus_without_persistence(&self) -> Vec<NodeIndex> {
        let is_off = |&gpu: &NodeIndex| {
            let answer = self.nvml_answer(&self[gpu], "learn the persistence mode");
            matches!(answer, Ok(Some(Ok(card))) if card.is_persistent == Some(false))
        };
        self.gpu_indices().filter(is_off).collect()
    }

    /// Finds the cards in MIG mode that have no instance, which procfs shows as whole GPUs.
    pub fn learn_mig_modes(&mut self) -> Option<Notice> {
        const BRANDS_WITHOUT_MIG: [&str; 4] = ["GeForce", "Quadro", "Tesla", "TITAN"];
        let may_have_mig = |gpu: &Gpu| {
            let model = gpu.model.as_deref().unwrap_or_default();
            self.nvml_knows(gpu) && !BRANDS_WITHOUT_MIG.iter().any(|brand| model.contains(brand))
        };
        if !(self.gpus.iter().any(may_have_mig) && sysfs::nvidia::driver_has_mig()) {
            return None;
        }
        let refusal = self.learn_from_nvml("learn which cards are in MIG mode").err()?;
        Some(Notice::detail(one_line(refusal)))
    }

    /// Fills in UUIDs, MIG profiles and faults. `purpose` completes "NVML is needed to".
    pub(super) fn learn_from_nvml(&mut self, purpose: &str) -> Result<(), Refusal> {
        for index in self.gpu_indices() {
            if let Some(answer) = self.nvml_answer(&self[index], purpose)?.cloned() {
                self.has_late_gpus |= matches!(answer, Err(Failure::Unanswered(_)));
                nvml::learn(&mut self.node.gpus[index.0], &answer);
            }
        }
        Ok(())
    }

    fn nvml_answer(&self, gpu: &Gpu, purpose: &str) -> Result<Option<&nvml::Answer>, Refusal> {
        let Some(address) = gpu.pci.as_ref().filter(|_| self.nvml_knows(gpu)) else {
            return Ok(None);
        };
        let addresses = || {
            let open = self.openable_gpus().into_iter().map(|index| &self[index]);
            let cards = open.filter(|gpu| self.nvml_knows(gpu)).filter_map(|gpu| gpu.pci.clone());
            Vec::from_iter(cards.collect::<BTreeSet<_>>())
        };
        let answers = self.nvml.about(addresses).map_err(|cause| {
            let refusal = Refusal::bad_node(format!("NVML is needed to {purpose}"));
            cause.lines().fold(refusal, Refusal::detail)
        })?;
        Ok(answers.get(address))
    }

    /// A MIG instance also answers to its card's UUID, and to the name that drivers before R470 gave it.
    pub(super) fn uuids_of(&self, gpu: &Gpu) -> Result<Vec<String>, Refusal> {
        let mut uuids = Vec::from_iter(gpu.uuid.clone());
        if (uuids.is_empty() || gpu.is_mig())
            && let Some(Ok(card)) = self.nvml_answer(gpu, "learn the GPUs' UUIDs")?
        {
            uuids.push(card.uuid.clone());
            if let Some(Part::Mig { gi, ci }) = gpu.part {
                uuids.push(format!("MIG-{}/{gi}/{ci}", card.uuid));
            }
        }
        Ok(uuids)
    }

    /// Fills in [`Gpu::links`]. They only choose among equals, so a step can go on without them:
    /// a failure comes back as a warning.
    pub fn learn_links(&mut self) -> Option<Notice> {
        if !self.may_learn_links() {
            return None;
        }
        let learnt = self
            .learn_nvlinks()
            .and_then(|()| sysfs::amd::link(&Tree::live(), &mut self.node.gpus));
        let cause = one_line(format!("{:#}", learnt.err()?));
        Some(Notice::warning(format!("going on without the links between GPUs: {cause}")))
    }

    /// Whether there is a driver to ask.
    fn may_learn_links(&self) -> bool {
        self.live && self.gpus.iter().any(|gpu| gpu.pci.is_some() && gpu.vendor != Vendor::Intel)
    }

    fn learn_nvlinks(&mut self) -> Result<()> {
        const PURPOSE: &str = "find NVLinks";
        let cards: Vec<NodeIndex> = self
            .gpu_indices()
            .filter(|&it| self.nvml_knows(&self[it]) && !self[it].is_mig())
            .collect();
        if cards.len() < 2 {
            return Ok(());
        }
        self.learn_from_nvml(PURPOSE)?;
        let mut peers = Vec::new();
        for card in cards {
            if let Some(Ok(answer)) = self.nvml_answer(&self[card], PURPOSE)? {
                peers.push((card, answer.peers.clone()));
            }
        }
        let is_gpu =
            |address: &String| self.gpus.iter().any(|gpu| gpu.pci.as_ref() == Some(address));
        let links_of = |(card, ours): &(NodeIndex, Vec<String>)| -> Vec<NodeIndex> {
            let is_linked = |(other, theirs): &&(NodeIndex, Vec<String>)| {
                let is_direct = self[*other].pci.as_ref().is_some_and(|pci| ours.contains(pci));
                let shares_a_switch =
                    ours.iter().any(|peer| theirs.contains(peer) && !is_gpu(peer));
                other != card && (is_direct || shares_a_switch)
            };
            peers.iter().filter(is_linked).map(|&(other, _)| other).collect()
        };
        let links: Vec<_> = peers.iter().map(links_of).collect();
        peers.iter().zip(links).for_each(|((card, _), links)| self.node.gpus[card.0].links = links);
        Ok(())
    }

    /// Whether NVML can be asked about it. A faulty card could hang the asking.
    pub fn nvml_knows(&self, gpu: &Gpu) -> bool {
        self.live && gpu.vendor == Vendor::Nvidia && gpu.pci.is_some() && gpu.fault.is_none()
    }
}
