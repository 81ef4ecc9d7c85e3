//! Tests the plan for a step that starts while other steps' tasks are pinned to CPUs, whether or
//! not those steps hold the CPUs.

use proptest::collection::vec;
use proptest::proptest;
use proptest::sample::select;
use steprun_plan::invariants::add_hold;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::CpuSet;
use steprun_plan::{Held, Plan};

use crate::case::Case;
use crate::random;

fn cpus_of(plan: &Plan) -> CpuSet {
    plan.tasks.iter().map(|task| &task.cpus).collect()
}

/// Starts `count` copies of a step, each while the earlier copies still run. Returns the CPUs of
/// each copy, as in `0,8 / 1,9`.
fn one_after_another(case: &Case, count: usize) -> String {
    let mut held = Held::default();
    for _ in 0..count {
        let plan = case.plan(&held).unwrap();
        add_hold(&mut held.all, &plan.hold);
        held.pinned.push(cpus_of(&plan));
    }
    held.pinned.iter().map(ToString::to_string).collect::<Vec<_>>().join(" / ")
}

#[test]
fn steps_that_hold_only_gpus_get_idle_cpus_beside_them() {
    let beside = "0,8 / 1,9 / 2,10 / 3,11 / 4,12";
    let case = Case::example("smt", "--gres=gpu:1 --cpu-bind=cores");
    assert_eq!(one_after_another(&case, 5), beside);
    let case = case.with("-n1 --gres=gpu:1").inheriting(&[("cpus-per-task", "2")]);
    assert_eq!(one_after_another(&case, 5), beside);
}

#[test]
fn idle_cpus_come_before_near_ones_unless_binding_is_enforced() {
    let mut case = Case::example("lab", "--cpu-bind=cores --gpu-bind=map_gpu:0");
    assert_eq!(one_after_another(&case, 6), "0,4 / 1,5 / 2,6 / 3,7 / 0,4 / 1,5");
    case.flags += " --gres-flags=enforce-binding";
    assert_eq!(one_after_another(&case, 4), "0,4 / 1,5 / 0,4 / 1,5");
}

#[test]
fn a_step_prefers_the_gpu_whose_nearest_cpus_are_idle() {
    // GPUs 0 and 1 are beside different L3 caches of one NUMA node.
    let case = Case::example("frontier", "-G1").inheriting(&[("cpus-per-task", "2")]);
    let held = Held { pinned: vec![case.node.gpus[0].cpus.clone()], ..Held::default() };
    let plan = case.plan(&held).unwrap();
    assert_eq!(plan.gpus, [NodeIndex(1)]);
    assert!(cpus_of(&plan).is_subset(&case.node.gpus[1].cpus));
}

#[test]
fn a_step_that_needs_every_core_gets_the_used_ones_too() {
    let case = Case::example("lab", "-n4");
    let held = Held { pinned: vec!["0,4".parse().unwrap()], ..Held::default() };
    assert_eq!(cpus_of(&case.plan(&held).unwrap()), case.node.cpus());
}

#[test]
fn jobs_of_one_cpu_fill_the_cores_and_then_their_other_threads() {
    let mut case = Case::example("lab", "--gres=none");
    case.allocation.cpu_count = Some(1);
    assert_eq!(one_after_another(&case, 9), "0 / 1 / 2 / 3 / 4 / 5 / 6 / 7 / 0");
}

#[test]
fn no_task_is_on_a_used_core_while_another_idles() {
    let node = random::node(4..=12, &[&[2]], 3..=3);
    let flags =
        select(&["", "-c2", "--gpus-per-task=1", "-mblock:cyclic", "--gpu-bind=closest"][..]);
    let step = (1..=3, flags);
    proptest!(random::config(500), |(node in node, (tasks, flags) in step, used in random::subset(0.67))| {
        let used: CpuSet = used.of(&node.cores);
        let case = Case::new(node, &format!("-n{tasks} --cpu-bind=cores {flags}"));
        let held = Held { pinned: vec![used.clone()], ..Held::default() };
        let cpus = cpus_of(&case.plan(&held).unwrap());
        assert!(!cpus.intersects(&used) || &cpus | &used == case.node.cpus());
    });
}

#[test]
fn no_step_waits_or_is_refused_because_other_steps_are_pinned() {
    proptest!(random::config(1_000), |(case in random::case(), steps in vec(random::subset(0.5), 2))| {
        let pinned = steps.iter().map(|step| step.of(case.node.cpus().iter())).collect();
        let held = Held { pinned, ..Held::default() };
        match case.plan(&held) {
            Ok(plan) => case.check_bounds(&plan, &held),
            refused => assert_eq!(refused, case.plan(&Held::default())),
        }
    });
}
