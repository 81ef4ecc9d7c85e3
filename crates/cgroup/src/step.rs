//! All the cgroups of one step, in whichever hierarchies this host has.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::sysinfo::sysinfo;
use serde::{Deserialize, Serialize};
use steprun_sys::bpf;

use crate::cgroup::Cgroup;
use crate::host::ParentCgroup;
use crate::v2::V2Step;
use crate::{CgroupSpec, Host, Obstacle, beside, files, filter, v1};

/// One cgroup in each hierarchy that the step uses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CgroupPaths {
    pub v1_cpuset: Option<PathBuf>,
    pub v1_memory: Option<PathBuf>,
    pub v1_devices: Option<PathBuf>,
    pub v2: Option<PathBuf>,
}

impl CgroupPaths {
    pub fn v1(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.v1_cpuset, &self.v1_memory, &self.v1_devices].into_iter().flatten()
    }
}

/// Dropping it kills what is left in them and removes them, and is harmless if a fork already has.
#[derive(Default)]
pub struct StepCgroups {
    /// Those that have the limits and the counters.
    pub step: CgroupPaths,
    /// Where a process goes, and then the same for each of the spec's `task_filters`.
    pub leaves: Vec<CgroupPaths>,
    /// Swap extends the memory limit, because the kernel does not count it.
    pub may_swap: bool,
    /// They must be killed when the caller's cgroup is emptied.
    pub is_beside: bool,
    v1: Vec<Cgroup>,
    v2: Option<V2Step>,
}

impl StepCgroups {
    pub fn create(host: &Host, spec: &CgroupSpec) -> Result<Self> {
        spec.check()?;
        let named = host.named_parent.clone().transpose()?;
        let cpus = parent_if(spec.has_cpuset(), &host.cpus)?;
        let memory = parent_if(spec.memory_bytes.is_some(), &host.memory)?;
        let devices = parent_if(spec.devices().next().is_some(), &host.devices)?;

        let mut made = Self::default();
        // What is left of it once the v1 hierarchies have their parts.
        let mut rest = spec.clone();
        if let Some(ParentCgroup::V1(parent)) = cpus {
            let cgroup = made.step.v1_cpuset.insert(add_v1(&mut made.v1, parent)?);
            v1::set_cpuset(parent, cgroup, spec).context("cannot confine CPUs")?;
            (rest.cpus, rest.memory_nodes) = (None, None);
        }
        if let Some(ParentCgroup::V1(parent)) = memory {
            let cgroup = made.step.v1_memory.insert(add_v1(&mut made.v1, parent)?);
            let limit = rest.memory_bytes.take().unwrap_or_default().to_string();
            v1::set_memory(parent, cgroup, &limit).context("cannot limit memory")?;
        }
        if let Some(ParentCgroup::V1(parent)) = devices {
            let cgroup = made.step.v1_devices.insert(add_v1(&mut made.v1, parent)?);
            v1::deny(cgroup, &std::mem::take(&mut rest.denied))?;
        }
        let on_v2 = [memory, cpus, devices].into_iter().find_map(|parent| match parent? {
            ParentCgroup::V2(parent) => Some(parent),
            ParentCgroup::V1(_) => None,
        });
        if let Some(parent) = named.as_ref().or(on_v2) {
            if matches!(devices, Some(ParentCgroup::V2(_))) {
                filter::make_room(&parent.path)?;
            }
            let others_get_cpusets = matches!(host.cpus, Ok(ParentCgroup::V2(_)));
            let cgroup = &made.v2.insert(V2Step::create(parent, &rest, others_get_cpusets)?).cgroup;
            (made.step.v2, made.is_beside) = (Some(cgroup.path.clone()), parent.beside.is_some());
            let is_counted = || cgroup.path.join("memory.swap.max").exists();
            made.may_swap =
                rest.memory_bytes.is_some() && !is_counted() && sysinfo()?.swap_total() > 0;
            // A step that leaves a cgroup takes that cgroup's filters along, where we have the right.
            let left = parent.left_behind.as_deref().filter(|_| bpf::try_call().is_ok());
            let carried = left.map(filter::in_force).transpose()?.unwrap_or_default();
            if !(rest.denied.is_empty() && carried.is_empty()) {
                filter::deny(cgroup.directory.as_fd(), &rest.denied, &carried)?;
            }
        }
        let v2 = made.v2.as_ref().map(|step| step.leaf.clone());
        made.leaves.push(CgroupPaths { v2, ..made.step.clone() });
        for (number, denied) in spec.task_filters.iter().enumerate() {
            let (name, mut paths) = (format!("filter-{number}"), made.leaves[0].clone());
            if let Some(cgroup) = &mut paths.v1_devices {
                *cgroup = files::make(cgroup, &name).context("cannot make a cgroup")?;
                v1::deny(cgroup, denied)?;
            } else if let Some(step) = &made.v2 {
                let cgroup = files::open(paths.v2.insert(step.subdivide(&name)?))?;
                filter::deny(cgroup.as_fd(), denied, &[])?;
            }
            made.leaves.push(paths);
        }
        Ok(made)
    }

    /// Whether they have a process, and the step has not lost the cgroup that it was made beside.
    pub fn is_in_use(&self) -> bool {
        let mut all = self.v1.iter().chain(self.v2.iter().map(|step| &step.cgroup));
        all.any(|it| !it.is_empty()) && !self.step.v2.as_deref().is_some_and(beside::is_abandoned)
    }
}

fn add_v1(cgroups: &mut Vec<Cgroup>, parent: &Path) -> Result<PathBuf> {
    let cgroup = Cgroup::create(parent, "")?;
    let path = cgroup.path.clone();
    cgroups.push(cgroup);
    Ok(path)
}

fn parent_if<T>(is_wanted: bool, parent: &Result<T, Obstacle>) -> Result<Option<&T>, Obstacle> {
    is_wanted.then(|| parent.as_ref().map_err(Obstacle::clone)).transpose()
}
