//! Tests of parallel programs, of steprun under other launchers, and of steps on several nodes.

mod copies;
mod flux;
mod frameworks;
mod mpi;
mod per_rank;
mod ports;
mod protocol;
mod scripted_pmi;
mod torch;

use std::process::Command;

use support::slurm::{SLURM_JOB, srun};
use support::variables::{RANKS, under};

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
