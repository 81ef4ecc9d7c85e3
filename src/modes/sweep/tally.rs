//! Keeps count of a sweep's items: which are done, which have failed, and which is tried next.

use std::time::Instant;

use anyhow::Result;
use steprun_ledger::{SweepProgress, seconds_since_1970};
use steprun_plan::node::NodeIndex;

use super::items::Items;
use super::joblog::{JobLog, LoggedTry};
use super::protocol::ItemEnd;

/// One try of a sweep's item, which `--retries` may run several times.
#[derive(Clone)]
pub struct ItemAttempt {
    /// The position of the sweep's item in the list of all its items, from 0.
    pub position: usize,
    /// Which try of the sweep's item this is, from 1.
    pub number: u32,
    /// The GPUs on which earlier tries of the item failed, each with the name of its node.
    pub failed_on: Vec<(String, NodeIndex)>,
}

/// A try of a sweep's item that has started, with where and when it started.
pub struct StartedAttempt {
    pub attempt: ItemAttempt,
    pub node: String,
    /// The id of the step that runs the sweep's item on its node, if the step got an id.
    pub step: Option<String>,
    pub started_at: Instant,
}

/// The state of all of a sweep's items, and the job log that records it.
pub struct Tally<'a> {
    pub items: &'a Items,
    pub log: Option<JobLog>,
    pub progress: SweepProgress,
    /// For each position in the list of items, whether that item has succeeded.
    pub done: Vec<bool>,
    /// The positions, in the sweep's list, of the items that have failed all their tries, or were
    /// cancelled.
    pub failed: Vec<usize>,
    /// The positions, in the sweep's list, of the items that succeeded, but whose leftover
    /// processes had to be killed.
    pub with_killed_leftovers: Vec<usize>,
    /// The highest exit status among the sweep's items that did not succeed.
    pub highest_status: u8,
    most_retries: u32,
    /// The position of the sweep's first item that has not been handed out to a node yet.
    next_position: usize,
    /// The retries of a sweep's items, and the tries that a node was offered and did not start.
    /// They are handed out before any new item.
    pending: Vec<ItemAttempt>,
    /// How many tries of the sweep's items have been handed out to nodes and have not ended.
    handed_out: usize,
}

impl<'a> Tally<'a> {
    /// Starts to keep count of a sweep's items. `done` is true for each item that had succeeded
    /// before a `--resume`.
    pub fn new(items: &'a Items, log: Option<JobLog>, done: Vec<bool>, most_retries: u32) -> Self {
        let done_before = done.iter().filter(|&&is_done| is_done).count();
        let mut tally = Self {
            items,
            log,
            progress: SweepProgress {
                items: done.len(),
                done: done_before,
                done_before,
                failed: 0,
                limit: items.most_at_once,
            },
            done,
            failed: Vec::new(),
            with_killed_leftovers: Vec::new(),
            highest_status: 0,
            most_retries,
            next_position: 0,
            pending: Vec::new(),
            handed_out: 0,
        };
        tally.skip_done_items();
        tally
    }

    /// Whether any of the sweep's items, or a retry of one, has yet to be handed out to a node.
    pub fn has_more(&self) -> bool {
        !self.pending.is_empty() || self.next_position < self.done.len()
    }

    /// Whether more of the sweep's items have been handed out to nodes than may run at once,
    /// because `stepctl update --limit` has lowered that number.
    pub fn is_over_limit(&self) -> bool {
        self.progress.limit.is_some_and(|limit| self.handed_out > limit)
    }

    /// Returns the next try of a sweep's item to run, unless there is none or as many items as may
    /// run at once are out already.
    pub fn hand_out(&mut self) -> Option<ItemAttempt> {
        let is_at_limit = self.progress.limit.is_some_and(|limit| self.handed_out >= limit);
        if is_at_limit || !self.has_more() {
            return None;
        }
        self.handed_out += 1;
        if let Some(attempt) = self.pending.pop() {
            return Some(attempt);
        }
        let position = self.next_position;
        self.next_position += 1;
        self.skip_done_items();
        Some(ItemAttempt { position, number: 1, failed_on: Vec::new() })
    }

    fn skip_done_items(&mut self) {
        while self.done.get(self.next_position) == Some(&true) {
            self.next_position += 1;
        }
    }

    /// Takes back a try of a sweep's item that was handed out to a node and never started.
    pub fn take_back(&mut self, attempt: ItemAttempt) {
        self.handed_out -= 1;
        self.pending.push(attempt);
    }

    /// Logs and counts the end of a try of a sweep's item. An item that `is_interrupted` is neither
    /// done nor failed, and is left for `--resume`.
    pub fn record(
        &mut self,
        started: StartedAttempt,
        end: ItemEnd,
        is_interrupted: bool,
    ) -> Result<()> {
        self.handed_out -= 1;
        self.write_to_log(&started, &end, is_interrupted)?;
        let StartedAttempt { mut attempt, node, .. } = started;
        if is_interrupted {
            self.highest_status = self.highest_status.max(end.status);
        } else if end.status == 0 {
            self.done[attempt.position] = true;
            self.progress.done += 1;
            if end.killed_leftovers {
                self.with_killed_leftovers.push(attempt.position);
            }
        } else if attempt.number <= self.most_retries && !end.was_cancelled {
            attempt.number += 1;
            attempt.failed_on.extend(end.gpus.into_iter().map(|gpu| (node.clone(), gpu)));
            self.pending.push(attempt);
        } else {
            self.failed.push(attempt.position);
            self.progress.failed += 1;
            self.highest_status = self.highest_status.max(end.status);
        }
        Ok(())
    }

    fn write_to_log(
        &self,
        started: &StartedAttempt,
        end: &ItemEnd,
        is_interrupted: bool,
    ) -> Result<()> {
        let Some(log) = &self.log else { return Ok(()) };
        let item = self.items.values(started.attempt.position);
        let duration = started.started_at.elapsed();
        log.append(LoggedTry {
            index: item.index,
            item: item.text().to_string_lossy().into(),
            params: item.parameters().iter().cloned().collect(),
            status: end.status,
            interrupted: is_interrupted,
            cancelled: end.was_cancelled && !is_interrupted && end.status != 0,
            killed_leftovers: end.killed_leftovers,
            attempt: started.attempt.number,
            node: Some(started.node.clone()),
            step: started.step.clone(),
            started: seconds_since_1970() - duration.as_secs(),
            seconds: duration.as_millis() as f64 / 1000.0,
        })
    }
}
