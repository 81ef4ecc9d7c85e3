//! Plans beside steps that are pinned to CPUs, whether or not they hold them.

use steprun_plan::units::CpuSet;
use steprun_plan::{Held, Plan};

use crate::case::Case;
use crate::common::add;
use crate::random;

fn cpus_of(plan: &Plan) -> CpuSet {
    plan.tasks.iter().map(|task| &task.cpus).collect()
}

/// The CPUs of `count` such steps, each started beside those before it.
fn one_after_another(case: &Case, count: usize) -> String {
    let mut held = Held::default();
    for _ in 0..count {
        let plan = case.plan(&held).unwrap();
        add(&mut held.all, &plan.hold);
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
fn jobs_of_one_cpu_fill_the_cores_and_then_their_other_threads() {
    let mut case = Case::example("lab", "--gres=none");
    case.allocation.cpu_count = Some(1);
    assert_eq!(one_after_another(&case, 9), "0 / 1 / 2 / 3 / 4 / 5 / 6 / 7 / 0");
}

#[test]
fn no_task_is_on_a_used_core_while_another_idles() {
    for mut rng in random::seeds(500) {
        let (cores, tasks) = (rng.usize(4..=12), rng.usize(1..=3));
        let node = random::node(&mut rng, cores, &[2], 3);
        let flags = ["", "-c2", "--gpus-per-task=1", "-m block:cyclic", "--gpu-bind=closest"];
        let flags = format!("-n{tasks} --cpu-bind=cores {}", rng.choice(flags).unwrap());
        let used: CpuSet = node.cores.iter().filter(|_| rng.u8(..3) > 0).collect();
        let case = Case::new(node, &flags);
        let held = Held { pinned: vec![used.clone()], ..Held::default() };
        let ours = cpus_of(&case.plan(&held).unwrap());
        assert!(!ours.intersects(&used) || &ours | &used == case.node.cpus(), "{case:?} {used}");
    }
}

#[test]
fn no_step_waits_or_is_refused_for_them() {
    for mut rng in random::seeds(1_000) {
        let case = random::case(&mut rng);
        let mut some = || case.node.cpus().iter().filter(|_| rng.bool()).collect();
        let held = Held { pinned: vec![some(), some()], ..Held::default() };
        match case.plan(&held) {
            Ok(plan) => case.check_bounds(&plan, &held),
            refused => assert_eq!(refused, case.plan(&Held::default()), "{case:?}"),
        }
    }
}
