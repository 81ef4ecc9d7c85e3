//! Tests of steprun's SPANK plugin under plain `srun` and under MPI's launchers, on the nodes
//! `guest` and `second`.

use support::Outcome;
use support::managers::Job;
use support::slurm::SLURM;

use super::{assert_no_step_is_left, places, task, with_plugin, with_plugin_line};

#[test]
#[ignore = "needs a guest with the plugin on two nodes"]
fn a_binding_that_is_wrong_on_one_node_ends_the_step_on_both() {
    with_plugin("");
    let job = SLURM.job("alice", "-N2 --ntasks-per-node=2 -c2 --gpus=3");
    let step = job.run("srun --gpu-bind=map_gpu:0,1 sh -c 'hostname; exec sleep 1000'");
    assert_ne!(step.status, Some(0));
    let step = step.says(&["GPU 1 is out of range"]);
    let wrong = if step.stderr.contains("on second, ") { "second" } else { "guest" };
    assert!(step.stderr.contains(&format!("on {wrong}, ")) && !step.stdout.contains(wrong));
    assert_no_step_is_left(&job);
    assert_eq!(super::shell("pgrep -f '^sleep 1000' || :").stdout, "");
}

#[test]
#[ignore = "needs a guest with the plugin on two nodes"]
fn a_list_need_only_fit_the_node_with_the_most_tasks() {
    with_plugin("");
    let job = SLURM.job("alice", "-N2 --ntasks-per-node=2 -c2 --gres=gpu:v100:2");
    let step = job.run(&format!("srun -n3 --gpu-bind=map_gpu:1,0 {}", task()));
    assert_eq!(places(step, false), "1 / 0 / 1");
    job.run("srun -n4 --gpu-bind=map_gpu:0,1,0,1 true").says(&["entry 3: there is no task"]);
    assert_no_step_is_left(&job);
}

/// Runs a heterogeneous step of two parts, each on one node and with its own flags.
fn run_two_parts(job: &Job, first: &str, second: &str) -> Outcome {
    job.run(&format!("srun -N1 -n2 {first} {0} : -N1 -n2 {second} {0}", task()))
}

#[test]
#[ignore = "needs a guest with the plugin on two nodes"]
fn each_part_of_a_heterogeneous_step_has_its_own_rules() {
    with_plugin("gres.inherit = 'none'");
    let job = SLURM.job("alice", "-N2 --ntasks-per-node=2 -c2 --gres=gpu:v100:2");
    let backwards = "--gres=gpu:2 --gpu-bind=map_gpu:1,0";
    let forwards = "--gpus-per-task=1";
    assert_eq!(places(run_two_parts(&job, "", backwards), false), " /  / 1 / 0");
    assert_eq!(places(run_two_parts(&job, backwards, forwards), false), "1 / 0 / 0 / 1");
    assert_eq!(places(run_two_parts(&job, backwards, "--gres=gpu:1"), false), "1 / 0 / 0 / 0");
    run_two_parts(&job, backwards, "--gres=gpu:1 --gpu-bind=map_gpu:0,1")
        .is_refused(&["GPU 1 is out of range"]);
    assert_no_step_is_left(&job);
}

#[test]
#[ignore = "needs a guest with the plugin on two nodes"]
fn launchers_keep_their_gpus_under_every_mode() {
    with_plugin("");
    let job = SLURM.job("alice", "-N2 --ntasks-per-node=1 -c2 --gres=gpu:v100:1");
    let launchers = [
        "mpiexec.mpich -n 2",
        // Slurm puts extra flags in `HYDRA_LAUNCHER_EXTRA_ARGS`, for the `srun` that MPICH's
        // `mpiexec` runs. This case runs `mpiexec` without those flags.
        "HYDRA_LAUNCHER_EXTRA_ARGS= mpiexec.mpich -n 2",
        "mpirun.openmpi -n 2",
        "steprun -N2 -n2 --gres=gpu:1",
    ];
    for mode in ["all", "none", "require"] {
        with_plugin(&format!("gres.inherit = '{mode}'\nlocked = ['gres.inherit']"));
        for launcher in launchers {
            let ranks = job.run(&format!("{launcher} sh -c 'echo $(hostname) $(probe devices)'"));
            assert_eq!(ranks.succeeds().sorted_lines(), ["guest 0", "second 0"], "{launcher}");
        }
    }
}

#[test]
#[ignore = "needs a guest with the plugin on two nodes"]
fn a_fault_on_one_node_is_named_and_under_refuse_ends_the_step_on_both() {
    let script = "#!/bin/sh\n[ $(hostname) != second ] || exit 1\nexec /usr/bin/stepctl \"$@\"\n";
    std::fs::write("/usr/local/bin/flaky", script).unwrap();
    super::shell("chmod 755 /usr/local/bin/flaky");
    let line = "required steprun.so stepctl=/usr/local/bin/flaky";
    with_plugin_line(line, "");
    let job = SLURM.job("alice", "-N2 --ntasks-per-node=2 -c2 --gres=gpu:v100:2");
    let srun = "srun --gpu-bind=map_gpu:0,1";
    let step = job.run(&format!("{srun} hostname")).prints(&["guest", "guest", "second", "second"]);
    assert_eq!(step.stderr.matches("steprun: warning: ").count(), 1, "{step:#?}");
    step.says(&["on second, /usr/local/bin/flaky ended without an answer"]);

    with_plugin_line(&format!("{line} on_error=refuse"), "");
    let step = job.run(&format!("{srun} sh -c 'hostname; exec sleep 1000'"));
    let step = step.says(&["steprun: error: on second, /usr/local/bin/flaky ended"]);
    assert!(step.status != Some(0) && !step.stdout.contains("second"), "{step:#?}");
    assert_no_step_is_left(&job);
}
