//! Tests of which CPUs a task gets when no flag dictates them.

use crate::job::Job;

fn frontier() -> Job {
    Job::on("frontier").set("cpu.threads_per_core", "1")
}

#[test]
fn a_task_as_large_as_a_cache_gets_a_whole_one() {
    assert_eq!(frontier().given(r#"{"cpus": "4-63"}"#).cpus("-c8 --gres=none"), "8-15");
}

#[test]
fn cores_of_different_widths_are_joined_within_a_numa_node() {
    let job = Job::described(
        r#"{"cores": ["0-1", "2", "3", "4"], "numa": [{"id": 0, "cpus": "0-2"}, {"id": 1, "cpus": "3-4"}]}"#,
    );
    assert_eq!(job.cpus("-n2 -c2"), "0-1 / 3-4");
    assert_eq!(job.cpus("-c2 --threads-per-core=2"), "0-1");
}

#[test]
fn a_task_that_outgrows_its_numa_node_stays_in_one_piece() {
    // GPU 4 is beside cores 0-7, GPU 3 beside 24-31 and GPU 1 beside 56-63.
    assert_eq!(frontier().cpus("-c24 --gpu-bind=map_gpu:3"), "16-39");
    assert_eq!(frontier().cpus("-n2 -c32 --gpu-bind=map_gpu:1,4"), "32-63 / 0-31");
}

#[test]
fn a_task_takes_the_reserve_of_its_own_gpu_first() {
    let job = Job::on("32-cpus").set("cpu.reserve_per_gpu", "1");
    assert_eq!(job.cpus("-n2 -c2 --gres=gpu:2 --gpu-bind=map_gpu:1,0"), "1,17 / 0,16");
}

#[test]
fn a_core_is_as_near_as_its_nearest_thread() {
    let job = Job::described(r#"{"cores": ["0-1", "2-3"], "gpus": [{"cpus": "3"}]}"#);
    assert_eq!(job.cpus("-c2"), "2-3");
}

#[test]
fn ranks_ascend_by_where_their_cpus_begin() {
    let job = Job::described(
        r#"{"cores": ["0", "1", "2", "3"], "gpus": [{"cpus": "1-2"}, {"cpus": "0,3"}]}"#,
    );
    assert_eq!(job.cpus("-n2 --gpus-per-task=1"), "0,3 / 1-2");
    assert_eq!(job.gpus("-n2 --gpus-per-task=1"), "1 / 0");
}

#[test]
fn overcommitted_tasks_follow_a_map_that_alternates_between_sockets() {
    let plan = Job::on("lab").plan("-n8 -O --hint=nomultithread --gpu-bind=map_gpu:0,2");
    let numa = plan["tasks"].as_array().unwrap().iter().map(|task| task["numa"].to_string());
    assert_eq!(numa.collect::<String>(), "[0][1]".repeat(4));
}
