//! Tests of how steprun reads a Slurm job from its variables, which are written here as Slurm 24.11
//! sets them.

use serde_json::{Value, json};
use support::slurm::{BATCH, TWO_GPUS};
use support::variables::{WithVariables, four_gpus, job, visible};
use support::{Outcome, Run, Site};

/// Returns what `stepctl job --json` finds in a batch script with these further variables.
fn batch(variables: &str) -> Value {
    job(&four_gpus(), &format!("{BATCH};{variables}"))
}

/// Returns the default flags that a step takes from these variables, as a user would type them.
fn defaults(variables: &str) -> String {
    let job = batch(variables);
    let flags = job["defaults"].as_object().unwrap().iter();
    let flags =
        flags.map(|(flag, default)| format!("--{flag}={}", default["value"].as_str().unwrap()));
    flags.collect::<Vec<_>>().join(" ")
}

#[test]
fn stepctl_job_says_where_each_fact_came_from() {
    let variables = format!("{BATCH};{TWO_GPUS};SLURM_MEM_PER_NODE=64;SLURM_NTASKS=2");
    let table = four_gpus().stepctl("job").with(&variables).run().succeeds().stdout;
    let rows: Vec<_> =
        table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for row in [
        "manager slurm",
        "job 12 SLURM_JOB_ID",
        "GPUs 1,3 SLURM_JOB_GPUS",
        "memory 64M SLURM_MEM_PER_NODE",
        "default --ntasks=2 SLURM_NTASKS",
    ] {
        assert!(rows.contains(&row.to_owned()), "no {row:?} in\n{table}");
    }
}

#[test]
fn a_step_sees_its_jobs_gpus_and_a_job_with_none_has_none() {
    let site = four_gpus();
    assert_eq!(visible(&site, "", &format!("{BATCH};{TWO_GPUS};SLURM_NTASKS=2")), ["[1,3]"; 2]);
    assert_eq!(visible(&site, "", BATCH), ["[]"]);
    assert_eq!(visible(&site, "", &format!("{BATCH};CUDA_VISIBLE_DEVICES=0")), ["[]"]);
    site.steprun("--gres=gpu:1 echo ran").with(BATCH).run().is_refused(&["the job has no GPUs"]);
}

#[test]
fn sbatch_lines_reach_a_bare_step_and_flags_override_them() {
    let site = four_gpus();
    let per_task =
        "SLURM_NTASKS=2;SLURM_TRES_PER_TASK=gres/gpu=1;SLURM_TRES_BIND=gres/gpu:per_task:1";
    let variables = format!("{BATCH};{TWO_GPUS};{per_task}");
    assert_eq!(visible(&site, "", &variables), ["[1]", "[3]"]);
    assert_eq!(visible(&site, "-n1 --gpus-per-task=2", &variables), ["[1,3]"]);
    assert_eq!(visible(&site, "--gres=none", &variables), ["[]"; 2]);
    assert_eq!(visible(&site, "--gres-inherit=none", &variables), ["[]"; 2]);
    let mapped = format!("{BATCH};{TWO_GPUS};SLURM_NTASKS=2;SLURM_TRES_BIND=gres/gpu:map_gpu:1,0");
    assert_eq!(visible(&site, "-l", &mapped), ["0: [3]", "1: [1]"]);
}

/// Runs a step with `CUDA_VISIBLE_DEVICES` set to `list`, in a job that has GPUs 1 and 3.
fn with_visible(site: &Site, list: &str) -> Outcome {
    let variables = format!("{BATCH};{TWO_GPUS};CUDA_VISIBLE_DEVICES={list}");
    site.steprun("printenv STEPRUN_GPUS").with(&variables).run()
}

#[test]
fn the_users_own_visibility_variable_cannot_reach_another_jobs_gpu() {
    let site = four_gpus();
    with_visible(&site, "3").prints(&["3"]);
    with_visible(&site, "0,1")
        .prints(&["1,3"])
        .says(&["CUDA_VISIBLE_DEVICES counts from 0", "GPUs 1,3"]);
    with_visible(&site, "0")
        .is_refused(&["CUDA_VISIBLE_DEVICES names GPU 0", "SLURM_JOB_GPUS gives GPUs 1,3"]);
}

#[test]
fn in_a_task_of_srun_the_steps_gpus_are_the_job_and_its_shape_is_no_request() {
    let step = "SLURM_STEP_ID=0;SLURM_STEP_NUM_NODES=1;SLURM_JOB_NUM_NODES=2;SLURM_JOB_GPUS=1,3;\
        SLURM_NTASKS=8;SLURM_CPUS_PER_TASK=16;SLURM_DISTRIBUTION=cyclic";
    let task = batch(&format!("{step};SLURM_STEP_GPUS=3;CUDA_VISIBLE_DEVICES=3"));
    assert_eq!(
        [&task["gpus"], &task["nodes"], &task["defaults"]],
        [&json!([3]), &json!(1), &json!({})]
    );
    assert_eq!(batch(step)["gpus"], json!([]), "the step said --gres=none");
    let interactive = batch("SLURM_STEP_ID=4294967290;SLURM_JOB_GPUS=1,3");
    assert_eq!(interactive["gpus"], json!([1, 3]));
}

/// Runs `stepctl job` beneath a shell that stands in for `slurmstepd`. The shell is named
/// `slurmstepd`, and has `title` in its process title.
fn job_under_stepd(site: &Site, leaked: &str, title: &str) -> Value {
    let script = format!(
        "ln -sf /bin/bash slurmstepd; exec -a 'slurmstepd: [{title}]' ./slurmstepd -c 'stepctl job --json; exit'"
    );
    site.command("bash")
        .args(["-c", &script])
        .with(&format!("{BATCH};SLURM_JOB_GPUS=1,3;{leaked}"))
        .run()
        .json()
}

#[test]
fn a_batch_job_ignores_the_step_that_submitted_it() {
    let site = four_gpus();
    let leaked = "SLURM_STEP_ID=0;SLURM_STEP_GPUS=0;SLURM_STEP_NUM_TASKS=8;SLURM_NTASKS=8;SLURM_TASKS_PER_NODE=1";

    let job = job_under_stepd(&site, leaked, "12.batch");
    assert_eq!([&job["gpus"], &job["defaults"]], [&json!([1, 3]), &json!({})]);
    assert_eq!(job_under_stepd(&site, leaked, "12.0")["gpus"], json!([0]));
}

#[test]
fn only_a_stated_task_count_is_a_default_and_only_this_nodes_part() {
    assert_eq!(defaults("SLURM_TASKS_PER_NODE=16"), "");
    assert_eq!(defaults("SLURM_NTASKS_PER_NODE=4"), "--ntasks=4");
    let spread = "SLURM_JOB_NUM_NODES=4;SLURM_NTASKS=7;SLURM_TASKS_PER_NODE=2(x3),1";
    assert_eq!(defaults(spread), "--ntasks=2");
    assert_eq!(defaults(&format!("{spread};SLURM_NODEID=3")), "--ntasks=1");
    assert_eq!(batch(spread)["nodes"], 4);
}

#[test]
fn input_variables_become_defaults() {
    for (variables, flags) in [
        ("SLURM_TRES_PER_TASK=cpu=2,gres/gpu:a100=1", "--cpus-per-task=2 --gpus-per-task=a100:1"),
        ("SLURM_CPUS_PER_TASK=2;SLURM_GPUS_PER_TASK=1", "--cpus-per-task=2 --gpus-per-task=1"),
        ("SLURM_GPU_BIND=closest", "--gpu-bind=closest"),
        ("SLURM_TRES_BIND=gres/nic:none+gres/gpu:verbose,single:1", "--gpu-bind=verbose,single:1"),
        ("SLURM_HINT=nomultithread", "--hint=nomultithread"),
        ("SLURM_HINT=nomultithread;SLURM_THREADS_PER_CORE=1", "--threads-per-core=1"),
        ("SLURM_DISTRIBUTION=plane;SLURM_DIST_PLANESIZE=2", "--distribution=plane=2"),
        ("SLURM_CPUS_PER_GPU=4;SLURM_NTASKS_PER_GPU=2", "--cpus-per-gpu=4 --ntasks-per-gpu=2"),
        ("SLURM_MEM_BIND=local;SLURM_CPU_BIND=cores", "--cpu-bind=cores --mem-bind=local"),
    ] {
        assert_eq!(defaults(variables), flags);
    }
}

#[test]
fn a_leaked_cpu_binding_is_ignored_and_the_users_export_is_not() {
    let parts = "SLURM_CPU_BIND_VERBOSE=quiet;SLURM_CPU_BIND_TYPE=mask_cpu:;SLURM_CPU_BIND_LIST=0x50,0x1400";
    assert_eq!(defaults(&format!("{parts};SLURM_CPU_BIND=quiet,mask_cpu:0x50,0x1400")), "");
    assert_eq!(defaults(&format!("{parts};SLURM_CPU_BIND=threads")), "--cpu-bind=threads");
}

#[test]
fn counts_of_cpus_that_disagree_are_both_named() {
    let variables = format!("{BATCH};SRUN_CPUS_PER_TASK=4;SLURM_CPUS_PER_TASK=2");
    let outcome = Site::new().stepctl("job --json").with(&variables).run();
    let job = outcome.says(&["SRUN_CPUS_PER_TASK gives 4", "SLURM_CPUS_PER_TASK gives 2"]).json();
    assert_eq!(job["defaults"]["cpus-per-task"]["value"], "4");
}

#[test]
fn memory_is_by_the_node_the_cpu_or_the_gpu() {
    assert_eq!(batch("SLURM_CPUS_ON_NODE=4;SLURM_MEM_PER_CPU=32")["memory"], "128M");
    assert_eq!(batch(&format!("{TWO_GPUS};SLURM_MEM_PER_GPU=50"))["memory"], "100M");
    assert_eq!(batch("SLURM_MEM_PER_NODE=0")["memory"], json!(null));
}

/// Runs a step with the variables that `salloc` gives its shell for a job on these nodes.
fn step_in_salloc_shell(nodes: &str) -> Outcome {
    let variables = format!("SLURM_JOB_ID=6;SLURM_JOB_NODELIST={nodes};SLURM_JOB_CPUS_PER_NODE=2");
    four_gpus().steprun("echo ran").with(&variables).run()
}

#[test]
fn a_shell_of_salloc_is_refused_on_a_login_node_and_beside_its_job() {
    step_in_salloc_shell("far[1-4]").is_refused(&[
        "is not one of the job's nodes",
        "far[1-4]",
        "srun",
    ]);
    step_in_salloc_shell("HOST").is_refused(&["outside its Slurm job", "srun"]);
}

#[test]
fn a_garbled_variable_is_refused_by_name() {
    for (variable, cause) in [
        ("SLURM_JOB_GPUS=0,x", "\"x\" is not a whole number"),
        ("SLURM_JOB_GPUS=7", "there is no GPU 7"),
        ("SLURM_CPUS_ON_NODE=0", "at least 1"),
        ("SLURM_TASKS_PER_NODE=2(x", "not a whole number"),
        ("SLURM_NTASKS=4000000000", "65536"),
        ("SLURM_MEM_PER_NODE=lots", "not an amount of memory"),
        ("SLURM_GPUS_ON_NODE=2", "nothing says which"),
        ("SLURM_GPU_BIND=nearest", "nearest"),
    ] {
        let name = variable.split_once('=').unwrap().0;
        let outcome = four_gpus().steprun("echo ran").with(&format!("{BATCH};{variable}")).run();
        outcome.is_refused(&[name, cause]);
    }
}
