//! A sweep's coordinator, which decides which item goes to which node. It takes events from each
//! node's runner, the process that launches the items there, and gives commands in return. It
//! starts no process and never waits.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::anyhow;
use steprun_plan::message::{Notice, counted};

use super::protocol::{Command, Event, ItemEnd};
use super::tally::{ItemAttempt, StartedAttempt, Tally};
use crate::exec::supervise::signals;
use crate::exit;
use crate::render::logger::Logger;
use crate::spec::Item;

pub struct Coordinator<'a> {
    pub tally: Tally<'a>,
    /// Whether some node has queued one of the sweep's items or given it resources, which shows
    /// that the sweep's request for resources is valid.
    pub is_request_valid: bool,
    /// The sweep's exit status, once the sweep has been stopped. No item starts after that.
    pub stopped_with: Option<u8>,
    has_had_a_runner: bool,
    was_asked_to_end: bool,
    settings: SweepSettings,
    nodes: Vec<NodeState>,
    /// The commands that the sweep has yet to send to its nodes, each with the number of its node.
    outbox: Vec<(usize, Command)>,
}

/// What is needed, besides the items themselves, to hand a sweep's items out to nodes.
pub struct SweepSettings {
    /// The id of the sweep's own record in the ledger.
    pub sweep_id: String,
    /// What `%A` stands for in the items' file names.
    pub array_id: String,
    /// Whether the sweep ends once an item has failed its last try, as `-K` asks.
    pub ends_on_failure: bool,
    pub logger: Logger,
}

/// What a sweep knows of one of the nodes that run its items.
struct NodeState {
    name: String,
    phase: Phase,
    queued: QueuedItem,
    /// The tries of a sweep's items that are running on the node, by the items' indices.
    running: HashMap<u32, StartedAttempt>,
    /// How many of the sweep's items may run on the node at once, if the user has set no limit.
    room: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The process that is to launch the sweep's items on the node has not reported yet.
    Starting,
    /// The node takes more of the sweep's items.
    Open,
    /// The node takes no more of the sweep's items, and the items that run there are left to end.
    Closed,
    /// The sweep's items on the node have been asked to end, so they do not count as done.
    Interrupted,
}

/// Which of a sweep's items, if any, is waiting for resources on one node. A node queues at most
/// one of the items at a time.
enum QueuedItem {
    None,
    Offered {
        attempt: ItemAttempt,
        /// Whether the node has reported that the sweep's item must wait for other steps to end.
        is_waiting: bool,
    },
    /// The sweep has taken the queued item back. The node can queue another once it has reported
    /// that item's end.
    Withdrawn,
}

impl NodeState {
    fn wants_an_item(&self, has_user_limit: bool) -> bool {
        let has_room = has_user_limit || self.room.is_none_or(|room| self.running.len() < room);
        self.phase == Phase::Open && matches!(self.queued, QueuedItem::None) && has_room
    }

    fn is_offered(&self, position: usize) -> bool {
        matches!(&self.queued, QueuedItem::Offered { attempt, .. } if attempt.position == position)
    }

    fn is_idle(&self) -> bool {
        matches!(self.queued, QueuedItem::None) && self.running.is_empty()
    }

    /// Returns the try of a sweep's item that is queued on this node, and leaves `replacement` in
    /// its place. Changes nothing if the node has no such try.
    fn take_offer(&mut self, replacement: QueuedItem) -> Option<ItemAttempt> {
        let QueuedItem::Offered { attempt, .. } = &self.queued else { return None };
        let attempt = attempt.clone();
        self.queued = replacement;
        Some(attempt)
    }
}

impl<'a> Coordinator<'a> {
    pub fn new(tally: Tally<'a>, settings: SweepSettings) -> Self {
        Self {
            tally,
            is_request_valid: false,
            stopped_with: None,
            has_had_a_runner: false,
            was_asked_to_end: false,
            settings,
            nodes: Vec::new(),
            outbox: Vec::new(),
        }
    }

    /// Starts to hand the sweep's remaining items out to these nodes.
    pub fn begin_on(&mut self, node_names: &[String]) {
        let nodes = node_names.iter().map(|name| NodeState {
            name: name.clone(),
            phase: Phase::Starting,
            queued: QueuedItem::None,
            running: HashMap::new(),
            room: None,
        });
        self.nodes = nodes.collect();
        self.stopped_with = None;
    }

    /// Whether the sweep has stopped only because `srun` could start steprun on none of its nodes.
    pub fn has_reached_no_node(&self) -> bool {
        !self.has_had_a_runner && !self.was_asked_to_end
    }

    /// Whether none of the sweep's items is running or queued, and no more items will start.
    pub fn is_over(&self) -> bool {
        let would_start_more = self.stopped_with.is_none() && self.tally.has_more();
        !would_start_more && self.nodes.iter().all(NodeState::is_idle)
    }

    pub fn running_count(&self) -> usize {
        self.nodes.iter().map(|node| node.running.len()).sum()
    }

    /// Offers one of the sweep's items to each node that can take one. Returns all the commands
    /// that are to be sent, each with the number of its node.
    pub fn take_commands(&mut self) -> Vec<(usize, Command)> {
        while let Some(node) = self.next_node()
            && let Some(attempt) = self.tally.hand_out().or_else(|| self.waiting_attempt())
        {
            let item = self.item_for(node, &attempt);
            self.nodes[node].queued = QueuedItem::Offered { attempt, is_waiting: false };
            self.outbox.push((node, Command::Queue(item)));
        }
        std::mem::take(&mut self.outbox)
    }

    /// Returns the node that runs the fewest of the sweep's items, among those that can take one.
    fn next_node(&self) -> Option<usize> {
        // Until some node has accepted the sweep's request for resources, only one item is offered:
        // a second item would only repeat the refusal.
        let is_trying_first = !self.is_request_valid && !self.nodes.iter().all(NodeState::is_idle);
        if self.stopped_with.is_some() || is_trying_first {
            return None;
        }
        let has_user_limit = self.tally.progress.limit.is_some();
        (0..self.nodes.len())
            .filter(|&node| self.nodes[node].wants_an_item(has_user_limit))
            .min_by_key(|&node| self.nodes[node].running.len())
    }

    /// Returns a try of a sweep's item that is queued on a full node. Another node may have room
    /// for that try sooner.
    fn waiting_attempt(&self) -> Option<ItemAttempt> {
        self.nodes.iter().find_map(|node| match &node.queued {
            QueuedItem::Offered { attempt, is_waiting: true } => Some(attempt.clone()),
            _ => None,
        })
    }

    fn item_for(&self, node: usize, attempt: &ItemAttempt) -> Item {
        let node_name = &self.nodes[node].name;
        let failures_here = attempt.failed_on.iter().filter(|(name, _)| name == node_name);
        Item {
            values: self.tally.items.values(attempt.position),
            attempt: attempt.number,
            sweep: Some(self.settings.sweep_id.clone()),
            slurm_step: None,
            array_id: self.settings.array_id.clone(),
            failed_gpus: failures_here.map(|(_, gpu)| *gpu).collect(),
            is_first: !self.is_request_valid,
        }
    }

    /// Takes in an event from the process that launches the sweep's items on this node.
    pub fn handle(&mut self, node: usize, event: Event) {
        match event {
            Event::Ready => {
                self.nodes[node].phase = Phase::Open;
                self.has_had_a_runner = true;
            }
            Event::Waiting => {
                self.is_request_valid = true;
                if let QueuedItem::Offered { is_waiting, .. } = &mut self.nodes[node].queued {
                    *is_waiting = true;
                }
            }
            Event::Admitted { step, room } => self.start(node, step, room),
            Event::Ended(end) => match self.nodes[node].running.remove(&end.index) {
                Some(started) => {
                    let is_interrupted = self.nodes[node].phase == Phase::Interrupted;
                    self.record(started, end, is_interrupted);
                }
                None => self.note_end_before_start(node, end),
            },
            Event::Interrupted(signal) => {
                self.close(node, Phase::Interrupted, exit::for_signal(signal));
            }
            Event::LimitRequested(limit) => self.set_limit(limit),
            Event::Lost(status) => self.note_loss(node, status),
            Event::OutputFailed(cause) => {
                self.fail(&anyhow!("cannot write the items' output: {cause}"));
                // The sweep cannot write its items' output. An item that ends from now on may have
                // lost output, so it does not count as done.
                for node in &mut self.nodes {
                    node.phase = Phase::Interrupted;
                }
                self.signal(libc::SIGTERM);
            }
        }
    }

    /// Passes a signal on to every node. A signal that asks the items to end also stops the sweep.
    pub fn signal(&mut self, signal: i32) {
        if signals::asks_to_end(signal) {
            self.was_asked_to_end = true;
            self.stop(exit::for_signal(signal));
        }
        for node in 0..self.nodes.len() {
            self.outbox.push((node, Command::Signal(signal)));
        }
    }

    /// Changes how many of the sweep's items may run at once. Items that are already running go on.
    pub fn set_limit(&mut self, limit: u32) {
        let limit = limit as usize;
        if self.tally.progress.limit == Some(limit) {
            return;
        }
        self.tally.progress.limit = Some(limit);
        let id = &self.settings.sweep_id;
        self.settings.logger.say(&Notice::note(if limit == 0 {
            format!("sweep {id} starts no more items until `stepctl update {id} --limit=N`")
        } else {
            format!("sweep {id} now runs at most {} at once", counted(limit, "item"))
        }));
        if self.tally.is_over_limit() {
            self.withdraw_all();
        }
    }

    /// Stops the sweep because of an error of its own. Only the first such error is printed.
    fn fail(&mut self, error: &anyhow::Error) {
        if self.stopped_with != Some(exit::REFUSED) {
            self.settings.logger.error(error);
        }
        self.stopped_with = Some(exit::REFUSED);
        self.withdraw_all();
    }

    /// Starts no more items. The sweep will exit with `status`, unless it was stopped before.
    fn stop(&mut self, status: u8) {
        self.stopped_with.get_or_insert(status);
        self.withdraw_all();
    }

    /// Lets the sweep's item that has got its resources on `node` start there, and takes that item
    /// out of the other nodes' queues.
    fn start(&mut self, node: usize, step: Option<String>, room: Option<usize>) {
        self.is_request_valid = true;
        let Some(attempt) = self.nodes[node].take_offer(QueuedItem::None) else { return };
        self.outbox.push((node, Command::Start));
        self.withdraw_from_every_node(attempt.position);
        let index = self.tally.items.index(attempt.position);
        let started = self.started_now(node, attempt, step);
        self.nodes[node].running.insert(index, started);
        self.nodes[node].room = room;
    }

    fn started_now(
        &self,
        node: usize,
        attempt: ItemAttempt,
        step: Option<String>,
    ) -> StartedAttempt {
        let node = self.nodes[node].name.clone();
        StartedAttempt { attempt, node, step, started_at: Instant::now() }
    }

    /// Takes in the end of a sweep's item that never started: it was withdrawn, refused or
    /// cancelled.
    fn note_end_before_start(&mut self, node: usize, end: ItemEnd) {
        let Some(attempt) = self.nodes[node].take_offer(QueuedItem::None) else {
            self.nodes[node].queued = QueuedItem::None;
            return;
        };
        if end.status == exit::REFUSED {
            // The node has printed why it refused the sweep's item. It would refuse every other
            // item too, so it gets no more.
            self.take_back(attempt);
            self.close(node, Phase::Closed, end.status);
            if self.stopped_with.is_none() {
                self.warn(format!("the sweep goes on without {}", self.nodes[node].name));
            }
        } else if !self.is_request_valid && !end.was_cancelled {
            // The sweep stops, because the program that all its items run is missing or not
            // executable.
            self.take_back(attempt);
            self.stop(end.status);
        } else {
            self.withdraw_from_every_node(attempt.position);
            let started = self.started_now(node, attempt, None);
            self.record(started, end, false);
        }
    }

    /// Takes in the loss of the process that launches the sweep's items on `node`. The items that
    /// ran there are not tried again in this sweep, since a node that is only cut off may still be
    /// running them.
    fn note_loss(&mut self, node: usize, srun_status: u8) {
        let status = if srun_status == 0 { exit::REFUSED } else { srun_status };
        let was_stopped = self.stopped_with.is_some();
        self.close(node, Phase::Interrupted, status);
        self.nodes[node].queued = QueuedItem::None;
        let lost = std::mem::take(&mut self.nodes[node].running);
        let name = &self.nodes[node].name;
        let text = format!("the sweep's step on {name} has ended with status {status}");
        if !lost.is_empty() {
            self.warn(format!("{text}, and {} there did not finish", counted(lost.len(), "item")));
        } else if !was_stopped {
            self.warn(text);
        }
        for (index, started) in lost {
            self.record(started, ItemEnd { index, status, ..ItemEnd::default() }, true);
        }
    }

    /// Gives `node` no more of the sweep's items. If no other node takes items, the sweep stops
    /// with the exit status `status`.
    fn close(&mut self, node: usize, phase: Phase, status: u8) {
        self.nodes[node].phase = phase;
        if let Some(attempt) = self.withdraw(node) {
            self.take_back(attempt);
        }
        if !self.nodes.iter().any(|it| matches!(it.phase, Phase::Starting | Phase::Open)) {
            self.stop(status);
        }
    }

    /// Takes back the sweep's item that is queued on `node`, and returns that try of the item.
    fn withdraw(&mut self, node: usize) -> Option<ItemAttempt> {
        let attempt = self.nodes[node].take_offer(QueuedItem::Withdrawn)?;
        self.outbox.push((node, Command::Withdraw));
        Some(attempt)
    }

    fn withdraw_all(&mut self) {
        for node in 0..self.nodes.len() {
            if let Some(attempt) = self.withdraw(node) {
                self.take_back(attempt);
            }
        }
    }

    fn withdraw_from_every_node(&mut self, position: usize) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_offered(position) {
                self.withdraw(node);
            }
        }
    }

    /// Puts a try of a sweep's item that did not start back among those to hand out, unless it is
    /// still queued on another node.
    fn take_back(&mut self, attempt: ItemAttempt) {
        if !self.nodes.iter().any(|node| node.is_offered(attempt.position)) {
            self.tally.take_back(attempt);
        }
    }

    fn record(&mut self, started: StartedAttempt, end: ItemEnd, is_interrupted: bool) {
        let status = end.status;
        if let Err(error) = self.tally.record(started, end, is_interrupted) {
            self.fail(&error);
        }
        let has_failure = !self.tally.failed.is_empty();
        if has_failure && self.settings.ends_on_failure && self.stopped_with.is_none() {
            self.warn("an item has failed, so -K ends the sweep".into());
            self.stop(status);
            self.signal(libc::SIGTERM);
        }
    }

    fn warn(&self, text: String) {
        self.settings.logger.say(&Notice::warning(text));
    }
}
