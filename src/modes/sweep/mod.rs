//! A sweep: one step for each item.
//!
//! The `coordinator` decides which item goes where, and the `tally` counts and logs their ends. A
//! `runner` starts the items on one node. The two sides talk as `protocol` says.
//!
//! The runner is in the coordinator's own process, except in a Slurm job. There `srun` starts a
//! steprun on each of the `nodes`, which runs `serve`, and `remote` is the coordinator's end.

mod coordinator;
mod item_observer;
pub mod items;
mod joblog;
mod nodes;
mod placeholders;
mod progress;
mod protocol;
mod remote;
mod runner;
mod scripts;
mod serve;
mod stream;
mod summary;
mod tally;

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::PollFd;
use steprun_ledger::{Calls, HoldRequest, Ticket};
use steprun_plan::Plan;
use steprun_plan::message::Notice;

use self::coordinator::Coordinator;
use self::items::Items;
use self::joblog::JobLog;
use self::nodes::SlurmSteps;
use self::progress::Bar;
use self::protocol::{Command, Event};
use self::remote::RemoteRunners;
use self::runner::Runner;
pub use self::serve::serve;
use self::tally::Tally;
use super::plain::{self, Surroundings};
use crate::exec::supervise::messages::Messages;
use crate::exec::supervise::signals::{self, Signals};
use crate::slurm;
use crate::spec::targets::{enclosing_array, job_field};
use crate::spec::{Item, StepSpec};
use crate::step::Step;
use crate::step::admit;
use crate::step::facts::Facts;

const REDRAW_EVERY: Duration = Duration::from_millis(250);
/// How often a sweep with nothing else to do looks whether its record is still in the ledger.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Which nodes an item's step may have.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// The sweep has chosen this node for it.
    ThisNode,
    /// Those that its flags and the job give it, as for a step outside a sweep.
    AsAsked,
}

/// The coordinator's way to its runners, which it knows by their nodes' numbers.
trait Runners {
    fn send(&mut self, node: usize, command: Command);
    /// Returns the events that have come since the last call. Never blocks.
    fn receive(&mut self) -> Vec<(usize, Event)>;
    /// There may be new events once one of these is ready, or after `SIGCHLD`.
    fn descriptors(&self) -> Vec<PollFd<'_>>;
}

/// The process that the user started.
struct Sweep<'a> {
    coordinator: Coordinator<'a>,
    /// The sweep is a step of its own, which holds nothing, so that `stepctl` can name it.
    ticket: Ticket,
    step: Step<'a>,
    bar: Bar,
    signals: &'a Signals,
    began: Instant,
}

pub fn run(step: Step<'_>, items: &Items) -> Result<u8> {
    let Step { spec, facts, .. } = step;
    if spec.is_dry_run() {
        return launch(step, preview(spec, facts, items)?);
    }
    spec.ensure_can_launch()?;
    placeholders::check(spec, items)?;
    let logger = spec.logger();
    let steps = SlurmSteps::plan(spec, facts)?;
    let mut done = vec![false; items.indices.len()];
    let log = match &spec.sweep.joblog {
        Some(path) => Some(JobLog::open(path, spec, items, &mut done)?),
        None => None,
    };
    let tally = Tally::new(items, log, done, spec.sweep.retries.unwrap_or(0).into());
    let ticket = enter_ledger(step)?;
    let template = Item {
        sweep: Some(ticket.step_id.clone()),
        array_id: array_id(facts, &ticket),
        ..Item::default()
    };
    let signals = &Signals::block()?;
    let remote = match &steps {
        Some(steps) if tally.has_more() => {
            logger.say_all(&steps.describe());
            let sruns = steps.calls.iter().map(|call| call.command(spec));
            Some((RemoteRunners::start(sruns.collect::<Result<_>>()?)?, steps))
        }
        _ => None,
    };
    let subject = format!("sweep {} ({})", ticket.step_id, spec.step_name());
    signals.name_canceller(Messages::new(logger, subject), spec.sweep.detach);
    let mut sweep = Sweep {
        coordinator: Coordinator::new(tally, template, logger),
        ticket,
        step,
        bar: Bar::new(spec.step.quiet),
        signals,
        began: Instant::now(),
    };
    let is_watched = sweep.bar.is_wanted() || spec.sweep.detach;

    let here = [this_node(facts)];
    if let Some((mut runners, steps)) = remote {
        sweep.drive(&steps.nodes, &mut runners)?;
        runners.finish(signals)?;
        if sweep.coordinator.has_reached_no_node() && steps.has_ours {
            logger.say(&slurm::without_srun("srun did not start the sweep"));
            sweep.drive(&here, &mut Runner::new(step, Reach::ThisNode, signals)?)?;
        }
    } else {
        sweep.drive(&here, &mut Runner::new(step, Reach::AsAsked, signals)?)?;
    }

    sweep.bar.clear();
    if sweep.coordinator.stopped_with.is_none() {
        sweep.tell_id();
    }
    let Sweep { coordinator, ticket, began, .. } = sweep;
    summary::say(&coordinator, &ticket.step_id, began.elapsed(), is_watched, logger);
    drop(ticket);
    signals.die_if_interrupted();
    Ok(coordinator.stopped_with.unwrap_or(coordinator.tally.highest_status))
}

/// For `--dry-run`: makes the checks that a launch makes, and says where the items would run.
fn preview(spec: &StepSpec, facts: &Facts, items: &Items) -> Result<Reach> {
    placeholders::check(spec, items)?;
    let Some(steps) = SlurmSteps::plan(spec, facts)? else { return Ok(Reach::AsAsked) };
    spec.logger().say_all(&steps.describe());
    Ok(Reach::ThisNode)
}

/// Runs one item's step in this process, or shows the plan that an item would have.
fn launch(step: Step<'_>, reach: Reach) -> Result<u8> {
    match reach {
        Reach::ThisNode => plain::run_on_this_node(step),
        Reach::AsAsked => plain::run(step, Surroundings::default()),
    }
}

fn enter_ledger(step: Step<'_>) -> Result<Ticket> {
    let Step { spec, facts, .. } = step;
    let request = HoldRequest {
        name: spec.step_name(),
        predecessor: step.predecessor.cloned(),
        ..HoldRequest::default()
    };
    let say = |notice: &Notice| spec.logger().say(notice);
    let (ticket, _) =
        admit::ledger(facts)?.admit(&request, Calls::saying(&say), |_| Ok(Plan::default()))?;
    Ok(ticket)
}

/// What `%A` stands for in all the items. Inside an element of a job array, or an item of another
/// sweep, it names that element, whose siblings run sweeps with the same indices.
fn array_id(facts: &Facts, ticket: &Ticket) -> String {
    let is_in_a_task = facts.allocation.parent_step.is_some();
    match enclosing_array(|name| std::env::var(name).ok(), is_in_a_task) {
        Some((array, index)) => format!("{array}_{index}"),
        None => job_field(&facts.allocation, &ticket.step_id),
    }
}

fn this_node(facts: &Facts) -> String {
    let of_slurm = facts.allocation.slurm.as_ref().map(|job| &job.node_name);
    of_slurm.or(facts.node.name.as_ref()).cloned().unwrap_or_else(|| "localhost".into())
}

impl Sweep<'_> {
    /// The event loop. Returns when no item runs and none is left to start.
    fn drive(&mut self, nodes: &[String], runners: &mut dyn Runners) -> Result<()> {
        self.coordinator.begin_on(nodes);
        let mut redraw_at = self.began;
        self.ticket.show(&self.coordinator.tally.progress);
        loop {
            self.exchange(runners);
            if self.coordinator.is_over() {
                return Ok(());
            }
            if redraw_at <= Instant::now() {
                let seconds = self.began.elapsed().as_secs();
                self.bar.draw(
                    &self.coordinator.tally.progress,
                    self.coordinator.running(),
                    seconds,
                );
                let pause = if self.bar.is_wanted() { REDRAW_EVERY } else { LOOK_EVERY };
                redraw_at = Instant::now() + pause;
            }
            match self.signals.wait_for_any(runners.descriptors(), Some(redraw_at))? {
                None | Some(libc::SIGWINCH | libc::SIGCHLD) => {}
                Some(signal) => {
                    self.coordinator.signal(signal);
                    self.send_commands(runners);
                    if signal == libc::SIGTSTP {
                        self.bar.clear();
                        signals::suspend();
                    }
                }
            }
        }
    }

    /// Takes in the runners' events, and sends the commands that follow from them.
    fn exchange(&mut self, runners: &mut dyn Runners) {
        let progress_before = self.coordinator.tally.progress.clone();
        self.coordinator.is_unlisted = self.ticket.is_unlisted();
        for (node, event) in runners.receive() {
            self.coordinator.handle(node, event);
        }
        if self.coordinator.is_unlisted {
            // If this fails, it is tried again at the next look, and the items say what is wrong.
            let _ = self.ticket.list_again();
        }
        if self.coordinator.is_unlisted || self.coordinator.tally.progress != progress_before {
            self.ticket.show(&self.coordinator.tally.progress);
        }
        if self.coordinator.is_sound {
            self.tell_id();
        }
        self.send_commands(runners);
    }

    fn send_commands(&mut self, runners: &mut dyn Runners) {
        for (node, command) in self.coordinator.take_commands() {
            runners.send(node, command);
        }
    }

    /// Tells `--async` the sweep's id, now that the request is known to be sound.
    fn tell_id(&mut self) {
        self.step.observer.queued(&self.step.facts.allocation, &self.ticket.step_id);
    }
}
