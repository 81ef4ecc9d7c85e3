//! Tests how far the planner searches beyond its first choice of GPUs, and what a step waits for
//! when no choice can run.

use serde_json::json;
use steprun_plan::node::NodeIndex;
use steprun_plan::{Held, NoPlan, Resources};

use crate::case::{Case, says};

const ENFORCED: &str = "-G1 -c4 --gres-flags=enforce-binding";

/// Returns what a step has to wait for while other steps hold `held`.
#[track_caller]
fn awaited(case: &Case, held: Resources) -> Resources {
    match case.plan(&Held { all: held, ..Held::default() }) {
        Err(NoPlan::Busy(awaited)) => awaited,
        other => panic!("the step does not wait: {other:?}"),
    }
}

#[test]
fn closest_looks_past_a_first_choice_that_leaves_a_gpu_with_no_task() {
    // The planner's first choice would be GPUs 0-2. Both tasks would then be on the first socket,
    // and GPU 2 would be closest to neither task.
    let plan = Case::example("lab", "-n2 -c2 -G3 --gpu-bind=closest").when_idle();
    assert_eq!(plan.gpus, [0, 2, 3].map(NodeIndex));
    assert!(!says(&plan, "no task has"));
}

#[test]
fn a_step_that_lacks_only_cpus_waits_for_those_beside_any_gpu() {
    let case = Case::example("lab", ENFORCED);
    let held = Resources { cpus: case.node.cpus(), ..Resources::default() };
    assert_eq!(awaited(&case, held).cpus.to_string(), "0-7");
}

#[test]
fn a_step_that_also_lacks_a_gpu_leaves_the_other_sockets_cpus_to_later_steps() {
    let case = Case::example("lab", ENFORCED);
    let gpus = case.allocation.gpus.clone();
    let held = Resources { cpus: case.node.cpus(), gpus, ..Resources::default() };
    assert_eq!(awaited(&case, held).cpus.to_string(), "0-1,4-5");
}

#[test]
fn a_search_among_thousands_of_choices_is_cut_short_and_says_so() {
    // Each of the 128 GPUs is beside a different core, so the planner can skip none of the 8,128
    // pairs of GPUs as equivalent to another pair.
    let cores: Vec<String> = (0..128).map(|cpu| cpu.to_string()).collect();
    let gpus: Vec<_> = cores.iter().map(|cpu| json!({"cpus": cpu})).collect();
    let node = json!({"cores": cores, "gpus": gpus}).to_string();
    let refusal = Case::described(&node, "-n2 -c2 -G2 --gres-flags=enforce-binding").refusal();
    // The search for a choice of GPUs may do 2^20 units of work, and each plan that it tries costs
    // 128 + 2 + 128² units: the CPUs, the tasks, and the square of the GPUs.
    assert!(refusal.contains("only 64 choices of GPUs were tried"), "{refusal}");
}
