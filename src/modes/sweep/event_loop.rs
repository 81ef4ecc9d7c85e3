//! The event loop of a sweep's runner. It takes commands, passes signals on, and reports the ends of
//! items. It keeps running while the next item waits in the ledger, which sleeps by calling it.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};

use super::protocol::{Command, Event};
use super::request::SweepRequest;
use super::running::RunningItems;
use crate::exec::supervise::signals::{self, Signals};
use crate::spec::Item;

/// The source of a runner's commands: the coordinator in the same process, or the connection to a
/// coordinator on another node.
pub trait Controller {
    /// Takes the runner's events, and returns the commands that have come since the last call.
    fn exchange(&mut self, events: Vec<Event>) -> Result<Vec<Command>>;

    /// Takes a signal that the runner's process has received. The items get the signal only if a
    /// command says so.
    fn take_signal(&mut self, signal: i32);

    /// Is called before each sleep, and returns the time at which the sleep must end.
    fn prepare_to_sleep(&mut self) -> Option<Instant>;

    /// Returns the descriptors that become ready when there may be new commands.
    fn descriptors(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    /// Whether the runner should return once it has no item left.
    fn has_finished(&self) -> bool;
}

/// What is to become of the item that the runner is admitting.
pub enum Verdict {
    /// The ledger has not admitted the item yet, or the coordinator has not answered.
    Pending {
        /// The id of the item's step, once the ledger has given it one.
        step_id: Option<String>,
    },
    /// The coordinator lets the item start.
    MayStart,
    /// The coordinator has withdrawn the item, or a signal has asked all the items to end.
    Withdrawn,
    /// `stepctl cancel` has cancelled the item.
    Cancelled,
}

pub struct EventLoop<'a> {
    /// The item that the coordinator has sent, and that the runner has not begun to admit.
    received: Option<Item>,
    /// The verdict on the item that the runner is admitting, if there is such an item.
    pub admitting: Option<Verdict>,
    pub running: RunningItems<'a>,
    /// The events that the controller has not been given yet.
    events: Vec<Event>,
    controller: &'a mut dyn Controller,
    signals: &'a Signals,
}

impl<'a> EventLoop<'a> {
    pub fn new(
        running: RunningItems<'a>,
        controller: &'a mut dyn Controller,
        signals: &'a Signals,
    ) -> Self {
        Self {
            received: None,
            admitting: None,
            running,
            events: vec![Event::Ready],
            controller,
            signals,
        }
    }

    /// Runs the loop until the controller sends an item. Returns `None` when the sweep is over.
    pub fn wait_for_item(&mut self) -> Result<Option<Item>> {
        // Signals and ended items are looked for even if an item is at hand, so that a long run of
        // launches does not delay Ctrl-C.
        self.exchange()?;
        let mut deadline = Some(Instant::now());
        loop {
            self.sleep(&[], deadline)?;
            if let Some(item) = self.received.take() {
                self.admitting = Some(Verdict::Pending { step_id: None });
                return Ok(Some(item));
            }
            if self.running.count() == 0 && self.controller.has_finished() {
                return Ok(None);
            }
            deadline = None;
        }
    }

    /// Gives the controller an event at once, and carries out the commands that have come.
    pub fn report(&mut self, event: Event) -> Result<()> {
        self.events.push(event);
        self.exchange()
    }

    /// Whether the item that is being admitted may still start, and has not been told to.
    pub fn is_verdict_pending(&self) -> bool {
        matches!(self.admitting, Some(Verdict::Pending { .. }))
    }

    /// Sleeps until a signal or a command comes, one of `descriptors` is ready or `deadline` passes,
    /// and deals with what has happened. Returns whether an item has ended.
    pub fn sleep(&mut self, descriptors: &[BorrowedFd], deadline: Option<Instant>) -> Result<bool> {
        let deadlines =
            [deadline, self.controller.prepare_to_sleep(), self.running.next_deadline()];
        let mut polled = self.controller.descriptors();
        polled.extend(descriptors.iter().map(|&fd| PollFd::new(fd, PollFlags::POLLIN)));
        let signal = self.signals.wait_for_any(polled, deadlines.into_iter().flatten().min())?;
        if let Some(request) = SweepRequest::received(self.signals) {
            self.take_request(request);
        }
        match signal {
            None | Some(libc::SIGCHLD | libc::SIGWINCH) => {}
            Some(signal) => {
                // The signal is passed on before any item's end is counted. Slurm sends its signal to
                // the items too, and an item that ends from it must count as interrupted.
                self.controller.take_signal(signal);
                self.exchange()?;
            }
        }
        let ends = self.running.collect_ends();
        let has_item_ended = !ends.is_empty();
        self.events.extend(ends.into_iter().map(Event::Ended));
        self.exchange()?;
        Ok(has_item_ended)
    }

    fn take_request(&mut self, request: SweepRequest) {
        match (request, &self.admitting) {
            (SweepRequest::SetLimit(limit), _) => self.events.push(Event::LimitRequested(limit)),
            (_, Some(Verdict::Pending { step_id: Some(id) }))
                if request == SweepRequest::cancel_item(id) =>
            {
                self.admitting = Some(Verdict::Cancelled);
            }
            _ => self.running.cancel(request),
        }
    }

    /// Gives the controller all the events, and carries out its commands, until neither is left.
    fn exchange(&mut self) -> Result<()> {
        loop {
            for command in self.controller.exchange(std::mem::take(&mut self.events))? {
                self.carry_out(command);
            }
            if self.events.is_empty() {
                return Ok(());
            }
        }
    }

    fn carry_out(&mut self, command: Command) {
        match command {
            Command::Queue(item) => self.received = Some(item),
            Command::Start => self.decide(Verdict::MayStart),
            Command::Withdraw => self.withdraw(),
            Command::Signal(signal) => {
                if signals::asks_to_end(signal) {
                    self.events.push(Event::Interrupted(signal));
                    self.withdraw();
                    if matches!(self.admitting, Some(Verdict::MayStart)) {
                        self.admitting = Some(Verdict::Withdrawn);
                    }
                }
                self.running.pass_on(self.signals, signal);
            }
        }
    }

    /// Gives the item that is being admitted its verdict, unless it has one already.
    fn decide(&mut self, verdict: Verdict) {
        if self.is_verdict_pending() {
            self.admitting = Some(verdict);
        }
    }

    /// Keeps the queued item from starting, if there is one.
    fn withdraw(&mut self) {
        match self.received.take() {
            Some(item) => self.events.push(Event::withdrawn(item.values.index)),
            None => self.decide(Verdict::Withdrawn),
        }
    }
}
