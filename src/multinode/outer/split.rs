//! Checks whether the launcher that started steprun, such as `mpirun`, has already divided the
//! node's CPUs or GPUs among its ranks. Under `--per-rank` every rank plans the whole node, and
//! ranks that saw different parts of the node would make plans that do not fit together.

use steprun_discover::job::{CpuSource, Job};
use steprun_plan::message::Refusal;
use steprun_plan::node::Node;
use steprun_plan::node::visibility::SELECTORS;

use super::{Launcher, Outer, SRUN, flux, number, value_in, variable};

/// The result of checking whether a launcher such as `mpirun` has divided the node's GPUs among its
/// ranks. `Err` means that it has, and `Ok(None)` that it has not. `Ok(Some(refusal))` means that
/// it may have, and the refusal applies only if the step's own plan divides the GPUs too.
type Verdict = Result<Option<Refusal>, Refusal>;
pub(super) type GpuCheck = fn(&Outer, &Job) -> Verdict;

impl Outer {
    /// Checks that this rank sees all of the job's CPUs and GPUs on the node.
    pub fn ensure_node_is_whole(&self, allocation: &Job) -> Verdict {
        if self.copies_here() == 1 {
            return Ok(None);
        }
        let launcher = self.launcher;
        let doubt = (launcher.check_gpus)(self, allocation)?;
        let has_only_a_count = launcher.name == SRUN && allocation.cpu_count.is_some();
        if has_only_a_count && (launcher.cpu_source)() == CpuSource::Cpuset {
            let cause = "srun has already split the CPUs, and no cpuset tells which are the job's";
            return Err(Refusal::bad_launcher(cause).remedy(launcher.keep_cpus_whole));
        }
        Ok(doubt)
    }

    /// Adds advice to the refusal of a plan that did not fit, if the job's share of the node is
    /// small enough that `mpirun` or the like may have divided the node among its ranks without
    /// steprun noticing.
    pub fn with_advice(&self, mut refusal: Refusal, node: &Node, job: &Job) -> Refusal {
        let Launcher { name, keep_cpus_whole, keep_gpus_whole, .. } = self.launcher;
        let ranks = self.copies_here();
        for (kind, remedy, ours, all) in [
            ("GPUs", *keep_gpus_whole, job.gpus.len(), node.gpus.len()),
            ("CPUs", Some(*keep_cpus_whole), job.cpus.len(), node.cpus().len()),
        ] {
            let may_be_one_share = ranks > 1 && ours > 0 && ours * ranks <= all;
            if may_be_one_share && let Some(remedy) = remedy {
                refusal =
                    refusal.detail(format!("if {name} has already split the {kind}: {remedy}"));
            }
        }
        refusal
    }
}

/// Checks whether `srun` has divided the GPUs, by comparing this rank's with `SLURM_GPUS_ON_NODE`.
pub(super) fn by_srun(srun: &Outer, allocation: &Job) -> Verdict {
    let ours = allocation.gpus.len();
    let all = number(&["SLURM_GPUS_ON_NODE"])?.unwrap_or(0);
    if ours < all {
        return Err(split(srun, &format!(": this rank has {ours} of the node's {all}")));
    }
    Ok(None)
}

/// Checks whether MPICH's launcher has divided the GPUs. Its GPU options show in its daemon's
/// command line, with a negative number if the user did not give them.
pub(super) fn by_mpich(mpich: &Outer, allocation: &Job) -> Verdict {
    let title = mpich.launcher.daemon().and_then(|daemon| daemon.title()).unwrap_or_default();
    for option in ["--gpus-per-proc", "--gpu-subdevs-per-proc"] {
        let value = title.split('\0').skip_while(|word| *word != option).nth(1);
        if value.is_some_and(|value| value.parse::<u32>().is_ok()) {
            return Err(split(mpich, &format!(", by {option}")));
        }
    }
    by_variable(mpich, allocation)
}

/// Checks whether Flux has divided the GPUs. Flux sets the visibility variable itself, either to
/// all the job's GPUs on the node or, with its option `gpu-affinity`, to each rank's own.
pub(super) fn by_flux(outer: &Outer, allocation: &Job) -> Verdict {
    let Some(list) = narrowing_variable(allocation).and_then(variable) else { return Ok(None) };
    let node_has_as_many_for_each_rank =
        allocation.gpus.len() * outer.copies_here() <= allocation.openable_gpus.len();
    if !node_has_as_many_for_each_rank || flux::names_all_gpus(outer, &list) {
        return Ok(None);
    }
    by_variable(outer, allocation)
}

/// Checks whether a variable such as `CUDA_VISIBLE_DEVICES` may differ between the ranks. If the
/// daemon of `mpirun` or the like has the same value, every rank has inherited that value.
pub(super) fn by_variable(outer: &Outer, allocation: &Job) -> Verdict {
    let Some(name) = narrowing_variable(allocation) else { return Ok(None) };
    let of_daemon = outer.launcher.daemon().and_then(|daemon| daemon.environment());
    if of_daemon.is_some_and(|all| value_in(&all, name) == variable(name).as_deref()) {
        return Ok(None);
    }
    let ours = allocation.gpus.len();
    let open = allocation.openable_gpus.len();
    let Launcher { name: launcher, keep_gpus_whole, .. } = outer.launcher;
    let undo = keep_gpus_whole.map(|undo| format!("{undo}, and ")).unwrap_or_default();
    let cause = format!("{launcher} or a script may have already split the GPUs");
    Ok(Some(
        Refusal::bad_launcher(cause)
            .detail(format!("{name} leaves this rank {ours} of the node's {open}"))
            .detail(format!("if each rank has its own, {undo}let steprun alone set {name}"))
            .remedy("if all ranks have the same, list them in --allocation"),
    ))
}

/// Returns the variable, such as `CUDA_VISIBLE_DEVICES`, that leaves this rank some, but not all,
/// of the GPUs that it can open.
fn narrowing_variable(allocation: &Job) -> Option<&'static str> {
    let has_some = (1..allocation.openable_gpus.len()).contains(&allocation.gpus.len());
    SELECTORS.into_iter().find(|name| has_some && allocation.sources.gpus.ends_with(name))
}

fn split(Outer { launcher, .. }: &Outer, how: &str) -> Refusal {
    Refusal::bad_launcher(format!("{} has already split the GPUs{how}", launcher.name))
        .remedy(launcher.keep_gpus_whole.unwrap_or_default())
}
