//! Parallel programs, outer launchers and steps on several nodes.

#[path = "../support/mod.rs"]
mod support;

mod copies;
mod flux;
mod guest_slurm_two_nodes;
mod mpi;
mod per_rank;
mod ports;
mod protocol;
mod scripted_pmi;
mod slow;
mod through_srun;
mod torch;

use std::process::Command;

/// What a launcher would set, as `NAME=value` words.
fn under(variables: &str, mut command: Command) -> Command {
    command.envs(variables.split_whitespace().map(|word| word.split_once('=').unwrap()));
    command
}

/// Runs `script` beneath shells that stand in for these daemons, the outermost first.
fn beneath(site: &support::Site, daemons: &[&str], script: &str) -> Command {
    site.write("level0", script);
    for (level, daemon) in daemons.iter().rev().enumerate() {
        let (name, options) = daemon.split_once(' ').unwrap_or((daemon, ""));
        let start = format!("ln -sf /bin/sh {name}; ./{name} -c 'sh level{level}; exit' {options}");
        site.write(&format!("level{}", level + 1), start);
    }
    site.shell(&format!("sh level{}", daemons.len()))
}

fn open_mpi(rank: usize, size: usize, local_rank: usize, local_size: usize) -> String {
    format!(
        "OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={size} \
         OMPI_COMM_WORLD_LOCAL_RANK={local_rank} OMPI_COMM_WORLD_LOCAL_SIZE={local_size}"
    )
}

/// A batch script's variables, in a job of two nodes.
const SLURM_JOB: &str = "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST=n[1-2] \
    SLURMD_NODENAME=n1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0";

/// Task `rank` of `srun`, on the job's second node.
fn srun(rank: usize, local_rank: usize, layout: [usize; 2]) -> String {
    let [first, second] = layout;
    format!(
        "{SLURM_JOB} SLURMD_NODENAME=n2 SLURM_NODEID=1 SLURM_STEP_ID=3 SLURM_STEP_NODELIST=n[1-2] \
         SLURM_STEP_NUM_NODES=2 SLURM_STEP_NUM_TASKS={} SLURM_STEP_TASKS_PER_NODE={first},{second} \
         SLURM_PROCID={rank} SLURM_LOCALID={local_rank}",
        first + second
    )
}

const RANKS: &str = "echo $STEPRUN_RANK/$STEPRUN_NTASKS $STEPRUN_LOCAL_RANK";
