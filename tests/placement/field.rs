//! Tests of command lines that are taken from computing centres' user guides and from public bug
//! reports.

use support::{Run, Site, project};

use crate::job::Job;

/// Returns a job like one on the Frontier supercomputer, which keeps the first core of each L3
/// cache for the system and uses one thread of each core.
fn frontier(node: std::path::PathBuf) -> Job {
    let cpus: Vec<String> =
        (0..16).map(|cache| format!("{}-{}", cache * 8 + 1, cache * 8 + 7)).collect();
    Job::at(node).given(&format!(r#"{{"cpus": "{}", "threads_per_core": 1}}"#, cpus.join(",")))
}

fn frontiers_lines_work(job: &Job) {
    for flags in [
        "-N1 -n8 -c7 --gpus-per-task=1 --gpu-bind=closest",
        "-n8 -c7 --gpu-bind=map:4,5,2,3,6,7,0,1 --gres-flags=allow-task-sharing",
        "-n8 --gpus-per-task=1",
    ] {
        assert_eq!(job.cpus(flags), "1-7 / 9-15 / 17-23 / 25-31 / 33-39 / 41-47 / 49-55 / 57-63");
        assert_eq!(job.gpus(flags), "4 / 5 / 2 / 3 / 6 / 7 / 0 / 1");
    }
    assert_eq!(
        job.cpus("-n2 --cpu-bind=mask_cpu:fe000000000000,fe00000000000000"),
        "49-55 / 57-63"
    );
    job.refuses("-n1 --cpu-bind=mask_cpu:ff", &["CPU 0 is not", "mask_cpu:fe would do"]);
}

#[test]
fn frontiers_lines_work_on_its_layout() {
    frontiers_lines_work(&frontier(project("examples/frontier.json")));
}

#[test]
#[ignore = "needs ../shared"]
fn frontiers_lines_work_on_the_recorded_node() {
    let node = support::shared("topologies/hwloc-xml/eas-tioga.xml");
    frontiers_lines_work(&frontier(node));
}

#[test]
fn a_map_meant_as_all_four_says_how_to_get_them() {
    let job = Job::on("lab");
    job.refuses("-n1 --gres=gpu:4 --gpu-bind=map_gpu:0,1,2,3", &["one task all 4", "mask_gpu:0xf"]);
    assert_eq!(job.gpus("-n1 --gres=gpu:4 --gpu-bind=mask_gpu:0xf"), "0,1,2,3");
}

#[test]
fn tasks_that_see_the_whole_step_see_it_in_rank_order() {
    let flags = "-n4 --gpu-bind=map_gpu:3,2,1,0 --gpu-visible=step";
    assert_eq!(Job::on("lab").variable(flags, "CUDA_VISIBLE_DEVICES"), ["3,2,1,0"; 4].join(" / "));
    assert_eq!(Job::on("lab").gpus(flags), "3 / 2 / 1 / 0");
}

#[test]
fn a_slurm_job_with_no_gpus_has_none_on_a_gpu_node() {
    let job = [("SLURM_JOB_ID", "7"), ("SLURM_CPUS_ON_NODE", "1"), ("SLURM_JOB_NUM_NODES", "1")];
    Site::new().with_gpus(2).steprun("printenv CUDA_VISIBLE_DEVICES").envs(job).run().prints(&[""]);
}

#[test]
fn an_amd_gpu_is_named_once_and_counted_from_zero_within() {
    let job = Job::on("frontier");
    let flags = "--gpu-bind=map_gpu:5";
    assert_eq!(job.variable(flags, "ROCR_VISIBLE_DEVICES"), "5");
    assert_eq!(job.variable(flags, "HIP_VISIBLE_DEVICES"), "0");
    assert_eq!(job.variable(flags, "CUDA_VISIBLE_DEVICES"), "unset");
}

#[test]
fn another_vendors_variable_does_not_reach_the_task() {
    let site = Site::new().with_gpus(2);
    let mut step = site.script("", "echo ${ROCR_VISIBLE_DEVICES-unset} $CUDA_VISIBLE_DEVICES");
    step.env("ROCR_VISIBLE_DEVICES", "0").run().prints(&["unset 0,1"]);
}
