//! Tests the plan for a step that starts while other steps hold, or wait for, some of the job's
//! resources.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::proptest;
use steprun_plan::invariants::{add_hold, is_sorted_subset};
use steprun_plan::node::{NodeIndex, Vendor};
use steprun_plan::policy::{CpuUnit, Visible};
use steprun_plan::units::Bytes;
use steprun_plan::{Held, NoPlan, Plan, Resources};

use crate::case::{Case, says};
use crate::random;

#[test]
fn steps_never_hold_the_same_thing_and_wait_only_for_what_can_come() {
    let started_beside_others = Cell::new(0);
    let waited = Cell::new(0);
    proptest!(random::config(1_000), |(job in random::case(), steps in vec(random::flags(), 6))| {
        let mut held = Held::default();
        for flags in &steps {
            let case = job.with(flags);
            let idle = case.plan(&Held::default());
            match case.plan(&held) {
                Ok(plan) => {
                    case.check_bounds(&plan, &held);
                    assert!(!case.has("--overlap") || plan.hold.is_empty());
                    if !plan.hold.is_empty() && !held.all.is_empty() {
                        started_beside_others.set(started_beside_others.get() + 1);
                    }
                    add_hold(&mut held.all, &plan.hold);
                    assert!(Some(held.all.memory) <= case.node.memory);
                    assert!(held.all.cpus.len() <= job.allocation.cpu_count.unwrap_or(usize::MAX));
                }
                Err(NoPlan::Busy(wanted)) => {
                    assert!(!wanted.is_empty() && !held.all.is_empty());
                    assert!(idle.is_ok_and(|plan| !plan.hold.is_empty()));
                    waited.set(waited.get() + 1);
                }
                Err(NoPlan::Refused(_)) => assert!(idle.is_err()),
            }
        }
    });
    let counts = [started_beside_others.get(), waited.get()];
    assert!(counts.iter().all(|&count| count > 100), "{counts:?}");
}

/// Starts copies of a step, adding the resources that each copy reserves to `held`, until a copy
/// has to wait. Returns the plans of the copies that started.
fn fill(case: &Case, held: &mut Held) -> Vec<Plan> {
    let mut plans = Vec::new();
    while plans.len() < 100 {
        match case.plan(held) {
            Ok(plan) => {
                add_hold(&mut held.all, &plan.hold);
                plans.push(plan);
            }
            Err(NoPlan::Busy(_)) => break,
            Err(refused) => panic!("{refused:?}"),
        }
    }
    plans
}

#[test]
fn one_cpu_steps_fill_the_cores_or_the_threads() {
    let mut case = Case::example("smt", "-c1");
    assert_eq!(fill(&case, &mut Held::default()).len(), 8);
    case.policy.cpu.unit = CpuUnit::Thread;
    assert_eq!(fill(&case, &mut Held::default()).len(), 16);
    assert_eq!(fill(&case.with("-c1 --hint=nomultithread"), &mut Held::default()).len(), 8);
}

#[test]
fn each_step_gets_a_free_gpu_and_the_cpus_beside_it() {
    let case = Case::example("frontier", "--gres=gpu:1 -c16");
    let plans = fill(&case, &mut Held::default());
    assert_eq!(plans.len(), 8);
    assert!(plans.iter().all(|plan| plan.cpus == case.node[plan.gpus[0]].cpus));
}

#[test]
fn gpu_steps_start_beside_all_the_cpu_work_that_fits_or_waits() {
    let mut case = Case::example("32-cpus", "--gres=none -c28 --mem=200000M");
    case.policy.cpu.unit = CpuUnit::Thread;
    case.policy.cpu.reserve_per_gpu = 1;
    case.policy.memory.reserve_per_gpu = Bytes::mebibytes(12_500);
    let mut held = Held::default();
    assert_eq!(fill(&case, &mut held).len(), 1);
    let Err(NoPlan::Busy(awaited)) = case.plan(&held) else { panic!() };
    held.awaited = awaited;
    let plans = fill(&case.with("--gres=gpu:1 -c1 --mem=12500M"), &mut held);
    assert_eq!(plans.len(), 4);
    assert!(plans.iter().all(|plan| plan.cpus.is_subset(&case.node[plan.gpus[0]].cpus)));
}

#[test]
fn a_waiter_claims_only_the_kind_of_gpu_that_it_can_use() {
    let case = Case::example("smt", "--gres=gpu:gp100:1");
    let mut held = Held::default();
    fill(&case, &mut held);
    let gpus = vec![NodeIndex(6), NodeIndex(7)];
    assert_eq!(case.plan(&held), Err(NoPlan::Busy(Resources { gpus, ..Resources::default() })));
}

#[test]
fn a_step_that_inherits_never_waits() {
    let mut case = Case::example("lab", "-c4 --gres=gpu:1");
    let mut held = Held::default();
    add_hold(&mut held.all, &case.when_idle().hold);
    case.flags.clear();
    let plan = case.plan(&held).unwrap();
    assert_eq!((plan.cpus.len(), plan.gpus.len(), plan.hold.is_empty()), (8, 4, true));
    assert!(says(&plan, "GPU 0, held by another step"));

    case.allocation.manager = None;
    held.by_other_users = held.all.clone();
    let plan = case.plan(&held).unwrap();
    assert_eq!((plan.cpus.to_string().as_str(), plan.gpus.len()), ("2-3,6-7", 3));
    assert!(says(&plan, "leaving out GPU 0") && says(&plan, "leaving out CPUs 0-1,4-5"));
}

#[test]
fn a_step_that_holds_cpus_waits_for_just_the_gpus_that_it_would_inherit_from_other_users() {
    let mut case = Case::example("lab", "-c2 --gpu-bind=map_gpu:3");
    case.allocation.manager = None;
    let gpus = Resources { gpus: vec![NodeIndex(2), NodeIndex(3)], ..Resources::default() };
    let all = Resources { cpus: "0,4".parse().unwrap(), ..gpus.clone() };
    let held = Held { by_other_users: all.clone(), all, ..Held::default() };
    assert_eq!(case.plan(&held), Err(NoPlan::Busy(gpus)));
}

#[test]
fn memory_is_waited_for_and_no_one_takes_what_an_earlier_step_awaits() {
    let case = Case::example("lab", "--mem=60000M");
    let mut held = Held::default();
    assert_eq!(fill(&case, &mut held).len(), 2);
    let memory = Bytes::mebibytes(60_000);
    assert_eq!(case.plan(&held), Err(NoPlan::Busy(Resources { memory, ..Resources::default() })));

    let awaited = Resources {
        cpus: "0,4".parse().unwrap(),
        gpus: vec![NodeIndex(0)],
        memory,
        ..Resources::default()
    };
    let mut held = Held { awaited, ..Held::default() };
    let plan = case.with("--gres=gpu:1 -c2").plan(&held).unwrap();
    assert_eq!((plan.cpus.to_string(), plan.gpus), ("1,5".into(), vec![NodeIndex(1)]));
    assert_eq!(fill(&case, &mut held).len(), 1);
}

#[test]
fn a_step_takes_the_gpu_that_has_free_cpus_beside_it() {
    let case = Case::example("lab", "--gres=none -c4");
    let mut held = Held::default();
    add_hold(&mut held.all, &case.when_idle().hold);
    assert_eq!(case.with("--gres=gpu:1 -c2").plan(&held).unwrap().gpus, [NodeIndex(2)]);
    assert_eq!(case.with("--gres=gpu:1").plan(&held).unwrap().gpus, [NodeIndex(0)]);
    let Err(NoPlan::Busy(wanted)) = case.with("-c1 --cpu-bind=map_cpu:1").plan(&held) else {
        panic!()
    };
    assert_eq!(wanted.cpus.to_string(), "1,5");
}

#[test]
fn overlap_shares_with_ones_own_steps_but_not_with_other_users() {
    let mut case = Case::example("lab", "--gres=gpu:4");
    let mut held = Held::default();
    add_hold(&mut held.all, &case.when_idle().hold);
    case.allocation.manager = None;
    assert_eq!(case.with("--gres=gpu:1 --overlap").plan(&held).unwrap().gpus, [NodeIndex(0)]);
    assert!(
        case.with("--overlap")
            .plan(&held)
            .unwrap()
            .notices
            .iter()
            .all(|note| !note.text.contains("held"))
    );
    held.by_other_users = held.all.clone();
    for flags in ["--gres=gpu:1 --overlap", "--gpu-bind=closest"] {
        let Err(NoPlan::Refused(refusal)) = case.with(flags).plan(&held) else { panic!("{flags}") };
        assert!(refusal.cause.contains("other users"), "{refusal}");
    }
    assert!(matches!(case.plan(&held), Err(NoPlan::Busy(_))));
}

#[test]
fn an_overlapping_step_gets_the_same_cpus_whatever_ones_own_steps_hold() {
    let case = Case::example("lab", "-c2");
    let mut held = Held::default();
    add_hold(&mut held.all, &case.when_idle().hold);
    assert_eq!(held.all.cpus.to_string(), "0,4");
    assert_eq!(case.with("-c2 --overlap").plan(&held).unwrap().cpus, held.all.cpus);
}

#[test]
fn a_waiter_claims_all_the_cpus_that_it_could_use() {
    let case = Case::example("lab", "-c2");
    let mut held = Held::default();
    fill(&case, &mut held);
    let cpus = case.node.cpus();
    assert_eq!(case.plan(&held), Err(NoPlan::Busy(Resources { cpus, ..Resources::default() })));
}

#[test]
fn a_step_that_no_free_gpu_suits_waits_for_one_that_does() {
    let mut case = Case::example("lab", "--gres=gpu:1 --gres-flags=enforce-binding");
    case.allocation.cpus = "0-1,4-5".parse().unwrap();
    let near = Resources { gpus: vec![NodeIndex(0), NodeIndex(1)], ..Resources::default() };
    let held = Held { all: near.clone(), ..Held::default() };
    for held in [held, Held { awaited: near.clone(), ..Held::default() }] {
        let Err(NoPlan::Busy(wanted)) = case.plan(&held) else { panic!("{held:?}") };
        assert!(!wanted.is_empty() && is_sorted_subset(&wanted.gpus, &near.gpus), "{wanted:?}");
    }
}

#[test]
fn a_step_does_not_wait_for_other_users_whose_end_would_have_it_refused() {
    let mut case = Case::example("lab", "--gres=gpu:4 -c4");
    let mut held = Held::default();
    case.allocation.manager = None;
    add_hold(&mut held.all, &case.when_idle().hold);
    held.by_other_users = held.all.clone();
    // This step asks for no CPUs. It would get the 4 that are free now, but all 8 once the other
    // user's step ended, and at 20000M for each CPU its memory would then not fit.
    let greedy = case.with("--gres=gpu:1 --mem-per-cpu=20000M");
    let Err(NoPlan::Refused(refusal)) = greedy.plan(&held) else { panic!("it waits") };
    assert_eq!(refusal.to_string(), greedy.refusal());
    let modest = case.with("--gres=gpu:1 --mem-per-cpu=10000M");
    assert!(matches!(modest.plan(&held), Err(NoPlan::Busy(_))));
}

#[test]
fn a_step_passes_over_a_nearer_gpu_that_its_runtime_cannot_list_first() {
    let mut case = Case::example("lab", "-n1 -c2 --gres=gpu:4 --gpus-per-task=1");
    for gpu in &mut case.node.gpus {
        gpu.vendor = Vendor::Intel;
    }
    case.allocation.cpus = "2-3,6-7".parse().unwrap();
    assert_eq!(case.when_idle().tasks[0].gpus, [NodeIndex(2)]);
    case.policy.gres.visible = Visible::Step;
    assert_eq!(case.when_idle().tasks[0].gpus, [NodeIndex(0)]);
}

#[test]
fn a_step_that_holds_a_gpu_waits_for_cpus_while_other_users_hold_them_all() {
    let mut case = Case::example("lab", "--gres=none -c8");
    let mut held = Held::default();
    case.allocation.manager = None;
    add_hold(&mut held.all, &case.when_idle().hold);
    held.by_other_users = held.all.clone();
    assert_eq!(case.with("-G1").plan(&held), Err(NoPlan::Busy(held.all.clone())));
    let Err(NoPlan::Refused(refusal)) = case.with("").plan(&held) else { panic!("it waits") };
    assert!(refusal.cause.contains("other users hold 8 of 8"), "{refusal}");
}
