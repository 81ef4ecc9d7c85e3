//! Tests of the variables that `--mpi=torch` sets. The module `frameworks` runs the real
//! frameworks.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::process::Command;

use support::{Outcome, Run, Site, eventually, isolated};

use crate::{open_mpi, srun, under};

const MASTER: &str = "echo $MASTER_ADDR:$MASTER_PORT";

fn two_ranks_mapped_backwards(site: &Site, more: &str) -> Outcome {
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES";
    site.script(&format!("--mpi=torch -O -n2 --gpu-bind=map_gpu:1,0 {more}"), script).run()
}

#[test]
fn local_rank_i_finds_its_own_gpu_at_index_i() {
    let site = Site::new().with_gpus(2);
    two_ranks_mapped_backwards(&site, "").prints(&["0/2 0/2 1,0", "1/2 1/2 1,0"]);
    two_ranks_mapped_backwards(&site, "--gpu-visible=task").prints(&["0/2 0/2 1", "1/2 1/2 0"]);
}

#[test]
fn steps_side_by_side_have_ports_of_their_own_that_a_server_can_take() {
    isolated(|| {
        let site = Site::new();
        let script = "echo $MASTER_PORT >> ports; until [ -e done ]; do sleep 0.02; done";
        let steps: Vec<_> = (0..4)
            .map(|_| site.script("--mpi=torch", script).env("MASTER_PORT", "29500").spawn())
            .collect();
        eventually("all four run", || site.read("ports").lines().count() == 4);
        let ports: BTreeSet<u16> =
            site.read("ports").lines().map(|it| it.parse().unwrap()).collect();
        assert_eq!(ports.len(), 4);
        for port in ports {
            let given =
                format!("{} MASTER_ADDR=localhost MASTER_PORT={port}", open_mpi(0, 2, 0, 1));
            under(&given, site.steprun("--mpi=torch true")).run().is_refused(&["cannot have port"]);
            TcpListener::bind(("127.0.0.1", port)).unwrap();
        }
        site.write("done", "");
        steps.into_iter().for_each(|step| assert!(step.unwrap().wait().unwrap().success()));
    });
}

#[track_caller]
fn master_under_srun(site: &Site, more: &str) -> String {
    let variables = format!("{} {more}", srun(1, 0, [1, 1]));
    under(&variables, site.script("--mpi=torch", MASTER)).run().succeeds().stdout
}

#[test]
fn copies_under_srun_work_out_one_master_and_each_step_another() {
    let site = Site::new();
    assert!(master_under_srun(&site, "").starts_with("n1:"));
    assert_eq!(
        master_under_srun(&site, ""),
        master_under_srun(&site, "SLURM_PROCID=0 SLURM_NODEID=0 SLURMD_NODENAME=n1")
    );
    assert_ne!(master_under_srun(&site, ""), master_under_srun(&site, "SLURM_STEP_ID=4"));
    assert_eq!(master_under_srun(&site, "MASTER_ADDR=n1-ib MASTER_PORT=1234"), "n1-ib:1234\n");
}

fn master_under_open_mpi(more: &str) -> Outcome {
    under(&format!("{} {more}", open_mpi(1, 2, 0, 1)), Site::new().script("--mpi=torch", MASTER))
        .run()
}

#[test]
fn a_master_that_cannot_be_known_is_asked_for() {
    master_under_open_mpi("").is_refused(&["export MASTER_ADDR"]);
    master_under_open_mpi("MASTER_ADDR=n1").is_refused(&["export MASTER_PORT"]);
    master_under_open_mpi("MASTER_ADDR=n1 MASTER_PORT=70000").is_refused(&["MASTER_PORT=70000"]);
}

#[test]
fn a_failure_ends_the_step_unless_told_not_to() {
    isolated(|| {
        let site = Site::new();
        site.script("--mpi=torch -O -n2", "[ $RANK = 1 ] && exit 3; exec sleep 1000")
            .run()
            .exits(3);
        let outlives = "if [ $RANK = 1 ]; then echo $$ > pid; exit 3; fi; \
            until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.02; done; sleep 0.2; echo on";
        assert_eq!(site.script("--mpi=torch -K0 -O -n2", outlives).run().exits(3).stdout, "on\n");
    });
}

/// Shell code that prints the task's rank, and the GPU that the task would get by opening device
/// `LOCAL_RANK`.
const OPENED: &str = "echo $RANK:$(echo $CUDA_VISIBLE_DEVICES, | cut -d, -f$((LOCAL_RANK + 1)))";

#[test]
fn ranks_that_share_gpus_each_open_their_own() {
    let site = Site::new().with_gpus(4);
    for (flags, opened) in [
        ("--gres=gpu:2 --ntasks-per-gpu=2", ["0:0", "1:0", "2:1", "3:1"]),
        ("--gres=gpu:2", ["0:0", "1:0", "2:1", "3:1"]),
        ("--gpu-bind=map_gpu:3,3,1,3", ["0:3", "1:3", "2:1", "3:3"]),
    ] {
        site.script(&format!("--mpi=torch -O -n4 {flags}"), OPENED).run().prints(&opened);
    }
}

fn opened_gpus(site: &Site, flags: &str) -> Outcome {
    site.script(&format!("--mpi=torch -O {flags}"), OPENED).run()
}

#[test]
fn with_no_count_of_tasks_there_is_a_rank_for_each_gpu() {
    let site = Site::new().with_gpus(4);
    site.write("job.json", r#"{"tasks": 1}"#);
    for flags in ["-G4", "", "-G4 --allocation job.json"] {
        opened_gpus(&site, flags).prints(&["0:0", "1:1", "2:2", "3:3"]);
    }
    opened_gpus(&site, "--gres=gpu:2").prints(&["0:0", "1:1"]);
    opened_gpus(&site, "-G4 -n1").prints(&["0:0"]);
    opened_gpus(&site, "--allocation job.json").prints(&["0:0"]);
    opened_gpus(&site, "--gres=none").prints(&["0:"]);
}

#[track_caller]
fn successful_step(site: &Site, flags: &str) -> Outcome {
    site.steprun(&format!("--mpi=torch -O {flags} true")).run().succeeds()
}

#[test]
fn a_local_rank_that_is_not_one_of_its_tasks_devices_is_warned_of() {
    let site = Site::new().with_gpus(4);
    successful_step(&site, "-n2 --gpus-per-task=2").says(&[
        "local rank 1",
        "is GPU 1",
        "--gpu-visible=task",
    ]);
    successful_step(&site, "-n5").says(&["local rank 4", "no device", "--ntasks-per-gpu"]);
    for flags in ["-n4", "-n2 --gpus-per-task=1", "-n2 --gpus-per-task=2 --gpu-visible=task"] {
        assert_eq!(successful_step(&site, flags).stderr, "");
    }
}

fn print_thread_count(site: &Site, flags: &str) -> Command {
    site.steprun(&format!("--mpi=torch {flags} printenv OMP_NUM_THREADS"))
}

#[test]
fn the_users_own_thread_count_wins_however_it_is_given() {
    let site = Site::new();
    print_thread_count(&site, "--export=ALL,OMP_NUM_THREADS=77").run().prints(&["77"]);
    under("OMP_NUM_THREADS=77", print_thread_count(&site, "")).run().prints(&["77"]);
    under("OMP_NUM_THREADS=77", print_thread_count(&site, "-c1 --cpu-unit=thread --export=PATH"))
        .run()
        .prints(&["1"]);
}
