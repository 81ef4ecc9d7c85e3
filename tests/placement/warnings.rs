//! Tests that a placement which is valid but will perform poorly gets a warning that names a better
//! flag.

use support::{Outcome, Run, Site};

use crate::job::Job;

/// Really runs a step with these flags, and asserts that it succeeds.
fn launch(site: &Site, flags: &str) -> Outcome {
    site.steprun(&format!("{flags} true")).run().succeeds()
}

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
fn the_better_flag_is_one_that_helps() {
    for (poor, advice, better) in [
        ("-n5", "-n4 gives", "-n4"),
        ("-n2 --ntasks-per-core=2", "drop --ntasks-per-core", "-n2"),
        ("-n3 --gpu-bind=single:1", "--gpu-bind=closest", "-n3 --gpu-bind=closest"),
        (
            "-n3 --gpus-per-task=1 --gres=gpu:4",
            "--gres=gpu:3",
            "-n3 --gpus-per-task=1 --gres=gpu:3",
        ),
        ("-n2 --gpus-per-task=2 --gpu-bind=single:1", "no --gpu-bind", "-n2 --gpus-per-task=2"),
    ] {
        Job::on("lab").tells(poor, &[advice]);
        assert!(!Job::on("lab").text(better).contains("warning"), "{better}");
    }
}

#[test]
fn enforce_binding_takes_gpus_with_enough_cpus_beside_them() {
    Job::on("lab").tells("-n2 -c4 --gres=gpu:2 --gres-flags=enforce-binding", &["GPUs 0,2"]);
}

#[test]
fn gpu_entries_are_said_not_to_apply_to_a_described_node() {
    let site = Site::new().with_gpus(1);
    site.write("node.json", r#"{"cores": ["0"]}"#);
    site.steprun("--topology node.json").run().succeeds().says(&["[[gpu]] entries do not apply"]);
}

#[test]
fn good_plans_get_none() {
    for flags in ["", "-n4 --gpus-per-task=1", "-n8", "-n2 --cpu-bind=none", "-n3 -c1 --gres=none"]
    {
        assert!(!Job::on("lab").text(flags).contains("warning"), "{flags}");
    }
}

#[test]
fn a_launch_hears_of_them_unless_it_is_quiet() {
    let site = Site::new().with_gpus(2);
    launch(&site, "--gres=gpu:2 --gpu-bind=map_gpu:0").says(&["warning: no task has GPU 1"]);
    assert_eq!(launch(&site, "-Q --gres=gpu:2 --gpu-bind=map_gpu:0").stderr, "");
}

#[test]
fn a_launch_is_not_told_of_gpus_that_it_merely_inherits() {
    let site = Site::new().with_gpus(2);
    site.write("job.json", r#"{"gpus_per_task": 1}"#);
    assert_eq!(launch(&site, "--allocation job.json").stderr, "");
    launch(&site, "--allocation job.json -v").says(&["no task has GPU 1"]);
}

#[test]
fn a_described_node_is_not_said_to_be_unconfined() {
    let job = Job::on("lab").set("confine.cpus", "true").set("confine.memory", "true");
    assert_eq!(job.run("-c2 --gres=gpu:1 --mem=1G --confine-devices=step").succeeds().stderr, "");
}

#[test]
fn the_advice_for_a_far_task_names_its_cause() {
    let job = Job::on("lab");
    job.tells(
        "-n2 --gpu-bind=map:3 -m block:block -c1",
        &["as is one more", "drop --distribution"],
    );
    job.tells("-n4 --gpu-bind=map:0,1", &["task 2", "a smaller -c"]);
    job.tells("--gpu-bind=map:3 --cpu-bind=map_cpu:0", &["drop --cpu-bind"]);
    job.tells("--gpu-bind=map:3 --cpu-bind=map_cpu:0 -m block:block", &["drop --cpu-bind"]);
    job.given(r#"{"cpus": "0-1"}"#)
        .tells("--gpu-bind=map:3", &["the job has no CPU near that GPU"]);
    let beside = "--gpu-bind=map:5 --cpu-bind=map_cpu:0";
    assert!(!Job::on("frontier").text(beside).contains("is far"));
    assert!(!Job::described(r#"{"cores": ["0"], "gpus": [{}]}"#).text("").contains("is far"));
}

#[test]
fn a_holding_step_is_told_of_the_jobs_idle_cores() {
    Job::on("lab").tells("-n2 -c1 --cpu-unit=thread", &["tasks 0 and 1 share a core"]);
    assert!(!Job::on("lab").text("-n2 -c1 --cpu-bind=none").contains("share a core"));
}

#[test]
fn only_what_is_asked_for_is_reported() {
    let text = Job::on("lab").text("-n4 --gpu-bind=single:1 --mem-bind=local");
    assert!(!text.contains("-bind:") && !text.contains("wraps"), "{text}");
}

#[test]
fn what_is_turned_off_or_has_no_effect_is_named() {
    let job = Job::on("lab");
    job.tells("", &["the cpuset is off, by confine.cpus"]);
    Job::on("lab")
        .set("confine.memory", "false")
        .tells("--mem=1G", &["confine.memory turns it off"]);
    Job::described(r#"{"cores": ["0"]}"#).tells("--mem-bind=local", &["in no NUMA node"]);
}

#[test]
fn with_exactly_a_core_for_each_task_the_advice_is_to_bind_and_not_to_run_fewer() {
    Job::on("lab").tells("-n4 -c1 --cpu-unit=thread", &["--cpu-bind=cores gives each its own"]);
}

#[test]
fn cores_that_the_step_cannot_have_are_not_called_idle() {
    let job = Job::on("32-cpus").set("cpu.reserve_per_gpu", "1");
    for flags in ["--gres=none -n24", "--gres=none -n24 -c1"] {
        assert!(!job.text(flags).contains("share a core"), "{flags}");
    }
    job.tells("--gres=none -n14 -c1", &["-n12 gives each its own"]);
}

#[test]
fn a_cpu_in_the_gpus_numa_node_is_near_enough_to_advise_a_smaller_count() {
    let job = Job::on("frontier").given(r#"{"cpus": "8-9,16-17"}"#);
    job.tells("-n2 -c2 --gpu-bind=map:4", &["task 1 on CPUs 16-17 is far", "a smaller -c"]);
    assert!(!job.text("-n2 -c1 --gpu-bind=map:4").contains("is far"));
}

#[test]
fn a_task_that_a_flag_sends_to_another_socket_is_advised_to_drop_it() {
    let job = Job::on("lab").given(r#"{"gpus": [0, 1]}"#);
    let step = "-n2 -c2";
    assert!(!job.text(step).contains("warning"));
    for (flag, value) in [("--ntasks-per-socket", "1"), ("--cpu-bind", "sockets")] {
        let flags = format!("{step} {flag}={value}");
        job.tells(&flags, &[&format!("drop {flag}")]);
    }
}
