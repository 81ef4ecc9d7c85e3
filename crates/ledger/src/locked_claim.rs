//! A second copy of each hold, which stands when its record is removed.
//!
//! It is kept by the kernel, as read locks on a directory that outlasts the state directory's
//! contents. A step's mark picks a window of that directory's bytes, and where the locks lie in the
//! window says what it holds.

use std::fs::File;
use std::ops::Range;

use steprun_plan::Resources;
use steprun_plan::limits::MAX_CPUS;
use steprun_plan::node::Node;
use steprun_plan::units::{Bytes, CpuSet};

use crate::locks;
use crate::mark::{self, Mark};

const WINDOW_BITS: u32 = 63 - mark::BITS;

/// Each field's first byte in the window. A CPU is the byte of its number, a GPU that of its
/// name's hash, and a number is one lock, whose start and length are its two digits in `BASE`.
const CPUS: u64 = 0;
const MEBIBYTES: u64 = 1 << 14;
const STEP_NUMBER: u64 = 2 << 14;
const GPUS: u64 = 1 << (WINDOW_BITS - 2);
const GPU_BITS: u32 = WINDOW_BITS - 1;
const BASE: u64 = 1 << 12;

/// Any user can take such locks, and must not make us read for ever.
const MAX_LOCKS: usize = 4096;

pub struct Window<'a> {
    directory: &'a File,
    start: u64,
}

/// The marks of the steps that have locks on `directory`.
pub fn marks(directory: &File) -> Vec<Mark> {
    let round_out = |lock: Range<u64>| {
        lock.start >> WINDOW_BITS << WINDOW_BITS..lock.end.next_multiple_of(1 << WINDOW_BITS)
    };
    let windows = find_all(directory, 0..1 << 63, round_out);
    let single = windows.iter().filter(|window| window.end - window.start == 1 << WINDOW_BITS);
    single.map(|window| Mark(window.start >> WINDOW_BITS)).collect()
}

/// The kernel names one lock at a time, in no order, so each find leaves two ranges to search.
fn find_all(
    file: &File,
    within: Range<u64>,
    widen: impl Fn(Range<u64>) -> Range<u64>,
) -> Vec<Range<u64>> {
    let (mut unsearched, mut found) = (vec![within], Vec::new());
    while let Some(bytes) = unsearched.pop().filter(|_| found.len() < MAX_LOCKS) {
        if let Some(lock) = locks::find(file, bytes.clone()).map(&widen) {
            unsearched.extend([bytes.start..lock.start, lock.end..bytes.end]);
            found.push(lock.start.max(bytes.start)..lock.end.min(bytes.end));
        }
    }
    found
}

impl<'a> Window<'a> {
    pub fn of(directory: &'a File, mark: Mark) -> Self {
        Self { directory, start: mark.0 << WINDOW_BITS }
    }

    /// Where a file system has no such locks, a removed record still leaves the step's mark.
    pub fn write(&self, node: &Node, claim: &Resources, step: &str) {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for cpu in claim.cpus.iter().map(|cpu| CPUS + cpu as u64) {
            match runs.last_mut() {
                Some(run) if run.end == cpu => run.end += 1,
                _ => runs.push(cpu..cpu + 1),
            }
        }
        let gpus = claim.gpus.iter().map(|&gpu| gpu_byte(&node.gpu_identity(gpu)));
        let mebibytes = Some(claim.memory.0.div_ceil(1 << 20).min(BASE * BASE - 1));
        let numbers = [
            (MEBIBYTES, mebibytes.filter(|&amount| amount > 0)),
            (STEP_NUMBER, step.parse().ok().filter(|&number| number < BASE * BASE)),
        ];
        let numbers = numbers.into_iter().filter_map(|(field, number)| {
            let start = field + number? / BASE;
            Some(start..start + number? % BASE + 1)
        });
        for bytes in gpus.chain(runs).chain(numbers) {
            let _ = locks::try_set(self.directory, self.at(bytes), libc::F_RDLCK);
        }
    }

    pub fn erase(&self) {
        let _ = locks::try_set(self.directory, self.at(0..1 << WINDOW_BITS), libc::F_UNLCK);
    }

    /// The claim, and the step's id unless it is nested. `None` if it has been erased.
    pub fn read(&self, node: &Node) -> Option<(Resources, Option<u64>)> {
        let find = |bytes| locks::find(self.directory, self.at(bytes));
        let number = |field| {
            let lock = find(field..field + 2 * BASE)?;
            let high = lock.start.checked_sub(self.start + field)?;
            Some(high * BASE + (lock.end - lock.start - 1) % BASE)
        };
        let runs = find_all(self.directory, self.at(CPUS..CPUS + MAX_CPUS as u64), |lock| lock);
        let cpus: CpuSet =
            runs.into_iter().flatten().map(|byte| (byte - self.start) as usize).collect();
        let is_held = |&gpu: &_| find(gpu_byte(&node.gpu_identity(gpu))).is_some();
        let gpus = node.gpu_indices().filter(is_held).collect();
        let memory = Bytes(number(MEBIBYTES).unwrap_or(0) << 20);
        let step = number(STEP_NUMBER);
        // Last, so that a claim that was erased as we read it is not taken for a smaller one.
        find(0..1 << WINDOW_BITS)
            .map(|_| (Resources { cpus, gpus, memory, ..Resources::default() }, step))
    }

    fn at(&self, bytes: Range<u64>) -> Range<u64> {
        self.start + bytes.start..self.start + bytes.end
    }
}

fn gpu_byte(identity: &str) -> Range<u64> {
    let byte = GPUS + mark::top_bits(identity, GPU_BITS);
    byte..byte + 1
}
