//! Refuses a common mistake with `mpirun` in a Slurm job.
//!
//! `mpirun` has `srun` start one daemon on each other node. That `srun` reads the job's
//! `--cpus-per-task` from the environment, so the daemon and all the ranks beneath it get only the
//! CPUs of one task. No process can leave that Slurm step's cpuset.

use steprun_discover::processes::{self, Process};
use steprun_plan::message::{Refusal, counted};
use steprun_plan::request::{Request, asked};

use super::{Outer, counts_by_node, number};

/// The programs that MPI launchers start on other nodes.
const REMOTE_DAEMONS: [&str; 4] = ["prted", "orted", "hydra_pmi_proxy", "pmi_proxy"];

/// The variables from which `srun` takes its `--cpus-per-task`.
const CPUS_PER_TASK: [&str; 2] = ["SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK"];

impl Outer {
    /// Refuses if this node's `tasks` would have to share the CPUs that the job meant for one task.
    /// They are allowed if `request` gives `--cpus-per-task` and the tasks fit.
    pub fn ensure_daemon_is_not_confined(
        &self,
        request: &Request,
        tasks: usize,
    ) -> Result<(), Refusal> {
        if tasks < 2 || number(&CPUS_PER_TASK)?.is_none() {
            return Ok(());
        }
        let Some(of_daemon) = number(&["SLURM_CPUS_ON_NODE"])? else { return Ok(()) };
        let of_job = counts_by_node("SLURM_JOB_CPUS_PER_NODE")?.into_iter().max().unwrap_or(0);
        let fits =
            asked(&request.cpus_per_task).is_some_and(|each| each.value * tasks <= of_daemon);
        if of_daemon >= of_job || fits || !self.daemon_was_started_remotely() {
            return Ok(());
        }
        let cause = format!(
            "Slurm applied the job's --cpus-per-task to {}'s daemon, so this node's {} would share {}",
            self.launcher.name,
            counted(tasks, "rank"),
            counted(of_daemon, "CPU")
        );
        Err(Refusal::bad_launcher(cause).remedy(
            "before mpirun, run `unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK`",
        ))
    }

    /// Whether the MPI launcher started this node's daemon from another node. A user who runs
    /// `mpirun` itself inside a small Slurm step has chosen that step's CPUs on purpose.
    fn daemon_was_started_remotely(&self) -> bool {
        self.launcher
            .daemon()
            .is_some_and(|daemon| REMOTE_DAEMONS.contains(&daemon.program.as_str()))
            && !processes::ancestors().any(|process| is_mpirun(&process))
    }
}

fn is_mpirun(process: &Process) -> bool {
    process.program.starts_with("mpirun") || process.program.starts_with("mpiexec")
}
