//! The plan's confinement as a [`CgroupSpec`], and the tasks' way into the cgroups made from it.

mod counters;

use std::fs::File;
use std::io::Write;

use anyhow::Result;
use nix::errno::Errno;
use steprun_cgroup::{
    CgroupPaths, CgroupSpec, Denied, Host, IdSet, Membership, Obstacle, StepCgroups, Wanted, files,
};
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Enforceable, Plan};

pub use self::counters::Counters;
use crate::config::Config;

/// Changes nothing, and looks only for the parts that the config turns on.
pub fn probe(config: &Config) -> Host {
    let policy = &config.confine;
    let devices = policy.devices != DeviceScope::None;
    let wanted = Wanted { cpus: policy.cpus, devices, memory: policy.memory };
    Host::probe(&Membership::ours(), wanted, config.cgroup_parent.as_deref())
}

pub fn enforceable(host: &Host) -> Enforceable {
    let explain = |Obstacle { cause, remedy }: &Obstacle| format!("{cause}; {remedy}");
    let parts = [&host.cpus, &host.devices, &host.memory];
    let [cpus, devices, memory] = parts.map(|part| part.as_ref().map(drop).map_err(explain));
    Enforceable { cpus, devices, memory }
}

/// The devices of the node's other GPUs, except those that one of `own` needs too.
fn denied(node: &Node, own: &[NodeIndex]) -> Denied {
    let numbers = |gpu: NodeIndex| node[gpu].devices.iter().map(|device| device.numbers());
    let needed: Denied = own.iter().copied().flat_map(numbers).collect();
    node.gpu_indices().flat_map(numbers).filter(|number| !needed.contains(number)).collect()
}

/// Also gives each task's place in `task_filters`, if there are any.
fn spec(node: &Node, plan: &Plan) -> (CgroupSpec, Vec<usize>) {
    let wanted = &plan.confinement;
    let mut spec = CgroupSpec {
        cpus: wanted.cpus.then(|| IdSet(plan.cpus.iter().map(|cpu| cpu as u32).collect())),
        memory_bytes: wanted.memory.map(|limit| limit.0),
        ..CgroupSpec::default()
    };
    if wanted.devices != DeviceScope::None {
        spec.denied = denied(node, &plan.gpus);
    }
    let mut filter_of_rank = Vec::new();
    for task in plan.tasks.iter().filter(|_| wanted.devices == DeviceScope::Task) {
        let (filters, denied) = (&mut spec.task_filters, denied(node, &task.gpus));
        let known = filters.iter().position(|other| *other == denied);
        filter_of_rank.push(known.unwrap_or(filters.len()));
        filters.extend(known.is_none().then_some(denied));
    }
    (spec, filter_of_rank)
}

/// A step's cgroups. Dropping it removes them.
pub struct Confined {
    pub step_fds: CgroupFds,
    filter_fds: Vec<CgroupFds>,
    filter_of_rank: Vec<usize>,
    pub cgroups: StepCgroups,
}

impl Confined {
    pub fn create(host: &Host, node: &Node, plan: &Plan) -> Result<Self> {
        let (spec, filter_of_rank) = spec(node, plan);
        let cgroups = StepCgroups::create(host, &spec)?;
        let filter_fds = cgroups.tasks.iter().map(CgroupFds::open).collect::<Result<_>>()?;
        Ok(Self { step_fds: CgroupFds::open(&cgroups.step)?, filter_fds, filter_of_rank, cgroups })
    }

    pub fn task_fds(&self, rank: usize) -> &CgroupFds {
        self.filter_of_rank.get(rank).map_or(&self.step_fds, |&filter| &self.filter_fds[filter])
    }

    pub fn counters(&self) -> Counters {
        Counters::read(&self.cgroups.step)
    }
}

/// The way into cgroups, opened before the fork so that a child only has to write.
#[derive(Default)]
pub struct CgroupFds {
    /// Each `tasks` file. Moving one thread needs no wait for an RCU grace period; moving a process does.
    v1: Vec<File>,
    /// The directory, for `CLONE_INTO_CGROUP`, and `cgroup.procs`.
    pub v2: Option<(File, File)>,
}

impl CgroupFds {
    fn open(paths: &CgroupPaths) -> Result<Self> {
        let v1 = paths.v1().map(|cgroup| files::open_for_writing(cgroup, "tasks"));
        let v2 = |it| anyhow::Ok((files::open(it)?, files::open_for_writing(it, "cgroup.procs")?));
        Ok(Self { v1: v1.collect::<Result<_>>()?, v2: paths.v2.as_deref().map(v2).transpose()? })
    }

    /// Moves this process, unless the fork has put it in the v2 cgroup. Allocates nothing.
    pub fn enter(&self, born_inside: bool) -> nix::Result<()> {
        let v2 = self.v2.iter().filter(|_| !born_inside).map(|(_, procs)| procs);
        self.v1
            .iter()
            .chain(v2)
            .try_for_each(|mut it| it.write_all(b"0").map_err(|_| Errno::last()))
    }
}

#[cfg(test)]
mod tests {
    use steprun_plan::node::{Device, Gpu};

    use super::*;

    #[test]
    fn a_device_shared_with_an_own_gpu_is_not_denied() {
        let gpu = |numbers: &[(u32, u32)]| {
            let device = |&(major, minor)| Device { file: "".into(), major, minor };
            Gpu { devices: numbers.iter().map(device).collect(), ..Gpu::default() }
        };
        let gpus = vec![gpu(&[(195, 0), (236, 12)]), gpu(&[(195, 0), (236, 21)]), gpu(&[(195, 1)])];
        let node = &Node { gpus, ..Node::default() };
        assert_eq!(denied(node, &[NodeIndex(0)]), [(195, 1), (236, 21)].into());
        assert_eq!(denied(node, &[]), [(195, 0), (195, 1), (236, 12), (236, 21)].into());
    }
}
