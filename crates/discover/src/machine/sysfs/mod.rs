//! Discovers the node from sysfs and procfs. Every launch does this, so as few files as possible
//! are read.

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

use super::access::Access;
use super::tree::{Tree, field};
use super::{GpuEntry, Machine, one_line, pci};

/// The GPUs that have been found through the kernel's GPU drivers, and any messages about them.
#[derive(Default)]
struct Found {
    gpus: Vec<Gpu>,
    /// The GPUs that steps are not given but that a compute runtime still counts: integrated
    /// graphics, and other containers' GPUs.
    unlisted: Vec<Gpu>,
    /// PCI addresses that a driver knows, even if it offers no GPU there.
    accounted_for: Vec<String>,
    /// Whether the GPUs' memory is online as NUMA nodes, as on Grace Hopper.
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

/// How thoroughly the node's GPUs are discovered, and so how much time that may take.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    /// Discovers only what launching a step needs, and marks a GPU as faulty if its driver is slow
    /// to answer, instead of waiting.
    Quick,
    /// Discovers only what launching a step needs. The PCI bus is searched for GPUs that lack a
    /// driver only if no driver offers a GPU.
    Launch,
    /// Discovers everything that sysfs can tell, for `stepctl node` and `stepctl check`.
    Survey,
}

/// Reads a node from `tree`. `configured` has the config's `[[gpu]]` entries, which replace the
/// discovered GPUs.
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
        node.gpus = found.gpus;
        node.unlisted = found.unlisted;
        notices = found.notices;
    }
    if found.has_gpu_numa_nodes {
        let of_gpus = cpus::memory_without_cpus(tree, &node)?;
        node.memory =
            node.memory.map(|all| Bytes::mebibytes(all.0.saturating_sub(of_gpus.0) >> 20));
    }
    if tree.live {
        let access = Access::default();
        node.unlisted.retain(|gpu| access.can_open(gpu));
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

/// Asks NVML for the UUIDs of the MIG instances. CUDA can be given an instance only by its UUID, so
/// if NVML fails the instances are marked as faulty.
fn name_instances(node: &mut Machine) {
    if node.gpus.iter().any(Gpu::is_mig)
        && let Err(refusal) = node.learn_from_nvml("name MIG instances")
    {
        for instance in node.node.gpus.iter_mut().filter(|gpu| gpu.is_mig()) {
            instance.fault.get_or_insert_with(|| one_line(&refusal));
        }
    }
}

/// Collects the GPUs of every vendor's driver, in PCI order, each with its nearby CPUs.
fn drivers(tree: &Tree, online: &CpuSet, effort: Effort) -> Result<Found> {
    let mut found = Found::default();
    nvidia::find(tree, effort, &mut found)?;
    amd::find(tree, &mut found)?;
    intel::find(tree, &mut found)?;
    found.gpus.sort_by(|a, b| a.bus_order().cmp(&b.bus_order()));
    for card in found.gpus.chunk_by_mut(|a, b| a.pci == b.pci) {
        let near = &pci::near_cpus(tree, card[0].pci.as_deref().unwrap_or_default())? & online;
        for gpu in card {
            gpu.cpus = near.clone();
        }
    }
    Ok(found)
}

/// Returns a placeholder GPU for each GPU driver that is loaded. With `gpu = []` in the config no
/// driver is asked anything, since it may be hung. The placeholders make sure that each driver's
/// GPUs are still hidden from tasks.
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

/// Returns the host name and the memory size of this machine.
fn live_facts() -> Result<(Option<String>, Option<Bytes>)> {
    let name = nix::unistd::gethostname()?.to_string_lossy().into_owned();
    Ok((Some(name), Some(Bytes::mebibytes(nix::sys::sysinfo::sysinfo()?.ram_total() >> 20))))
}

/// Returns the host name and the memory size of a recorded machine.
fn recorded_facts(tree: &Tree) -> Result<(Option<String>, Option<Bytes>)> {
    let name = value_in(tree, "proc/sys/kernel/hostname", "")?;
    let name = name.or(value_in(tree, "proc/hwloc-nofile-info", "HostName:")?);
    let kibibytes = value_in(tree, "proc/meminfo", "MemTotal:")?
        .and_then(|total| total.strip_suffix(" kB")?.parse::<u64>().ok());
    Ok((name, kibibytes.map(|count| Bytes::mebibytes(count >> 10))))
}

fn value_in(tree: &Tree, path: &str, key: &str) -> Result<Option<String>> {
    Ok(tree.text(path)?.and_then(|text| field(&text, key).map(str::to_owned)))
}
