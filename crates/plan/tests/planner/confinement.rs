//! Tests which of the cpuset, the device filter and the memory limit a plan asks the kernel to
//! enforce.

use steprun_plan::policy::DeviceScope;
use steprun_plan::{Enforceable, Held, NoPlan};

use crate::case::{Case, says};

/// Returns what the device filter surrounds for a step with these flags, or `None` if the step is
/// refused.
fn scope(case: &Case, flags: &str) -> Option<DeviceScope> {
    Some(case.with(flags).plan(&Held::default()).ok()?.confinement.devices)
}

#[test]
fn only_what_has_something_to_keep_out_is_confined() {
    let whole = Case::example("lab", "-n2").when_idle().confinement;
    assert_eq!((whole.cpus, whole.devices, whole.memory), (false, DeviceScope::None, None));
    let mut case = Case::example("lab", "-c2 --gres=gpu:1 --mem=1G");
    let part = case.when_idle().confinement;
    assert_eq!((part.cpus, part.devices, part.memory.is_some()), (true, DeviceScope::Step, true));

    let nothing = Enforceable::nothing("no right");
    assert_eq!(case.plan_where(&nothing, &Held::default()).unwrap().confinement, whole);
    case.policy.confine.required = true;
    let Err(NoPlan::Refused(refusal)) = case.plan_where(&nothing, &Held::default()) else {
        panic!()
    };
    assert_eq!(refusal.details.len(), 3, "{refusal}");
}

#[test]
fn a_filter_for_each_task_is_made_only_where_tasks_differ_and_may_not_share() {
    let mut case = Case::example("lab", "");
    case.policy.confine.devices = DeviceScope::Task;
    let sharing = "-n2 --gpus-per-task=1 --gres-flags=allow-task-sharing";
    assert_eq!(scope(&case, "-n4 --gpus-per-task=1"), Some(DeviceScope::Task));
    assert_eq!(scope(&case, "-n2 --gpu-bind=mask_gpu:0xf,1"), Some(DeviceScope::Task));
    assert_eq!(scope(&case, "-n2 --gres=gpu:2"), Some(DeviceScope::Step));
    assert_eq!(scope(&case, "-n2"), Some(DeviceScope::None));
    assert_eq!(scope(&case, sharing), Some(DeviceScope::Step));
    case.policy.locks.push(("confine.devices", "site.toml".into()));
    assert_eq!(scope(&case, sharing), None);
}

#[test]
fn a_node_with_no_gpus_needs_no_device_filter() {
    let mut case = Case::example("lab", "");
    case.node.gpus.clear();
    assert_eq!(Case::new(case.node, "").when_idle().confinement.devices, DeviceScope::None);
}

#[test]
fn each_part_is_said_to_be_enforced_or_not_needed() {
    let plan = Case::example("lab", "-c2").when_idle();
    assert!(
        says(&plan, "the cpuset is enforced") && says(&plan, "the device filter is not needed")
    );
}
