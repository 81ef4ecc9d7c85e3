//! The table of launchers that may start steprun, such as `mpirun` and `srun`, with the variables
//! in which each numbers the processes that it starts.

use steprun_discover::job::CpuSource;
use steprun_discover::processes::{self, Process};
use steprun_plan::message::Refusal;

use super::{Outer, flux, number, split, variable};

/// How to recognise one launcher, such as `mpirun` or `srun`, and how to read a process's rank
/// under that launcher. Where a field lists several variables, the first that is set is used.
pub struct Launcher {
    pub name: &'static str,
    /// Whether this process has the variables that this launcher, such as `mpirun`, gives to the
    /// processes it starts.
    pub(super) is_here: fn() -> bool,
    /// How the names of this launcher's daemons begin. A daemon, such as `slurmstepd` for `srun`,
    /// is the parent of the processes that the launcher starts.
    daemons: &'static [&'static str],
    /// For a launcher that is part of a resource manager, as `srun` is, the variable that is set in
    /// its jobs. Such a job inherits its submitter's environment, which may have stale variables of
    /// other launchers.
    job: Option<&'static str>,
    /// Checks whether the launcher, such as `mpirun`, has already divided the node's GPUs among its
    /// ranks.
    pub(super) check_gpus: split::GpuCheck,
    /// The variables that hold the process's rank among all nodes.
    pub(super) rank: &'static [&'static str],
    pub(super) size: &'static [&'static str],
    pub(super) local_rank: &'static [&'static str],
    pub(super) local_size: &'static [&'static str],
    /// Fills in the facts, such as the number of ranks on this node, that this launcher has no
    /// simple variable for.
    pub(super) complete: fn(&mut Outer) -> Result<(), Refusal>,
    /// The variables whose values together tell one run of this launcher, such as `mpirun`, from
    /// another.
    pub(super) identity: &'static [&'static str],
    /// Returns where the job's CPUs must be read from under this launcher, such as `mpirun` or
    /// `srun`.
    pub cpu_source: fn() -> CpuSource,
    /// The command that makes this launcher start one process on each node, with all the job's CPUs
    /// there.
    pub once_per_node: &'static str,
    /// Advice to the user on how to stop this launcher from dividing a node's CPUs among its ranks.
    pub keep_cpus_whole: &'static str,
    /// Advice to the user on how to stop this launcher from dividing a node's GPUs, if it can
    /// divide them.
    pub keep_gpus_whole: Option<&'static str>,
}

/// Every supported launcher. If this process has the variables of two launchers, and the process
/// tree does not show which is the inner one, the earlier row wins. An MPI launcher starts its
/// daemons through the manager's launcher, whose variables then describe only those daemons.
pub static LAUNCHERS: [Launcher; 6] = [
    Launcher {
        name: "Open MPI",
        is_here: || variable("OMPI_COMM_WORLD_RANK").is_some(),
        daemons: &["mpirun", "mpiexec", "orte", "prte"],
        job: None,
        check_gpus: split::by_variable,
        rank: &["OMPI_COMM_WORLD_RANK"],
        size: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: &["OMPI_COMM_WORLD_LOCAL_RANK"],
        local_size: &["OMPI_COMM_WORLD_LOCAL_SIZE"],
        complete: count_open_mpi_nodes,
        identity: &["PMIX_NAMESPACE"],
        cpu_source: || CpuSource::Cpuset,
        once_per_node: "mpirun --map-by ppr:1:node --bind-to none",
        keep_cpus_whole: "give mpirun --bind-to none",
        keep_gpus_whole: None,
    },
    // PALS comes before MPICH, because users of PALS export MPICH's variables for Intel's oneCCL.
    Launcher {
        name: "PALS",
        is_here: || variable("PALS_RANKID").is_some(),
        daemons: &["pals"],
        job: None,
        check_gpus: split::by_variable,
        rank: &["PALS_RANKID"],
        size: &["PMI_SIZE"],
        local_rank: &["PALS_LOCAL_RANKID"],
        local_size: &["PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"],
        complete: find_pals_node,
        identity: &["PALS_APID"],
        cpu_source: || CpuSource::Cpuset,
        once_per_node: "mpiexec --ppn 1 --cpu-bind none",
        keep_cpus_whole: "give mpiexec --cpu-bind none",
        keep_gpus_whole: Some("drop mpiexec's --gpu-bind"),
    },
    Launcher {
        name: "MPICH",
        is_here: || variable("MPI_LOCALRANKID").is_some(),
        daemons: &["hydra", "pmi_proxy"],
        job: None,
        check_gpus: split::by_mpich,
        rank: &["PMI_RANK", "PMI_ID"],
        size: &["PMI_SIZE"],
        local_rank: &["MPI_LOCALRANKID"],
        local_size: &["MPI_LOCALNRANKS"],
        complete: |_| Ok(()),
        identity: &[],
        cpu_source: || CpuSource::Cpuset,
        once_per_node: "mpiexec -ppn 1 -bind-to none",
        keep_cpus_whole: "give mpiexec -bind-to none",
        keep_gpus_whole: Some("drop mpiexec's -gpus-per-proc"),
    },
    Launcher {
        name: FLUX,
        is_here: || variable("FLUX_TASK_RANK").is_some(),
        daemons: &["flux-shell", "flux-broker"],
        job: Some("FLUX_URI"),
        check_gpus: split::by_flux,
        rank: &["FLUX_TASK_RANK"],
        size: &["FLUX_JOB_SIZE"],
        local_rank: &["FLUX_TASK_LOCAL_ID"],
        local_size: &[],
        complete: flux::count_tasks,
        identity: &["FLUX_URI", "FLUX_JOB_ID"],
        cpu_source: cpu_source_under_flux,
        once_per_node: "flux run -N NODES --tasks-per-node=1",
        keep_cpus_whole: "drop -o cpu-affinity=per-task",
        keep_gpus_whole: Some("drop -o gpu-affinity=per-task or =map"),
    },
    Launcher {
        name: SRUN,
        is_here: is_task_of_srun,
        daemons: &["slurmstepd"],
        job: Some("SLURM_JOB_ID"),
        check_gpus: split::by_srun,
        rank: &["SLURM_PROCID"],
        size: &["SLURM_STEP_NUM_TASKS"],
        local_rank: &["SLURM_LOCALID"],
        local_size: &[],
        complete: count_slurm_tasks,
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        cpu_source: cpu_source_under_srun,
        once_per_node: "srun -N NODES -n NODES --ntasks-per-node=1 --whole --cpu-bind=none",
        keep_cpus_whole: "give srun --cpu-bind=none",
        keep_gpus_whole: Some(
            "give srun --gpus-per-node in place of --gpus-per-task and --gpu-bind, and unset SLURM_TRES_PER_TASK and SLURM_TRES_BIND",
        ),
    },
    Launcher {
        name: "pbsdsh",
        // In PBS, task 1 is the job's script, and is not started by pbsdsh. PBS Pro writes task
        // numbers in hexadecimal with leading zeros.
        is_here: || variable("PBS_TASKNUM").is_some_and(|task| task.trim_start_matches('0') != "1"),
        daemons: &["pbs_mom"],
        job: Some("PBS_JOBID"),
        check_gpus: split::by_variable,
        rank: &["PBS_NODENUM"],
        size: &["PBS_NUM_NODES"],
        local_rank: &[],
        local_size: &[],
        complete: |_| Ok(()),
        identity: &["PBS_JOBID"],
        cpu_source: || CpuSource::Process,
        once_per_node: "pbsdsh -u (under PBS Pro, pbsdsh -n for each node)",
        keep_cpus_whole: "use mpiexec",
        keep_gpus_whole: None,
    },
];

impl Launcher {
    /// Whether steprun should send PMI's `finalize` for a rank that has ended without sending that
    /// message. Most launchers would otherwise think that the rank had failed. Flux does not, and
    /// it kills the whole job if it cannot deliver its reply to a rank that has ended.
    pub fn needs_finalize(&self) -> bool {
        self.name != FLUX
    }

    pub(super) fn runs_as(&self, process: &Process) -> bool {
        self.daemons.iter().any(|name| process.program.starts_with(name))
    }

    /// Returns the nearest ancestor of this process that is a daemon of this launcher, such as
    /// `slurmstepd` for `srun`.
    pub fn daemon(&self) -> Option<Process> {
        processes::ancestors().find(|process| self.runs_as(process))
    }
}

/// Returns the launcher, such as `mpirun`, that started this process, if that launcher is
/// `eligible`. Variables alone cannot show which launcher that is: after `mpiexec flux start`,
/// every task of `flux run` also has MPICH's variables, with local rank 0.
pub(super) fn innermost(eligible: impl Fn(&Launcher) -> bool) -> Option<&'static Launcher> {
    let first = LAUNCHERS.iter().find(|launcher| eligible(launcher) && (launcher.is_here)())?;
    let around: Vec<&Launcher> = LAUNCHERS
        .iter()
        .filter(|launcher| (launcher.is_here)() || launcher.job.and_then(variable).is_some())
        .collect();
    if around.len() > 1 {
        for process in processes::ancestors() {
            if let Some(&nearest) = around.iter().find(|launcher| launcher.runs_as(&process)) {
                return if eligible(nearest) && (nearest.is_here)() { Some(nearest) } else { None };
            }
        }
    }
    Some(first)
}

/// Returns the command that starts one steprun on each node of a job of this manager.
pub fn once_per_node(manager: &str) -> &'static str {
    let name = if manager == "flux" { FLUX } else { "Open MPI" };
    LAUNCHERS.iter().find(|launcher| launcher.name == name).map_or("", |it| it.once_per_node)
}

pub const SRUN: &str = "srun";
const FLUX: &str = "Flux";

/// Whether this process is a task of `srun`. The shell of `srun --pty` does not count. It has a
/// task's variables, but its user starts steps from it as from a batch script.
fn is_task_of_srun() -> bool {
    if variable("SLURM_STEP_NUM_TASKS").is_none() {
        return false;
    }
    // The tasks of an `srun` that is run from the shell of `srun --pty` inherit SLURM_PTY_PORT, but
    // have no terminal.
    let is_shell = variable("SLURM_PTY_PORT").is_some() && std::fs::File::open("/dev/tty").is_ok();
    !is_shell
}

/// Returns where the job's CPUs are read under Flux. Flux makes no cpuset, and the affinity of
/// `flux-shell` is the job's CPUs. If that process cannot be seen, this process's own affinity is
/// used.
fn cpu_source_under_flux() -> CpuSource {
    let sees_shell = processes::ancestors().any(|process| process.program == "flux-shell");
    if sees_shell { CpuSource::Cpuset } else { CpuSource::Process }
}

/// Returns where the job's CPUs are read under `srun`. If all the tasks have the same CPU mask,
/// that mask is the whole step's, even at a site that makes no cpuset.
fn cpu_source_under_srun() -> CpuSource {
    let masks = variable("SLURM_CPU_BIND_LIST").unwrap_or_default();
    let first = masks.split(',').next();
    if masks.split(',').all(|mask| Some(mask) == first) {
        CpuSource::Process
    } else {
        CpuSource::Cpuset
    }
}

fn count_slurm_tasks(outer: &mut Outer) -> Result<(), Refusal> {
    outer.node_rank = number(&["SLURM_NODEID"])?;
    outer.nodes = number(&["SLURM_STEP_NUM_NODES"])?;
    let tasks = super::counts_by_node("SLURM_STEP_TASKS_PER_NODE")?;
    outer.local_size = outer.node_rank.and_then(|node| tasks.get(node).copied());
    Ok(())
}

fn count_open_mpi_nodes(outer: &mut Outer) -> Result<(), Refusal> {
    outer.nodes = number(&["OMPI_MCA_orte_num_nodes"])?;
    Ok(())
}

fn find_pals_node(outer: &mut Outer) -> Result<(), Refusal> {
    outer.node_rank = number(&["PALS_NODEID"])?;
    Ok(())
}
