//! Jobs that an allocation file cannot describe: a parent task, a count of CPUs, a manager's defaults.

use steprun_plan::policy::{CpuUnit, Inherit};
use steprun_plan::units::Bytes;

use crate::case::{Case, says};

#[test]
fn a_nested_step_is_one_task_with_all_that_its_parent_has() {
    let mut case = Case::example("lab", "").inheriting(&[("ntasks", "4")]);
    case.allocation.parent_step = Some("0".into());
    case.policy.gres.inherit = Inherit::Require;
    (case.policy.cpu.unit, case.policy.cpu.reserve_per_gpu) = (CpuUnit::Thread, 1);
    case.policy.memory.reserve_per_gpu = Bytes::mebibytes(1);
    let plan = case.when_idle();
    assert_eq!((plan.tasks.len(), plan.gpus.len()), (1, 4));
    let plan = case.with("--gres=none").when_idle();
    assert_eq!((plan.cpus.len(), plan.memory), (8, None));
    assert!(case.with("-c9").refusal().contains("the parent task has 8"));
}

#[test]
fn jobs_with_a_count_of_cpus_take_turns_over_the_node() {
    let cpus = |job: &str, flags: &str, count: usize| {
        let mut case = Case::example("smt", flags);
        (case.allocation.job, case.allocation.cpu_count) = (Some(job.into()), Some(count));
        case.when_idle().cpus.to_string()
    };
    let elements = ["40.0", "40.1", "40.2", "40.3", "40.4"].map(|job| cpus(job, "--gres=none", 4));
    assert_eq!(elements, ["0-1,8-9", "2-3,10-11", "4-5,12-13", "6-7,14-15", "0-1,8-9"]);
    assert_eq!(cpus("3", "--gres=gpu:v100:1", 4), "6-7,14-15");
    assert_eq!(cpus("0", "-n2", 7), "0-1,8-9");
    assert_eq!(cpus("0", "-n3 -c1", 3), "0-1,8");
    assert_eq!(cpus("0", "", 1), "0");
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
    let plan = |tasks, limit, flags, cpus: &str| {
        let mut case = Case::example("smt", flags)
            .inheriting(&[("ntasks", tasks), ("ntasks-per-socket", limit)]);
        case.allocation.cpus = cpus.parse().unwrap();
        case.when_idle()
    };
    assert_eq!(plan("2", "1", "-c2", "0-15").cpus.to_string(), "0,4,8,12");
    assert!(says(&plan("3", "1", "-c2", "0-15"), "lapses"));
    assert!(says(&plan("3", "2", "-c5", "0-15"), "lapses"));
    assert!(says(&plan("2", "1", "-c2", "0-3"), "lapses"));
}

#[test]
fn a_default_that_comes_to_nothing_is_no_default() {
    let plan = Case::example("lab", "--gres=none").inheriting(&[("cpus-per-gpu", "2")]).when_idle();
    assert_eq!(plan.tasks[0].cpus.len(), 8);
    let plan = Case::example("lab", "").inheriting(&[("gpus-per-task", "0")]).when_idle();
    assert_eq!(plan.tasks[0].gpus.len(), 4);
}
