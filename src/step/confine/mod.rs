//! Who makes a step's cgroups, this process or root's helper, and how its tasks get into them.

mod counters;
mod helper;
mod slurm;
mod spec;

use std::cell::Cell;
use std::fs::File;
use std::io::Write;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::unistd::geteuid;
use steprun_cgroup::{
    CgroupPaths, CgroupSpec, Host, Membership, Obstacle, Offer, SlurmStep, StepCgroups, Wanted,
    files, obstacle,
};
use steprun_discover::machine::Machine;
use steprun_helper::protocol::{Channel, Reply, Request};
use steprun_helper::start_private_session;
use steprun_plan::message::Notice;
use steprun_plan::node::Node;
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Enforceable, Plan};

pub use self::counters::Counters;
use self::helper::{Helper, ask};
pub use self::slurm::SlurmLimits;
pub use self::spec::denied;
use crate::config::Config;

pub struct Confiner {
    pub offer: Offer,
    pub maker: Maker,
    /// Why the helper is not used, though it is there.
    pub warning: Option<Notice>,
    /// What Slurm enforces, where `srun` starts the step.
    pub by_slurm: SlurmLimits,
}

pub enum Maker {
    Ourselves(Box<Host>),
    Helper(Helper),
}

fn wanted(config: &Config) -> Wanted {
    let policy = &config.confine;
    let devices = policy.devices != DeviceScope::None;
    Wanted { cpus: policy.cpus, devices, memory: policy.memory }
}

fn probe(config: &Config, node: &Node) -> Request {
    Request::Probe { wanted: wanted(config), devices: denied(node, &[]) }
}

impl Confiner {
    /// Changes nothing. `from_root` is the session of a manager's call.
    pub fn find(config: &Config, node: &Node, from_root: Option<Channel>) -> Result<Self> {
        let (wanted, named) = (wanted(config), config.cgroup_parent.as_deref());
        let own = Membership::ours();
        // Slurm kills all that is in a job at once, so a process outside it must remove our cgroups.
        let is_in_slurm = || geteuid().is_root() && SlurmStep::around(&own).is_some();
        let start = || start_private_session(0, named.map(Into::into));
        if let Some(channel) = from_root.map(Ok).or_else(|| is_in_slurm().then(start)) {
            let session = Helper::over(channel?, probe(config, node));
            return session.map(Self::by_helper).context("root cannot confine the step");
        }

        let host = Host::probe(&own, wanted, named);
        let Offer { cpus, devices, memory } = host.offer();
        let parts = [(wanted.cpus, cpus), (wanted.devices, devices), (wanted.memory, memory)];
        let lacks_one = parts.iter().any(|(is_on, part)| *is_on && part.is_err());
        let ourselves = Self::by_ourselves(host);
        Ok(if lacks_one && named.is_none() { ourselves.or_helper(config, node) } else { ourselves })
    }

    /// For a process that will become its task, and so cannot remove any cgroup afterwards.
    pub fn for_this_process(config: &Config, node: &Node) -> Self {
        let none = || obstacle("only the helper confines a whole job", "start steprun-helper");
        let host = Host { cpus: none(), devices: none(), memory: none(), named_parent: None };
        Self::by_ourselves(host).or_helper(config, node)
    }

    fn by_ourselves(host: Host) -> Self {
        let offer = host.offer();
        let maker = Maker::Ourselves(host.into());
        Self { offer, maker, warning: None, by_slurm: SlurmLimits::default() }
    }

    fn by_helper((helper, offer): (Helper, Offer)) -> Self {
        Self {
            offer,
            maker: Maker::Helper(helper),
            warning: None,
            by_slurm: SlurmLimits::default(),
        }
    }

    /// The helper instead, if it answers.
    fn or_helper(self, config: &Config, node: &Node) -> Self {
        let Some(socket) = &config.helper.0 else { return self };
        match Helper::at(socket, probe(config, node)) {
            Ok(helper) => helper.map_or(self, Self::by_helper),
            Err(error) => {
                let text =
                    format!("going on without the helper at {}: {error:#}", socket.display());
                Self { warning: Some(Notice::warning(text)), ..self }
            }
        }
    }

    pub fn enforceable(&self) -> Enforceable {
        let explain = |Obstacle { cause, remedy }: &Obstacle| format!("{cause}; {remedy}");
        let parts = [&self.offer.cpus, &self.offer.devices, &self.offer.memory];
        let [cpus, devices, memory] = parts.map(|part| part.as_ref().map(drop).map_err(explain));
        Enforceable {
            cpus,
            devices: if self.by_slurm.devices { Ok(()) } else { devices.clone() },
            task_devices: devices,
            memory: if self.by_slurm.memory { Ok(()) } else { memory },
        }
    }

    pub fn disconnect(&self) {
        if let Maker::Helper(helper) = &self.maker {
            helper.disconnect();
        }
    }

    pub fn create(&self, node: &Machine, plan: &Plan) -> Result<Confined> {
        let (mut spec, filter_of_rank) = spec::spec(node, plan);
        let openable = if self.by_slurm.devices { node.openable_gpus() } else { Vec::new() };
        self.by_slurm.leave_out_of(&mut spec, plan, &openable);
        let is_limited_by_slurm = self.by_slurm.memory && plan.confinement.memory.is_some();
        let slurm_task = if is_limited_by_slurm { slurm::own_memory_cgroup() } else { None };
        let (step, may_swap, entry) = match &self.maker {
            Maker::Ourselves(host) => {
                let cgroups = StepCgroups::create(host, &spec)?;
                let fds = cgroups.leaves.iter().map(CgroupFds::open).collect::<Result<_>>()?;
                (
                    cgroups.step.clone(),
                    cgroups.may_swap,
                    Entry::Tasks { fds, _cgroups: cgroups.into() },
                )
            }
            Maker::Helper(helper) if spec == CgroupSpec::default() && helper.disconnect() => {
                (CgroupPaths::default(), false, Entry::None)
            }
            Maker::Helper(helper) => {
                match helper.create(spec).context("the helper cannot confine the step")? {
                    (channel, Reply::Created { step, may_swap }) => {
                        (step, may_swap, Entry::Keeper { channel, leaf: Cell::new(None) })
                    }
                    _ => bail!("the helper gave a wrong answer"),
                }
            }
        };
        Ok(Confined { may_swap, step, slurm_task, filter_of_rank, entry })
    }
}

/// A step's cgroups. Dropping it removes them.
pub struct Confined {
    /// Swap extends the memory limit, because the kernel does not count it.
    pub may_swap: bool,
    step: CgroupPaths,
    /// The cgroup of the Slurm task that we are, if the memory limit is that of Slurm's step.
    slurm_task: Option<CgroupPaths>,
    filter_of_rank: Vec<usize>,
    entry: Entry,
}

/// How the tasks get in. The numbers are those of `StepCgroups::leaves`.
enum Entry {
    None,
    /// Each enters by itself.
    Tasks {
        fds: Vec<CgroupFds>,
        _cgroups: Box<StepCgroups>,
    },
    /// Root moves only the process that asks, so the keeper goes first and they are forked inside.
    Keeper {
        channel: Channel,
        leaf: Cell<Option<usize>>,
    },
}

impl Confined {
    fn leaf_of(&self, rank: Option<usize>) -> usize {
        rank.and_then(|rank| self.filter_of_rank.get(rank).copied()).unwrap_or(0)
    }

    pub fn task_fds(&self, rank: usize) -> Option<&CgroupFds> {
        let Entry::Tasks { fds, .. } = &self.entry else { return None };
        Some(&fds[self.leaf_of(Some(rank))])
    }

    /// In the keeper, where tasks cannot enter by themselves: goes to a rank's cgroups, or the step's.
    pub fn move_keeper(&self, rank: Option<usize>) -> Result<()> {
        let wanted = self.leaf_of(rank);
        if let Entry::Keeper { channel, leaf } = &self.entry
            && leaf.replace(Some(wanted)) != Some(wanted)
        {
            ask(channel, &Request::Enter(wanted)).context("the helper cannot confine the step")?;
        }
        Ok(())
    }

    /// In the keeper, at its end. If it is inside the cgroups, they cannot go yet.
    pub fn leave_to_launcher(self) {
        if matches!(self.entry, Entry::Keeper { .. }) {
            std::mem::forget(self);
        }
    }

    pub fn counters(&self) -> Counters {
        match &self.slurm_task {
            Some(task) => Counters::read_slurm_task(task),
            None => Counters::read(&self.step),
        }
    }
}

impl Drop for Confined {
    fn drop(&mut self) {
        if let Entry::Keeper { channel, .. } = &self.entry {
            channel.finish();
        }
    }
}

/// The way into cgroups, opened before the fork so that a child only has to write.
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
