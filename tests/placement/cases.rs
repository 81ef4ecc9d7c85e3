//! Tests of what steprun does about the problems with GPU and CPU binding that Slurm's users have
//! reported.

use support::{Outcome, Run, Site};

use crate::job::Job;

/// Runs a step that prints each task's `CUDA_VISIBLE_DEVICES`, in a job with one GPU and two tasks.
/// `variable` is the value for `STEPRUN_GRES_INHERIT`, if any.
fn print_gpus(site: &Site, flags: &str, variable: Option<&str>) -> Outcome {
    site.write("job.json", r#"{"job": "1", "gpus": [0], "tasks": 2}"#);
    let mut step =
        site.steprun(&format!("--allocation job.json -O {flags} printenv CUDA_VISIBLE_DEVICES"));
    step.envs(variable.map(|mode| ("STEPRUN_GRES_INHERIT", mode))).run()
}

fn site(mode: &str) -> Site {
    Site::new().with_gpus(1).set("gres.inherit", &format!("'{mode}'"))
}

#[test]
fn a_step_sees_its_jobs_gpu_by_default() {
    print_gpus(&Site::new().with_gpus(1), "", None).prints(&["0", "0"]);
    print_gpus(&site("all"), "", None).prints(&["0", "0"]);
}

#[test]
fn a_site_can_make_steps_ask_for_gpus() {
    print_gpus(&site("none"), "", None).prints(&["", ""]).says(&["--gres=gpu:1"]);
    print_gpus(&site("none"), "--gres=gpu:1", None).prints(&["0", "0"]);
    print_gpus(&site("require"), "", None).is_refused(&["--gres=gpu:1", "--gres=none"]);
    print_gpus(&site("require"), "--gres=gpu:1", None).prints(&["0", "0"]);
}

#[test]
fn a_user_who_chose_to_inherit_nothing_is_not_told_so() {
    assert_eq!(print_gpus(&site("all"), "", Some("none")).prints(&["", ""]).stderr, "");
    assert_eq!(print_gpus(&site("all"), "--gres-inherit=none", None).prints(&["", ""]).stderr, "");
}

#[test]
fn a_job_overrides_the_sites_mode_unless_it_is_locked() {
    print_gpus(&site("none"), "", Some("all")).prints(&["0", "0"]);
    let locked = site("none").set("locked", "['gres.inherit']");
    print_gpus(&locked, "", Some("all")).is_refused(&["locks it", "config.toml"]);
}

#[test]
fn a_step_can_decline_gpus_in_every_mode() {
    for mode in ["all", "none", "require"] {
        for flag in ["--gres=gpu:0", "--gres=none", "--gpus=0"] {
            assert_eq!(print_gpus(&site(mode), flag, None).prints(&["", ""]).stderr, "");
        }
    }
}

/// Runs four tasks on four GPUs with this `--gpu-bind`, and with the config key `gres.bad_binding`
/// set to `mode`. Each task prints its GPUs.
fn bind(mode: &str, binding: &str) -> Outcome {
    let site = Site::new().with_gpus(4).set("gres.bad_binding", &format!("'{mode}'"));
    site.steprun(&format!(
        "-O -l -n4 --gres=gpu:4 --gpu-bind={binding} printenv CUDA_VISIBLE_DEVICES"
    ))
    .run()
}

#[test]
fn each_task_runs_on_the_gpu_that_the_map_names() {
    bind("error", "map_gpu:3,2,1,0").prints(&["0: 3", "1: 2", "2: 1", "3: 0"]);
}

#[test]
fn a_wrong_map_starts_nothing() {
    assert_eq!(
        bind("error", "map_gpu:3,2,1,4,3").is_refused(&["does not fit"]).stderr,
        "steprun: error: --gpu-bind=map_gpu:3,2,1,4,3 does not fit this step (4 tasks, GPUs 0-3)
  entry 4 (task 3): GPU 4 is out of range
  entry 5: there is no task for it
  use indices 0-3, one for each task
"
    );
}

const MASK_FAULTS: [&str; 4] = [
    "entry 2 (task 1): GPUs 4-7 are out of range",
    "entry 3 (task 2): GPUs 6-8 are out of range",
    "entry 4 (task 3): GPUs 4-5,7 are out of range",
    "entry 5: there is no task for it",
];

#[test]
fn a_wrong_mask_starts_nothing() {
    let refusal = bind("error", "mask_gpu:2,0xFF,0x1c0,0xB0,3").is_refused(&MASK_FAULTS);
    assert!(!refusal.stderr.contains("entry 1"));
}

#[test]
fn a_migrating_site_gets_slurms_binding_and_a_warning_for_each_entry() {
    let map = bind("warn", "map_gpu:3,2,1,4,3").prints(&["0: 3", "1: 2", "2: 1", "3: 0"]);
    assert_eq!(map.says(&["entry 4", "entry 5"]).stderr.matches("warning").count(), 2);
    let mask = bind("warn", "mask_gpu:2,0xFF,0x1c0,0xB0,3");
    mask.prints(&["0: 1", "1: 0,1,2,3", "2: 0", "3: 0"]).says(&MASK_FAULTS);
}

#[test]
fn one_cpu_is_a_core_or_a_thread_as_the_site_says() {
    let by_core = Job::on("smt");
    assert_eq!(by_core.cpus("-c1"), "0,8");
    assert_eq!(by_core.cpus("-c1 --gres=gpu:v100:1"), "4,12");
    by_core.tells("-c1", &["rounded up"]);
    assert_eq!(by_core.cpus("-c2"), "0,8");
    assert!(!by_core.text("-c2").contains("rounded"));

    let by_thread = Job::on("smt").set("cpu.unit", "'thread'");
    assert_eq!(by_thread.cpus("-c1"), "0");
    assert_eq!(by_thread.cpus("-c2"), "0,8");
}

#[test]
fn a_step_gets_gpus_of_the_type_that_it_names() {
    let job = Job::on("smt");
    assert_eq!(job.gpus("--gres=gpu:titanv:2"), "2,3");
    job.refuses("--gres=gpu:v100:2", &["1 v100", "3 titanv", "2 gp100", "2 gtx1080ti"]);
}

#[test]
fn cpu_work_cannot_take_the_cpus_kept_for_gpus() {
    let job = Job::on("32-cpus").set("cpu.unit", "'thread'").set("cpu.reserve_per_gpu", "1");
    assert_eq!(job.cpus("--gres=none -c28"), "1-7,9-15,17-23,25-31");
    assert_eq!(job.cpus("--gres=none"), "1-7,9-15,17-23,25-31");
    job.refuses("--gres=none -c29", &["29 CPUs", "28", "cpu.reserve_per_gpu"]);
    assert_eq!(job.cpus("-n4 -c1 --gpus-per-task=1"), "0 / 16 / 8 / 24");
}
