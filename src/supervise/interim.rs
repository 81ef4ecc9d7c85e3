//! A record of a step's usage so far, for the case that its manager kills all its processes at once.

use std::time::{Duration, Instant};

use steprun_ledger::{InterimRecord, Usage};

use super::watch::Supervisor;

/// How old the figures of a step that is killed with no warning can be.
const USUAL_INTERVAL: Duration = Duration::from_secs(30);

/// Once the step has been asked to end, `SIGKILL` may come at any moment.
const ENDING_INTERVAL: Duration = Duration::from_secs(1);

pub type DescribeUsage<'a> = Box<dyn Fn(&Supervisor<'_>) -> Usage + 'a>;

pub struct Interim<'a> {
    record: InterimRecord,
    describe: DescribeUsage<'a>,
    pub due: Instant,
}

impl<'a> Interim<'a> {
    pub fn new(record: InterimRecord, describe: DescribeUsage<'a>) -> Self {
        Self { record, describe, due: Instant::now() }
    }
}

impl Supervisor<'_> {
    /// A failure is not reported: the final record would meet the same one, and does report it.
    pub fn update_interim_record(&mut self) {
        let Some(interim) = &self.interim else { return };
        let _ = interim.record.update(&(interim.describe)(self));
        let interval = if self.asked_to_end.is_some() { ENDING_INTERVAL } else { USUAL_INTERVAL };
        if let Some(interim) = &mut self.interim {
            interim.due = Instant::now() + interval;
        }
    }
}
