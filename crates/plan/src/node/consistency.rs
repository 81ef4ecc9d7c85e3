//! Checks that a description of a node is consistent, whether it came from a file or from sysfs,
//! before a plan relies on it.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, bail, ensure};

use super::{Gpu, Node, NodeIndex, pci_address};
use crate::limits::{MAX_CPUS, MAX_GPUS};
use crate::units::CpuSet;

impl Node {
    /// Returns the node with its lists in canonical order, or an error that says what in it is
    /// contradictory.
    pub fn checked(mut self) -> Result<Self> {
        self.version = Some(1);
        self.check_layout()?;
        self.check_gpus(&self.cpus())?;
        self.check_identities()?;
        for nic in &self.nics {
            ensure!(
                is_plain_name(&nic.name, "_-."),
                "{:?} is not the name of a network card, such as mlx5_0",
                nic.name
            );
            let stray = nic.gpus.iter().find(|gpu| gpu.0 >= self.gpus.len());
            ensure!(
                stray.is_none(),
                "network card {} is beside a GPU that is not listed",
                nic.name
            );
        }
        Ok(self)
    }

    /// Checks that cores, sockets, caches and NUMA nodes do not overlap, and sorts each of those
    /// lists.
    fn check_layout(&mut self) -> Result<()> {
        ensure!(
            !self.cores.is_empty(),
            crate::message::Refusal::bad_node("the node has no cores")
                .remedy("list each core's CPUs, as in \"cores\": [\"0,2\", \"1,3\"]")
        );
        let cpus = self.cpus();
        for (key, sets) in
            [("cores", &mut self.cores), ("sockets", &mut self.sockets), ("l3", &mut self.l3)]
        {
            ensure!(!sets.iter().any(CpuSet::is_empty), "an entry of \"{key}\" has no CPUs");
            check_disjoint(key, sets.iter(), &cpus)?;
            sets.sort_by_key(CpuSet::first);
        }
        check_disjoint("numa", self.numa.iter().map(|numa| &numa.cpus), &cpus)?;
        self.numa.sort_by_key(|numa| numa.id);
        if let Some(pair) = self.numa.windows(2).find(|pair| pair[0].id == pair[1].id) {
            bail!("NUMA node {} is listed twice", pair[0].id);
        }
        if let Some(numa) = self.numa.last()
            && numa.id >= MAX_CPUS
        {
            bail!("NUMA node {} is past the limit of {MAX_CPUS}", numa.id);
        }
        for id in &self.memory_only_numa {
            ensure!(*id < MAX_CPUS, "NUMA node {id} is past the limit of {MAX_CPUS}");
            ensure!(
                self.numa.iter().all(|other| other.id != *id),
                "NUMA node {id} is listed twice"
            );
        }
        Ok(())
    }

    /// Refuses two GPUs with the same identity, because a step that held one would seem to hold
    /// both.
    fn check_identities(&self) -> Result<()> {
        let mut owners = HashMap::new();
        for index in self.gpu_indices() {
            if let Some(first) = owners.insert(self.gpu_identity(index), index) {
                bail!("GPUs {first} and {index} are both {}", self.gpu_identity(index));
            }
        }
        Ok(())
    }

    /// Checks each GPU and its links, and records every link at both of its ends.
    fn check_gpus(&mut self, cpus: &CpuSet) -> Result<()> {
        let count = self.gpus.len();
        ensure!(count + self.unlisted.len() <= MAX_GPUS, "the node has more than {MAX_GPUS} GPUs");
        let mut owners = HashMap::new();
        let mut links = vec![BTreeSet::new(); count];
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            check_gpu(gpu, cpus).with_context(|| format!("GPU {index}"))?;
            for name in [gpu.address(), gpu.uuid.clone()].into_iter().flatten() {
                if let Some(first) = owners.insert(name.clone(), index) {
                    bail!("GPUs {first} and {index} are both {name}");
                }
            }
            for &NodeIndex(peer) in &gpu.links {
                ensure!(peer < count, "GPU {index} is linked to GPU {peer}, which is not listed");
                ensure!(peer != index, "GPU {index} is linked to itself");
                links[index].insert(NodeIndex(peer));
                links[peer].insert(NodeIndex(index));
            }
        }
        for (gpu, links) in self.gpus.iter_mut().zip(links) {
            gpu.links = Vec::from_iter(links);
        }
        Ok(())
    }
}

/// Checks that the CPU sets under a node file's `key` do not overlap, and have only CPUs in `all`.
fn check_disjoint<'a>(
    key: &str,
    sets: impl Iterator<Item = &'a CpuSet>,
    all: &CpuSet,
) -> Result<()> {
    let mut seen = CpuSet::new();
    for set in sets {
        ensure!(!set.intersects(&seen), "\"{key}\" lists CPU {} twice", set & &seen);
        ensure!(set.is_subset(all), "\"{key}\" lists CPU {}, which is in no core", set - all);
        seen |= set;
    }
    Ok(())
}

/// Checks one GPU's nearest CPUs and names, and rewrites its PCI address in the form that sysfs
/// uses.
fn check_gpu(gpu: &mut Gpu, cpus: &CpuSet) -> Result<()> {
    ensure!(gpu.cpus.is_subset(cpus), "it is near CPU {}, which this node lacks", &gpu.cpus - cpus);
    if let Some(pci) = &mut gpu.pci {
        *pci = pci_address(pci)
            .with_context(|| format!("{pci:?} is not a PCI address; write as in 0000:04:00.0"))?;
    }
    // A GPU's type and UUID are written into comma-separated variables and flags.
    for (key, value) in [("type", &gpu.kind), ("uuid", &gpu.uuid)] {
        if let Some(value) = value
            && !is_plain_name(value, "-_.+/")
        {
            bail!("its {key} is {value:?}; use only letters, digits and - _ . + /");
        }
    }
    Ok(())
}

/// Whether `name` is not empty, and has only ASCII letters, digits and the given punctuation.
fn is_plain_name(name: &str, punctuation: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
