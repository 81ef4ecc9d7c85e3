//! Tests of how many GPUs a step gets for each flag that counts GPUs.

use crate::job::Job;

#[test]
fn every_spelling_of_a_count_takes_the_lowest_gpus() {
    let job = Job::on("lab");
    for flag in [
        "--gres=gpu:2",
        "--gres=gres/gpu:2",
        "--gres=gpu:V100:2",
        "-G2",
        "--gpus=v100:2",
        "--gpus-per-node=2",
    ] {
        assert_eq!(job.gpus(flag), "0,1", "{flag}");
    }
    assert_eq!(job.gpus("--gres=gpu"), "0");
    assert_eq!(job.gpus("--gres=gpu:v100"), "0");
    assert_eq!(Job::on("smt").gpus("--gres=gpu:gp100:1,gpu:gtx1080ti:2"), "0,1,6");
}

#[test]
fn more_than_the_job_has_is_refused() {
    let job = Job::on("lab").given(r#"{"gpus": [1, 3]}"#);
    job.refuses("--gres=gpu:3", &["needs 3 GPUs", "the job has 2", "GPUs 1,3"]);
    job.refuses("-n3 --gpus-per-task=1", &["--gpus-per-task=1 needs 3 GPUs"]);
    job.refuses("--gpus=a100:2", &["too few of that type"]);
    job.refuses("--gpus=a100:1", &["too few of that type", "2 v100"]);
    job.given(r#"{"gpus": []}"#).refuses("--gres=gpu", &["the job has no GPUs"]);
}

#[test]
fn counts_by_task_and_by_gpu_give_each_other() {
    let job = Job::on("lab");
    assert_eq!(job.gpus("--gpus=4 --gpus-per-task=2"), "0,1 / 2,3");
    assert_eq!(job.gpus("-n2 --tres-per-task=cpu=2,gres/gpu=1"), "0 / 1");
    assert_eq!(job.gpus("-n4 -c1 --ntasks-per-gpu=2"), "0 / 0 / 2 / 2");
    assert_eq!(job.gpus("--gres=gpu:1 --ntasks-per-gpu=3"), "0 / 0 / 0");
    assert_eq!(job.gpus("--ntasks-per-gpu=1"), "0 / 1 / 2 / 3");
    assert_eq!(job.gpus("--gpus-per-socket=1"), "0,2");
    job.refuses("-n3 --ntasks-per-gpu=2", &["--ntasks-per-gpu=2", "3 tasks"]);
    job.refuses("--gpus-per-socket=3", &["needs 6 GPUs"]);
}

#[test]
fn each_task_gets_its_own_mix_of_types() {
    assert_eq!(Job::on("smt").gpus("-n2 --gpus-per-task=gtx1080ti:1,titanv:1"), "0,2 / 1,4");
}

#[test]
fn a_step_prefers_gpus_near_its_cpus() {
    assert_eq!(Job::on("lab").given(r#"{"cpus": "2-3"}"#).gpus("--gres=gpu:1"), "2");
    // Two tasks that share all the node's CPUs get a GPU on each socket.
    assert_eq!(Job::on("lab").gpus("-n2 --gpus-per-task=1"), "0 / 2");
}

#[test]
fn a_step_prefers_linked_gpus() {
    let job = Job::described(
        r#"{"cores": ["0", "1"], "gpus": [{}, {"links": [3]}, {"links": [4]}, {"links": [1]}, {"links": [2]}]}"#,
    );
    assert_eq!(job.gpus("--gres=gpu:1"), "0");
    assert_eq!(job.gpus("--gres=gpu:2"), "1,3");
    assert_eq!(job.gpus("-n2 --gpus-per-task=2"), "1,3 / 2,4");
}

#[test]
fn flags_that_contradict_each_other_are_both_named() {
    let job = Job::on("lab");
    for (one, other) in [
        ("--gres=gpu:2", "--gpus=3"),
        ("--gres=gpu:2", "--gpus-per-node=3"),
        ("--gres=none", "--gpus-per-task=1"),
        ("--gpus=3", "--gpus-per-task=2"),
        ("--gpus=2", "--gpus-per-socket=1"),
        ("--gpus-per-task=1", "--ntasks-per-gpu=2"),
        ("--gpus-per-task=1", "--tres-per-task=gres/gpu=2"),
        ("--gpu-bind=none", "--tres-bind=gres/gpu:closest"),
        ("--cpus-per-task=1", "--cpus-per-gpu=1"),
        ("--cpus-per-task=1", "--tres-per-task=cpu=2"),
        ("--threads-per-core=2", "--hint=nomultithread"),
        ("--threads-per-core=1", "--ntasks-per-core=2"),
        ("--ntasks=4", "--ntasks-per-node=2"),
        ("--mem=1G", "--mem-per-cpu=1G"),
        ("--exclusive", "--overlap"),
    ] {
        job.refuses(&format!("{one} {other}"), &[one, other, "contradict"]);
    }
}

#[test]
fn on_a_node_with_no_known_gpu_only_asking_for_none_hides_them() {
    let job = Job::described(r#"{"cores": ["0"]}"#);
    assert_eq!(job.variable("--gpus=0", "CUDA_VISIBLE_DEVICES"), "");
    assert_eq!(job.variable("", "CUDA_VISIBLE_DEVICES"), "unset");
}

#[test]
fn a_count_by_task_asks_for_gpus_and_a_job_with_none_need_not_ask() {
    let job = Job::on("lab").set("gres.inherit", "'require'");
    assert_eq!(job.gpus("--gpus-per-task=1"), "0");
    assert_eq!(job.gpus("--ntasks-per-gpu=1"), "0 / 1 / 2 / 3");
    assert_eq!(job.given(r#"{"gpus": []}"#).gpus(""), "");
}

#[test]
fn all_takes_and_holds_every_gpu_that_a_count_could_choose() {
    let job = Job::on("smt").given(r#"{"gpus": [1, 2, 4, 5]}"#);
    assert_eq!(job.plan("--gres=gpu:all")["hold"]["gpus"].to_string(), "[1,2,4,5]");
    assert_eq!(job.gpus("--gres=gpu:titanv:ALL"), "2,4");
    assert_eq!(job.gpus("--gres=gpu:all --gpu-list=2,5"), "2,5");
    assert_eq!(job.gpus("--gres=gpu:all --gpus-per-task=2"), "1,2 / 4,5");
    job.refuses("--gres=gpu:gp100:all", &["too few of that type", "2 titanv"]);
    job.refuses("--gres=gpu:all --gpu-list=0", &["names GPU 0"]);
    for other in ["--gpus=4", "--gpus-per-node=1", "--gpus-per-socket=1"] {
        job.refuses(&format!("--gres=gpu:all {other}"), &[other, "contradict"]);
    }
    for misplaced in ["--gpus=all", "--gpus-per-task=all", "--gres=gpu:v100:all,gpu:titanv:1"] {
        job.refuses(misplaced, &["write --gres=gpu:all"]);
    }
    job.given(r#"{"gpus": []}"#).refuses("--gres=gpu:all", &["the job has no GPUs"]);
}
