//! Keeps a record of a step's usage so far, in case all the step's processes are killed at once.

use std::time::{Duration, Instant};

use steprun_discover::machine::meter::GpuMeter;
use steprun_ledger::{InterimRecord, Usage};
use steprun_plan::units::Bytes;

/// How often the record of a step's usage so far is written. The figures of a step that is killed
/// with no warning can be this old.
const USUAL_INTERVAL: Duration = Duration::from_secs(30);

/// How often the record of a step's usage so far is written once the step has been asked to end,
/// when `SIGKILL` may come at any moment.
const ENDING_INTERVAL: Duration = Duration::from_secs(1);

/// A function that makes the record of a step's usage, from the measurements of its GPUs and the
/// highest resident memory seen so far.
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

    /// Writes the record of the step's usage so far again. A failure is ignored, because writing
    /// the final record would fail in the same way, and that is reported.
    pub fn update(&mut self, meter: Option<&GpuMeter>, peak_resident: Bytes, is_ending: bool) {
        let _ = self.record.update(&(self.describe)(meter, peak_resident));
        self.due = Instant::now() + if is_ending { ENDING_INTERVAL } else { USUAL_INTERVAL };
    }
}
