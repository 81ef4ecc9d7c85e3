//! Which of a sweep's items are done, which have failed, and which is tried next.

use std::time::Instant;

use anyhow::Result;
use steprun_ledger::{SweepProgress, seconds_since_1970};
use steprun_plan::node::NodeIndex;

use super::items::Items;
use super::joblog::{JobLog, LoggedEnd};
use super::protocol::ItemEnd;

/// One try of an item.
#[derive(Clone)]
pub struct Attempt {
    /// The item's position in the list.
    pub position: usize,
    /// 1 for the first try.
    pub number: u32,
    /// The GPUs on which earlier tries failed, each with the name of its node.
    pub failed_on: Vec<(String, NodeIndex)>,
}

/// A try, with where and when it began.
pub struct Started {
    pub attempt: Attempt,
    pub node: String,
    pub step: Option<String>,
    pub at: Instant,
}

pub struct Tally<'a> {
    pub items: &'a Items,
    pub log: Option<JobLog>,
    pub progress: SweepProgress,
    /// For each position in the list, whether that item has succeeded.
    pub done: Vec<bool>,
    /// The positions of the items that have had all their tries, or were cancelled.
    pub failed: Vec<usize>,
    /// The positions of the items that are done, but whose leftover processes had to be ended.
    pub with_killed_leftovers: Vec<usize>,
    /// The highest status among the items that are not done.
    pub highest_status: u8,
    most_retries: u32,
    /// The first position that has not been handed out.
    next_position: usize,
    /// Tries that are handed out before any new item.
    pending: Vec<Attempt>,
    /// How many tries have been handed out and have not ended.
    handed_out: usize,
}

impl<'a> Tally<'a> {
    /// `done` marks the items that succeeded before a `--resume`.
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

    /// Whether some try has yet to be handed out.
    pub fn has_more(&self) -> bool {
        !self.pending.is_empty() || self.next_position < self.done.len()
    }

    /// Returns the next try, unless there is none or `%N` allows no more at once.
    pub fn hand_out(&mut self) -> Option<Attempt> {
        let is_at_limit = self.items.most_at_once.is_some_and(|most| self.handed_out >= most);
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
        Some(Attempt { position, number: 1, failed_on: Vec::new() })
    }

    fn skip_done_items(&mut self) {
        while self.done.get(self.next_position) == Some(&true) {
            self.next_position += 1;
        }
    }

    /// Takes back a try that never started.
    pub fn take_back(&mut self, attempt: Attempt) {
        self.handed_out -= 1;
        self.pending.push(attempt);
    }

    /// Logs and counts the end of a try. An item that `is_interrupted` is left for `--resume`.
    pub fn record(&mut self, started: Started, end: ItemEnd, is_interrupted: bool) -> Result<()> {
        self.handed_out -= 1;
        self.write_to_log(&started, &end, is_interrupted)?;
        let Started { mut attempt, node, .. } = started;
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

    fn write_to_log(&self, started: &Started, end: &ItemEnd, interrupted: bool) -> Result<()> {
        let Some(log) = &self.log else { return Ok(()) };
        let time = started.at.elapsed();
        log.append(LoggedEnd {
            index: end.index,
            item: self.items.text(end.index).to_string_lossy().into(),
            status: end.status,
            interrupted,
            cancelled: end.was_cancelled && !interrupted && end.status != 0,
            killed_leftovers: end.killed_leftovers,
            attempt: started.attempt.number,
            node: Some(started.node.clone()),
            step: started.step.clone(),
            started: seconds_since_1970() - time.as_secs(),
            seconds: time.as_millis() as f64 / 1000.0,
        })
    }
}
