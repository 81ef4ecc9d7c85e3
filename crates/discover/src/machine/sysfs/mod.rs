//! The node from sysfs and procfs. This is on every launch's path, so it reads little.

pub mod amd;
mod configured;
pub mod cpus;
mod drm;
mod intel;
pub mod nvidia;

use anyhow::{Context, Result};
use steprun_plan::message::Notice;
use steprun_plan::node::{Gpu, Vendor};
use steprun_plan::units::{Bytes, CpuSet};

use super::tree::{Tree, field};
use super::{GpuEntry, Machine, access, one_line, pci};

/// What the GPU drivers report.
#[derive(Default)]
struct Found {
    gpus: Vec<Gpu>,
    /// Integrated graphics and other containers' GPUs, which a compute runtime counts.
    unlisted: Vec<Gpu>,
    /// PCI addresses that a driver knows, even if it offers no GPU there.
    accounted_for: Vec<String>,
    /// The GPUs' memory is online as NUMA nodes, as on Grace Hopper.
    has_gpu_numa_nodes: bool,
    has_late_gpus: bool,
    notices: Vec<Notice>,
}

impl Found {
    fn accounts_for(&self, address: &str) -> bool {
        let offered = self.gpus.iter().filter_map(|gpu| gpu.pci.as_ref());
        offered.chain(&self.accounted_for).any(|known| known == address)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// As `Launch`, but a slow GPU is not waited for.
    Quick,
    /// The PCI bus is searched for GPUs without a driver only if the drivers have none.
    Launch,
    Survey,
}

pub fn machine(tree: &Tree, configured: Option<&[GpuEntry]>, effort: Effort) -> Result<Machine> {
    let mut node = cpus::layout(tree)?;
    (node.name, node.memory) = if tree.live { live_facts()? } else { recorded_facts(tree)? };
    let online = node.cpus();
    let mut notices = Vec::new();
    let mut found = Found::default();
    if configured.is_some_and(<[_]>::is_empty) {
        node.unlisted = one_for_each_driver(tree);
    } else if let Some(entries) = configured {
        (node.gpus, node.unlisted) = configured::gpus(entries, || {
            found = drivers(tree, &online, effort)?;
            Ok([&found.gpus[..], &found.unlisted].concat())
        })?;
    } else {
        found = drivers(tree, &online, effort)?;
        if found.gpus.is_empty() || effort == Effort::Survey {
            let stranded = pci::stranded(tree, |address| found.accounts_for(address))?;
            if found.gpus.is_empty() && stranded.is_empty() {
                amd::offer_integrated_graphics(tree, &mut found);
            }
            found.notices.extend(stranded);
        }
        (node.gpus, node.unlisted, notices) = (found.gpus, found.unlisted, found.notices);
    }
    if found.has_gpu_numa_nodes {
        let of_gpus = cpus::memory_without_cpus(tree, &node)?;
        node.memory =
            node.memory.map(|all| Bytes::mebibytes(all.0.saturating_sub(of_gpus.0) >> 20));
    }
    if tree.live {
        node.unlisted.retain(access::opener());
    } else {
        amd::link(tree, &mut node.gpus)?;
    }
    if effort == Effort::Survey {
        node.nics = super::nics::in_sysfs(tree, &node)?;
    }
    let mut machine = Machine { notices, has_late_gpus: found.has_late_gpus, ..node.into() };
    name_instances(&mut machine);
    let source = if configured.is_some() { "the [[gpu]] entries" } else { "sysfs" };
    Ok(Machine { node: machine.node.checked().context(source)?, ..machine })
}

/// Without its UUID, a MIG instance cannot be given to CUDA.
fn name_instances(node: &mut Machine) {
    if node.gpus.iter().any(Gpu::is_mig)
        && let Err(refusal) = node.learn_from_nvml("name MIG instances")
    {
        for instance in node.node.gpus.iter_mut().filter(|gpu| gpu.is_mig()) {
            instance.fault.get_or_insert_with(|| one_line(&refusal));
        }
    }
}

fn drivers(tree: &Tree, online: &CpuSet, effort: Effort) -> Result<Found> {
    let mut found = Found::default();
    nvidia::find(tree, effort, &mut found)?;
    amd::find(tree, &mut found)?;
    intel::find(tree, &mut found)?;
    found.gpus.sort_by(|a, b| a.bus_order().cmp(&b.bus_order()));
    for card in found.gpus.chunk_by_mut(|a, b| a.pci == b.pci) {
        let near = &pci::near_cpus(tree, card[0].pci.as_deref().unwrap_or_default())? & online;
        card.iter_mut().for_each(|gpu| gpu.cpus = near.clone());
    }
    Ok(found)
}

/// Under `gpu = []` no driver is asked, as it may be hung, but its GPUs must still be hidden.
fn one_for_each_driver(tree: &Tree) -> Vec<Gpu> {
    let signs = [
        (Vendor::Nvidia, "proc/driver/nvidia"),
        (Vendor::Amd, "sys/class/kfd"),
        (Vendor::Intel, "sys/bus/pci/drivers/i915"),
        (Vendor::Intel, "sys/bus/pci/drivers/xe"),
    ];
    let loaded = signs.into_iter().filter(|(_, path)| tree.has(path));
    loaded.map(|(vendor, _)| Gpu { vendor, ..Gpu::default() }).collect()
}

fn live_facts() -> Result<(Option<String>, Option<Bytes>)> {
    let name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    Ok((Some(name), Some(Bytes::mebibytes(nix::sys::sysinfo::sysinfo()?.ram_total() >> 20))))
}

fn recorded_facts(tree: &Tree) -> Result<(Option<String>, Option<Bytes>)> {
    let value = |path, key| -> Result<Option<String>> {
        Ok(tree.text(path)?.and_then(|text| field(&text, key).map(str::to_owned)))
    };
    let name = value("proc/sys/kernel/hostname", "")?;
    let name = name.or(value("proc/hwloc-nofile-info", "HostName:")?);
    let kibibytes = value("proc/meminfo", "MemTotal:")?
        .and_then(|total| total.strip_suffix(" kB")?.parse::<u64>().ok());
    Ok((name, kibibytes.map(|count| Bytes::mebibytes(count >> 10))))
}
