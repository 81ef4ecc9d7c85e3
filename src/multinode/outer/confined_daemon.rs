//! In a Slurm job, `mpirun` has `srun` start one daemon on each other node. That `srun` reads the
//! job's `--cpus-per-task` from the environment, so the daemon, and all the ranks beneath it, get
//! only the CPUs of one task. No process can leave that step's cpuset.

use steprun_discover::processes::{self, Process};
use steprun_plan::message::{Refusal, counted};
use steprun_plan::request::{Request, asked};

use super::{Outer, counts_by_node, number};

/// The programs that MPI launchers start on other nodes.
const REMOTE_DAEMONS: [&str; 4] = ["prted", "orted", "hydra_pmi_proxy", "pmi_proxy"];

/// The variables from which `srun` takes its `--cpus-per-task`.
const CPUS_PER_TASK: [&str; 2] = ["SRUN_CPUS_PER_TASK", "SLURM_CPUS_PER_TASK"];

impl Outer {
    /// Refuses `tasks` on this node that would share the CPUs which the job meant for one of them.
    /// Tasks for which `request` asks for CPUs may run if those fit.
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

    /// False where the user has run `mpirun` itself inside a small step, and so has chosen its CPUs.
    fn daemon_was_started_remotely(&self) -> bool {
        let is_remote_daemon = |it: Process| REMOTE_DAEMONS.contains(&it.program.as_str());
        let is_mpirun =
            |it: Process| it.program.starts_with("mpirun") || it.program.starts_with("mpiexec");
        self.launcher.daemon().is_some_and(is_remote_daemon)
            && !processes::ancestors().any(is_mpirun)
    }
}
