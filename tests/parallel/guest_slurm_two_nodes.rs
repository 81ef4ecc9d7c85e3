//! Real batch jobs on the guest's two nodes, `guest` and `second`, of four GPUs each.

use std::process::Command;

use crate::support::{Outcome, Run};

/// Runs `script` as a batch job. `$SHOW` prints a task's rank, node, GPUs and number of CPUs.
fn job(flags: &str, script: &str) -> Outcome {
    let directory = tempfile::tempdir_in("/tmp").unwrap();
    let mut sbatch = Command::new("sbatch");
    sbatch.args(["--wait", "-N2", "-o", "out", "-e", "err"]).args(flags.split_whitespace());
    sbatch.args(["--wrap", script]).current_dir(&directory);
    let show = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $(hostname) gpu=$STEPRUN_GPUS cpus=$(nproc)";
    let submitted = sbatch.env("SHOW", show).run();
    let read =
        |name| std::fs::read_to_string(directory.path().join(name)).expect(&submitted.stderr);
    Outcome { status: submitted.status, stdout: read("out"), stderr: read("err") }
}

#[test]
#[ignore = "needs two Slurm nodes"]
fn a_bare_step_has_the_jobs_shape_on_both_nodes() {
    job("--ntasks-per-node=2 -c4 --gpus-per-task=v100:1", r#"steprun -l sh -c "$SHOW""#).prints(&[
        "0: 0/4 guest gpu=0 cpus=4",
        "1: 1/4 guest gpu=1 cpus=4",
        "2: 2/4 second gpu=0 cpus=4",
        "3: 3/4 second gpu=1 cpus=4",
    ]);
}

#[test]
#[ignore = "needs two Slurm nodes"]
fn a_refusal_on_the_other_node_starts_nothing_on_this_one() {
    let outcome = job("-n3 -c2 --gpus-per-task=v100:1", "steprun -n2 --gres=gpu:2 echo started");
    outcome.is_refused(&["refused on second"]);
}

#[test]
#[ignore = "needs two Slurm nodes"]
fn input_output_and_the_exit_status_span_the_nodes() {
    let script = "echo stale > log; echo hello | steprun -n4 -O -l -o log \
        sh -c 'cat; exit $STEPRUN_RANK'; echo status $?; cat log";
    job("", script).prints(&["status 3", "0: hello", "1: hello", "2: hello", "3: hello"]);
}

#[test]
#[ignore = "needs two Slurm nodes"]
fn ranks_of_srun_are_bound_each_to_its_own_gpu() {
    let script = r#"srun -m cyclic steprun --per-rank --gpu-bind=map_gpu:1,0 sh -c "$SHOW""#;
    job("--ntasks-per-node=2 -c4 --gres=gpu:v100:2", script).prints(&[
        "0/4 guest gpu=1 cpus=4",
        "1/4 second gpu=1 cpus=4",
        "2/4 guest gpu=0 cpus=4",
        "3/4 second gpu=0 cpus=4",
    ]);
}

mod slow {
    use super::job;

    #[test]
    #[ignore = "needs two Slurm nodes"]
    fn a_job_with_more_on_one_node_keeps_its_layout_and_all_its_gpus() {
        job("-n3 -c2 --gpus-per-task=v100:1", r#"steprun sh -c "$SHOW""#).prints(&[
            "0/3 guest gpu=0 cpus=2",
            "1/3 guest gpu=1 cpus=2",
            "2/3 second gpu=0 cpus=2",
        ]);
    }

    #[test]
    #[ignore = "needs two Slurm nodes"]
    fn a_failure_ends_the_other_node_when_asked_to() {
        let script =
            "steprun -K -n2 sh -c '[ $STEPRUN_RANK = 0 ] && exit 3; exec sleep 1000' || echo ended";
        job("", script).prints(&["ended"]);
    }

    #[test]
    #[ignore = "needs two Slurm nodes"]
    fn both_nodes_name_one_master_whoever_calls_srun() {
        for launch in ["steprun -n4", "srun -n2 --whole --cpu-bind=none steprun -n2"] {
            let show = "echo $MASTER_ADDR:$MASTER_PORT $RANK/$WORLD_SIZE $PMI_FD";
            let outcome = job("", &format!("{launch} -O --mpi=torch sh -c '{show}'"));
            let master = outcome.stdout.split(' ').next().unwrap().to_owned();
            assert!(master.starts_with("guest:"), "{outcome:?}");
            let expected = [0, 1, 2, 3].map(|rank| format!("{master} {rank}/4"));
            outcome.prints(&expected.each_ref().map(String::as_str));
        }
    }

    #[test]
    #[ignore = "needs two Slurm nodes"]
    fn gpus_that_srun_split_are_refused_and_the_advice_works() {
        let script = r#"srun steprun --per-rank echo started
        unset SLURM_TRES_PER_TASK SLURM_TRES_BIND
        srun --gpus-per-node=2 steprun --per-rank --gpus-per-task=1 sh -c "$SHOW""#;
        let outcome = job("--ntasks-per-node=2 -c2 --gpus-per-task=v100:1", script);
        outcome.says(&["already split the GPUs", "--gpus-per-node"]).prints(&[
            "0/4 guest gpu=0 cpus=2",
            "1/4 guest gpu=1 cpus=2",
            "2/4 second gpu=0 cpus=2",
            "3/4 second gpu=1 cpus=2",
        ]);
    }
}
