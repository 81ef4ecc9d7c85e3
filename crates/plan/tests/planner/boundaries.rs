//! Tests steps whose requests are exactly at the limit of one of the planner's rules.

use steprun_plan::check_gpu_binding;
use steprun_plan::request::Request;

use crate::case::{Case, task_cpus};

#[test]
fn cpus_for_each_gpu_may_come_to_exactly_one_for_each_task() {
    let case = Case::example("lab", "-n2 -G1 --cpus-per-gpu=2");
    assert_eq!(case.when_idle().cpus_per_task, Some(1));
    assert!(case.with("-n3 -G1 --cpus-per-gpu=2").refusal().contains("gives 2 CPUs to 3 tasks"));
}

#[test]
fn a_gpu_with_exactly_a_tenth_of_the_largest_memory_is_not_left_out() {
    for (small, inherited) in [("8192M", 3), ("8191M", 1)] {
        let gpus =
            format!(r#"{{"memory": "{small}"}}, {{"memory": "{small}"}}, {{"memory": "80G"}}"#);
        let case = Case::described(&format!(r#"{{"cores": ["0"], "gpus": [{gpus}]}}"#), "");
        assert_eq!(case.when_idle().gpus.len(), inherited, "{small}");
    }
}

#[test]
fn a_wide_core_takes_its_limit_of_tasks_with_all_their_threads() {
    let case = Case::described(r#"{"cores": ["0-7", "8-15"]}"#, "-n3 -c2 --ntasks-per-core=2");
    assert_eq!(task_cpus(&case.when_idle()), "0-1 / 2-3 / 8-9");
}

#[test]
fn a_binding_for_another_launcher_needs_its_count_of_gpus_for_every_task() {
    let request = Request::new(&[("gpu-bind", Some("per_task:2"))], &[]).unwrap();
    let binding = request.gpu_bind.unwrap();
    assert_eq!(check_gpu_binding(&binding, 3, &[0, 1, 2, 3, 4, 5], false), Ok(()));
    let refusal = check_gpu_binding(&binding, 3, &[0, 1, 2, 3, 4], false).unwrap_err();
    assert!(refusal.cause.contains("needs 6 GPUs for 3 tasks"), "{refusal}");
}
