//! The launchers that may start steprun, and the variables by which each numbers its copies.

use steprun_discover::job::CpuSource;
use steprun_discover::processes::{self, Process};
use steprun_plan::message::Refusal;

use super::{Outer, flux, number, split, variable};

pub struct Launcher {
    pub name: &'static str,
    /// Whether this process has the variables of one that it started.
    pub(super) is_here: fn() -> bool,
    /// How the names of its copies' parents begin.
    daemons: &'static [&'static str],
    /// If it starts jobs too, with a copy of the submitter's environment: what marks one.
    job: Option<&'static str>,
    pub(super) check_gpus: split::GpuCheck,
    /// Of each list of variables, the first that is set counts.
    pub(super) rank: &'static [&'static str],
    pub(super) size: &'static [&'static str],
    pub(super) local_rank: &'static [&'static str],
    pub(super) local_size: &'static [&'static str],
    /// Works out what it has no variable for.
    pub(super) complete: fn(&mut Outer) -> Result<(), Refusal>,
    /// Together, these tell one launch from another.
    pub(super) identity: &'static [&'static str],
    /// Where the job's CPUs are to be read under it.
    pub cpu_source: fn() -> CpuSource,
    /// The command that starts one copy on each node, with all of the job's CPUs there.
    pub once_per_node: &'static str,
    /// How to stop it from dividing a node among its ranks.
    pub keep_cpus_whole: &'static str,
    pub keep_gpus_whole: Option<&'static str>,
}

/// Where the process tree does not say which of two is the inner one, the earlier row is: an MPI
/// launcher starts its daemons through the manager's, whose variables then describe the daemons.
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
        complete: |outer| number(&["OMPI_MCA_orte_num_nodes"]).map(|it| outer.nodes = it),
        identity: &["PMIX_NAMESPACE"],
        cpu_source: || CpuSource::Cpuset,
        once_per_node: "mpirun --map-by ppr:1:node --bind-to none",
        keep_cpus_whole: "give mpirun --bind-to none",
        keep_gpus_whole: None,
    },
    // Ahead of MPICH, whose variables PALS's users export for oneCCL.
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
        complete: |outer| number(&["PALS_NODEID"]).map(|node| outer.node_rank = node),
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
        cpu_source: truth_under_flux,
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
        cpu_source: truth_under_srun,
        once_per_node: "srun -N NODES -n NODES --ntasks-per-node=1 --whole --cpu-bind=none",
        keep_cpus_whole: "give srun --cpu-bind=none",
        keep_gpus_whole: Some(
            "give srun --gpus-per-node in place of --gpus-per-task and --gpu-bind, and unset SLURM_TRES_PER_TASK and SLURM_TRES_BIND",
        ),
    },
    Launcher {
        name: "pbsdsh",
        // The job's script is task 1. PBS Pro writes the others' numbers in hex.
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
    /// Whether the launcher should get PMI's `finalize` for a rank that has ended without sending
    /// it. Most would think that the rank had failed. Flux does not, and it kills the whole job if
    /// it cannot deliver its reply because the rank has ended.
    pub fn needs_finalize(&self) -> bool {
        self.name != FLUX
    }

    pub(super) fn runs_as(&self, process: &Process) -> bool {
        self.daemons.iter().any(|name| process.program.starts_with(name))
    }

    pub fn daemon(&self) -> Option<Process> {
        processes::ancestors().find(|process| self.runs_as(process))
    }
}

/// Which of the `eligible` launchers started us. Variables alone cannot say: after
/// `mpiexec flux start`, every task of `flux run` has MPICH's local rank 0.
pub(super) fn innermost(eligible: impl Fn(&Launcher) -> bool) -> Option<&'static Launcher> {
    let has_started_us = |launcher: &&Launcher| eligible(launcher) && (launcher.is_here)();
    let first = LAUNCHERS.iter().find(has_started_us)?;
    let is_around = |it: &&Launcher| (it.is_here)() || it.job.and_then(variable).is_some();
    let around: Vec<_> = LAUNCHERS.iter().filter(is_around).collect();
    let nearest = || {
        processes::ancestors()
            .find_map(|process| around.iter().copied().find(|it| it.runs_as(&process)))
    };
    match (around.len() > 1).then(nearest).flatten() {
        Some(launcher) => Some(launcher).filter(has_started_us),
        None => Some(first),
    }
}

/// How a job of this manager starts one steprun on each of its nodes.
pub fn once_per_node(manager: &str) -> &'static str {
    let name = if manager == "flux" { FLUX } else { "Open MPI" };
    LAUNCHERS.iter().find(|launcher| launcher.name == name).map_or("", |it| it.once_per_node)
}

pub const SRUN: &str = "srun";
const FLUX: &str = "Flux";

/// The shell of `srun --pty` has a task's variables, but launches steps as a batch script does.
fn is_task_of_srun() -> bool {
    // The variable alone is also in the tasks of an srun that such a shell runs.
    let is_shell =
        || variable("SLURM_PTY_PORT").is_some() && std::fs::File::open("/dev/tty").is_ok();
    variable("SLURM_STEP_NUM_TASKS").is_some() && !is_shell()
}

/// Flux makes no cpuset. Its shell's affinity is the job; where that is hidden, ours must do.
fn truth_under_flux() -> CpuSource {
    let sees_shell = processes::ancestors().any(|process| process.program == "flux-shell");
    if sees_shell { CpuSource::Cpuset } else { CpuSource::Process }
}

/// Tasks that all have one mask have the step's CPUs, even at a site that makes no cpuset.
fn truth_under_srun() -> CpuSource {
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
