//! All the cgroups of one step, in whichever hierarchies this host has.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};

use super::cgroup::{Cgroup, Version};
use super::filter::{self, Denied};
use super::slurm_cleaner::SlurmCleaner;
use super::unified::UnifiedStep;
use super::{Counters, Entrance, Home, Host, UnifiedEntrance, attach, files, legacy};
use crate::config::DeviceScope;
use crate::message::{Notice, Refusal};
use crate::node::Node;
use crate::plan::Plan;
use crate::sys::bpf;

/// The cgroups of one step. Dropping it kills what is left in them and removes them, and is
/// harmless if a fork already has.
#[derive(Default)]
pub struct StepCgroups {
    entrances: Vec<Entrance>,
    /// For each local rank, its place in `entrances`.
    entrance_of_rank: Vec<usize>,
    legacy_cpuset: Option<Cgroup>,
    legacy_memory: Option<Cgroup>,
    legacy_devices: Option<Cgroup>,
    unified: Option<UnifiedStep>,
    /// Last, so that it is dropped when the cgroups are gone.
    _cleaner: Option<SlurmCleaner>,
}

impl StepCgroups {
    /// `None` if the plan confines nothing.
    pub fn create(host: &Host, node: &Node, plan: &Plan) -> Result<Option<Self>> {
        let configured = host.configured_parent.clone().transpose()?;
        let wanted = &plan.confinement;
        let cpus = home_if(wanted.cpus, &host.cpus)?;
        let memory = home_if(wanted.memory.is_some(), &host.memory)?;
        let devices = home_if(wanted.devices != DeviceScope::None, &host.devices)?;
        if configured.is_none() && cpus.or(memory).or(devices).is_none() {
            return Ok(None);
        }

        let homes = [cpus, memory, devices].into_iter().flatten().map(Home::path);
        let mut step = Self { _cleaner: SlurmCleaner::start(homes)?, ..Self::default() };
        if let Some(Home::Legacy(parent)) = cpus {
            let cgroup = step.legacy_cpuset.insert(Cgroup::create(parent, Version::V1)?);
            legacy::set_cpus(parent, cgroup.path(), &plan.cpus).context("cannot confine CPUs")?;
        }
        if let (Some(Home::Legacy(parent)), Some(limit)) = (memory, wanted.memory) {
            let cgroup = step.legacy_memory.insert(Cgroup::create(parent, Version::V1)?);
            legacy::set_memory(parent, cgroup.path(), limit).context("cannot limit memory")?;
        }
        if let Some(Home::Legacy(parent)) = devices {
            step.legacy_devices = Some(Cgroup::create(parent, Version::V1)?);
        }
        let [cpus, memory, devices_v2] = [cpus, memory, devices].map(|home| match home {
            Some(Home::Unified(parent)) => Some(parent),
            _ => None,
        });
        if let Some(parent) = configured.as_ref().or(cpus).or(memory).or(devices_v2) {
            let (cpus, memory) = (cpus.and(Some(&plan.cpus)), memory.and(wanted.memory));
            let others_get_cpusets = matches!(host.cpus, Ok(Home::Unified(_)));
            step.unified = Some(UnifiedStep::create(parent, cpus, memory, others_get_cpusets)?);
        }

        let left_behind = configured.and_then(|parent| parent.left_behind);
        let denied = devices.map(|_| filter::denied(node, &plan.gpus)).unwrap_or_default();
        step.filter_step(&denied, left_behind.as_deref())?;
        if wanted.devices == DeviceScope::Task {
            step.filter_tasks(node, plan)?;
        } else {
            step.entrances = vec![step.step_entrance()?];
            step.entrance_of_rank = vec![0; plan.tasks.len()];
        }
        Ok(Some(step))
    }

    /// A step that leaves our cgroup takes that cgroup's filters along, where we have the right.
    fn filter_step(&self, denied: &Denied, left_behind: Option<&Path>) -> Result<()> {
        let carried = match left_behind {
            Some(own) if bpf::try_call().is_ok() => attach::in_force(own)?,
            _ => Vec::new(),
        };
        match (&self.legacy_devices, &self.unified) {
            (Some(cgroup), _) => legacy::deny(cgroup.path(), denied),
            (None, Some(step)) if !(denied.is_empty() && carried.is_empty()) => {
                attach::deny(step.cgroup.as_fd(), denied, &carried)
            }
            (None, _) => Ok(()),
        }
    }

    /// Tasks with the same GPUs share a cgroup beneath the step's, which goes when that does.
    fn filter_tasks(&mut self, node: &Node, plan: &Plan) -> Result<()> {
        let mut entrance_of_gpus = BTreeMap::new();
        for task in &plan.tasks {
            let entrance = *entrance_of_gpus.entry(&task.gpus).or_insert(self.entrances.len());
            self.entrance_of_rank.push(entrance);
            if entrance < self.entrances.len() {
                continue;
            }
            let denied = filter::denied(node, &task.gpus);
            let name = format!("filter-{entrance}");
            let (mut devices, mut unified) = (None, self.unified_path().map(Path::to_owned));
            if let Some(step) = &self.legacy_devices {
                legacy::deny(devices.insert(step.subdivide(&name)?), &denied)?;
            } else if let Some(step) = &self.unified {
                let part = unified.insert(step.subdivide(&name)?);
                attach::deny(files::open(part)?.as_fd(), &denied, &[])?;
            }
            self.entrances.push(self.entrance(devices.as_deref(), unified.as_deref())?);
        }
        Ok(())
    }

    /// Into the step's own cgroups.
    pub fn step_entrance(&self) -> Result<Entrance> {
        self.entrance(self.legacy_devices.as_ref().map(Cgroup::path), self.unified_path())
    }

    /// With a filter for each task: the whole way in for the task of this local rank, shared by
    /// tasks that have the same GPUs. Otherwise the same as the step's.
    pub fn task_entrance(&self, rank: usize) -> &Entrance {
        &self.entrances[self.entrance_of_rank[rank]]
    }

    fn entrance(&self, legacy_devices: Option<&Path>, unified: Option<&Path>) -> Result<Entrance> {
        let others = [&self.legacy_cpuset, &self.legacy_memory].into_iter().flatten();
        let legacy = others.map(Cgroup::path).chain(legacy_devices);
        let unified = unified.map(|cgroup| {
            let procs = files::open_for_writing(cgroup, "cgroup.procs")?;
            anyhow::Ok(UnifiedEntrance { directory: files::open(cgroup)?.into(), procs })
        });
        Ok(Entrance {
            // Moving one thread needs no wait for an RCU grace period; moving a process does.
            legacy: legacy
                .map(|cgroup| files::open_for_writing(cgroup, "tasks"))
                .collect::<Result<_>>()?,
            unified: unified.transpose()?,
        })
    }

    /// Kills every process in them but the caller, and returns when none is left.
    pub fn kill(&self) {
        let unified = self.unified.as_ref().map(|step| &step.cgroup);
        let legacy = [&self.legacy_cpuset, &self.legacy_memory, &self.legacy_devices];
        unified.into_iter().chain(legacy.into_iter().flatten()).for_each(Cgroup::kill);
    }

    pub fn warning(&self) -> Option<Notice> {
        self.unified.as_ref().filter(|step| step.may_swap).map(|_| {
            Notice::warning(
                "swap extends the memory limit, as the kernel does not count it; boot with swapaccount=1",
            )
        })
    }

    pub fn counters(&self) -> Counters {
        Counters::read(self.unified_path(), self.legacy_memory.as_ref().map(Cgroup::path))
    }

    fn unified_path(&self) -> Option<&Path> {
        self.unified.as_ref().map(|step| step.cgroup.path())
    }
}

fn home_if(is_wanted: bool, home: &Result<Home, Refusal>) -> Result<Option<&Home>, Refusal> {
    is_wanted.then(|| home.as_ref().map_err(Refusal::clone)).transpose()
}
