//! A sweep runs one step for each item of an array, a file or a grid.
//!
//! The `coordinator` decides which item goes to which node, and the `tally` counts and logs the
//! items' ends. On each node one process, the `runner`, launches all the items there: it reserves
//! an item's resources, makes its cgroups and forks a process to supervise its tasks. The
//! coordinator and the runners exchange the messages of `protocol`.
//!
//! Outside Slurm, the coordinator and the one runner share the process that the user started. In a
//! Slurm job, `srun` starts a runner on each of the `nodes`; `serve` is that runner's end of the
//! connection, and `remote` is the coordinator's.

mod braces;
mod coordinator;
mod event_loop;
pub mod items;
mod joblog;
pub mod label;
mod main_process;
mod nodes;
mod placeholders;
mod preview;
mod progress;
mod protocol;
mod remarks;
mod remote;
pub mod request;
mod runner;
mod running;
mod scripts;
mod serve;
mod slips;
mod stream;
mod summary;
mod tally;

use anyhow::Result;

use self::items::Items;
use self::joblog::JobLog;
use self::main_process::MainProcess;
use self::nodes::SlurmSteps;
use self::remote::RemoteRunners;
pub use self::serve::serve;
use self::tally::Tally;
use crate::exec::launcher;
use crate::slurm;
use crate::step::Step;
use crate::step::admit;
use crate::step::facts::Facts;

/// Whether a sweep's item must run on this node alone, or may use other nodes of the job.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// The sweep has chosen this node for its item, which must run on this node alone.
    ThisNode,
    /// The sweep's item may run on whichever of the job's nodes its flags ask for, like a step
    /// outside a sweep.
    AsAsked,
}

/// Runs the sweep that the user has started, and returns its exit status.
pub fn run(step: Step<'_>, mut items: Items) -> Result<u8> {
    let Step { spec, facts, logger, .. } = step;
    logger.say_all(&items.notices);
    if !spec.is_dry_run() {
        spec.ensure_can_launch()?;
    }
    placeholders::check(spec, &items)?;
    logger.say_all(&slips::notices(spec, &items));
    let slurm_steps = SlurmSteps::plan(spec, facts)?;
    if spec.is_dry_run() {
        return preview::show(step, items, slurm_steps.as_ref());
    }

    let mut log = None;
    let mut done = vec![false; items.count()];
    if let Some(path) = &spec.sweep.joblog {
        let (opened, logged_as_done) = JobLog::open(path, spec, &mut items)?;
        log = Some(opened);
        done = logged_as_done;
    }
    let tally = Tally::new(&items, log, done, spec.sweep.retries.unwrap_or(0).into());
    let has_work = tally.has_more();
    let ticket = admit::list_without_hold(step, None)?;
    let signals = launcher::block_signals(facts)?;
    let mut sweep = MainProcess::new(step, tally, ticket, &signals);

    match slurm_steps {
        Some(steps) if has_work => run_through_srun(&mut sweep, step, &steps)?,
        _ => sweep.run_here(Reach::AsAsked)?,
    }
    let status = sweep.finish();
    signals.die_if_interrupted();
    Ok(status)
}

/// Runs the sweep's items on the nodes of a Slurm job, or on this node alone if `srun` can start
/// steprun on none of them.
fn run_through_srun(sweep: &mut MainProcess, step: Step<'_>, steps: &SlurmSteps) -> Result<()> {
    step.logger.say_all(&steps.describe());
    let sruns = steps.calls.iter().map(|call| call.command(step.spec)).collect::<Result<_>>()?;
    sweep.run_on_nodes(&steps.nodes, RemoteRunners::start(sruns)?)?;
    if sweep.has_reached_no_node() && steps.has_ours {
        step.logger.say(&slurm::without_srun("srun did not start the sweep"));
        sweep.run_here(Reach::ThisNode)?;
    }
    Ok(())
}

/// Returns this node's name, as Slurm knows it if there is a Slurm job.
fn this_node(facts: &Facts) -> String {
    let in_slurm = facts.allocation.slurm.as_ref().map(|job| &job.node_name);
    in_slurm.or(facts.node.name.as_ref()).cloned().unwrap_or_else(|| "localhost".into())
}
