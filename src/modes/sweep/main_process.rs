//! The process in which the user has started a sweep. It hands the items out to nodes, shows the
//! sweep's progress, and takes the user's signals.

use std::time::{Duration, Instant};

use anyhow::Result;
use steprun_ledger::{SweepProgress, Ticket};

use super::coordinator::{Coordinator, SweepSettings};
use super::event_loop::Controller;
use super::progress::ProgressBar;
use super::protocol::{Command, Event};
use super::remote::RemoteRunners;
use super::request::SweepRequest;
use super::tally::Tally;
use super::{Reach, runner, summary, this_node};
use crate::exec::supervise::messages::Messages;
use crate::exec::supervise::signals::{self, Signals};
use crate::spec::targets::{enclosing_array, job_field};
use crate::step::Step;
use crate::step::facts::Facts;

const REDRAW_INTERVAL: Duration = Duration::from_millis(250);
/// How often a sweep with nothing else to do checks that its record is still in the ledger.
const RECORD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct MainProcess<'a> {
    step: Step<'a>,
    coordinator: Coordinator<'a>,
    /// The sweep's own record in the ledger, by which `stepctl` lists the sweep. The record
    /// reserves no resources.
    ticket: Ticket,
    /// The counts of the sweep's items that were last written to the sweep's record in the ledger,
    /// for `stepctl` to show.
    published: Option<SweepProgress>,
    signals: &'a Signals,
    bar: ProgressBar,
    began: Instant,
    redraw_at: Instant,
    /// Whether the waiting `steprun --async` has been sent the sweep's id.
    has_told_id: bool,
}

impl<'a> MainProcess<'a> {
    pub fn new(step: Step<'a>, tally: Tally<'a>, ticket: Ticket, signals: &'a Signals) -> Self {
        let Step { spec, facts, logger, .. } = step;
        let subject = format!("sweep {} ({})", ticket.step_id, spec.step_name());
        signals.name_canceller(Messages::new(logger, subject), spec.sweep.detach);
        let settings = SweepSettings {
            sweep_id: ticket.step_id.clone(),
            array_id: array_id(facts, &ticket),
            ends_on_failure: spec.sweep.ends_on_failure,
            logger,
        };
        Self {
            step,
            coordinator: Coordinator::new(tally, settings),
            ticket,
            published: None,
            signals,
            bar: ProgressBar::new(spec.step.quiet),
            began: Instant::now(),
            redraw_at: Instant::now(),
            has_told_id: false,
        }
    }

    /// Launches the sweep's remaining items from this process, and returns when they have ended.
    pub fn run_here(&mut self, reach: Reach) -> Result<()> {
        self.coordinator.begin_on(&[this_node(self.step.facts)]);
        runner::run(self.step, reach, self.signals, self)
    }

    /// Hands the sweep's remaining items to the steprun that `srun` has started on each of these
    /// nodes, and returns when the items have ended.
    pub fn run_on_nodes(&mut self, nodes: &[String], mut runners: RemoteRunners) -> Result<()> {
        self.coordinator.begin_on(nodes);
        loop {
            self.exchange_with(&mut runners);
            if self.coordinator.is_over() {
                return runners.finish(self.signals);
            }
            let deadline = self.prepare_to_sleep();
            let signal = self.signals.wait_for_any(runners.descriptors(), deadline)?;
            if let Some(SweepRequest::SetLimit(limit)) = SweepRequest::received(self.signals) {
                self.coordinator.set_limit(limit);
            }
            match signal {
                None | Some(libc::SIGCHLD | libc::SIGWINCH) => {}
                Some(signal) => {
                    self.take_signal(signal);
                    self.exchange_with(&mut runners);
                    self.act_on_signal(signal);
                }
            }
        }
    }

    /// Takes in the reports that have come from the nodes, and sends the commands that are due.
    fn exchange_with(&mut self, runners: &mut RemoteRunners) {
        for (node, command) in self.take_in(runners.receive()) {
            runners.send(node, &command);
        }
    }

    /// Whether the sweep has stopped only because `srun` could start steprun on none of its nodes.
    pub fn has_reached_no_node(&self) -> bool {
        self.coordinator.has_reached_no_node()
    }

    /// Prints the sweep's summary, takes the sweep off the list that `stepctl steps` shows, and
    /// returns the sweep's exit status.
    pub fn finish(mut self) -> u8 {
        self.bar.clear();
        if self.coordinator.stopped_with.is_none() {
            self.tell_id();
        }
        let Coordinator { tally, is_request_valid, stopped_with, .. } = &self.coordinator;
        // A sweep that was refused as a whole has printed the reason, which says all there is to say.
        let was_refused = !is_request_valid && tally.failed.is_empty() && tally.has_more();
        if !was_refused {
            let is_watched = self.bar.is_wanted() || self.step.spec.sweep.detach;
            let elapsed = self.began.elapsed();
            let notices = summary::summarise(tally, &self.ticket.step_id, elapsed, is_watched);
            self.step.logger.say_all(&notices);
        }
        stopped_with.unwrap_or(tally.highest_status)
    }

    /// Takes in the nodes' reports on the sweep's items, and returns the commands that follow from
    /// them. Each event and each command comes with the number of its node.
    fn take_in(&mut self, events: Vec<(usize, Event)>) -> Vec<(usize, Command)> {
        for (node, event) in events {
            self.coordinator.handle(node, event);
        }
        if self.coordinator.is_request_valid && !self.has_told_id {
            self.publish_progress();
            self.tell_id();
        }
        self.coordinator.take_commands()
    }

    /// Brings the counts of items in the sweep's record in the ledger up to date, for `stepctl` to
    /// show. Writes the record again if someone has removed it.
    fn publish_progress(&mut self) {
        if self.ticket.is_unlisted() {
            // If the sweep's record in the ledger cannot be written, the next check tries again.
            // The error is not printed here, since the sweep's items report what is wrong.
            let _ = self.ticket.list_again();
            self.published = None;
        }
        let progress = &self.coordinator.tally.progress;
        if self.published.as_ref() != Some(progress) {
            self.ticket.show(progress);
            self.published = Some(progress.clone());
        }
    }

    /// Sends the sweep's id to a waiting `steprun --async`, now that the sweep is known to be
    /// valid.
    fn tell_id(&mut self) {
        if !self.has_told_id {
            self.has_told_id = true;
            self.step.observer.queued(&self.step.facts.allocation, &self.ticket.step_id);
        }
    }
}

/// Outside Slurm, the process that hands out a sweep's items also launches them, as the sweep's
/// only node, number 0.
impl Controller for MainProcess<'_> {
    fn exchange(&mut self, events: Vec<Event>) -> Result<Vec<Command>> {
        let commands = self.take_in(events.into_iter().map(|event| (0, event)).collect());
        Ok(commands.into_iter().map(|(_, command)| command).collect())
    }

    fn take_signal(&mut self, signal: i32) {
        self.coordinator.signal(signal);
    }

    fn act_on_signal(&mut self, signal: i32) {
        if signal == libc::SIGTSTP {
            self.publish_progress();
            self.bar.clear();
            signals::suspend();
        }
    }

    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        self.publish_progress();
        if self.redraw_at <= Instant::now() {
            let progress = &self.coordinator.tally.progress;
            let seconds = self.began.elapsed().as_secs();
            self.bar.draw(progress, self.coordinator.running_count(), seconds);
            let pause = if self.bar.is_wanted() { REDRAW_INTERVAL } else { RECORD_CHECK_INTERVAL };
            self.redraw_at = Instant::now() + pause;
        }
        Some(self.redraw_at)
    }

    fn has_finished(&self) -> bool {
        self.coordinator.is_over()
    }
}

/// Returns what `%A` stands for in the file names of all the sweep's items. If the sweep runs in an
/// element of a Slurm job array, or in an item of another sweep, `%A` names that element, since its
/// siblings run sweeps with the same indices.
fn array_id(facts: &Facts, ticket: &Ticket) -> String {
    let is_in_a_task = facts.allocation.parent_step.is_some();
    match enclosing_array(|name| std::env::var(name).ok(), is_in_a_task) {
        Some((array, index)) => format!("{array}_{index}"),
        None => job_field(&facts.allocation, &ticket.step_id),
    }
}
