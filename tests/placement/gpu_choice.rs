//! Tests of which GPUs a step takes when more are free than it needs, given where its tasks' CPUs
//! can go.

use crate::job::Job;

/// Returns a job on a node with two sockets of four cores. `gpus` has the GPUs' JSON objects, in
/// which `LEFT` or `RIGHT` puts a GPU on the first or the second socket.
fn node(gpus: &str) -> Job {
    let cores = r#"["0", "1", "2", "3", "4", "5", "6", "7"]"#;
    let gpus = gpus.replace("LEFT", r#""cpus": "0-3""#).replace("RIGHT", r#""cpus": "4-7""#);
    Job::described(&format!(r#"{{"cores": {cores}, "sockets": ["0-3", "4-7"], "gpus": [{gpus}]}}"#))
}

#[test]
fn gpus_for_the_same_cpus_come_from_one_socket() {
    let job = node("{LEFT}, {RIGHT}, {LEFT}, {RIGHT}");
    assert_eq!(job.gpus("--gres=gpu:2"), "0,1");
    assert_eq!(job.gpus("--gres=gpu:2 -c2"), "0,2");
    assert_eq!(job.gpus("-n2 --gpus-per-task=2"), "0,2 / 1,3");
    assert_eq!(job.gpus("-n2 --gpu-bind=closest"), "0,2 / 1,3");
    assert_eq!(job.gpus("-n8 --gpu-bind=single:2"), "0 / 0 / 2 / 2 / 1 / 1 / 3 / 3");
}

#[test]
fn a_gpu_is_passed_over_when_the_cpus_beside_it_are_spoken_for() {
    let job = node("{LEFT}, {LEFT}, {RIGHT}, {RIGHT}");
    assert_eq!(job.gpus("-n2 -c2 --gpus-per-task=1"), "0 / 1");
    assert_eq!(job.gpus("-n2 -c3 --gpus-per-task=1"), "0 / 2");
    assert_eq!(job.gpus("-n2 --exact --gpus-per-task=1"), "0 / 1");
    assert_eq!(job.gpus("-n2 --gres=gpu:2 --gpu-bind=closest"), "0 / 2");
    assert_eq!(job.gpus("-n2 --gres=gpu:2 --cpu-bind=map_cpu:5,6"), "2,3 / 2,3");
    assert_eq!(job.gpus("-n3 --gpus-per-task=1 --cpu-bind=map_cpu:4,5,0"), "2 / 3 / 0");
}

#[test]
fn tasks_too_large_for_their_gpus_caches_take_gpus_of_different_numa_nodes() {
    let job = Job::on("frontier");
    for flags in ["-c32 --gpus-per-task=1", "-c32 --gpu-bind=single:1"] {
        assert_eq!(job.gpus(&format!("-n4 {flags}")), "4 / 2 / 6 / 0", "{flags}");
    }
    assert_eq!(job.cpus("-n2 -c32 --gpus-per-task=1"), "16-31,80-95 / 48-63,112-127");
    // A step gets pairs of directly linked GPUs if each of its tasks asks for no CPUs, or fits in
    // the cores of the L3 cache beside that task's GPU.
    assert_eq!(job.gpus("-n4 --gpus-per-task=1"), "2 / 3 / 0 / 1");
    assert_eq!(job.gpus("-n2 -c16 --gpus-per-task=1"), "0 / 1");
}

#[test]
fn tasks_too_large_for_their_gpus_numa_nodes_take_gpus_of_different_sockets() {
    let job = Job::described(
        r#"{"cores": ["0", "1", "2", "3"], "sockets": ["0-1", "2-3"],
            "gpus": [{"cpus": "0"}, {"cpus": "1"}, {"cpus": "2"}, {"cpus": "3"}]}"#,
    );
    assert_eq!(job.cpus("-n2 -c2 --gpus-per-task=1"), "0-1 / 2-3");
}

#[test]
fn links_count_within_a_task_and_then_within_the_step() {
    let job = node(r#"{"links": [2]}, {"links": [3]}, {"links": [0]}, {"links": [1]}"#);
    assert_eq!(job.gpus("-n2 --gpus-per-task=1"), "0 / 2");
    assert_eq!(job.gpus("-n2 --gpus-per-task=2"), "0,2 / 1,3");
}

#[test]
fn a_type_counts_whichever_flag_names_it() {
    let job = Job::on("smt");
    assert_eq!(job.gpus("--gres=gpu:gp100:2 --gpus=2"), "6,7");
    assert_eq!(job.gpus("--gres=gpu:2 --gpus=gp100:2"), "6,7");
    assert_eq!(job.gpus("--gres=gpu:2 --gpus-per-task=gp100:1"), "6 / 7");
    assert_eq!(job.gpus("--gres=gpu:gp100:2 --gpus-per-task=1"), "6 / 7");
    assert_eq!(job.gpus("--gpus-per-socket=titanv:1 --gpus-per-task=1"), "2 / 4");
    assert_eq!(
        job.gpus("-n2 --gpus-per-task=gtx1080ti:1,titanv:1 --gpu-bind=per_task:2"),
        "0,2 / 1,4"
    );
    job.refuses("--gres=gpu:gp100:2 --gpus-per-task=v100:1", &["too few of that type"]);
    job.refuses("--gpus-per-socket=gp100:1", &["on 2 sockets"]);
}

#[test]
fn only_the_jobs_sockets_count() {
    let job = node("{LEFT}, {LEFT}, {RIGHT}, {RIGHT}").given(r#"{"cpus": "4-7"}"#);
    assert_eq!(job.gpus("--gpus-per-socket=1"), "2");
}

#[test]
fn a_step_may_have_more_gpus_than_its_tasks_unless_the_total_is_stated() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("-n1 --gres=gpu:3 --gpus-per-task=2"), "0,1");
    job.refuses("-n2 --gres=gpu:3 --gpus-per-task=2", &["would have 4 GPUs, not 3"]);
    job.refuses("-n2 --gres=gpu:3 --ntasks-per-gpu=2", &["would have 1 GPU, not 3"]);
    job.refuses("--gres=gpu:1 --gpus-per-task=0", &["contradict"]);
    job.refuses("-n3 --ntasks-per-gpu=2", &["does not divide"]);
    job.given(r#"{"gpus": []}"#).refuses("-n3 --ntasks-per-gpu=2", &["has no GPUs"]);
}

#[test]
fn tasks_that_a_limit_spreads_over_sockets_get_gpus_on_each() {
    let job = node("{LEFT}, {LEFT}, {LEFT}, {RIGHT}, {RIGHT}, {RIGHT}");
    for (flags, cpus, gpus) in [
        ("-n2 --ntasks-per-socket=1 --gpus-per-task=1", "0 / 4", "0 / 3"),
        ("-n2 --ntasks-per-socket=1 --gres=gpu:2 --gpu-bind=closest", "0 / 4", "0 / 3"),
        ("-n2 --ntasks-per-socket=1 --gpu-bind=per_task:1", "0 / 4", "0 / 3"),
        ("-n4 --ntasks-per-socket=2 --gpus-per-task=1", "0 / 1 / 4 / 5", "0 / 1 / 3 / 4"),
        ("-n4 --ntasks-per-socket=2 --ntasks-per-gpu=2", "0 / 1 / 4 / 5", "0 / 0 / 3 / 3"),
    ] {
        let flags = format!("-c1 {flags}");
        assert_eq!([job.cpus(&flags), job.gpus(&flags)], [cpus, gpus], "{flags}");
    }
}

#[test]
fn a_tasks_gpus_are_linked_to_each_other_before_those_of_another_task() {
    // The GPUs are linked in the chain 5-3-1-0-2-4, which can be cut into three linked pairs in
    // only one way.
    let job = node(r#"{"links": [1, 2]}, {"links": [3]}, {"links": [4]}, {"links": [5]}, {}, {}"#);
    assert_eq!(job.gpus("-n3 --gpus-per-task=2"), "0,1 / 2,4 / 3,5");
}

#[test]
fn equally_near_gpus_ascend_with_rank_whatever_their_links() {
    let job = node(r#"{"links": [2]}, {"links": [3]}, {}, {}"#);
    assert_eq!(job.gpus("-n4 --gpus-per-task=1"), "0 / 1 / 2 / 3");
    assert_eq!(job.gpus("-n2 --gpu-bind=closest"), "0,1 / 2,3");
}

#[test]
fn each_mask_of_cpus_gets_a_gpu_beside_it() {
    let job = node("{LEFT}, {LEFT}, {RIGHT}, {RIGHT}");
    assert_eq!(job.gpus("-n2 --gpus-per-task=1 --cpu-bind=mask_cpu:3,30"), "0 / 2");
}

#[test]
fn tasks_that_share_their_gpus_take_the_lowest_that_leave_none_far() {
    let job = node("{LEFT}, {LEFT}, {RIGHT}, {RIGHT}");
    assert_eq!(job.gpus("-n3 -c1 --gres=gpu:2"), "0,1 / 0,1 / 0,1");
    assert_eq!(job.gpus("-n3 -c2 --gres=gpu:2"), "0,2 / 0,2 / 0,2");
}

#[test]
fn closest_uses_both_sockets_where_the_gpus_alternate_between_them() {
    let job = node("{LEFT}, {RIGHT}, {LEFT}, {RIGHT}");
    assert_eq!(job.cpus("-n2 -c2 --gpu-bind=closest"), "0-1 / 4-5");
    assert_eq!(job.gpus("-n2 -c2 --gpu-bind=closest"), "0,2 / 1,3");
}

#[test]
fn a_gpu_of_unknown_type_is_not_of_the_type_asked_for() {
    node("{}").refuses("--gres=gpu:v100:1", &["too few of that type", "1 untyped"]);
}

#[test]
fn pairs_are_not_split_where_as_many_gpus_would_still_be_far() {
    let job = node("{LEFT}, {LEFT}, {RIGHT}, {RIGHT}").given(r#"{"cpus": "0-3"}"#);
    assert_eq!(job.gpus("-n2 --gpus-per-task=2"), "0,1 / 2,3");
}

#[test]
fn gpus_for_the_same_cpus_are_taken_from_one_socket_if_it_has_enough() {
    assert_eq!(node("{LEFT}, {RIGHT}, {RIGHT}").gpus("-c2 --gres=gpu:2"), "1,2");
}
