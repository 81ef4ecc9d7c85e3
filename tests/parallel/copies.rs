//! Tests of steprun when a launcher such as `mpirun` starts it once on each node. The launchers'
//! variables are set by hand.

use support::{Outcome, Run, Site, eventually, isolated};

use crate::{RANKS, SLURM_JOB, open_mpi, srun, under};

#[test]
fn the_second_of_two_copies_numbers_its_tasks_after_the_firsts() {
    for launcher in [
        &open_mpi(1, 2, 0, 1),
        &srun(1, 0, [1, 1]),
        "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
        "PALS_RANKID=1 PMI_SIZE=2 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1",
        "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID=0",
        "PBS_TASKNUM=3 PBS_NODENUM=1 PBS_NUM_NODES=2",
        // In a Slurm job, mpirun's daemon is itself a task of srun. So a steprun that mpirun starts
        // has srun's variables as well as mpirun's, and the two sets give different ranks.
        &format!("{} {}", srun(2, 1, [1, 2]), open_mpi(1, 2, 0, 1)),
    ] {
        under(launcher, Site::new().script("-n2 -O", RANKS)).run().prints(&["2/4 0", "3/4 1"]);
    }
}

/// Runs steprun as the copy that Open MPI's `mpirun` starts on the second of two nodes.
fn on_the_second_of_two_nodes(site: &Site, flags: &str) -> Outcome {
    under(&open_mpi(1, 2, 0, 1), site.script(flags, RANKS)).run()
}

#[test]
fn with_a_node_count_the_flags_describe_the_whole_step() {
    on_the_second_of_two_nodes(&Site::new(), "-O -N2 -n5").prints(&["3/5 0", "4/5 1"]);
    on_the_second_of_two_nodes(&Site::new(), "-O -N2 --ntasks-per-node=2")
        .prints(&["2/4 0", "3/4 1"]);
    on_the_second_of_two_nodes(&Site::new(), "-O -N1 -n2").prints(&["0/2 0", "1/2 1"]);
    on_the_second_of_two_nodes(&Site::new(), "-N3")
        .is_refused(&["--nodes=3", "Open MPI started steprun on 2 nodes"]);
}

#[test]
fn a_launcher_that_keeps_its_size_to_itself_needs_a_node_count() {
    let pals = "PALS_RANKID=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1";
    under(pals, Site::new().script("-n1", RANKS)).run().is_refused(&["how many nodes", "-N"]);
    under("PBS_TASKNUM=00000002 PBS_NODENUM=0", Site::new().steprun("true"))
        .run()
        .is_refused(&["how many nodes"]);
    under(pals, Site::new().script("-N3", RANKS)).run().prints(&["1/3 0"]);
}

fn as_one_of_two_local_copies(site: &Site, flags: &str) -> Outcome {
    under(&open_mpi(0, 4, 0, 2), site.script(flags, RANKS)).run()
}

#[test]
fn several_copies_on_a_node_are_refused_or_warned_unless_they_hold() {
    let site = Site::new();
    as_one_of_two_local_copies(&site, "-n1").is_refused(&[
        "2 copies",
        "--per-rank",
        "--map-by ppr:1:node",
    ]);
    as_one_of_two_local_copies(&site, "-N1")
        .prints(&["0/1 0"])
        .says(&["may all get the same CPUs"]);
    assert_eq!(as_one_of_two_local_copies(&site, "-N1 -c1").succeeds().stderr, "");
    under(&srun(4, 0, [4, 4]), site.steprun("true")).run().is_refused(&["4 copies", "-n NODES"]);
}

#[test]
fn a_second_copy_of_pbsdsh_on_a_node_is_refused_while_the_first_runs() {
    isolated(|| {
        let site = Site::new();
        let pbsdsh = "PBS_TASKNUM=00000002 PBS_NODENUM=6 PBS_NUM_NODES=7";
        let script = "touch started; until [ -e done ]; do sleep 0.02; done";
        let mut first = under(pbsdsh, site.script("", script)).spawn().unwrap();
        eventually("the first copy runs", || site.path("started").exists());
        under(pbsdsh, site.steprun("true")).run().is_refused(&["more than one copy"]);
        site.write("done", "");
        assert!(first.wait().unwrap().success());
    });
}

#[test]
fn a_script_or_a_nested_step_is_not_a_copy() {
    let site = Site::new();
    under("PBS_TASKNUM=1 PBS_NODENUM=0 PBS_NUM_NODES=2", site.script("", RANKS))
        .run()
        .prints(&["0/1 0"]);
    for launcher in [open_mpi(1, 2, 0, 1), srun(1, 0, [1, 1])] {
        under(&launcher, site.script("-n2 -O steprun", RANKS)).run().prints(&["0/1 0", "0/1 0"]);
    }
    under(SLURM_JOB, site.script("-N1 -n2 -O steprun", RANKS)).run().prints(&["0/1 0", "0/1 0"]);
}

#[test]
fn nodes_that_never_meet_may_not_empty_one_output_file() {
    let site = Site::new();
    site.write("log", "node 0\n");
    on_the_second_of_two_nodes(&site, "-o log").is_refused(&["%n", "--open-mode=append"]);
    on_the_second_of_two_nodes(&site, "-o log --open-mode=append").succeeds();
    on_the_second_of_two_nodes(&site, "-o log.%n").succeeds();
    assert_eq!([site.read("log"), site.read("log.1")], ["node 0\n1/2 0\n", "1/2 0\n"]);
}

#[test]
fn variables_that_make_no_sense_are_named() {
    for (variables, phrase) in [
        (open_mpi(2, 2, 0, 1), "rank 2 of 2"),
        (open_mpi(0, 2, 1, 2), "local rank 1"),
        ("OMPI_COMM_WORLD_RANK=-1".into(), "OMPI_COMM_WORLD_RANK=-1"),
        (srun(1, 0, [1, 1]) + " SLURM_STEP_TASKS_PER_NODE=1(x4000000000)", "TASKS_PER_NODE"),
        ("STEPRUN_SPREAD={}".into(), "STEPRUN_SPREAD"),
    ] {
        under(&variables, Site::new().steprun("true")).run().is_refused(&[phrase]);
    }
}
