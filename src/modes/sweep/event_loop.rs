//! The event loop of the process that launches a sweep's items on one node. It takes commands,
//! passes signals on, and reports the ends of items. It keeps running while the next item waits for
//! resources, because that wait sleeps by calling this loop.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};

use super::protocol::{Command, Event};
use super::request::SweepRequest;
use super::running::RunningItems;
use crate::exec::supervise::signals::{self, Signals};
use crate::exec::supervise::watch::is_due;
use crate::spec::Item;

/// How long a sweep waits for one of its own items to end, before it lets the next item queue for
/// resources that those items hold. Joining and leaving the queue costs a third as much as running a
/// trivial item, and this spares a sweep of such items that cost.
const PAUSE_BEFORE_QUEUEING: Duration = Duration::from_millis(5);

/// How long a sweep goes on assuming that no more of its items fit on the node than when an item last
/// had to queue. Other steps may free resources meanwhile, which the sweep finds out only by trying.
const ASSUME_FULL_FOR: Duration = Duration::from_millis(100);

/// The source of the commands that tell a node which of a sweep's items to launch: the code that
/// hands the items out, in this process, or the connection to such code on another node.
pub trait Controller {
    /// Takes this node's reports on a sweep's items, and returns the commands for this node that
    /// have come since the last call.
    fn exchange(&mut self, events: Vec<Event>) -> Result<Vec<Command>>;

    /// Takes a signal that the process which launches a sweep's items has received. The items get
    /// the signal only if a later [`Command::Signal`] says so.
    fn take_signal(&mut self, signal: i32);

    /// Is called once a signal has been passed on to a sweep's items. After Ctrl-Z, the process that
    /// the user started stops itself here.
    fn act_on_signal(&mut self, _signal: i32) {}

    /// Is called each time before a sweep's event loop sleeps, and returns the time at which that
    /// loop must wake up.
    fn prepare_to_sleep(&mut self) -> Option<Instant>;

    /// Returns the descriptors that become ready when there may be new commands.
    fn descriptors(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    /// Whether the sweep has no more work for this node, once the items that run here have ended.
    fn has_finished(&self) -> bool;
}

/// Whether the sweep's item that is waiting for resources on this node may start.
pub enum Verdict {
    /// The sweep's item has not got its resources yet, or the sweep has not said that it may start.
    Pending {
        /// The id of the step that runs the sweep's item, once the step has been given an id.
        step_id: Option<String>,
    },
    /// The sweep lets the waiting item start on this node.
    MayStart,
    /// The sweep has taken the waiting item back, or a signal has asked all the items to end.
    Withdrawn,
    /// `stepctl cancel` has cancelled the sweep's waiting item.
    Cancelled,
}

/// What a sweep has learnt from the last item that had to queue for resources.
struct Fullness {
    /// How many of the sweep's items were running on this node when that item queued.
    running: usize,
    expires: Instant,
}

pub struct EventLoop<'a> {
    /// The item that the sweep has sent to this node, and that has not yet asked for its resources.
    received: Option<Item>,
    /// Whether the sweep's item that is waiting for resources may start. `None` if no item waits.
    pub admitting: Option<Verdict>,
    pub running: RunningItems<'a>,
    fullness: Option<Fullness>,
    /// The reports on a sweep's items on this node that have not been passed yet to the code that
    /// hands the items out.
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
            fullness: None,
            events: vec![Event::Ready],
            controller,
            signals,
        }
    }

    /// Runs the event loop until the sweep sends this node an item. Returns `None` when the sweep
    /// is over.
    pub fn wait_for_item(&mut self) -> Result<Option<Item>> {
        self.exchange()?;
        let pause_ends = Instant::now() + PAUSE_BEFORE_QUEUEING;
        loop {
            let deadline = match &self.received {
                None if self.is_over() => return Ok(None),
                None => None,
                Some(_) if self.is_full() => Some(pause_ends),
                // Signals and ended items are looked for even if the sweep's next item could start
                // at once, so that a long run of launches does not delay Ctrl-C.
                Some(_) => Some(Instant::now()),
            };
            self.sleep(&[], deadline)?;
            if is_due(Some(pause_ends)) {
                self.fullness = None;
            }
            if !self.is_full()
                && let Some(item) = self.received.take()
            {
                self.admitting = Some(Verdict::Pending { step_id: None });
                return Ok(Some(item));
            }
        }
    }

    /// Whether the sweep's next item would probably have to queue behind the items that are running.
    fn is_full(&self) -> bool {
        let Some(Fullness { running, expires }) = self.fullness else { return false };
        self.running.count() >= running && Instant::now() < expires
    }

    fn is_over(&self) -> bool {
        self.running.count() == 0 && self.controller.has_finished()
    }

    /// Reports that the sweep's next item has joined the queue for resources, as the step `step_id`.
    pub fn report_queued(&mut self, step_id: &str) -> Result<()> {
        self.admitting = Some(Verdict::Pending { step_id: Some(step_id.into()) });
        if self.running.count() > 0 {
            let expires = Instant::now() + ASSUME_FULL_FOR;
            self.fullness = Some(Fullness { running: self.running.count(), expires });
        }
        self.report(Event::Waiting)
    }

    /// Passes `event` at once to the code that hands out the sweep's items, and carries out any
    /// commands that come back.
    pub fn report(&mut self, event: Event) -> Result<()> {
        self.events.push(event);
        self.exchange()
    }

    /// Whether the sweep's waiting item has been neither allowed to start nor called off yet.
    pub fn is_verdict_pending(&self) -> bool {
        matches!(self.admitting, Some(Verdict::Pending { .. }))
    }

    /// Sleeps until a signal or one of the sweep's commands for this node comes, one of
    /// `descriptors` is ready or `deadline` passes, and deals with what has happened. Returns
    /// whether an item of the sweep has ended.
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
                self.controller.act_on_signal(signal);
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

    /// Passes all of this node's events to the code that hands out the sweep's items, and carries
    /// out the commands that come back, until no event and no command is left.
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

    /// Records whether the sweep's waiting item may start, unless that has been decided already.
    fn decide(&mut self, verdict: Verdict) {
        if self.is_verdict_pending() {
            self.admitting = Some(verdict);
        }
    }

    /// Keeps the sweep's item that is queued on this node from starting, if there is one.
    fn withdraw(&mut self) {
        match self.received.take() {
            Some(item) => self.events.push(Event::withdrawn(item.values.index)),
            None => self.decide(Verdict::Withdrawn),
        }
    }
}
