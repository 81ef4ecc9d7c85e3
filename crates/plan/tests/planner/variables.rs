//! Tests which GPUs a task's `CUDA_VISIBLE_DEVICES` names, in what order, and by index or by UUID.

use steprun_plan::node::NodeIndex;
use steprun_plan::policy::Visible;
use steprun_plan::{Held, Plan, Resources};

use crate::case::Case;

/// Returns the `CUDA_VISIBLE_DEVICES` of the plan's first task.
fn visible_devices(plan: &Plan) -> &str {
    let variables = &plan.tasks[0].env;
    let (_, value) = variables.iter().find(|(name, _)| *name == "CUDA_VISIBLE_DEVICES").unwrap();
    value.as_deref().unwrap()
}

#[test]
fn the_order_of_an_inherited_list_is_kept_unless_a_binding_gives_another() {
    let mut case = Case::example("lab", "-n4");
    case.policy.gres.visible = Visible::Step;
    case.allocation.gpu_order = [2, 0, 3, 1].map(NodeIndex).to_vec();
    assert_eq!(visible_devices(&case.when_idle()), "2,0,3,1");
    let bound = case.with("-n4 --gpu-bind=map_gpu:3,2,1,0");
    assert_eq!(visible_devices(&bound.when_idle()), "3,2,1,0");
}

#[test]
fn a_task_that_can_reach_a_container_daemon_gets_uuids_only_behind_a_device_filter() {
    let node = r#"{"cores": ["0"], "gpus": [{"uuid": "GPU-a"}, {"uuid": "GPU-b"}]}"#;
    let mut case = Case::described(node, "-G1");
    case.policy.gres.uuids_behind_filter = true;
    assert_eq!(visible_devices(&case.when_idle()), "GPU-a");
    assert_eq!(visible_devices(&case.with("-G2").when_idle()), "0,1");
}

#[test]
fn other_users_gpus_are_left_out_of_the_variables_but_not_denied() {
    let mut case = Case::example("lab", "");
    case.allocation.manager = None;
    let others = Resources { gpus: vec![NodeIndex(1)], ..Resources::default() };
    let held = Held { all: others.clone(), by_other_users: others, ..Held::default() };
    let plan = case.plan(&held).unwrap();
    assert_eq!(plan.left_out_gpus, [NodeIndex(1)]);
    assert_eq!(visible_devices(&plan), "0,2,3");
}

#[test]
fn each_pytorch_rank_is_told_which_device_is_its_own() {
    let mut case = Case::example("lab", "--mpi=torch -n4 -G2");
    case.policy.gres.visible = Visible::Step;
    let devices: Vec<_> = case.when_idle().tasks.iter().map(|task| task.device).collect();
    assert_eq!(devices, [0, 0, 1, 1].map(Some));
}
