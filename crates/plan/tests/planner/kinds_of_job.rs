//! Tests the planning of steps in jobs that an allocation file cannot describe. The cases are a
//! step started by another step's task, a job with a number of CPUs but no set of them, a resource
//! manager's defaults for flags, and a machine with no resource manager.

use std::num::NonZeroUsize;

use steprun_plan::policy::{CpuUnit, Inherit};
use steprun_plan::request::Request;
use steprun_plan::units::Bytes;
use steprun_plan::{Enforceable, Inputs, Plan, Planner};

use crate::case::{Case, says, task_cpus};

/// Returns the CPUs of a step in the job with this id, which may use any `count` CPUs of the node.
fn cpus_in_counted_job(job: &str, flags: &str, count: usize) -> String {
    let mut case = Case::example("smt", flags);
    case.allocation.job = Some(job.into());
    case.allocation.cpu_count = Some(count);
    case.when_idle().cpus.to_string()
}

/// Plans a step in a job that has these `cpus`, and defaults for `--ntasks` and
/// `--ntasks-per-socket`.
fn plan_with_socket_limit(tasks: &str, limit: &str, flags: &str, cpus: &str) -> Plan {
    let defaults = [("ntasks", tasks), ("ntasks-per-socket", limit)];
    let mut case = Case::example("smt", flags).inheriting(&defaults);
    case.allocation.cpus = cpus.parse().unwrap();
    case.when_idle()
}

#[test]
fn with_no_manager_no_message_speaks_of_a_job() {
    let mut case = Case::example("lab", "");
    case.allocation.manager = None;
    for flags in
        ["-G5", "--gpus=a100:1", "-c9", "--mem=1T", "--gpu-list=7", "-n3 --ntasks-per-socket=1"]
    {
        let refusal = case.with(flags).refusal();
        assert!(refusal.contains("the machine") && !refusal.contains("job"), "{refusal}");
    }
    case.policy.cpu.reserve_per_gpu = 2;
    case.policy.memory.reserve_per_gpu = Bytes(1 << 40);
    let plan = case.when_idle();
    assert!(says(&plan, "leave the machine no other CPU") && !says(&plan, "job"));

    case.allocation.gpus.clear();
    let refusal = case.with("-G1").refusal();
    assert!(refusal.contains("this shell's part of the machine has no GPUs"), "{refusal}");
    assert!(!refusal.contains("job"), "{refusal}");
}

#[test]
fn a_request_made_from_counts_is_planned_as_the_flags_for_those_counts_are() {
    let case = Case::example("lab", "");
    let Case { node, allocation, policy, .. } = &case;
    let enforceable = &Enforceable::EVERYTHING;
    for (cpus, gpus, flags) in
        [(2, Some(3), "-c2 --gres=gpu:3"), (0, Some(0), "--gres=none"), (4, None, "-c4")]
    {
        let request = &Request::one_task(NonZeroUsize::new(cpus), gpus);
        let planner = Planner::new(Inputs { node, allocation, policy, request, enforceable });
        assert_eq!(planner.unwrap().idle(), &case.with(flags).when_idle(), "{flags}");
    }
}

#[test]
fn a_nested_step_is_one_task_with_all_that_its_parent_has() {
    let mut case = Case::example("lab", "").inheriting(&[("ntasks", "4")]);
    case.allocation.parent_step = Some("0".into());
    case.policy.gres.inherit = Inherit::Require;
    case.policy.cpu.unit = CpuUnit::Thread;
    case.policy.cpu.reserve_per_gpu = 1;
    case.policy.memory.reserve_per_gpu = Bytes::mebibytes(1);
    let plan = case.when_idle();
    assert_eq!((plan.tasks.len(), plan.gpus.len()), (1, 4));
    let plan = case.with("--gres=none").when_idle();
    assert_eq!((plan.cpus.len(), plan.memory), (8, None));
    assert!(case.with("-c9").refusal().contains("the parent task has 8"));
}

#[test]
fn jobs_with_a_count_of_cpus_take_turns_over_the_node() {
    let elements = ["40.0", "40.1", "40.2", "40.3", "40.4"]
        .map(|job| cpus_in_counted_job(job, "--gres=none", 4));
    assert_eq!(elements, ["0-1,8-9", "2-3,10-11", "4-5,12-13", "6-7,14-15", "0-1,8-9"]);
    assert_eq!(cpus_in_counted_job("3", "--gres=gpu:v100:1", 4), "6-7,14-15");
    assert_eq!(cpus_in_counted_job("0", "-n2", 7), "0-1,8-9");
    assert_eq!(cpus_in_counted_job("0", "-n3 -c1", 3), "0-1,8");
    assert_eq!(cpus_in_counted_job("0", "", 1), "0");
}

#[test]
fn a_count_of_cpus_is_rounded_up_as_far_as_it_goes_and_named_when_it_is_too_small() {
    let mut case = Case::example("smt", "-n2 -c1");
    case.allocation.cpu_count = Some(4);
    assert_eq!(case.when_idle().cpus.to_string(), "0-1,8-9");
    assert!(case.with("-c5").refusal().contains("the job may use 4 CPUs at once"));
}

#[test]
fn the_jobs_limit_on_each_socket_lapses_where_it_cannot_be_kept() {
    assert_eq!(plan_with_socket_limit("2", "1", "-c2", "0-15").cpus.to_string(), "0,4,8,12");
    assert!(says(&plan_with_socket_limit("3", "1", "-c2", "0-15"), "lapses"));
    assert!(says(&plan_with_socket_limit("3", "2", "-c5", "0-15"), "lapses"));
    assert!(says(&plan_with_socket_limit("2", "1", "-c2", "0-3"), "lapses"));
}

#[test]
fn a_numa_node_counts_as_a_socket_where_slurm_says_so() {
    let mut case = Case::example("frontier", "-n2 --cpu-bind=sockets --hint=nomultithread");
    assert_eq!(task_cpus(&case.when_idle()), "0-63 / 0-63");
    case.policy.cpu.numa_as_socket = true;
    assert_eq!(task_cpus(&case.when_idle()), "0-15 / 16-31");
}

#[test]
fn a_default_that_comes_to_nothing_is_no_default() {
    let plan = Case::example("lab", "--gres=none").inheriting(&[("cpus-per-gpu", "2")]).when_idle();
    assert_eq!(plan.tasks[0].cpus.len(), 8);
    let plan = Case::example("lab", "").inheriting(&[("gpus-per-task", "0")]).when_idle();
    assert_eq!(plan.tasks[0].gpus.len(), 4);
}
