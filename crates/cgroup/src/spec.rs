//! The limits of one step, as a value that can be sent to the process that makes its cgroups.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// The most CPUs that a kernel can be built for. A kernel supports fewer NUMA nodes than that.
const MAX_IDS: u32 = 8192;

/// The limits of one step. Where a field is `None` or empty, the step keeps the limit of the
/// process that launches it.
///
/// Root's helper process gets this value from a user, and trusts nothing in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CgroupSpec {
    pub cpus: Option<IdSet>,
    pub memory_nodes: Option<IdSet>,
    pub memory_bytes: Option<u64>,
    /// The devices that no task of the step may open.
    pub denied: Denied,
    /// Further devices to deny to some of the tasks. Each entry gets a cgroup beneath the step's.
    pub task_filters: Vec<Denied>,
}

/// A character device's major and minor numbers.
pub type DeviceNumber = (u32, u32);
/// The character devices that a filter keeps processes from opening.
pub type Denied = BTreeSet<DeviceNumber>;
/// CPUs or NUMA nodes, by the kernel's numbers for them.
pub type IdSet = BTreeSet<u32>;

impl CgroupSpec {
    /// Returns every device that is denied to any task.
    pub fn devices(&self) -> impl Iterator<Item = &DeviceNumber> {
        self.denied.iter().chain(self.task_filters.iter().flatten())
    }

    pub(crate) fn has_cpuset(&self) -> bool {
        self.cpus.is_some() || self.memory_nodes.is_some()
    }

    /// Refuses values that the kernel would accept, but take to mean something else.
    pub fn check(&self) -> Result<()> {
        // On v2 an empty cpuset means all of the parent's CPUs or memory nodes.
        for ids in self.cpus.iter().chain(&self.memory_nodes) {
            let is_sound = ids.last().is_some_and(|&highest| highest < MAX_IDS);
            ensure!(is_sound, "a set of CPUs or memory nodes is empty, or goes past {MAX_IDS}");
        }
        // A number with too many bits would wrap round in the BPF filter, and name another device.
        for &(major, minor) in self.devices() {
            ensure!(major < 1 << 12 && minor < 1 << 20, "there can be no device {major}:{minor}");
        }
        Ok(())
    }
}

/// Returns the text to write to a new cpuset's `cpus` or `mems` file. `kind` says which of the two.
///
/// `available` is the list that `cgroup`, the launching process's cgroup, has in effect. It is the
/// result if nothing is `asked`. An id outside it is an error: on v2 the kernel would accept that
/// id, and silently apply another set.
pub fn list_within(
    asked: &Option<IdSet>,
    available: String,
    kind: &str,
    cgroup: &Path,
) -> Result<String> {
    let Some(asked) = asked else { return Ok(available) };
    if let Some(id) = asked.difference(&parse_list(&available)).next() {
        let noun = if kind == "cpus" { "CPU" } else { "memory node" };
        bail!("the step asks for {noun} {id}, and {} has only {available}", cgroup.display());
    }
    let ids: Vec<String> = asked.iter().map(u32::to_string).collect();
    Ok(ids.join(","))
}

/// Parses a list that the kernel has written, such as `0-3,8`.
fn parse_list(list: &str) -> IdSet {
    let mut ids = IdSet::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        if let (Ok(first), Ok(last)) = (first.parse::<u32>(), last.parse::<u32>()) {
            ids.extend(first..=last.min(MAX_IDS));
        }
    }
    ids
}
