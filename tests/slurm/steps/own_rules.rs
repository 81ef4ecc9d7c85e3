//! Tests that steprun's own rules, which `srun` lacks, still apply when steprun has `srun` start
//! the step.

use support::Site;

use super::cluster::{Job, Launcher, STEPRUNS, as_alice};

const TWO_GPUS: &str = "-N1 -n1 -c4 --gres=gpu:v100:2 --mem=380M";

/// For the job scripts: `$stay` is a task that prints its GPUs and stays until the file `leave`
/// exists, and `await WORD FILE` waits until the file has the word.
const FUNCTIONS: &str = r#"
    stay='echo $0 has $STEPRUN_GPUS, sees $CUDA_VISIBLE_DEVICES, opens $(probe devices) | tee $0.has
        until [ -e leave ]; do sleep 0.3; done'
    await() { until grep -qs "$1" "$2"; do sleep 0.3; done; }
"#;

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn steps_that_hold_a_gpu_run_side_by_side_and_a_bare_step_never_waits() {
    let script = format!(
        r#"{FUNCTIONS}
        flags="-n1 --gres=gpu:1"
        steprun $flags sh -c "$stay" a & await has a.has
        steprun $flags sh -c "$stay" b & await has b.has
        steprun --gres=gpu:2 sh -c "$stay" c 2>c.err & await 'waiting for' c.err
        steprun -Q echo bare
        stepctl steps --json | jq -r '.steps[] | "\(.id) \(.state)"'
        touch leave; wait"#
    );
    for launcher in STEPRUNS {
        let job = Job::submit(launcher, TWO_GPUS, &script);
        job.outcome().prints(&[
            "a has 0, sees 0, opens 0",
            "b has 1, sees 0, opens 1",
            "bare",
            "0 running",
            "1 running",
            "2 waiting",
            "c has 0,1, sees 0,1, opens 0,1",
        ]);
        assert_eq!(job.accounted_steps("jobname"), ["sh", "sh", "echo", "sh"]);
    }
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_bare_step_of_two_nodes_does_not_wait_for_another() {
    let script = format!(
        r#"{FUNCTIONS}
        steprun -Q sh -c "$stay" a >/dev/null & await has a.has
        steprun -Q probe devices
        touch leave; wait"#
    );
    for (options, open) in [
        ("-N2 --ntasks-per-node=1 --gres=gpu:v100:2", &["0,1", "0,1"][..]),
        ("-N2 --ntasks-per-node=1 --gpus=v100:4", &["0,1", "0,1"]),
        ("-N2 --ntasks-per-node=1 --gpus=v100:3", &["0,1", "0"]),
        ("-N2 -n3 -c2 --gpus-per-task=v100:1", &["0,1", "0,1", "0"]),
    ] {
        Job::run(Launcher::Steprun, options, &script).prints(open);
    }
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn steps_of_other_nodes_have_the_gpus_that_the_job_and_its_variable_leave_there() {
    let show = "sh -c 'echo $0 $SLURMD_NODENAME $STEPRUN_GPUS'";
    let narrowed = format!("CUDA_VISIBLE_DEVICES=1 steprun {show} narrowed");
    Job::run(Launcher::Steprun, "-N2 --gres=gpu:v100:2", &narrowed)
        .prints(&["narrowed guest 1", "narrowed second 1"]);
    let elsewhere = format!("steprun -N1 -w second {show} uneven");
    Job::run(Launcher::Steprun, "-N2 --gpus=v100:3", &elsewhere).prints(&["uneven second 0"]);
    Job::run(Launcher::Steprun, "-N2 --exclusive --gres=gpu:1", &format!("steprun {show} whole"))
        .prints(&["whole guest 0,1,2,3", "whole second 0,1,2,3"]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn srun_changes_neither_a_colon_nor_the_jobs_name_nor_its_memory_for_each_gpu() {
    let script = "steprun -N1 -- echo a : echo b
        steprun -N1 --gres=none -o %x.out sh -c 'echo $SLURM_JOB_NAME opens $(probe devices)'
        cat named.out";
    Job::run(Launcher::Steprun, "-N2 -J named --gres=gpu:v100:2 --mem-per-gpu=100M", script)
        .prints(&["a : echo b", "named opens"]);
}

/// When an overlapping step asks for GPUs by count, Slurm 24.11 picks those near idle cores, and
/// may pick one twice. steprun must still get the step the GPUs that it planned.
#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_step_gets_the_gpus_that_are_far_from_the_jobs_idle_cores() {
    let steps = "steprun -Q probe devices; steprun -Q --gpu-list=3 probe devices";
    Job::run(Launcher::Steprun, "-N1 -n1 -c2 --gres=gpu:4 --mem-per-gpu=64M", steps)
        .prints(&["0,1,2,3", "3"]);

    let beside_srun = format!(
        r#"{FUNCTIONS}
        srun --exact -c8 --gres=gpu:a100:1 --mem=64M sh -c "$stay" a >/dev/null & await has a.has
        {steps}
        touch leave; wait"#
    );
    Job::run(Launcher::Steprun, "-N1 -n1 -c16 --gres=gpu:4", &beside_srun)
        .says(&["in another way"])
        .prints(&["0,1,2,3", "3"]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn parts_share_a_gpu_and_a_listed_gpu_is_the_only_one_that_opens() {
    let script = format!(
        r#"{FUNCTIONS}
        sed 's/^type.*/&\nmemory = "16G"/' /etc/steprun/config.toml | cat $STEPRUN_CONFIG - >sized.toml
        export STEPRUN_CONFIG=$PWD/sized.toml
        steprun --gpu-list=1 --gpu-memory=8G sh -c "$stay" a & await has a.has
        steprun --gres=gpu:0.5 sh -c "$stay" b & await has b.has
        touch leave; wait"#
    );
    Job::run(Launcher::Steprun, TWO_GPUS, &script)
        .prints(&["a has 1, sees 0, opens 1", "b has 1, sees 0, opens 1"]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn the_helper_confines_each_task_and_each_inner_step_beneath_slurms_filter() {
    let script = "steprun -n2 -c2 --gpus-per-task=1 --confine-devices=task -l probe devices
        steprun steprun -Q --gpu-list=1 probe devices
        srun --mem=200M steprun --mem=50M --gres=gpu:1 sh -c '
            probe devices; dd if=/dev/zero of=/dev/null bs=100M count=1 status=none; echo status $?'
        true";
    Job::run(Launcher::SteprunWithHelper, TWO_GPUS, script).prints(&[
        "0: 0",
        "1: 1",
        "1",
        "0",
        "status 137",
    ]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn without_the_helper_tasks_share_just_the_steps_gpus_and_are_told_so() {
    let script = "steprun -n2 -c2 --gpu-list=1,2 --gpus-per-task=1 --confine-devices=task sh -c '
        echo $(probe | cut -d\" \" -f3) opens $(probe devices)'";
    Job::run(Launcher::Steprun, "-N1 -n1 -c16 --gres=gpu:4", script)
        .says(&["between tasks is not enforced"])
        .prints(&["gpus=1 opens 1,2", "gpus=2 opens 1,2"]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn tasks_have_the_scripts_descriptors_variables_and_unread_input() {
    let script = r#"
        seq 2 | while read item; do steprun true; echo did $item; done
        steprun sh -c 'echo extra >&7; cat $0' <(echo substituted) 7>&1
        steprun --status-fd=5 sh -c 'exit 3' 5>events; echo status $?
        jq -r .event events | paste -s
        steprun --gres=gpu:1 sh -c 'echo $SLURM_GPUS_PER_NODE ${SLURM_TRES_BIND-no} ${STEPRUN_SPREAD-no}'
    "#;
    Job::run(Launcher::Steprun, "-N1 -n1 --gpus-per-node=v100:2", script).prints(&[
        "did 1",
        "did 2",
        "extra",
        "substituted",
        "status 3",
        "plan\ttask\tend",
        "v100:2 no no",
    ]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_terminal_a_detached_step_and_signals_to_steprun_work() {
    let script = format!(
        r#"{FUNCTIONS}
        echo typed | script -qec "steprun --pty sh -c 'read line; [ -t 0 ] && echo \$line >pty'" /dev/null >/dev/null
        echo typed | script -qec "steprun sh -c 'read line; echo \$line too >fed'" /dev/null >/dev/null
        cat pty fed
        id=$(steprun -Q --async --gres=gpu:1 sh -c "$stay" a); await has a.has
        stepctl cancel $id; stepctl wait $id; echo cancelled $?
        steprun sh -c "trap 'exit 7' TERM; $stay" b >/dev/null & await has b.has
        kill $!; wait $!; echo terminated $?
        steprun --gres=gpu:2 sh -c "$stay" c >/dev/null & await has c.has
        kill -9 $!; steprun -Q --gres=gpu:2 echo freed"#
    );
    let job = Job::submit(Launcher::Steprun, TWO_GPUS, &script);
    job.outcome().prints(&["typed", "typed too", "cancelled 143", "terminated 7", "freed"]);
    assert_eq!(job.accounted_steps("jobname").len(), 6);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn a_step_is_local_when_asked_inside_a_task_and_where_srun_fails() {
    let script = r#"
        steprun --local -J by-flag true
        STEPRUN_SLURM_STEPS=false steprun -J by-variable true
        steprun -J outer steprun -J inner true
        SLURM_CONF=/dev/null steprun -J unaided --gres=gpu:1 sh -c 'echo $STEPRUN_STEP_ID $(probe)'
    "#;
    let job = Job::submit(Launcher::Steprun, TWO_GPUS, script);
    job.outcome()
        .says(&["srun did not start the step", "sacct"])
        .prints(&["3 0@guest cpus=0-3 gpus=0"]);
    assert_eq!(job.accounted_steps("jobname"), ["outer"]);
}

#[test]
#[ignore = "needs a guest for Slurm's steps"]
fn srun_runs_the_steps_that_only_it_can_lay_out() {
    let show = "sh -c 'echo $0 $SLURM_PROCID $SLURMD_NODENAME'";
    let script = format!(
        "steprun -m cyclic {show} cyclic
         steprun -N1 -n1 {show} first : -N1 -n1 {show} other"
    );
    Job::run(Launcher::Steprun, "-N2 --ntasks-per-node=2", &script)
        .says(&["by its own rules"])
        .prints(&[
            "cyclic 0 guest",
            "cyclic 1 second",
            "cyclic 2 guest",
            "cyclic 3 second",
            "first 0 guest",
            "other 1 second",
        ]);
    let in_shell = format!("salloc -Q -N1 -n1 -w second steprun {show} salloc");
    as_alice(&Site::new(), Launcher::Steprun, &in_shell).prints(&["salloc 0 second"]);
}
