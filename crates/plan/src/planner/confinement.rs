//! Decides which of the cpuset, the device filter and the memory limit the kernel will be asked to
//! enforce for a step, and which stay advisory.

use super::context::{Context, Findings};
use super::shape::{Shape, StepGpus};
use crate::message::{Notice, Refusal};
use crate::node::NodeIndex;
use crate::policy::{DeviceScope, Origin, Visible, locked};
use crate::request::contradiction;
use crate::units::{Bytes, CpuSet};
use crate::{Confinement, Enforceable, Task};

/// The config key that sets whether the device filter surrounds the step, each task, or nothing.
const DEVICES: &str = "confine.devices";

/// One way of confining a step: the cpuset, the device filter or the memory limit.
struct Mechanism<'a> {
    /// What messages call this way of confining a step, such as `the cpuset`.
    name: String,
    /// The config key that turns this cgroup limit (the cpuset, device filter or memory limit) on
    /// or off.
    key: &'static str,
    turned_on: bool,
    /// Whether the node has any CPUs, GPUs or memory that this cgroup limit would keep the step
    /// from.
    needed: bool,
    /// `Ok` if the kernel can enforce this cgroup limit on this host, or else the reason why not.
    possible: &'a Result<(), String>,
    /// The flag on the command line that asks for this cgroup limit to be enforced, if there is
    /// one.
    flag: Option<String>,
}

/// Whether `--confine-devices` on the command line chose what the device filter surrounds: the
/// step, each task, or nothing.
fn is_scope_set_by_flag(context: &Context) -> bool {
    matches!(context.policy.origin(DEVICES), Some(Origin::Flag(_)))
}

/// For a step that gets its GPUs without asking, returns the GPUs that are left out of its
/// `CUDA_VISIBLE_DEVICES` because other users have reserved them, but that its device filter still
/// allows (see [`Plan::left_out_gpus`](crate::Plan::left_out_gpus)). There are none if a flag asks
/// for the filter, or if each task gets a filter of its own.
pub fn left_out_gpus(context: &Context, shape: &Shape, step_gpus: &[NodeIndex]) -> Vec<NodeIndex> {
    let StepGpus::Inherited(inherited) = &shape.gpus else { return Vec::new() };
    let scope = context.policy.confine.devices;
    let filters_each_task = shape.binding.is_some() && scope == DeviceScope::Task;
    let is_filter_asked_for = is_scope_set_by_flag(context) && scope != DeviceScope::None;
    if filters_each_task || is_filter_asked_for {
        return Vec::new();
    }
    inherited.iter().copied().filter(|gpu| !step_gpus.contains(gpu)).collect()
}

/// Returns what the kernel will enforce for a step with these CPUs, GPUs and memory, and adds a
/// notice about each of the cpuset, the device filter and the memory limit. Refuses the step if
/// `confine.required` is set and cannot be met.
pub fn decide(
    context: &Context,
    cpus: &CpuSet,
    gpus: &[NodeIndex],
    left_out_gpus: &[NodeIndex],
    tasks: &[Task],
    memory: Option<Bytes>,
    findings: &mut Findings,
) -> Result<Confinement, Refusal> {
    let policy = &context.policy.confine;
    let possible = context.enforceable;
    let by_flag = is_scope_set_by_flag(context);
    let tasks_differ = tasks.iter().any(|task| task.gpus.len() < gpus.len());
    let mut scope = device_scope(context, by_flag, tasks_differ)?;
    if scope == DeviceScope::Task
        && !policy.required
        && possible.devices.is_ok()
        && let Err(why) = &possible.task_devices
    {
        let text = format!("the device filter between tasks is not enforced, only advisory: {why}");
        findings.add(if by_flag { Notice::warning(text) } else { Notice::detail(text) });
        scope = DeviceScope::Step;
    }
    let cpuset = Mechanism {
        name: "the cpuset".into(),
        key: "confine.cpus",
        turned_on: policy.cpus,
        needed: context.node.cores.iter().any(|core| !core.is_subset(cpus)),
        possible: &possible.cpus,
        flag: None,
    };
    let filter = device_filter(context, scope, gpus.len() + left_out_gpus.len());
    let limit = memory.map(|limit| Mechanism {
        name: format!("the memory limit of {limit}"),
        key: "confine.memory",
        turned_on: policy.memory,
        needed: true,
        possible: &possible.memory,
        flag: context.request.memory.as_ref().map(ToString::to_string),
    });

    if policy.required {
        ensure_possible([Some(&cpuset), filter.as_ref(), limit.as_ref()].into_iter().flatten())?;
    }
    let mut confinement = Confinement { cpus: false, devices: DeviceScope::None, memory: None };
    confinement.cpus = cpuset.is_enforced();
    findings.notices.extend(cpuset.notice());
    if let Some(filter) = filter {
        findings.notices.extend(filter.notice());
        if filter.is_enforced() {
            confinement.devices = scope;
        }
    }
    if let Some(limit) = limit {
        findings.notices.extend(limit.notice());
        if limit.is_enforced() {
            confinement.memory = memory;
        }
    }
    Ok(confinement)
}

/// Describes the device filter of a step that may open `open_gpus` of the node's GPUs. Returns
/// `None` if the node has no GPUs.
fn device_filter<'a>(
    context: &'a Context,
    scope: DeviceScope,
    open_gpus: usize,
) -> Option<Mechanism<'a>> {
    if context.node.gpus.is_empty() {
        return None;
    }
    let turned_on = scope != DeviceScope::None;
    let is_for_each_task = scope == DeviceScope::Task;
    let possible = context.enforceable;
    let is_asked_for = turned_on && is_scope_set_by_flag(context);
    Some(Mechanism {
        name: "the device filter".into(),
        key: DEVICES,
        turned_on,
        needed: is_for_each_task || open_gpus < context.node.gpus.len(),
        possible: if is_for_each_task { &possible.task_devices } else { &possible.devices },
        flag: if is_asked_for { Some("--confine-devices".into()) } else { None },
    })
}

/// Applies `confine.required`: refuses the step if the config turns on a cpuset, device filter or
/// memory limit that the kernel cannot enforce.
fn ensure_possible<'a>(mechanisms: impl Iterator<Item = &'a Mechanism<'a>>) -> Result<(), Refusal> {
    let mut refusal =
        Refusal::unconfined("confine.required is set, and the step cannot be confined here");
    for mechanism in mechanisms {
        if mechanism.turned_on
            && let Err(why) = mechanism.possible
        {
            refusal = refusal.detail(format!("{}: {why}", mechanism.name));
        }
    }
    if refusal.details.is_empty() {
        return Ok(());
    }
    Err(refusal.remedy("`stepctl check` says how to get what is missing"))
}

impl Mechanism<'_> {
    fn is_enforced(&self) -> bool {
        self.turned_on && self.needed && self.possible.is_ok()
    }

    /// Returns a notice that says whether this cgroup limit (the cpuset, device filter or memory
    /// limit) is enforced, and if not, why. The notice is a warning if a flag asked for the limit
    /// in vain.
    fn notice(&self) -> Option<Notice> {
        let Self { name, key, .. } = self;
        if !self.turned_on {
            return Some(match &self.flag {
                Some(flag) => Notice::warning(format!(
                    "{flag} is not enforced, only advisory: {key} turns it off"
                )),
                None => Notice::detail(format!("{name} is off, by {key}")),
            });
        }
        Some(match (self.possible, &self.flag) {
            (Err(why), _) if why == Enforceable::NO_HOST => return None,
            (Err(why), Some(flag)) => {
                Notice::warning(format!("{flag} is not enforced, only advisory: {why}"))
            }
            (Err(why), None) => Notice::detail(format!("{name} is advisory: {why}")),
            (Ok(()), _) if self.needed => Notice::detail(format!("{name} is enforced")),
            (Ok(()), _) => {
                Notice::detail(format!("{name} is not needed: there is nothing to keep out"))
            }
        })
    }
}

/// Returns whether the device filter surrounds the step, each task, or nothing. A filter for each
/// task is used only if `tasks_differ`, which means that some task lacks one of the step's GPUs.
fn device_scope(
    context: &Context,
    by_flag: bool,
    tasks_differ: bool,
) -> Result<DeviceScope, Refusal> {
    let policy = context.policy;
    if policy.confine.devices != DeviceScope::Task {
        return Ok(policy.confine.devices);
    }
    if !tasks_differ {
        return Ok(DeviceScope::Step);
    }
    let setting = if by_flag { "--confine-devices=task" } else { "confine.devices = \"task\"" };
    if let Some(flags) = &context.request.gres_flags
        && flags.value.task_sharing
    {
        if let Some(file) = policy.locked_by(DEVICES) {
            return Err(locked(flags, DEVICES, file));
        }
        // --gres-flags=allow-task-sharing overrides a device filter for each task that the config
        // asks for, but not one that --confine-devices asks for on the command line.
        if !by_flag {
            return Ok(DeviceScope::Step);
        }
        if flags.asked {
            return Err(contradiction(flags, setting));
        }
    }
    if policy.gres.visible == Visible::Step {
        return Err(contradiction("--gpu-visible=step", setting)
            .detail("each task would be shown GPUs that it cannot open")
            .remedy("use --confine-devices=step or --gpu-visible=task"));
    }
    Ok(DeviceScope::Task)
}
