//! Whether the launcher has already divided the node. Ranks that saw different parts of it would
//! make plans that do not fit together.

use steprun_discover::job::{CpuSource, Job};
use steprun_plan::message::Refusal;
use steprun_plan::node::Node;
use steprun_plan::node::visibility::SELECTORS;

use super::{Launcher, Outer, SRUN, flux, number, value_in, variable};

/// An error if this rank has only some of the job's GPUs on this node. If it may have, the
/// refusal for a plan that divides them.
type Verdict = Result<Option<Refusal>, Refusal>;
pub(super) type GpuCheck = fn(&Outer, &Job) -> Verdict;

impl Outer {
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

    /// For a plan that failed, perhaps because of a split that does not show.
    pub fn with_advice(&self, mut refusal: Refusal, node: &Node, ours: &Job) -> Refusal {
        let (Launcher { name, keep_cpus_whole, keep_gpus_whole, .. }, ranks) =
            (self.launcher, self.copies_here());
        for (kind, remedy, ours, all) in [
            ("GPUs", *keep_gpus_whole, ours.gpus.len(), node.gpus.len()),
            ("CPUs", Some(*keep_cpus_whole), ours.cpus.len(), node.cpus().len()),
        ] {
            if let Some(remedy) = remedy.filter(|_| ranks > 1 && ours > 0 && ours * ranks <= all) {
                refusal =
                    refusal.detail(format!("if {name} has already split the {kind}: {remedy}"));
            }
        }
        refusal
    }
}

pub(super) fn by_srun(srun: &Outer, allocation: &Job) -> Verdict {
    match (allocation.gpus.len(), number(&["SLURM_GPUS_ON_NODE"])?.unwrap_or(0)) {
        (ours, all) if ours >= all => Ok(None),
        (ours, all) => Err(split(srun, &format!(": this rank has {ours} of the node's {all}"))),
    }
}

/// The options show in its daemon's title, with a negative number if they were not given.
pub(super) fn by_mpich(mpich: &Outer, allocation: &Job) -> Verdict {
    let title = mpich.launcher.daemon().and_then(|daemon| daemon.title()).unwrap_or_default();
    let value = |option: &str| title.split('\0').skip_while(|word| *word != option).nth(1);
    let is_given = |&option: &&str| value(option).is_some_and(|it| it.parse::<u32>().is_ok());
    match ["--gpus-per-proc", "--gpu-subdevs-per-proc"].into_iter().find(is_given) {
        Some(option) => Err(split(mpich, &format!(", by {option}"))),
        None => by_variable(mpich, allocation),
    }
}

/// Flux sets the visibility variable itself: to all of the job's GPUs on the node, or with its
/// option `gpu-affinity` to each rank's own.
pub(super) fn by_flux(outer: &Outer, allocation: &Job) -> Verdict {
    let Some(list) = narrowing_variable(allocation).and_then(variable) else { return Ok(None) };
    let node_has_as_many_for_each_rank =
        allocation.gpus.len() * outer.copies_here() <= allocation.openable_gpus.len();
    if !node_has_as_many_for_each_rank || flux::names_all_gpus(outer, &list) {
        return Ok(None);
    }
    by_variable(outer, allocation)
}

/// A list in a visibility variable is every rank's if the launcher's daemon has it too.
pub(super) fn by_variable(outer: &Outer, allocation: &Job) -> Verdict {
    let Some(name) = narrowing_variable(allocation) else { return Ok(None) };
    let of_daemon = outer.launcher.daemon().and_then(|daemon| daemon.environment());
    if of_daemon.is_some_and(|all| value_in(&all, name) == variable(name).as_deref()) {
        return Ok(None);
    }
    let (ours, open) = (allocation.gpus.len(), allocation.openable_gpus.len());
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

fn narrowing_variable(allocation: &Job) -> Option<&'static str> {
    let has_some = (1..allocation.openable_gpus.len()).contains(&allocation.gpus.len());
    SELECTORS.into_iter().find(|name| has_some && allocation.sources.gpus.ends_with(name))
}

fn split(Outer { launcher, .. }: &Outer, how: &str) -> Refusal {
    Refusal::bad_launcher(format!("{} has already split the GPUs{how}", launcher.name))
        .remedy(launcher.keep_gpus_whole.unwrap_or_default())
}
