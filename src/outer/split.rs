//! Whether the launcher has already divided the node. Ranks that saw different parts of it would
//! make plans that do not fit together.

use super::{Launcher, Outer, SRUN, number};
use crate::allocation::{Allocation, Truth};
use crate::message::{Notice, Refusal};
use crate::node::Node;
use crate::node::visibility::SELECTORS;

/// A refusal if this rank has only some of the job's GPUs on this node, and a warning if it may.
type Verdict = Result<Option<Notice>, Refusal>;
pub(super) type GpuCheck = fn(&Launcher, &Allocation) -> Verdict;

impl Outer {
    pub fn ensure_node_is_whole(&self, allocation: &Allocation) -> Verdict {
        if self.copies_here() == 1 {
            return Ok(None);
        }
        let launcher = self.launcher;
        let doubt = (launcher.check_gpus)(launcher, allocation)?;
        let has_only_a_count = launcher.name == SRUN && allocation.cpu_count.is_some();
        if has_only_a_count && (launcher.truth)() == Truth::Cpuset {
            let cause = "srun has already split the CPUs, and no cpuset tells which are the job's";
            return Err(Refusal::new(cause).remedy(launcher.keep_cpus_whole));
        }
        Ok(doubt)
    }

    /// For a plan that failed, perhaps because of a split that does not show.
    pub fn with_advice(&self, mut refusal: Refusal, node: &Node, ours: &Allocation) -> Refusal {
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

pub(super) fn by_srun(srun: &Launcher, allocation: &Allocation) -> Verdict {
    match (allocation.gpus.len(), number(&["SLURM_GPUS_ON_NODE"])?.unwrap_or(0)) {
        (ours, all) if ours >= all => Ok(None),
        (ours, all) => Err(split(srun, &format!(": this rank has {ours} of the node's {all}"))),
    }
}

/// The options show in its daemon's title, with a negative number if they were not given.
pub(super) fn by_mpich(mpich: &Launcher, _: &Allocation) -> Verdict {
    let title = mpich.daemon().and_then(|daemon| daemon.title()).unwrap_or_default();
    let value = |option: &str| title.split('\0').skip_while(|word| *word != option).nth(1);
    let is_given = |&option: &&str| value(option).is_some_and(|it| it.parse::<u32>().is_ok());
    match ["--gpus-per-proc", "--gpu-subdevs-per-proc"].into_iter().find(is_given) {
        Some(option) => Err(split(mpich, &format!(", by {option}"))),
        None => Ok(None),
    }
}

/// For a launcher whose split looks just like a job's or a user's own list.
pub(super) fn unless_narrowed(launcher: &Launcher, allocation: &Allocation) -> Verdict {
    let Some(variable) = narrowing_variable(allocation) else { return Ok(None) };
    let (ours, open) = (allocation.gpus.len(), allocation.openable_gpus.len());
    Ok(Some(Notice::warning(format!(
        "{} may have already split the GPUs, as {variable} leaves this rank {ours} of the node's {open}; \
         if so, {}, and if not, list them in --allocation",
        launcher.name,
        launcher.keep_gpus_whole.unwrap_or_default()
    ))))
}

fn narrowing_variable(allocation: &Allocation) -> Option<&'static str> {
    let has_some = (1..allocation.openable_gpus.len()).contains(&allocation.gpus.len());
    SELECTORS.into_iter().find(|name| has_some && allocation.sources.gpus.ends_with(name))
}

fn split(launcher: &Launcher, how: &str) -> Refusal {
    Refusal::new(format!("{} has already split the GPUs{how}", launcher.name))
        .remedy(launcher.keep_gpus_whole.unwrap_or_default())
}
