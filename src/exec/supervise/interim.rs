//! Keeps a record of a step's usage so far, in case all the step's processes are killed at once.

use std::time::{Duration, Instant};

use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::{InterimRecord, Usage};
use steprun_plan::units::Bytes;

/// How old the figures of a step that is killed with no warning can be.
const USUAL_INTERVAL: Duration = Duration::from_secs(30);

/// Once the step has been asked to end, `SIGKILL` may come at any moment.
const ENDING_INTERVAL: Duration = Duration::from_secs(1);

/// Makes the record, from the GPUs' meter and the highest resident memory that has been seen.
pub type DescribeUsage<'a> = Box<dyn Fn(Option<&GpuMeter>, Bytes) -> Usage + 'a>;

pub struct Interim<'a> {
    record: InterimRecord,
    describe: DescribeUsage<'a>,
    pub due: Instant,
}

impl<'a> Interim<'a> {
    pub fn new(record: InterimRecord, describe: DescribeUsage<'a>) -> Self {
        Self { record, describe, due: Instant::now() + USUAL_INTERVAL }
    }

    /// A failure is not reported: the final record would meet the same one, and does report it.
    pub fn update(&mut self, meter: Option<&GpuMeter>, peak_resident: Bytes, is_ending: bool) {
        let _ = self.record.update(&(self.describe)(meter, peak_resident));
        self.due = Instant::now() + if is_ending { ENDING_INTERVAL } else { USUAL_INTERVAL };
    }
}
