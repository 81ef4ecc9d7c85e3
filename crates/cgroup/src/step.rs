//! Makes all the cgroups of one step, in whichever hierarchies this host has.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::sysinfo::sysinfo;
use serde::{Deserialize, Serialize};
use steprun_sys::bpf::{self, ProgramId};

use crate::cgroup::Cgroup;
use crate::host::ParentCgroup;
use crate::v2::{V2Parent, V2Step};
use crate::{CgroupSpec, Denied, Host, Obstacle, beside, files, filter, v1};

/// The directories of a set of cgroups, one for each hierarchy that a step uses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CgroupPaths {
    pub v1_cpuset: Option<PathBuf>,
    pub v1_memory: Option<PathBuf>,
    pub v1_devices: Option<PathBuf>,
    pub v2: Option<PathBuf>,
}

impl CgroupPaths {
    /// Returns the directories of the v1 cgroups in the set.
    pub fn v1(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.v1_cpuset, &self.v1_memory, &self.v1_devices].into_iter().flatten()
    }
}

/// All the cgroups of one step. Dropping this value kills the processes that are left in the
/// cgroups, and removes the cgroups. Dropping it in both a parent and its fork is harmless.
#[derive(Default)]
pub struct StepCgroups {
    /// The cgroups that have the step's limits and counters.
    pub step: CgroupPaths,
    /// The cgroups that processes are put in. Entry 0 has only the limits of the whole step. Entry
    /// N also has the Nth of the device filters in `CgroupSpec::task_filters`.
    pub leaves: Vec<CgroupPaths>,
    /// Whether the step can exceed its memory limit by swapping, on a kernel that does not count
    /// swap by cgroup.
    pub may_swap: bool,
    /// Whether the step's v2 cgroup is a sibling of the cgroup of the process that launched the
    /// step. The step must then be killed when that process's cgroup is emptied.
    pub is_beside: bool,
    v1: Vec<Cgroup>,
    v2: Option<V2Step>,
}

impl StepCgroups {
    /// Makes the cgroups that `spec` describes, with no process in them. If this fails at any point,
    /// the cgroups that it has made so far are removed.
    pub fn create(host: &Host, spec: &CgroupSpec) -> Result<Self> {
        // Before anything is made, see that each of the step's limits is valid and has a parent
        // cgroup to be made in.
        spec.check()?;
        let named = host.named_parent.clone().transpose()?;
        let cpus = parent_if(spec.has_cpuset(), &host.cpus)?;
        let memory = parent_if(spec.memory_bytes.is_some(), &host.memory)?;
        let devices = parent_if(spec.devices().next().is_some(), &host.devices)?;

        // On v1 each limit has a cgroup in a hierarchy of its own. The limits that v1 enforces are
        // taken out of `for_v2`.
        let mut made = Self::default();
        let mut for_v2 = spec.clone();
        if let Some(ParentCgroup::V1(parent)) = cpus {
            let cgroup = made.add_v1(parent)?;
            v1::set_cpuset(parent, &cgroup, spec).context("cannot confine CPUs")?;
            made.step.v1_cpuset = Some(cgroup);
            for_v2.cpus = None;
            for_v2.memory_nodes = None;
        }
        if let Some(ParentCgroup::V1(parent)) = memory
            && let Some(limit) = spec.memory_bytes
        {
            let cgroup = made.add_v1(parent)?;
            v1::set_memory(parent, &cgroup, limit).context("cannot limit memory")?;
            made.step.v1_memory = Some(cgroup);
            for_v2.memory_bytes = None;
        }
        if let Some(ParentCgroup::V1(parent)) = devices {
            let cgroup = made.add_v1(parent)?;
            v1::deny(&cgroup, &spec.denied)?;
            made.step.v1_devices = Some(cgroup);
            for_v2.denied.clear();
        }

        // A process is in only one v2 cgroup, so the limits that v1 does not enforce all go on one
        // cgroup. The parent cgroup found for the memory limit takes precedence, since it alone may
        // be above the launching process's cgroup.
        let v2_parent = named.as_ref().or(as_v2(memory)).or(as_v2(cpus)).or(as_v2(devices));
        if let Some(parent) = v2_parent {
            if as_v2(devices).is_some() {
                filter::make_room(&parent.path)?;
            }
            let cpusets_are_on_v2 = matches!(host.cpus, Ok(ParentCgroup::V2(_)));
            let cgroup =
                &made.v2.insert(V2Step::create(parent, &for_v2, cpusets_are_on_v2)?).cgroup;
            made.step.v2 = Some(cgroup.path.clone());
            made.is_beside = parent.sibling_suffix.is_some();

            // On v2 only `memory.swap.max` keeps a step out of swap, and a kernel may lack that file.
            if for_v2.memory_bytes.is_some() && !cgroup.path.join("memory.swap.max").exists() {
                made.may_swap = sysinfo()?.swap_total() > 0;
            }

            // A step whose cgroup is not beneath the launching process's cgroup must not escape
            // that cgroup's device filters.
            let carried = filters_to_carry(parent)?;
            if !for_v2.denied.is_empty() || !carried.is_empty() {
                filter::deny(cgroup.directory.as_fd(), &for_v2.denied, &carried)?;
            }
        }

        // Last come the cgroups that processes enter: one set that any task may use, and one for
        // each device filter that applies to only some tasks.
        let v2_leaf = made.v2.as_ref().map(|step| step.leaf.clone());
        made.leaves.push(CgroupPaths { v2: v2_leaf, ..made.step.clone() });
        for (index, denied) in spec.task_filters.iter().enumerate() {
            let leaf = made.make_filtered_leaf(&format!("filter-{index}"), denied)?;
            made.leaves.push(leaf);
        }
        Ok(made)
    }

    /// Makes a cgroup in the v1 cgroup `parent`, and returns its directory.
    fn add_v1(&mut self, parent: &Path) -> Result<PathBuf> {
        let cgroup = Cgroup::create(parent, "")?;
        let path = cgroup.path.clone();
        self.v1.push(cgroup);
        Ok(path)
    }

    /// Makes a cgroup beneath the step's that also denies `denied`, in the hierarchy that filters the
    /// step's devices. Returns that cgroup together with the step's cgroups in other hierarchies.
    fn make_filtered_leaf(&self, name: &str, denied: &Denied) -> Result<CgroupPaths> {
        let mut leaf = self.leaves[0].clone();
        if let Some(step) = &self.step.v1_devices {
            let cgroup = files::make(step, name).context("cannot make a cgroup")?;
            v1::deny(&cgroup, denied)?;
            leaf.v1_devices = Some(cgroup);
        } else if let Some(step) = &self.v2 {
            let cgroup = step.make_child(name)?;
            filter::deny(files::open(&cgroup)?.as_fd(), denied, &[])?;
            leaf.v2 = Some(cgroup);
        }
        Ok(leaf)
    }

    /// Whether the step has processes, and is entitled to go on running. A step whose cgroup is a
    /// sibling of its launching process's cgroup may run only until that process's cgroup is empty.
    pub fn is_in_use(&self) -> bool {
        let has_processes = self.v1.iter().any(|cgroup| !cgroup.is_empty())
            || self.v2.as_ref().is_some_and(|step| !step.cgroup.is_empty());
        has_processes && !self.step.v2.as_deref().is_some_and(beside::is_abandoned)
    }
}

/// Returns `parent`, the cgroup beneath which one kind of limit is enforced, if the step has that
/// kind of limit. Returns `None` otherwise.
fn parent_if(
    has_limit: bool,
    parent: &Result<ParentCgroup, Obstacle>,
) -> Result<Option<&ParentCgroup>, Obstacle> {
    match parent {
        _ if !has_limit => Ok(None),
        Ok(parent) => Ok(Some(parent)),
        Err(obstacle) => Err(obstacle.clone()),
    }
}

fn as_v2(parent: Option<&ParentCgroup>) -> Option<&V2Parent> {
    match parent {
        Some(ParentCgroup::V2(parent)) => Some(parent),
        _ => None,
    }
}

/// Returns the device filters of the cgroup that the step's processes will leave, if they leave one.
fn filters_to_carry(parent: &V2Parent) -> Result<Vec<ProgramId>> {
    match &parent.left_behind {
        // Without the right to use BPF, device filters cannot be copied to the step's cgroup.
        // `beside::parent` then offers no sibling cgroup, so the step's parent is the one that the
        // config names in `confine.cgroup_parent`. Whoever names that parent could move a process
        // there, out of the filters, without steprun.
        Some(origin) if bpf::try_call().is_ok() => filter::in_force(origin),
        _ => Ok(Vec::new()),
    }
}
