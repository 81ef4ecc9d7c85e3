//! The launcher around steprun, which is the only way that a step reaches another node.

mod barrier;
mod confined_daemon;
mod flux;
mod handoff;
mod launchers;
mod layout;
mod master;
mod split;

use steprun_discover::job::{CpuSource, Job, PerNode};
use steprun_plan::limits::MAX_TASKS;
use steprun_plan::message::Refusal;

pub use self::barrier::{NodeBarrier, pmi_variables};
pub use self::handoff::{SrunHandoff, deal};
use self::launchers::LAUNCHERS;
pub use self::launchers::{Launcher, SRUN, once_per_node};
pub use self::layout::NodeRank;
pub use self::master::{Master, claim};

/// Names, in a task's environment, the launcher that started the task's steprun.
pub const OUTER_VARIABLE: &str = "STEPRUN_OUTER";

/// This process, as one of the copies that an outer launcher started.
#[derive(Clone, Copy)]
pub struct Outer {
    pub launcher: &'static Launcher,
    pub rank: usize,
    /// These are `None` where the launcher does not say.
    pub size: Option<usize>,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
    pub node_rank: Option<usize>,
    pub nodes: Option<usize>,
}

impl Outer {
    /// Within a task, only a launcher that the task ran counts: not one around the task's own
    /// step, and not the Slurm variables that steprun itself sets.
    pub fn find(allocation: &Job) -> Result<Option<Self>, Refusal> {
        let within_task = allocation.parent_step.is_some();
        let spent = variable(OUTER_VARIABLE).filter(|_| within_task);
        let under_srun =
            !within_task && allocation.slurm.as_ref().is_some_and(|job| job.within_step);
        let unspent = || LAUNCHERS.iter().take_while(|it| spent.as_deref() != Some(it.name));
        let eligible = |launcher: &Launcher| {
            unspent().any(|it| it.name == launcher.name) && (launcher.name != SRUN || under_srun)
        };
        let Some(launcher) = launchers::innermost(eligible) else { return Ok(None) };
        let Some(rank) = number(launcher.rank)? else { return Ok(None) };
        let mut outer = Self {
            launcher,
            rank,
            size: number(launcher.size)?,
            local_rank: number(launcher.local_rank)?,
            local_size: number(launcher.local_size)?,
            node_rank: None,
            nodes: None,
        };
        (launcher.complete)(&mut outer)?;
        outer.check()?;
        Ok(Some(outer))
    }

    fn check(&self) -> Result<(), Refusal> {
        // Open MPI 5 gives local ranks in the order in which it maps processes to sockets or cores,
        // so any but rank 0 may have a local rank above its rank.
        let is_reordered =
            |local| self.rank > 0 && self.local_size.is_some_and(|size| local < size);
        let fault = match (self.size, self.local_rank) {
            (Some(size), _) if self.rank >= size => format!("rank {} of {size}", self.rank),
            (_, Some(local)) if local > self.rank && !is_reordered(local) => {
                format!("rank {} and local rank {local}", self.rank)
            }
            _ => return Ok(()),
        };
        let Launcher { name, rank, size, local_rank, .. } = self.launcher;
        Err(Refusal::bad_launcher(format!("{name}'s variables make this process {fault}"))
            .remedy(format!("do not change {}", [*rank, size, local_rank].concat().join(", "))))
    }

    /// How many copies this node has. If the launcher does not say, this is an even share of the
    /// launch, so that every copy on the node can tell that it is not alone.
    pub fn copies_here(&self) -> usize {
        let even_share = match (self.size, self.nodes) {
            (Some(size), Some(nodes)) if nodes > 0 => size.div_ceil(nodes),
            _ => 1,
        };
        self.local_size.unwrap_or(even_share).max(self.local_rank.unwrap_or(0) + 1)
    }

    /// The variables by which a parallel program finds this launcher.
    pub fn contact_variables(&self) -> impl Iterator<Item = &'static str> {
        let names = self.launcher.rank.iter().copied().chain(["PMI_FD", "PMIX_RANK"]);
        names.filter(|name| variable(name).is_some())
    }

    /// The same for every copy of this launch, and for no other. `None` if the launcher has none.
    pub fn identity(&self) -> Option<Vec<String>> {
        let parts: Option<Vec<_>> = self.launcher.identity.iter().map(|it| variable(it)).collect();
        parts.filter(|parts| !parts.is_empty())
    }
}

/// Where `--per-rank` reads the job's CPUs.
pub fn cpu_source() -> CpuSource {
    launchers::innermost(|_| true).map_or(CpuSource::Process, |launcher| (launcher.cpu_source)())
}

pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// A variable's value in another process's `environment`.
fn value_in<'a>(environment: &'a str, name: &str) -> Option<&'a str> {
    environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

/// The first of these variables that is set.
pub fn number(names: &[&str]) -> Result<Option<usize>, Refusal> {
    let Some((name, text)) = names.iter().find_map(|name| Some((name, variable(name)?))) else {
        return Ok(None);
    };
    let number = text.parse::<u32>().map_err(|_| unusable(name, &text, "a whole number"))?;
    Ok(Some(number as usize))
}

/// One of Slurm's lists, such as `2(x3),1`, written out. Empty if it is not set.
pub fn counts_by_node(name: &str) -> Result<Vec<usize>, Refusal> {
    let Some(text) = variable(name) else { return Ok(Vec::new()) };
    let counts =
        PerNode::parse(&text).map(|counts| counts.each().take(MAX_TASKS + 1).collect::<Vec<_>>());
    (counts.ok().filter(|counts| counts.len() <= MAX_TASKS))
        .ok_or_else(|| unusable(name, &text, "a list of counts such as 2(x3),1"))
}

fn unusable(name: &str, text: &str, expected: &str) -> Refusal {
    Refusal::bad_launcher(format!("{name}={text} is not {expected}"))
        .remedy("correct it, or unset it")
}
