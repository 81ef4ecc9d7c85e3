//! Tests of steps that another step's tasks start, and of jobs that tasks submit.

use serde_json::{Value, json};
use support::{Run, Site};

use crate::slurm::{BATCH, TWO_GPUS};
use crate::{WithVariables, four_gpus};

#[test]
fn a_nested_step_has_its_tasks_gpus_and_one_task() {
    let inner = "steprun sh -c 'echo $STEPRUN_JOB_ID $STEPRUN_GPUS $STEPRUN_NTASKS $SLURM_NTASKS'";
    let variables = format!("{BATCH};{TWO_GPUS};SLURM_NTASKS=2");
    for flags in ["-O --gpus-per-task=1", "-O --gpus-per-task=1 --gpu-visible=step"] {
        let outcome = four_gpus().script(flags, inner).with(&variables).run();
        assert!(!outcome.stderr.contains("CUDA_VISIBLE_DEVICES"), "{outcome:?}");
        outcome.prints(&["12 1 1 1", "12 3 1 1"]);
    }
}

#[test]
fn a_nested_step_that_lacks_the_outer_ones_config_is_told_to_pass_it() {
    let site = four_gpus();
    site.write("none.toml", "gpu = []");
    let inner = "steprun --config none.toml echo ran";
    site.script("--gres=gpu:1", inner).run().is_refused(&["STEPRUN_GPUS", "outer one's --config"]);
}

#[test]
fn a_task_with_no_gpu_has_none_to_hand_on() {
    let inner = "unset CUDA_VISIBLE_DEVICES; steprun --gres=gpu:1 echo ran";
    four_gpus().script("--gres=none", inner).run().is_refused(&["has no GPUs"]);
}

/// Runs `stepctl job` in a task, under `env` with the arguments in `changes`. Returns whether it
/// reports a parent step, then the job id and the GPUs that it reports.
fn job_seen_by_a_task(site: &Site, changes: &str) -> (bool, Value, Value) {
    let script = format!("env {changes} stepctl job --json");
    let job =
        site.script("--gres=gpu:1", &script).with(&format!("{BATCH};{TWO_GPUS}")).run().json();
    (job["parent_step"].is_string(), job["job"].clone(), job["gpus"].clone())
}

#[test]
fn a_job_that_a_task_submits_is_not_nested() {
    let site = four_gpus();
    assert_eq!(job_seen_by_a_task(&site, ""), (true, json!("12"), json!([1])));
    assert_eq!(
        job_seen_by_a_task(&site, "-u SLURM_JOB_ID"),
        (true, json!("12"), json!([1])),
        "left out by --export"
    );
    let new_job = "SLURM_JOB_ID=13 SLURM_JOB_GPUS=2 SLURM_STEP_GPUS=2 CUDA_VISIBLE_DEVICES=2";
    assert_eq!(job_seen_by_a_task(&site, new_job), (false, json!("13"), json!([2])));
    assert!(!job_seen_by_a_task(&site, "SLURM_TASK_PID=701").0, "a task of an inner srun");
    assert!(!job_seen_by_a_task(&site, "STEPRUN_CONTEXT=host=elsewhere").0, "on another host");
}

fn nested_step(allocation_file: &str) -> String {
    format!("steprun --allocation {allocation_file} --gres=gpu:1 printenv STEPRUN_GPUS")
}

#[test]
fn a_file_cannot_take_a_step_out_of_its_task() {
    let site = four_gpus();
    site.write("first.json", r#"{"job": "other", "gpus": [0]}"#);
    site.write("last.json", r#"{"gpus": [3]}"#);
    site.script("--gres=gpu:2", &nested_step("first.json")).run().prints(&["0"]);
    let outcome = site.script("--gres=gpu:2", &nested_step("last.json")).run();
    outcome.is_refused(&["gives GPU 3, but the task that started this step has GPUs 0-1"]);
}
