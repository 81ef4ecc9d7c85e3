//! Tests of `--per-rank`, where a launcher such as `mpirun` starts steprun once for each rank. The
//! launchers' variables are set by hand.

use support::{Outcome, Run, Site, isolated};

use crate::{beneath, open_mpi, srun, under};

const REPORT: &str = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_LOCAL_RANK $CUDA_VISIBLE_DEVICES";

#[test]
fn each_launchers_local_rank_picks_its_part_of_the_nodes_plan() {
    let site = Site::new().with_gpus(4);
    for launcher in [
        &open_mpi(5, 8, 1, 4),
        &(srun(5, 1, [4, 4]) + " SLURM_STEP_GPUS=0,1,2,3 SLURM_GPUS_ON_NODE=4"),
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4",
        "PALS_RANKID=5 PMI_SIZE=8 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4",
    ] {
        let flags = "--per-rank -O --gpu-bind=map_gpu:3,2,1,0";
        under(launcher, site.script(flags, REPORT)).run().prints(&["5/8 1 2"]);
    }
}

#[test]
fn it_becomes_the_program() {
    let site = Site::new().with_gpus(1);
    let script = "echo $$; exec steprun --per-rank -c1 --gres=gpu:1 sh -c 'echo $$; exit 3'";
    let outcome = under(&open_mpi(0, 1, 0, 1), site.shell(script)).run().exits(3);
    assert!(matches!(outcome.sorted_lines()[..], [before, after] if before == after));
}

#[test]
fn it_plans_from_the_cpuset_and_not_from_the_launchers_pin() {
    let cpuset = steprun_discover::job::cpuset().unwrap();
    let pin = cpuset.iter().next().unwrap();
    let script =
        format!("taskset -c {pin} steprun --per-rank grep Cpus_allowed_list /proc/self/status");
    let outcome = under(&open_mpi(0, 1, 0, 1), Site::new().shell(&script)).run();
    outcome.prints(&[&format!("Cpus_allowed_list:\t{cpuset}")]);
}

#[test]
fn the_program_gets_its_directory_its_exports_and_the_usual_signals() {
    let script = "echo $PWD $A $OMPI_COMM_WORLD_RANK; yes | head -1";
    let step = Site::new();
    let outcome =
        under(&open_mpi(0, 1, 0, 1), step.script("--per-rank -D / --export=ALL,A=b", script)).run();
    assert_eq!(outcome.prints(&["/ b 0", "y"]).stderr, "");
    under(&open_mpi(0, 1, 0, 1), step.steprun("--per-rank no-such-program")).run().exits(127);
}

#[test]
fn gpus_that_the_launcher_split_are_refused_with_its_flag() {
    let site = Site::new().with_gpus(4);
    let slurm = srun(4, 0, [4, 4]) + " SLURM_STEP_GPUS=2 SLURM_GPUS_ON_NODE=4";
    under(&slurm, site.steprun("--per-rank -O true"))
        .run()
        .is_refused(&["1 of the node's 4", "--gpus-per-node"]);
    let hydra = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 CUDA_VISIBLE_DEVICES=1";
    under(hydra, site.steprun("--per-rank -O --gpus-per-task=1 true"))
        .run()
        .is_refused(&["-gpus-per-proc"]);
}

#[test]
fn what_it_cannot_do_is_refused() {
    let site = Site::new().with_gpus(2);
    for (flags, phrase) in [
        ("-l -t1", "--label, --time"),
        ("--mpi=pmi2", "--mpi=pmi2"),
        ("-n3", "give -n to Open MPI"),
        ("-G2", "--gpus-per-node"),
        ("--ntasks-per-node=1", "local rank 1"),
        ("-O --gpu-bind=map_gpu:2,0", "out of range"),
    ] {
        under(&open_mpi(1, 4, 1, 2), site.steprun(&format!("--per-rank {flags} true")))
            .run()
            .is_refused(&[phrase]);
    }
    site.steprun("--per-rank true").run().is_refused(&["needs a local rank"]);
}

fn pals_rank(site: &Site, flags: &str) -> Outcome {
    let pals = "PALS_RANKID=1 PALS_NODEID=1 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2 MASTER_ADDR=n1 MASTER_PORT=9";
    let script = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $GROUP_RANK";
    under(pals, site.script(&format!("--per-rank -O {flags}"), script)).run()
}

#[test]
fn a_size_that_the_launcher_keeps_to_itself_is_not_guessed() {
    let site = Site::new();
    pals_rank(&site, "").prints(&["1/"]);
    pals_rank(&site, "--mpi=torch").is_refused(&["WORLD_SIZE", "-N"]);
    pals_rank(&site, "--mpi=torch -N2").prints(&["1/4 1"]);
}

const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";

#[test]
fn the_nearest_launcher_counts_whatever_variables_were_copied_into_its_job() {
    let site = Site::new().with_gpus(2);
    let rank = "steprun --per-rank -O --gpus-per-task=1 printenv CUDA_VISIBLE_DEVICES";
    let flux = "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_TASK_LOCAL_ID=1";
    let slurm = srun(3, 1, [2, 2]) + " SLURM_STEP_GPUS=0,1 SLURM_GPUS_ON_NODE=2";
    let mpich = "PMI_RANK=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
    let ompi = open_mpi(0, 1, 0, 1);
    for (daemons, variables) in [
        (["hydra_pmi_proxy", "flux-shell"], format!("{mpich} {flux}")),
        (["mpirun", "flux-shell"], format!("{ompi} {flux}")),
        (["mpirun", "hydra_pmi_proxy"], format!("{ompi} {HYDRA}")),
        (["slurmd", "slurmstepd"], format!("{ompi} {slurm}")),
        (["slurmstepd", "orted"], format!("{slurm} SLURM_LOCALID=0 {}", open_mpi(1, 2, 1, 2))),
    ] {
        under(&variables, beneath(&site, &daemons, rank)).run().prints(&["1"]);
    }
    let instance = format!("{} FLUX_URI=local:///tmp/flux-a/local-0", open_mpi(0, 2, 0, 1));
    let script = "steprun printenv STEPRUN_NTASKS";
    under(&instance, beneath(&site, &["mpirun", "flux-broker-0"], script)).run().prints(&["1"]);
}

fn hydra_rank(site: &Site, option: &str) -> Outcome {
    let script = "steprun --per-rank -O --gpu-bind=map_gpu:1,0 printenv CUDA_VISIBLE_DEVICES";
    let command = beneath(site, &[&format!("hydra_pmi_proxy {option}")], script);
    under(&format!("{HYDRA} CUDA_VISIBLE_DEVICES=2,3"), command).run()
}

#[test]
fn a_split_by_mpich_is_refused_even_where_the_plan_would_fit() {
    let site = Site::new().with_gpus(4);
    hydra_rank(&site, "--gpus-per-proc 2")
        .is_refused(&["already split", "drop mpiexec's -gpus-per-proc"]);
    hydra_rank(&site, "--gpus-per-proc -2 --gpu-subdevs-per-proc 2").is_refused(&["already split"]);
    hydra_rank(&site, "--gpus-per-proc -2 --gpu-subdevs-per-proc -2").prints(&["2"]);
}

#[test]
fn under_flux_it_plans_from_the_shells_cpus_and_not_from_the_tasks() {
    let site = Site::new();
    let cpus = steprun_discover::job::affinity().unwrap();
    let flux =
        "FLUX_JOB_ID=f1 FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 FLUX_JOB_NNODES=1 FLUX_TASK_LOCAL_ID=0";
    let pin = cpus.first().unwrap();
    let script = format!("taskset -c {pin} steprun --per-rank printenv STEPRUN_CPUS");
    under(flux, beneath(&site, &["flux-shell"], &script)).run().prints(&[&cpus.to_string()]);
    under(flux, site.shell(&script)).run().prints(&[&pin.to_string()]);
}

#[test]
fn an_export_that_cuts_the_rank_off_from_its_launcher_is_refused() {
    under(HYDRA, Site::new().steprun("--per-rank -O --export=NONE true"))
        .run()
        .is_refused(&["--export drops PMI_RANK", "ALL"]);
}

fn torch_group(site: &Site, launcher: String, more: &str) -> Outcome {
    let script = site.script("--per-rank -O --mpi=torch", "echo $GROUP_RANK/$GROUP_WORLD_SIZE");
    under(&format!("{launcher} {more} MASTER_ADDR=n1 MASTER_PORT=9"), script).run()
}

/// Returns the variable in which Open MPI gives the job's number of nodes.
fn node_count(count: usize) -> String {
    format!("OMPI_MCA_orte_num_nodes={count}")
}

#[test]
fn a_nodes_number_is_right_or_refused() {
    let site = Site::new();
    // From its variables, a rank on the last of three nodes that have 4, 2 and 2 ranks cannot tell
    // its node from the last of four nodes with 2 ranks each, unless it is given the node count.
    torch_group(&site, open_mpi(6, 8, 0, 2), &node_count(3))
        .is_refused(&["has 2 of 8 ranks", "export GROUP_RANK"]);
    torch_group(&site, open_mpi(6, 8, 0, 2), "").is_refused(&["how many there are", "-N"]);
    torch_group(&site, open_mpi(6, 8, 0, 2), "GROUP_RANK=2 GROUP_WORLD_SIZE=3").prints(&["2/3"]);
    torch_group(&site, open_mpi(6, 8, 0, 2), &node_count(4)).prints(&["3/4"]);
    torch_group(&site, open_mpi(5, 8, 1, 4), &node_count(2)).prints(&["1/2"]);
    torch_group(&site, open_mpi(1, 2, 1, 2), "").prints(&["0/1"]);
    torch_group(&site, open_mpi(3, 8, 0, 4), &node_count(2))
        .is_refused(&["did not deal the ranks evenly"]);
    torch_group(&site, open_mpi(2, 8, 0, 2), &node_count(4))
        .is_refused(&["cannot see its node's other ranks"]);
    torch_group(&site, srun(6, 0, [6, 2]), "").prints(&["1/2"]);
}

#[test]
fn a_sibling_tells_a_cyclic_layout_from_blocks() {
    isolated(|| {
        let site = Site::new();
        for (sibling, node) in [(3, "1"), (6, "2")] {
            let ranks = format!(
                "{} sleep 1000 & {} steprun --per-rank -N4 -O --mpi=torch printenv GROUP_RANK; kill $!",
                open_mpi(sibling, 8, 1, 2),
                open_mpi(2, 8, 0, 2)
            );
            let daemon = site.shell(&format!("ln -sf /bin/sh orted; ./orted -c '{ranks}'"));
            let outcome = under("MASTER_ADDR=n1 MASTER_PORT=9", daemon).run();
            assert_eq!(outcome.prints(&[node]).stderr, "");
        }
    });
}

fn gpus_of_a_rank(launcher: &str, list: &str, flags: &str) -> Outcome {
    // Each run of steprun gets a state directory of its own. The runs all have the same
    // variables, so an earlier run that is still releasing its GPUs would otherwise be taken
    // for another rank of this run.
    let site = Site::new().with_gpus(4);
    site.write("job.json", r#"{"gpus": [2, 3]}"#);
    let step = site.steprun(&format!("--per-rank -O {flags} printenv STEPRUN_GPUS"));
    under(&format!("{launcher} CUDA_VISIBLE_DEVICES={list}"), step).run()
}

#[test]
fn gpus_that_may_be_this_ranks_own_are_not_divided_again() {
    let flux =
        "FLUX_JOB_ID=f1 FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_TASK_LOCAL_ID=0";
    let pals = "PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2";
    let each = "--gpus-per-task=1";
    for (launcher, undo) in
        [(flux, "gpu-affinity"), (pals, "--gpu-bind"), (&open_mpi(0, 2, 0, 2), "steprun alone")]
    {
        gpus_of_a_rank(launcher, "2,3", each).is_refused(&[
            "2 of the node's 4",
            "--allocation",
            undo,
        ]);
        gpus_of_a_rank(launcher, "2,3", &format!("{each} --allocation job.json")).prints(&["2"]);
        gpus_of_a_rank(launcher, "2,3", "").prints(&["2,3"]);
        gpus_of_a_rank(launcher, "0,1,2,3", each).prints(&["0"]);
    }
    // The node does not have three GPUs for each of its two ranks, so a list of three GPUs in
    // `CUDA_VISIBLE_DEVICES` must be the whole job's and not one rank's.
    gpus_of_a_rank(flux, "1,2,3", each).prints(&["1"]);
}

fn rank_beneath_mpirun(site: &Site, before: &str) -> Outcome {
    let script = format!("{before} steprun --per-rank -O --gpus-per-task=1 printenv STEPRUN_GPUS");
    let variables = format!("{} CUDA_VISIBLE_DEVICES=1,2,3", open_mpi(1, 2, 1, 2));
    under(&variables, beneath(site, &["mpirun"], &script)).run()
}

#[test]
fn a_list_that_the_launcher_was_started_with_is_divided_and_one_from_a_script_is_not() {
    let site = Site::new().with_gpus(4);
    rank_beneath_mpirun(&site, "").prints(&["2"]);
    rank_beneath_mpirun(&site, "CUDA_VISIBLE_DEVICES=2,3")
        .is_refused(&["may have already split the GPUs"]);
}

fn rank_under(site: &Site, variables: &str, flags: &str) -> Outcome {
    under(variables, site.steprun(&format!("--per-rank -O {flags} true"))).run()
}

#[test]
fn a_jobs_gpus_per_task_that_went_to_mpiruns_daemon_is_warned_of() {
    let site = Site::new().with_gpus(4);
    let daemon = srun(1, 0, [1, 1]) + " SLURM_STEP_GPUS=2 SLURM_TRES_PER_TASK=gres/gpu=1";
    let variables = format!("{daemon} {}", open_mpi(2, 4, 0, 2));
    rank_under(&site, &variables, "").succeeds().says(&[
        "Open MPI's daemon",
        "all have 1 GPU",
        "--gpus-per-node",
    ]);
    assert_eq!(rank_under(&site, &variables, "--gpu-bind=none").succeeds().stderr, "");
}
