//! Facts about GPUs that cost too much to gather on every launch. Each `learn_` method fills one
//! kind of fact into the machine, and is called only when a step needs that fact.

use std::collections::BTreeSet;

use anyhow::Result;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex, Part, Vendor};
use steprun_plan::units::Bytes;

use super::driver::DriverFailure;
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

    /// Finds the NVIDIA cards that failed to start. procfs gives such a card no UUID, which is also
    /// true of a healthy card that has not been used yet. Only NVML tells the two apart.
    pub fn learn_failed_cards(&mut self) -> Option<Notice> {
        let refusal = self.learn_uuids(&Vec::from_iter(self.gpu_indices())).err()?;
        Some(Notice::detail(one_line(refusal)))
    }

    /// Fills in the GPU memory sizes that neither the config nor discovery has given. If NVML
    /// fails, the sizes stay unknown and the failure is returned as a notice for `--verbose`.
    pub fn learn_sizes(&mut self, gpus: &[NodeIndex]) -> Option<Notice> {
        const PURPOSE: &str = "learn the GPUs' sizes";
        let mut unknown = gpus.to_vec();
        unknown.retain(|&gpu| self[gpu].memory.is_none());
        let mut failure = None;
        if unknown.iter().any(|&gpu| self.nvml_knows(&self[gpu])) {
            failure = self.learn_from_nvml(PURPOSE).err();
        }
        // The memory size of a whole NVIDIA card comes from NVML's cached answers, at no further
        // cost.
        for &gpu in &unknown {
            if let Ok(Some(Ok(card))) = self.nvml_answer(&self[gpu], PURPOSE)
                && !self[gpu].is_mig()
            {
                self.node.gpus[gpu.0].memory = card.size.map(Bytes);
            }
        }
        // To learn the memory size of a MIG instance or an AMD GPU, the driver has to be asked for
        // that GPU's current activity.
        unknown.retain(|&gpu| self[gpu].memory.is_none() && self[gpu].fault.is_none());
        unknown.retain(|&gpu| failure.is_none() || self[gpu].vendor != Vendor::Nvidia);
        for (gpu, activity) in unknown.iter().zip(self.activity(&unknown)) {
            let size = activity.ok().and_then(|it| it.total_bytes).filter(|&bytes| bytes > 0);
            self.node.gpus[gpu.0].memory = size.map(Bytes);
        }
        failure.map(|refusal| Notice::detail(one_line(refusal)))
    }

    /// Takes a snapshot of each GPU that this process can open, and marks a GPU as faulty if its
    /// snapshot fails or shows a fault.
    pub fn learn_health(&mut self) {
        let gpus = self.openable_gpus();
        for (gpu, activity) in gpus.iter().zip(self.activity(&gpus)) {
            let fault = match activity {
                Ok(activity) => activity.fault().map(String::from),
                Err(failure) => Some(one_line(failure)),
            };
            if fault.is_some() {
                self.node.gpus[gpu.0].fault = fault;
            }
        }
    }

    /// Returns the NVIDIA GPUs whose cards support persistence mode and have it turned off.
    pub fn gpus_without_persistence(&self) -> Vec<NodeIndex> {
        let mut gpus = Vec::new();
        for gpu in self.gpu_indices() {
            if let Ok(Some(Ok(card))) = self.nvml_answer(&self[gpu], "learn the persistence mode")
                && card.is_persistent == Some(false)
            {
                gpus.push(gpu);
            }
        }
        gpus
    }

    /// Marks as faulty the cards that are in MIG mode but have no instance. procfs shows such a
    /// card as an ordinary GPU, and only NVML knows better.
    pub fn learn_mig_modes(&mut self) -> Option<Notice> {
        let may_have_mig = self.gpus.iter().any(|gpu| self.nvml_knows(gpu) && may_support_mig(gpu));
        if !(may_have_mig && sysfs::nvidia::driver_has_mig()) {
            return None;
        }
        let refusal = self.learn_from_nvml("learn which cards are in MIG mode").err()?;
        Some(Notice::detail(one_line(refusal)))
    }

    /// Fills in the UUIDs, MIG profiles and faults that NVML reports. If NVML cannot be used, the
    /// refusal reads "NVML is needed to" followed by `purpose`.
    pub(super) fn learn_from_nvml(&mut self, purpose: &str) -> Result<(), Refusal> {
        for index in self.gpu_indices() {
            if let Some(answer) = self.nvml_answer(&self[index], purpose)?.cloned() {
                self.has_late_gpus |= matches!(answer, Err(DriverFailure::Unanswered(_)));
                nvml::learn(&mut self.node.gpus[index.0], &answer);
            }
        }
        Ok(())
    }

    /// Returns what NVML says of the GPU's card, or `None` if NVML cannot be asked about that card.
    /// The first call asks about every card that this process can open.
    fn nvml_answer(&self, gpu: &Gpu, purpose: &str) -> Result<Option<&nvml::Answer>, Refusal> {
        let Some(address) = &gpu.pci else { return Ok(None) };
        if !self.nvml_knows(gpu) {
            return Ok(None);
        }
        match self.nvml.about(|| self.addresses_for_nvml()) {
            Ok(answers) => Ok(answers.get(address)),
            Err(failure) => {
                let (cause, remedy) = failure.cause_and_remedy();
                let refusal =
                    Refusal::bad_node(format!("NVML is needed to {purpose}")).detail(cause);
                Err(Refusal { remedy: remedy.map(str::to_owned), ..refusal })
            }
        }
    }

    /// Returns the PCI address of each NVIDIA card that this process can open and ask NVML about.
    fn addresses_for_nvml(&self) -> Vec<String> {
        let open = self.openable_gpus().into_iter().map(|index| &self[index]);
        let cards = open.filter(|gpu| self.nvml_knows(gpu)).filter_map(|gpu| gpu.pci.clone());
        Vec::from_iter(cards.collect::<BTreeSet<_>>())
    }

    /// Returns every UUID that can mean the GPU. A MIG instance can also be named by its card's
    /// UUID, and by the name `MIG-GPU-UUID/GI/CI` that drivers before R470 gave it.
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

    /// Fills in the NVLink and XGMI links between GPUs ([`Gpu::links`]). Links only decide between
    /// otherwise equal GPUs, so a failure is returned as a warning and the step goes on.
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

    /// Whether this machine has a GPU whose driver can report links between GPUs.
    fn may_learn_links(&self) -> bool {
        self.live && self.gpus.iter().any(|gpu| gpu.pci.is_some() && gpu.vendor != Vendor::Intel)
    }

    /// Links each pair of whole NVIDIA cards that an NVLink joins directly or through an NVSwitch.
    fn learn_nvlinks(&mut self) -> Result<()> {
        const PURPOSE: &str = "find NVLinks";
        let cards: Vec<NodeIndex> = self
            .gpu_indices()
            .filter(|&gpu| self.nvml_knows(&self[gpu]) && !self[gpu].is_mig())
            .collect();
        if cards.len() < 2 {
            return Ok(());
        }
        self.learn_from_nvml(PURPOSE)?;
        let mut peers_by_card = Vec::new();
        for card in cards {
            if let Some(Ok(answer)) = self.nvml_answer(&self[card], PURPOSE)? {
                peers_by_card.push((card, answer.peers.clone()));
            }
        }
        for (card, peers) in &peers_by_card {
            let mut links = Vec::new();
            for (other, other_peers) in &peers_by_card {
                let is_direct = self[*other].pci.as_ref().is_some_and(|pci| peers.contains(pci));
                let shares_a_switch =
                    peers.iter().any(|peer| other_peers.contains(peer) && !self.has_gpu_at(peer));
                if other != card && (is_direct || shares_a_switch) {
                    links.push(*other);
                }
            }
            self.node.gpus[card.0].links = links;
        }
        Ok(())
    }

    fn has_gpu_at(&self, address: &str) -> bool {
        self.gpus.iter().any(|gpu| gpu.pci.as_deref() == Some(address))
    }

    /// Whether NVML can be asked about the GPU. A GPU with a known fault is not asked about, since
    /// the question could hang.
    pub fn nvml_knows(&self, gpu: &Gpu) -> bool {
        self.live && gpu.vendor == Vendor::Nvidia && gpu.pci.is_some() && gpu.fault.is_none()
    }
}

/// Whether the GPU's model could have MIG. Some of NVIDIA's brands never do.
fn may_support_mig(gpu: &Gpu) -> bool {
    const BRANDS_WITHOUT_MIG: [&str; 4] = ["GeForce", "Quadro", "Tesla", "TITAN"];
    let model = gpu.model.as_deref().unwrap_or_default();
    !BRANDS_WITHOUT_MIG.iter().any(|brand| model.contains(brand))
}
