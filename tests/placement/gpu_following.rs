//! Tests of which GPUs each task gets when a CPU map or mask has already fixed the tasks' CPUs.

use crate::job::Job;

/// Returns the GPU of each of two tasks that are on different sockets, on a node with these GPUs.
fn gpus_of_tasks_on_cpus_0_and_1(gpus: &str) -> String {
    let cpus = r#""cores": ["0", "1", "2", "3", "4"], "l3": ["0,2", "1,3", "4"], "sockets": ["0,2", "1,3-4"]"#;
    let job = Job::described(&format!(r#"{{{cpus}, "gpus": [{gpus}]}}"#));
    job.gpus("-n2 --gpu-bind=per_task:1 --cpu-bind=map_cpu:0,1")
}

#[test]
fn the_closest_gpus_are_those_beside_any_of_a_tasks_cpus() {
    // GPU 4 is beside CPU 0, and GPU 2 beside CPU 16.
    assert_eq!(Job::on("frontier").gpus("--gpu-bind=closest --cpu-bind=mask_cpu:10001"), "2,4");
}

#[test]
fn tasks_share_out_their_closest_gpus_evenly() {
    assert_eq!(Job::on("smt").gpus("-n2 --gpu-bind=closest --cpu-bind=map_cpu:0,1"), "0,2 / 1,3");
}

#[test]
fn a_large_task_has_no_more_claim_to_a_gpu_than_a_small_one() {
    // Task 0's only CPU is beside GPU 0, and so are three of task 1's four CPUs.
    let job = Job::on("lab").given(r#"{"gpus": [0, 2]}"#);
    assert_eq!(job.gpus("-n2 --gpus-per-task=1 --cpu-bind=mask_cpu:1,36"), "0 / 2");
}

#[test]
fn one_cpu_among_a_gpus_nearest_outweighs_several_in_its_cache() {
    let job = Job::described(
        r#"{"cores": ["0", "1", "2", "3", "4"], "l3": ["0", "1-4"], "gpus": [{"cpus": "4"}, {"cpus": "0"}]}"#,
    );
    assert_eq!(job.gpus("--gpu-bind=per_task:1 --cpu-bind=mask_cpu:f"), "1");
}

#[test]
fn an_earlier_rank_gives_up_its_gpu_only_where_the_step_gains() {
    assert_eq!(gpus_of_tasks_on_cpus_0_and_1(r#"{"cpus": "0-1"}, {"cpus": "0"}"#), "1 / 0");
    assert_eq!(
        gpus_of_tasks_on_cpus_0_and_1(r#"{"cpus": "0-1"}, {"cpus": "0"}, {"cpus": "1"}"#),
        "0 / 2"
    );
    assert_eq!(
        gpus_of_tasks_on_cpus_0_and_1(r#"{"cpus": "0-1"}, {"cpus": "2-3"}, {"cpus": "4"}"#),
        "0 / 1"
    );
}
