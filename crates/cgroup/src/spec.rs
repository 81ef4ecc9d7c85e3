//! A step's confinement, as a value that another process can carry out.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The most CPUs that a kernel can be built for.
const MAX_IDS: u32 = 8192;

/// What is `None` or empty stays as it is for the caller.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CgroupSpec {
    pub cpus: Option<IdSet>,
    pub memory_nodes: Option<IdSet>,
    pub memory_bytes: Option<u64>,
    pub denied: Denied,
    /// For each, a cgroup beneath the step's that denies these too.
    pub task_filters: Vec<Denied>,
}

/// A character device's major and minor numbers.
pub type DeviceNumber = (u32, u32);
pub type Denied = BTreeSet<DeviceNumber>;
/// CPUs or NUMA nodes, in the kernel's numbers.
pub type IdSet = BTreeSet<u32>;

impl CgroupSpec {
    /// Every device that it denies to any task.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceNumber> {
        self.denied.iter().chain(self.task_filters.iter().flatten())
    }

    pub(crate) fn has_cpuset(&self) -> bool {
        self.cpus.is_some() || self.memory_nodes.is_some()
    }

    /// Refuses what the kernel would read as something else.
    pub fn check(&self) -> Result<()> {
        for ids in self.cpus.iter().chain(&self.memory_nodes) {
            let is_sound = ids.last().is_some_and(|&last| last < MAX_IDS);
            ensure!(is_sound, "a set of CPUs or memory nodes is empty, or goes past {MAX_IDS}");
        }
        for &(major, minor) in self.devices() {
            ensure!(major < 1 << 12 && minor < 1 << 20, "there can be no device {major}:{minor}");
        }
        Ok(())
    }
}

/// The list to write for `asked`, which must lie within `own`: the `kind`, `cpus` or `mems`, of
/// `cgroup`. On v2 the kernel would accept a set outside that, and apply another.
pub fn list_within(
    asked: &Option<IdSet>,
    own: String,
    kind: &str,
    cgroup: &Path,
) -> Result<String> {
    let Some(asked) = asked else { return Ok(own) };
    let range = |entry: &str| {
        let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(MAX_IDS))
    };
    let had: IdSet = own.split(',').filter_map(range).flatten().collect();
    if let Some(id) = asked.difference(&had).next() {
        let noun = if kind == "cpus" { "CPU" } else { "memory node" };
        bail!("the step asks for {noun} {id}, and {} has only {own}", cgroup.display());
    }
    Ok(asked.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
}
