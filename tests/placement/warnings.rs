//! A legal but poor plan gets a line that names the better flag.

use crate::job::Job;
use crate::support::{Run, Site};

#[test]
fn a_task_far_from_its_gpu() {
    let flags = "--gres=gpu:4 --gpu-bind=mask_gpu:0xc --cpu-bind=map_cpu:0";
    Job::on("lab")
        .tells(flags, &["task 0 on CPU 0 is far from its GPUs 2-3", "--gpu-bind=closest"]);
}

#[test]
fn a_gpu_that_no_task_has() {
    Job::on("lab")
        .tells("-n2 --gpu-bind=map_gpu:0,2", &["no task has GPUs 1,3", "--gpus-per-task=2"]);
}

#[test]
fn two_tasks_on_one_core_while_others_idle() {
    Job::on("lab")
        .tells("-n2 --cpu-bind=map_cpu:0,4", &["tasks 0 and 1 share a core", "--cpu-bind=cores"]);
}

#[test]
fn good_plans_get_none() {
    for flags in ["", "-n4 --gpus-per-task=1", "-n8", "-n2 --cpu-bind=none", "-n3 -c1 --gres=none"]
    {
        assert!(!Job::on("lab").text(flags).contains("warning"), "{flags}");
    }
}

#[test]
fn a_launch_hears_of_them_only_when_verbose() {
    let site = Site::new().with_gpus(2);
    assert_eq!(site.steprun("--gpu-bind=map_gpu:0 true").run().succeeds().stderr, "");
    site.steprun("-v --gpu-bind=map_gpu:0 true").run().succeeds().says(&["no task has GPU 1"]);
}
