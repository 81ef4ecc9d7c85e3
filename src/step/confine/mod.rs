//! Puts a step in cgroups that hold it to its CPUs, its memory and its GPUs.
//!
//! A [`Confiner`] finds out, before the step is planned, what can be enforced and by whom: this
//! process, or a root process that acts for it. Once there is a plan, the `Confiner` makes the
//! cgroups and returns them as a [`Confined`].

mod confined;
mod helper;
mod slurm;
mod spec;

use std::cell::Cell;

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;
use steprun_cgroup::{
    CgroupPaths, CgroupSpec, Host, Membership, Obstacle, Offer, SlurmStep, StepCgroups, Wanted,
    obstacle,
};
use steprun_discover::machine::Machine;
use steprun_helper::protocol::{Channel, Failure, Reply, Request};
use steprun_helper::start_private_session;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::Node;
use steprun_plan::policy::DeviceScope;
use steprun_plan::{Enforceable, Plan};

use self::confined::WayIn;
pub use self::confined::{CgroupFds, Confined};
use self::helper::Helper;
pub use self::slurm::SlurmLimits;
pub use self::spec::denied;
use crate::config::Config;
pub use steprun_discover::cgroups::Counters;

const HELPER_FAILED: &str = "the helper cannot confine the step";

/// What this host can enforce on a step, and the means to make the step's cgroups.
pub struct Confiner {
    /// For each of CPUs, devices and memory: where its cgroup would be made, or why none can be.
    pub offer: Offer,
    pub maker: Maker,
    /// A warning for the user, if `steprun-helper` has a socket but could not be used.
    pub warning: Option<Notice>,
    /// The limits that Slurm enforces in steprun's place, if `srun` starts the step.
    pub by_slurm: SlurmLimits,
}

/// The process that makes a step's cgroups.
pub enum Maker {
    /// This process makes the cgroups, with its own rights.
    Ourselves(Box<Host>),
    /// A root process makes the cgroups, on a request from this process.
    Helper(Helper),
}

impl Confiner {
    /// Finds out what can be enforced, and changes no cgroup. `from_root` is the connection to a
    /// root process that steprun has when a resource manager has started it for a user.
    pub fn find(config: &Config, node: &Node, from_root: Option<Channel>) -> Result<Self> {
        match from_root {
            Some(channel) => Self::by_private_session(channel, wanted(config), node),
            None => Self::find_for(wanted(config), config, node),
        }
    }

    /// As [`Self::find`], for a sweep, which makes the cgroups of many steps that overlap in time.
    pub fn for_many_steps(config: &Config, node: &Node) -> Result<Self> {
        Self::find_for(Wanted { caller_stays: true, ..wanted(config) }, config, node)
    }

    /// Whether [`Self::create`] can be called only once, because the cgroups are made by a root
    /// process that serves one step alone.
    pub fn serves_one_step(&self) -> bool {
        matches!(&self.maker, Maker::Helper(helper) if !helper.is_daemon())
    }

    fn find_for(wanted: Wanted, config: &Config, node: &Node) -> Result<Self> {
        // Slurm kills all the processes of a job at once, so steprun could not remove its cgroups
        // afterwards. A steprun that runs as root can start a process that leaves the job, and
        // removes them from outside.
        let mut own_cgroups = Membership::ours();
        if geteuid().is_root() && SlurmStep::around(&own_cgroups).is_some() {
            let channel = start_private_session(0, config.cgroup_parent.clone())?;
            return Self::by_private_session(channel, wanted, node);
        }

        if wanted.caller_stays {
            own_cgroups.movable.clear();
        }
        let host = Host::probe(&own_cgroups, wanted, config.cgroup_parent.as_deref());
        let lacks_a_wanted_part = (wanted.cpus && host.cpus.is_err())
            || (wanted.devices && host.devices.is_err())
            || (wanted.memory && host.memory.is_err());
        let ourselves = Self::by_ourselves(host);

        // The `steprun-helper` daemon takes no path from a client, so it cannot use a configured
        // parent cgroup.
        if lacks_a_wanted_part && config.cgroup_parent.is_none() {
            return Ok(ourselves.or_daemon(wanted, config, node));
        }
        Ok(ourselves)
    }

    /// As [`Self::find`], for a process that will exec its task in place. Such a process cannot
    /// remove cgroups afterwards, so only `steprun-helper` may make them.
    pub fn for_this_process(config: &Config, node: &Node) -> Self {
        let none = obstacle("only the helper confines a whole job", "start steprun-helper");
        let host =
            Host { cpus: none.clone(), devices: none.clone(), memory: none, named_parent: None };
        Self::by_ourselves(host).or_daemon(wanted(config), config, node)
    }

    fn new(offer: Offer, maker: Maker) -> Self {
        Self { offer, maker, warning: None, by_slurm: SlurmLimits::default() }
    }

    fn by_ourselves(host: Host) -> Self {
        Self::new(host.offer(), Maker::Ourselves(Box::new(host)))
    }

    fn by_private_session(channel: Channel, wanted: Wanted, node: &Node) -> Result<Self> {
        let (helper, offer) = Helper::over(channel, probe_request(wanted, node))
            .context("root cannot confine the step")?;
        Ok(Self::new(offer, Maker::Helper(helper)))
    }

    /// Returns a `Confiner` that uses `steprun-helper` if that daemon answers, and `self` if not.
    fn or_daemon(mut self, wanted: Wanted, config: &Config, node: &Node) -> Self {
        let Some(socket) = &config.helper.0 else { return self };
        match Helper::connect_to_daemon(socket, probe_request(wanted, node)) {
            Ok(Some((helper, offer))) => Self::new(offer, Maker::Helper(helper)),
            Ok(None) => self,
            Err(error) => {
                let text =
                    format!("going on without the helper at {}: {error:#}", socket.display());
                self.warning = Some(Notice::warning(text));
                self
            }
        }
    }

    /// Tells the planner which limits steprun or Slurm can enforce, and why the others cannot be.
    pub fn enforceable(&self) -> Enforceable {
        let devices = availability(&self.offer.devices);
        Enforceable {
            cpus: availability(&self.offer.cpus),
            devices: if self.by_slurm.devices { Ok(()) } else { devices.clone() },
            task_devices: devices,
            memory: if self.by_slurm.memory { Ok(()) } else { availability(&self.offer.memory) },
        }
    }

    /// Gives up the connection to `steprun-helper`, ahead of a wait that may be long.
    /// [`Self::create`] connects again.
    pub fn disconnect(&self) {
        if let Maker::Helper(helper) = &self.maker {
            helper.disconnect();
        }
    }

    /// Makes the cgroups that `plan` calls for. No process is in them yet. An error is a
    /// [`Refusal`] of the kind `Unconfined`.
    pub fn create(&self, node: &Machine, plan: &Plan) -> Result<Confined> {
        self.make_cgroups(node, plan).map_err(unconfined)
    }

    fn make_cgroups(&self, node: &Machine, plan: &Plan) -> Result<Confined> {
        let (mut spec, leaf_of_rank) = spec::of_plan(node, plan);
        self.by_slurm.leave_out_of(&mut spec, plan, node);
        let is_limited_by_slurm = self.by_slurm.memory && plan.confinement.memory.is_some();
        let slurm_task = if is_limited_by_slurm { slurm::own_memory_cgroup() } else { None };

        let (step, may_swap, way_in) = match &self.maker {
            Maker::Ourselves(host) => {
                let cgroups = StepCgroups::create(host, &spec)?;
                let step = cgroups.step.clone();
                let may_swap = cgroups.may_swap;
                let fds = cgroups.leaves.iter().map(CgroupFds::open).collect::<Result<_>>()?;
                (step, may_swap, WayIn::TasksEnter { fds, _cgroups: Box::new(cgroups) })
            }
            // A step with nothing to enforce need not use up one of the connections to
            // `steprun-helper` that its user is allowed.
            Maker::Helper(helper) if helper.is_daemon() && spec == CgroupSpec::default() => {
                helper.disconnect();
                (CgroupPaths::default(), false, WayIn::NoCgroups)
            }
            Maker::Helper(helper) => {
                let (channel, reply) = helper.create(spec).context(HELPER_FAILED)?;
                let Reply::Created { step, may_swap } = reply else {
                    bail!("the helper gave a wrong answer")
                };
                (step, may_swap, WayIn::KeeperIsMoved { channel, current_leaf: Cell::new(None) })
            }
        };
        Ok(Confined { may_swap, step, slurm_task, leaf_of_rank, way_in })
    }
}

/// Returns the kinds of confinement that the config has turned on.
fn wanted(config: &Config) -> Wanted {
    let policy = &config.confine;
    let devices = policy.devices != DeviceScope::None;
    Wanted { cpus: policy.cpus, devices, memory: policy.memory, caller_stays: false }
}

/// Returns the first request to the root helper, which asks what it can enforce. The step's GPUs
/// are not chosen yet, so the request asks about denying any GPU of the node.
fn probe_request(wanted: Wanted, node: &Node) -> Request {
    Request::Probe { wanted, devices: denied(node, &[]) }
}

/// Returns `Ok` if one kind of confinement can be had, and otherwise the cause and the remedy as
/// one string for the planner.
fn availability<T>(offered: &Result<T, Obstacle>) -> Result<(), String> {
    match offered {
        Ok(_) => Ok(()),
        Err(Obstacle { cause, remedy }) => Err(format!("{cause}; {remedy}")),
    }
}

/// Returns the refusal of a step whose cgroups could not be made or entered.
fn unconfined(error: anyhow::Error) -> anyhow::Error {
    let Failure { cause, remedy } = Failure::of(&error);
    Refusal { remedy, ..Refusal::unconfined(cause) }.into()
}
