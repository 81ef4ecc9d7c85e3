//! Whether the launcher has already divided the node. Ranks that saw different parts of it would
//! make plans that do not fit together.

use std::process::Command;

use serde_json::Value;

use super::{Launcher, Outer, SRUN, number, variable};
use crate::allocation::{Allocation, Truth};
use crate::limits::MAX_GPUS;
use crate::message::{Notice, Refusal};
use crate::node::Node;
use crate::node::gres_conf::brackets;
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
    ensure_has_all(srun, allocation, number(&["SLURM_GPUS_ON_NODE"])?.unwrap_or(0))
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

/// Only its broker knows the job's GPUs, so it is asked only if ours could be a part of them.
pub(super) fn by_flux(flux: &Launcher, allocation: &Allocation) -> Verdict {
    match narrowing_variable(allocation).and_then(|_| gpus_of_flux_job()) {
        Some(all) => ensure_has_all(flux, allocation, all),
        None => unless_narrowed(flux, allocation),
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

fn ensure_has_all(launcher: &Launcher, allocation: &Allocation, all: usize) -> Verdict {
    match allocation.gpus.len() {
        ours if ours >= all => Ok(None),
        ours => Err(split(launcher, &format!(": this rank has {ours} of the node's {all}"))),
    }
}

fn split(launcher: &Launcher, how: &str) -> Refusal {
    Refusal::new(format!("{} has already split the GPUs{how}", launcher.name))
        .remedy(launcher.keep_gpus_whole.unwrap_or_default())
}

/// How many it has on this node. Its resource set lists nodes by the ranks of their brokers.
fn gpus_of_flux_job() -> Option<usize> {
    let ask = |words: &[&str]| {
        let output = Command::new("flux").args(words).output().ok()?;
        String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
    };
    let resources = ask(&["job", "info", &variable("FLUX_JOB_ID")?, "R"])?;
    let resources: Value = serde_json::from_str(&resources).ok()?;
    let ids = |set: &Value| Some(format!("[{}]", set.as_str()?.trim_matches(['[', ']'])));
    let here = match resources["execution"]["R_lite"].as_array()?.as_slice() {
        [alike] => alike,
        kinds => {
            let broker = ask(&["getattr", "rank"])?;
            let has_us = |ranks: String| brackets::contains(&ranks, broker.trim()).unwrap_or(false);
            kinds.iter().find(|kind| ids(&kind["rank"]).is_some_and(has_us))?
        }
    };
    let Some(gpus) = ids(&here["children"]["gpu"]) else { return Some(0) };
    Some(brackets::expand(&gpus, MAX_GPUS).ok()?.len())
}
