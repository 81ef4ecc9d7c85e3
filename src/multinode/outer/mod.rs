//! The outer launcher: a program such as `mpirun` or `srun` that has started this steprun, and
//! usually other copies of it too. steprun has no network transport, so a step reaches other nodes
//! only through such a launcher.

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

/// The variable that tells a task which outer launcher started the task's steprun.
pub const OUTER_VARIABLE: &str = "STEPRUN_OUTER";

/// This process's position among the processes that an outer launcher, such as `mpirun` or `srun`,
/// started. An optional field is `None` if the launcher does not give that figure.
#[derive(Clone, Copy)]
pub struct Outer {
    pub launcher: &'static Launcher,
    pub rank: usize,
    /// How many processes the outer launcher, such as `mpirun`, started on all nodes together.
    pub size: Option<usize>,
    pub local_rank: Option<usize>,
    pub local_size: Option<usize>,
    pub node_rank: Option<usize>,
    pub nodes: Option<usize>,
}

impl Outer {
    /// Returns this process's position among those that a launcher such as `mpirun` or `srun`
    /// started, or `None` if no launcher started it.
    ///
    /// Inside a task of another step, only a launcher that the task itself ran counts. The
    /// variables of a launcher around that step, and the Slurm variables that steprun gives its
    /// tasks, are ignored.
    pub fn find(allocation: &Job) -> Result<Option<Self>, Refusal> {
        let within_task = allocation.parent_step.is_some();
        let under_srun =
            !within_task && allocation.slurm.as_ref().is_some_and(|job| job.within_step);
        // `LAUNCHERS` lists inner launchers, such as `mpirun`, before outer ones, such as `srun`.
        // So the launchers that a task could have run are those before the launcher of the
        // enclosing step.
        let of_enclosing_step = if within_task { variable(OUTER_VARIABLE) } else { None };
        let mut eligible = Vec::new();
        for launcher in &LAUNCHERS {
            if of_enclosing_step.as_deref() == Some(launcher.name) {
                break;
            }
            if launcher.name != SRUN || under_srun {
                eligible.push(launcher.name);
            }
        }
        let Some(launcher) = launchers::innermost(|launcher| eligible.contains(&launcher.name))
        else {
            return Ok(None);
        };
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

    /// Refuses a rank, size and local rank that contradict each other.
    fn check(&self) -> Result<(), Refusal> {
        // Open MPI 5 gives local ranks in the order in which it maps processes to sockets or cores,
        // so any rank but 0 may have a local rank above its rank.
        let may_be_reordered = self.rank > 0 && self.local_size > self.local_rank;
        let fault = match (self.size, self.local_rank) {
            (Some(size), _) if self.rank >= size => format!("rank {} of {size}", self.rank),
            (_, Some(local)) if local > self.rank && !may_be_reordered => {
                format!("rank {} and local rank {local}", self.rank)
            }
            _ => return Ok(()),
        };
        let Launcher { name, rank, size, local_rank, .. } = self.launcher;
        Err(Refusal::bad_launcher(format!("{name}'s variables make this process {fault}"))
            .remedy(format!("do not change {}", [*rank, size, local_rank].concat().join(", "))))
    }

    /// Returns how many steprun processes the outer launcher, such as `mpirun`, started on this
    /// node. If the launcher does not say, an even share of all those processes is assumed, so that
    /// each can still tell that it is not alone.
    pub fn copies_here(&self) -> usize {
        let even_share = match (self.size, self.nodes) {
            (Some(size), Some(nodes)) if nodes > 0 => size.div_ceil(nodes),
            _ => 1,
        };
        self.local_size.unwrap_or(even_share).max(self.local_rank.unwrap_or(0) + 1)
    }

    /// Returns those of this process's variables through which a parallel program would find the
    /// launcher, such as `mpirun`, that started this process.
    pub fn contact_variables(&self) -> impl Iterator<Item = &'static str> {
        let names = self.launcher.rank.iter().copied().chain(["PMI_FD", "PMIX_RANK"]);
        names.filter(|name| variable(name).is_some())
    }

    /// Returns values that are the same for every process that one run of `mpirun` or the like has
    /// started, and differ from those of any other run. Returns `None` if that program sets no such
    /// values.
    pub fn identity(&self) -> Option<Vec<String>> {
        let parts: Option<Vec<_>> = self.launcher.identity.iter().map(|it| variable(it)).collect();
        parts.filter(|parts| !parts.is_empty())
    }
}

/// Returns where `--per-rank` must read the job's CPUs from, under the launcher, such as `mpirun`,
/// that started this process.
pub fn cpu_source() -> CpuSource {
    launchers::innermost(|_| true).map_or(CpuSource::Process, |launcher| (launcher.cpu_source)())
}

/// Returns the value of an environment variable. An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
    Some(value.to_string_lossy().into_owned())
}

/// Returns a variable's value in `environment`, which is the text of another process's
/// `/proc/PID/environ`.
fn value_in<'a>(environment: &'a str, name: &str) -> Option<&'a str> {
    environment.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

/// Parses the first of the variables `names` that is set, as a whole number.
pub fn number(names: &[&str]) -> Result<Option<usize>, Refusal> {
    let Some((name, text)) = names.iter().find_map(|name| Some((name, variable(name)?))) else {
        return Ok(None);
    };
    let number = text.parse::<u32>().map_err(|_| unusable(name, &text, "a whole number"))?;
    Ok(Some(number as usize))
}

/// Expands a Slurm variable such as `2(x3),1` into a count for each node. The list is empty if the
/// variable is not set.
pub fn counts_by_node(name: &str) -> Result<Vec<usize>, Refusal> {
    let Some(text) = variable(name) else { return Ok(Vec::new()) };
    let counts =
        PerNode::parse(&text).map(|counts| counts.each().take(MAX_TASKS + 1).collect::<Vec<_>>());
    match counts {
        Ok(counts) if counts.len() <= MAX_TASKS => Ok(counts),
        _ => Err(unusable(name, &text, "a list of counts such as 2(x3),1")),
    }
}

fn unusable(name: &str, text: &str, expected: &str) -> Refusal {
    Refusal::bad_launcher(format!("{name}={text} is not {expected}"))
        .remedy("correct it, or unset it")
}
