//! Tests of which of the step's GPUs each task gets.

use crate::job::Job;

#[test]
fn with_no_binding_each_task_has_all_the_steps_gpus() {
    assert_eq!(Job::on("lab").gpus("-n2"), "0,1,2,3 / 0,1,2,3");
    assert_eq!(Job::on("lab").gpus("-n2 -c1 --gpus-per-task=1 --gpu-bind=none"), "0,1 / 0,1");
}

#[test]
fn a_list_counts_the_steps_gpus_and_wraps_around() {
    let job = Job::on("lab").given(r#"{"gpus": [1, 3]}"#);
    assert_eq!(job.gpus("-n4 --gpu-bind=map_gpu:1,0"), "3 / 1 / 3 / 1");
    assert_eq!(job.gpus("-n4 --gpu-bind=map:0*2,1"), "1 / 1 / 3 / 1");
    assert_eq!(job.gpus("-n3 --tres-bind=gres/gpu:mask:0x3,2*2"), "1,3 / 3 / 3");
    assert_eq!(Job::on("frontier").gpus("-n2 --gpu-bind=mask_gpu:0x10,c0"), "4 / 6,7");
}

#[test]
fn cpus_follow_a_map() {
    assert_eq!(Job::on("lab").cpus("-n4 --gpu-bind=map_gpu:3,0,2,1"), "2,6 / 0,4 / 3,7 / 1,5");
}

#[test]
fn every_fault_in_a_list_is_reported_at_once() {
    Job::on("lab").refuses(
        "-n8 --gpu-bind=mask_gpu:0,,zz,1*0,10,0x10,1*4",
        &[
            "entry 1 (task 0): the mask is zero",
            "entry 2 (task 1): it is empty",
            "entry 3 (task 2): \"zz\" is not",
            "entry 4 (task 3): *0",
            "entry 5 (task 4): 10 reads differently in hex and in decimal; write 0x10 or 0xa",
            "entry 6 (task 5): GPU 4 is out of range",
            "entry 7 (tasks 6-7): there is no task for the last 2 repeats",
        ],
    );
}

#[test]
fn warn_mode_forgives_only_what_slurm_gives_a_meaning() {
    let job = Job::on("lab").set("gres.bad_binding", "'warn'");
    assert_eq!(job.gpus("-n2 --gpu-bind=mask_gpu:0,0x12"), "0 / 1");
    for list in
        ["map_gpu:0,,1", "map_gpu:9,x", "map_gpu:0*0", "map_gpu:x", "mask_gpu:10", "map_gpu:"]
    {
        job.refuses(&format!("-n4 --gpu-bind={list}"), &["entry"]);
    }
    job.refuses("--gres=none --gpu-bind=map_gpu:0", &["no GPUs"]);
}

#[test]
fn binding_does_not_ask_for_gpus() {
    let job = Job::on("lab").set("gres.inherit", "'none'");
    job.refuses("--gpu-bind=closest", &["this step has no GPUs", "--gres=gpu:4"]);
}

#[test]
fn closest_spreads_tasks_over_equally_near_gpus() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("-n1 --gpu-bind=closest"), "0,1,2,3");
    assert_eq!(job.gpus("-n1 -c1 --gpu-bind=closest"), "0,1");
    assert_eq!(job.gpus("-n2 --gpu-bind=closest"), "0,1 / 2,3");
    assert_eq!(job.gpus("-n4 --gpu-bind=closest"), "0 / 1 / 2 / 3");
    assert_eq!(job.gpus("-n8 --gpu-bind=closest"), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
    assert_eq!(job.given(r#"{"cpus": "2-3,6-7"}"#).gpus("-n4 --gpu-bind=closest"), "2 / 3 / 2 / 3");
}

#[test]
fn single_and_per_task_count() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("-n8 --gpu-bind=single:2"), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
    assert_eq!(job.gpus("-n2 --gpu-bind=per_task:2"), "0,1 / 2,3");
    assert_eq!(job.gpus("-n8 --gpu-bind=single:1"), "0 / 1 / 0 / 1 / 2 / 3 / 2 / 3");
    job.tells("-n8 --gpu-bind=single:1", &["wraps around"]);
    assert!(!job.text("-n8 --gpu-bind=single:2").contains("wraps"));
    job.refuses("-n3 --gpu-bind=per_task:2", &["needs 6 GPUs for 3 tasks", "has GPUs 0-3\n"]);
}

#[test]
fn gpus_follow_cpus_that_the_user_fixed() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("-n4 --gpus-per-task=1 --cpu-bind=map_cpu:3,0,2,1"), "2 / 0 / 3 / 1");
    assert_eq!(job.gpus("-n2 --gpu-bind=closest --cpu-bind=map_cpu:2,0"), "2,3 / 0,1");
    assert_eq!(job.gpus("-n4 --gpu-bind=single:2 -m block:cyclic"), "0 / 2 / 0 / 2");
    assert_eq!(job.gpus("-n2 --gpus-per-task=1 --cpu-bind=map_cpu:3,2"), "2 / 3");
    assert_eq!(job.gpus("-n2 -c1 --gpus-per-task=1 -m block:cyclic"), "0 / 2");
}

#[test]
fn enforce_binding_keeps_tasks_on_their_gpus_sockets() {
    let job = Job::on("lab");
    assert_eq!(job.cpus("--gres=gpu:1 --gres-flags=enforce-binding"), "0-1,4-5");
    job.refuses("--gres=gpu:1 -c6 --gres-flags=enforce-binding", &["enforce-binding"]);
    job.refuses(
        "-n3 -c2 --gpu-bind=map:0 --gres-flags=enforce-binding",
        &["task 2", "off the socket"],
    );
}

#[test]
fn tasks_are_not_shown_gpus_that_they_are_denied() {
    let job = Job::on("lab");
    let flags = "-n2 --gpus-per-task=1 --confine-devices=task";
    job.refuses(
        &format!("{flags} --gpu-visible=step"),
        &["--gpu-visible=step", "--confine-devices=task"],
    );
    job.refuses(&format!("{flags} --gres-flags=allow-task-sharing"), &["allow-task-sharing"]);
}

#[test]
fn verbose_reports_each_tasks_binding() {
    let job = Job::on("lab");
    job.tells(
        "-n2 --gpu-bind=verbose,map_gpu:3,1",
        &["gpu-bind: task 0: GPU 3", "gpu-bind: task 1: GPU 1"],
    );
    job.tells("--cpu-bind=map_cpu:5,v", &["cpu-bind: task 0: CPU 5, mask 0x20"]);
}

#[test]
fn the_remedy_suits_the_list() {
    let job = Job::on("lab");
    job.refuses("--gpu-bind=mask_gpu:0x10", &["use masks from 0x1 to 0xf"]);
    job.refuses("--gpu-bind=map_gpu:0,1,2,3", &["or drop --gpu-bind"]);
    job.refuses("--gpu-bind=map_gpu:1,2,4", &["all 2, use --gpu-bind=mask_gpu:0x6\n"]);
    job.refuses("--gpu-bind=map_gpu:4,1", &["one for each task\n"]);
    job.refuses("-n2 --gpu-bind=map_gpu:0,1,2", &["one for each task\n"]);
    job.tells(
        "--bad-binding=warn --gpu-bind=map_gpu:4,1",
        &["; using the first GPU", "ignoring it"],
    );
    job.tells("--bad-binding=warn --gpu-bind=mask_gpu:0x11", &["the rest of the mask"]);
}

#[test]
fn gpus_that_no_task_has_are_listed_last() {
    let flags = "--gpu-bind=map_gpu:2 --gpu-visible=step";
    assert_eq!(Job::on("lab").variable(flags, "CUDA_VISIBLE_DEVICES"), "2,0,1,3");
}

#[test]
fn tasks_on_fixed_cpus_take_the_nearest_gpus_that_are_left() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("-n4 --gpu-bind=per_task:1 --cpu-bind=map_cpu:0,1,4,2"), "0 / 1 / 2 / 3");
    assert_eq!(job.gpus("-n2 --gpu-bind=per_task:2 --cpu-bind=mask_cpu:0xd,0x7"), "2,3 / 0,1");
    assert_eq!(job.gpus("-n8 --gpu-bind=single:1 -m block:block"), "0 / 0 / 1 / 1 / 2 / 2 / 3 / 3");
    assert_eq!(job.gpus("-n3 --gpu-bind=closest --cpu-bind=mask_cpu:0xff,1,2"), "2,3 / 0 / 1");
}

#[test]
fn closest_leaves_a_task_its_own_gpu_even_if_that_is_far() {
    let job = Job::on("lab").given(r#"{"cpus": "0-1,4-5"}"#);
    assert_eq!(job.gpus("-n4 --gpus-per-task=1 --gpu-bind=closest"), "0 / 1 / 2 / 3");
}
