//! What the kernel will be asked to enforce, and what stays advisory.

use super::context::{Context, Findings};
use super::shape::{Shape, StepGpus};
use crate::message::{Notice, Refusal};
use crate::node::NodeIndex;
use crate::policy::{DeviceScope, Origin, Visible, locked};
use crate::request::contradiction;
use crate::units::{Bytes, CpuSet};
use crate::{Confinement, Enforceable, Task};

const DEVICES: &str = "confine.devices";

/// One of the three parts of the confinement.
struct Mechanism<'a> {
    name: String,
    key: &'static str,
    turned_on: bool,
    /// Whether there is anything to keep out.
    needed: bool,
    possible: &'a Result<(), String>,
    /// The flag that asks for it.
    flag: Option<String>,
}

/// Returns [`Plan::left_out_gpus`](crate::Plan::left_out_gpus). A step has none if its user asked
/// for a filter by flag, or if each of its tasks is to be filtered.
pub fn left_out_gpus(context: &Context, shape: &Shape, step_gpus: &[NodeIndex]) -> Vec<NodeIndex> {
    let StepGpus::Inherited(inherited) = &shape.gpus else { return Vec::new() };
    let scope = context.policy.confine.devices;
    let by_flag = matches!(context.policy.origin(DEVICES), Some(Origin::Flag(_)));
    let is_bound = shape.binding.is_some() && scope == DeviceScope::Task;
    if is_bound || by_flag && scope != DeviceScope::None {
        return Vec::new();
    }
    inherited.iter().copied().filter(|gpu| !step_gpus.contains(gpu)).collect()
}

pub fn decide(
    context: &Context,
    cpus: &CpuSet,
    gpus: &[NodeIndex],
    left_out_gpus: &[NodeIndex],
    tasks: &[Task],
    memory: Option<Bytes>,
    findings: &mut Findings,
) -> Result<Confinement, Refusal> {
    let (policy, possible) = (&context.policy.confine, context.enforceable);
    let by_flag = matches!(context.policy.origin(DEVICES), Some(Origin::Flag(_)));
    let tasks_differ = tasks.iter().any(|task| task.gpus.len() < gpus.len());
    let mut scope = device_scope(context, by_flag, tasks_differ)?;
    if scope == DeviceScope::Task
        && !policy.required
        && let (Ok(()), Err(why)) = (&possible.devices, &possible.task_devices)
    {
        let text = format!("the device filter between tasks is not enforced, only advisory: {why}");
        findings.say(if by_flag { Notice::warning(text) } else { Notice::detail(text) });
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
    let filter = (!context.node.gpus.is_empty()).then(|| Mechanism {
        name: "the device filter".into(),
        key: DEVICES,
        turned_on: scope != DeviceScope::None,
        needed: scope == DeviceScope::Task
            || gpus.len() + left_out_gpus.len() < context.node.gpus.len(),
        possible: if scope == DeviceScope::Task {
            &possible.task_devices
        } else {
            &possible.devices
        },
        flag: (by_flag && scope != DeviceScope::None).then(|| "--confine-devices".into()),
    });
    let limit = memory.map(|limit| Mechanism {
        name: format!("the memory limit of {limit}"),
        key: "confine.memory",
        turned_on: policy.memory,
        needed: true,
        possible: &possible.memory,
        flag: context.request.memory.as_ref().map(ToString::to_string),
    });

    let parts = [Some(cpuset), filter, limit];
    let unmet = parts.iter().flatten().filter(|part| part.turned_on && policy.required);
    let unmet: Vec<String> = unmet
        .filter_map(|part| Some(format!("{}: {}", part.name, part.possible.as_ref().err()?)))
        .collect();
    if !unmet.is_empty() {
        let refusal =
            Refusal::unconfined("confine.required is set, and the step cannot be confined here");
        let refusal = unmet.into_iter().fold(refusal, Refusal::detail);
        return Err(refusal.remedy("`stepctl check` says how to get what is missing"));
    }
    let [cpus, devices, limited] =
        parts.map(|part| part.is_some_and(|part| part.is_enforced(findings)));
    Ok(Confinement {
        cpus,
        devices: if devices { scope } else { DeviceScope::None },
        memory: memory.filter(|_| limited),
    })
}

impl Mechanism<'_> {
    /// Says whether it is, and why not.
    fn is_enforced(&self, findings: &mut Findings) -> bool {
        let name = &self.name;
        let obstacle = match self.possible {
            _ if !self.turned_on => Some(format!("{} turns it off", self.key)),
            possible => possible.clone().err(),
        };
        if obstacle.as_deref() == Some(Enforceable::NO_HOST) {
            return false;
        }
        findings.say(match (&obstacle, &self.flag) {
            (Some(why), Some(flag)) => {
                Notice::warning(format!("{flag} is not enforced, only advisory: {why}"))
            }
            (Some(_), None) if !self.turned_on => {
                Notice::detail(format!("{name} is off, by {}", self.key))
            }
            (Some(why), None) => Notice::detail(format!("{name} is advisory: {why}")),
            (None, _) if self.needed => Notice::detail(format!("{name} is enforced")),
            (None, _) => {
                Notice::detail(format!("{name} is not needed: there is nothing to keep out"))
            }
        });
        self.needed && obstacle.is_none()
    }
}

fn device_scope(
    context: &Context,
    by_flag: bool,
    tasks_differ: bool,
) -> Result<DeviceScope, Refusal> {
    let policy = context.policy;
    if policy.confine.devices != DeviceScope::Task {
        return Ok(policy.confine.devices);
    }
    let setting = if by_flag { "--confine-devices=task" } else { "confine.devices = \"task\"" };
    match (
        context.request.gres_flags.as_ref().filter(|flags| flags.value.task_sharing),
        policy.locked_by(DEVICES),
    ) {
        _ if !tasks_differ => Ok(DeviceScope::Step),
        (Some(flags), Some(file)) => Err(locked(flags, DEVICES, file)),
        (Some(flags), None) if by_flag && flags.asked => Err(contradiction(flags, setting)),
        (Some(_), None) if !by_flag => Ok(DeviceScope::Step),
        _ if policy.gres.visible == Visible::Step => {
            Err(contradiction("--gpu-visible=step", setting)
                .detail("each task would be shown GPUs that it cannot open")
                .remedy("use --confine-devices=step or --gpu-visible=task"))
        }
        _ => Ok(DeviceScope::Task),
    }
}
