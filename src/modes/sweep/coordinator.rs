//! Decides which of a sweep's items goes to which node, from the events that the runners report.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::anyhow;
use steprun_plan::message::{Notice, counted};

use super::protocol::{Command, Event, ItemEnd};
use super::tally::{Attempt, Started, Tally};
use crate::exec::supervise::signals;
use crate::exit;
use crate::render::logger::Logger;
use crate::spec::Item;

pub struct Coordinator<'a> {
    pub tally: Tally<'a>,
    /// Some runner has found an item's request sound.
    pub is_sound: bool,
    /// Once this is set, no item is started. It is the sweep's exit status.
    pub stopped_with: Option<u8>,
    /// The sweep's record is missing from the ledger, so `stepctl` finds only its queued item.
    pub is_unlisted: bool,
    has_had_a_runner: bool,
    was_asked_to_end: bool,
    /// What all the items have in common.
    template: Item,
    nodes: Vec<Node>,
    /// Commands that have yet to be sent, each with its node.
    outbox: Vec<(usize, Command)>,
    logger: Logger,
}

/// What the coordinator knows of one runner.
struct Node {
    name: String,
    phase: Phase,
    queue: Queue,
    /// By the item's index.
    running: HashMap<u32, Started>,
    /// How many items may run there at once.
    room: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Open,
    /// The node takes no more items, and those that run there are left to end.
    Closed,
    /// The node's items have been asked to end, so they do not count as done.
    Interrupted,
}

/// A runner's one place for an item that has not started.
enum Queue {
    Empty,
    Offered {
        attempt: Attempt,
        is_waiting: bool,
    },
    /// The place is free again when the runner reports the end of the withdrawn item.
    Withdrawn,
}

impl Node {
    fn wants_an_item(&self) -> bool {
        self.phase == Phase::Open
            && matches!(self.queue, Queue::Empty)
            && self.running.len() < self.room
    }

    fn is_offered(&self, position: usize) -> bool {
        matches!(&self.queue, Queue::Offered { attempt, .. } if attempt.position == position)
    }

    fn is_idle(&self) -> bool {
        matches!(self.queue, Queue::Empty) && self.running.is_empty()
    }

    /// Returns the offered try, and leaves `next` in its place. Changes nothing if there is none.
    fn take_offer(&mut self, next: Queue) -> Option<Attempt> {
        let Queue::Offered { attempt, .. } = &self.queue else { return None };
        let attempt = attempt.clone();
        self.queue = next;
        Some(attempt)
    }
}

impl<'a> Coordinator<'a> {
    pub fn new(tally: Tally<'a>, template: Item, logger: Logger) -> Self {
        Self {
            tally,
            is_sound: false,
            stopped_with: None,
            is_unlisted: false,
            has_had_a_runner: false,
            was_asked_to_end: false,
            template,
            nodes: Vec::new(),
            outbox: Vec::new(),
            logger,
        }
    }

    /// Starts to hand the items that are left to runners on these nodes.
    pub fn begin_on(&mut self, node_names: &[String]) {
        let nodes = node_names.iter().map(|name| Node {
            name: name.clone(),
            phase: Phase::Starting,
            queue: Queue::Empty,
            running: HashMap::new(),
            room: usize::MAX,
        });
        self.nodes = nodes.collect();
        self.stopped_with = None;
    }

    /// Whether the sweep has stopped only because none of its runners could be started.
    pub fn has_reached_no_node(&self) -> bool {
        !self.has_had_a_runner && !self.was_asked_to_end
    }

    pub fn is_over(&self) -> bool {
        let would_start_more = self.stopped_with.is_none() && self.tally.has_more();
        !would_start_more && self.nodes.iter().all(Node::is_idle)
    }

    pub fn running(&self) -> usize {
        self.nodes.iter().map(|node| node.running.len()).sum()
    }

    /// Gives an item to each node that can take one, and returns all that is to be sent.
    pub fn take_commands(&mut self) -> Vec<(usize, Command)> {
        while let Some(node) = self.next_node()
            && let Some(attempt) = self.tally.hand_out().or_else(|| self.waiting_attempt())
        {
            let item = self.item_for(node, &attempt);
            self.nodes[node].queue = Queue::Offered { attempt, is_waiting: false };
            self.outbox.push((node, Command::Queue(item)));
        }
        std::mem::take(&mut self.outbox)
    }

    /// Of the nodes that can take an item, the one that runs the fewest.
    fn next_node(&self) -> Option<usize> {
        // Until one item is known to be sound, a second would only repeat the first's refusal.
        let is_trying_first = !self.is_sound && !self.nodes.iter().all(Node::is_idle);
        if self.stopped_with.is_some() || is_trying_first {
            return None;
        }
        let wanting = (0..self.nodes.len()).filter(|&node| self.nodes[node].wants_an_item());
        wanting.min_by_key(|&node| self.nodes[node].running.len())
    }

    /// A try that waits on a full node. Another node may have room for it sooner.
    fn waiting_attempt(&self) -> Option<Attempt> {
        self.nodes.iter().find_map(|node| match &node.queue {
            Queue::Offered { attempt, is_waiting: true } => Some(attempt.clone()),
            _ => None,
        })
    }

    fn item_for(&self, node: usize, attempt: &Attempt) -> Item {
        let index = self.tally.items.indices[attempt.position];
        let failed_here = attempt.failed_on.iter().filter(|it| it.0 == self.nodes[node].name);
        Item {
            index,
            text: self.tally.items.text(index),
            attempt: attempt.number,
            failed_gpus: failed_here.map(|(_, gpu)| *gpu).collect(),
            is_first: !self.is_sound,
            ..self.template.clone()
        }
    }

    pub fn handle(&mut self, node: usize, event: Event) {
        match event {
            Event::Ready => {
                self.nodes[node].phase = Phase::Open;
                self.has_had_a_runner = true;
            }
            Event::Waiting => {
                self.is_sound = true;
                if let Queue::Offered { is_waiting, .. } = &mut self.nodes[node].queue {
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
            Event::Lost(status) => self.note_loss(node, status),
            Event::OutputFailed(cause) => {
                self.fail(&anyhow!("cannot write the items' output: {cause}"));
                // An item that ends from now on may have lost output, so it does not count as done.
                self.nodes.iter_mut().for_each(|node| node.phase = Phase::Interrupted);
                self.signal(libc::SIGTERM);
            }
        }
    }

    /// Passes a signal on to every node.
    pub fn signal(&mut self, signal: i32) {
        if signals::asks_to_end(signal) {
            self.was_asked_to_end = true;
            self.stop(exit::for_signal(signal));
        }
        for node in 0..self.nodes.len() {
            self.outbox.push((node, Command::Signal(signal)));
        }
    }

    /// Starts no more items. The sweep's first error is printed.
    fn fail(&mut self, error: &anyhow::Error) {
        if self.stopped_with != Some(exit::REFUSED) {
            self.logger.error(error);
        }
        self.stopped_with = Some(exit::REFUSED);
        self.stop(exit::REFUSED);
    }

    fn stop(&mut self, status: u8) {
        self.stopped_with.get_or_insert(status);
        for node in 0..self.nodes.len() {
            if let Some(attempt) = self.withdraw(node) {
                self.take_back(attempt);
            }
        }
    }

    fn start(&mut self, node: usize, step: Option<String>, room: Option<usize>) {
        self.is_sound = true;
        let Some(attempt) = self.nodes[node].take_offer(Queue::Empty) else { return };
        self.outbox.push((node, Command::Start));
        self.withdraw_everywhere(attempt.position);
        let index = self.tally.items.indices[attempt.position];
        let node = &mut self.nodes[node];
        let started = Started { attempt, node: node.name.clone(), step, at: Instant::now() };
        node.running.insert(index, started);
        if self.tally.items.most_at_once.is_none() {
            node.room = room.unwrap_or(usize::MAX);
        }
    }

    fn note_end_before_start(&mut self, node: usize, end: ItemEnd) {
        let Some(attempt) = self.nodes[node].take_offer(Queue::Empty) else {
            self.nodes[node].queue = Queue::Empty;
            return;
        };
        if end.was_cancelled && self.is_unlisted {
            // `stepctl cancel NAME` meant the whole sweep, and found only this item.
            self.take_back(attempt);
            self.signal(libc::SIGTERM);
        } else if end.status == exit::REFUSED {
            // The item has printed why it was refused. This node would refuse the others too.
            self.take_back(attempt);
            self.close(node, Phase::Closed, end.status);
            if self.stopped_with.is_none() {
                let name = &self.nodes[node].name;
                self.logger.say(&Notice::warning(format!("the sweep goes on without {name}")));
            }
        } else if !self.is_sound && !end.was_cancelled {
            // The program that all the items share cannot be run.
            self.take_back(attempt);
            self.stop(end.status);
        } else {
            self.withdraw_everywhere(attempt.position);
            let node = self.nodes[node].name.clone();
            self.record(Started { attempt, node, step: None, at: Instant::now() }, end, false);
        }
    }

    /// The node's items are not tried again in this sweep: a node that is only cut off may still be
    /// running them.
    fn note_loss(&mut self, node: usize, srun_status: u8) {
        let status = if srun_status == 0 { exit::REFUSED } else { srun_status };
        let was_stopped = self.stopped_with.is_some();
        self.close(node, Phase::Interrupted, status);
        self.nodes[node].queue = Queue::Empty;
        let lost = std::mem::take(&mut self.nodes[node].running);
        let name = &self.nodes[node].name;
        let text = format!("the sweep's step on {name} has ended with status {status}");
        if !lost.is_empty() {
            let items = counted(lost.len(), "item");
            self.logger.say(&Notice::warning(format!("{text}, and {items} there did not finish")));
        } else if !was_stopped {
            self.logger.say(&Notice::warning(text));
        }
        for (index, started) in lost {
            self.record(started, ItemEnd { index, status, ..ItemEnd::default() }, true);
        }
    }

    /// Gives the node no more items. If it was the last, the sweep stops with `status`.
    fn close(&mut self, node: usize, phase: Phase, status: u8) {
        self.nodes[node].phase = phase;
        if let Some(attempt) = self.withdraw(node) {
            self.take_back(attempt);
        }
        if !self.nodes.iter().any(|it| matches!(it.phase, Phase::Starting | Phase::Open)) {
            self.stop(status);
        }
    }

    fn withdraw(&mut self, node: usize) -> Option<Attempt> {
        let attempt = self.nodes[node].take_offer(Queue::Withdrawn)?;
        self.outbox.push((node, Command::Withdraw));
        Some(attempt)
    }

    fn withdraw_everywhere(&mut self, position: usize) {
        for node in 0..self.nodes.len() {
            if self.nodes[node].is_offered(position) {
                self.withdraw(node);
            }
        }
    }

    /// Hands a try that did not start back to the tally, unless it is still queued on another node.
    fn take_back(&mut self, attempt: Attempt) {
        if !self.nodes.iter().any(|node| node.is_offered(attempt.position)) {
            self.tally.take_back(attempt);
        }
    }

    fn record(&mut self, started: Started, end: ItemEnd, is_interrupted: bool) {
        if let Err(error) = self.tally.record(started, end, is_interrupted) {
            self.fail(&error);
        }
    }
}
