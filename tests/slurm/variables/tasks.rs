//! Tests of the `SLURM_*` variables that steprun gives to tasks.

use support::slurm::{BATCH, TWO_GPUS};
use support::variables::{WithVariables, four_gpus};
use support::{Outcome, Run};

/// Runs a step whose tasks print the variables `SLURM_<name>` for each of `names`, or `-` for one
/// that is not set.
fn tasks(flags: &str, variables: &str, names: &str) -> Outcome {
    let values: Vec<_> = names.split(' ').map(|name| format!("${{SLURM_{name}--}}")).collect();
    let script = format!("echo {}", values.join(" "));
    four_gpus().script(&format!("-O {flags}"), &script).with(&format!("{BATCH};{variables}")).run()
}

#[test]
fn tasks_have_their_ranks_and_the_steps_size_not_the_jobs() {
    let job = "SLURM_NTASKS=8;SLURM_NPROCS=8;SLURM_NTASKS_PER_NODE=8;SLURM_TASKS_PER_NODE=8";
    let names = "PROCID LOCALID NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE STEP_NUM_TASKS GTIDS";
    tasks("-n2", job, names).prints(&["0 0 2 2 2 2 2 0,1", "1 1 2 2 2 2 2 0,1"]);
    tasks("", "", "JOB_ID STEP_ID STEP_NODELIST NNODES NODEID NTASKS_PER_NODE")
        .prints(&["12 0 n02 1 0 -"]);
}

#[test]
fn a_task_of_srun_keeps_its_slurm_step_id() {
    tasks("", "SLURM_STEP_ID=5", "STEP_ID").prints(&["5"]);
}

#[test]
fn tasks_have_their_gpus_in_slurms_numbers() {
    let names = "STEP_GPUS GPUS_ON_NODE JOB_GPUS";
    tasks("-n2 --gpus-per-task=1", TWO_GPUS, names).prints(&["1 2 1,3", "3 2 1,3"]);
    tasks("--gres=none", TWO_GPUS, names).prints(&["- - 1,3"]);
}

#[test]
fn the_counts_of_cpus_agree_and_are_what_was_asked_before_rounding() {
    let job = "SLURM_CPUS_PER_TASK=8;SRUN_CPUS_PER_TASK=8;SLURM_TRES_PER_TASK=cpu=8";
    let script = "echo $SLURM_CPUS_PER_TASK $SRUN_CPUS_PER_TASK $SLURM_TRES_PER_TASK";
    four_gpus().script("-c1", script).with(&format!("{BATCH};{job}")).run().prints(&["1 1 cpu=1"]);
    four_gpus().script("-c1", script).with(BATCH).run().prints(&["1 cpu=1"]);
    tasks("", "", "CPUS_PER_TASK TRES_PER_TASK").prints(&["- -"]);
}

#[test]
fn an_outer_steps_binding_does_not_reach_the_tasks() {
    let outer = "SLURM_CPU_BIND=quiet,mask_cpu:0xf0;SLURM_CPU_BIND_VERBOSE=quiet;\
        SLURM_CPU_BIND_TYPE=mask_cpu:;SLURM_CPU_BIND_LIST=0xf0";
    tasks("", outer, "CPU_BIND CPU_BIND_LIST CPU_BIND_TYPE").prints(&["- - -"]);
}
