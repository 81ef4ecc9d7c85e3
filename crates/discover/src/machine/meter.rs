//! How much a step's own processes use of its GPUs.

use std::collections::HashSet;
use std::io::PipeWriter;
use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use steprun_plan::node::{Gpu, NodeIndex};
use steprun_plan::units::Bytes;

use super::Machine;
use super::activity::{Activity, Drivers};
use super::driver_process::{DriverProcess, send};
use crate::processes::Process;

const INTERVAL: Duration = Duration::from_secs(1);

/// What was seen of one GPU. `None` is a figure that could not be measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuReading {
    /// The mean share of the time that it was busy, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
    pub size: Option<Bytes>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    busy_percents: u64,
    busy_samples: u64,
    peak_bytes: Option<u64>,
    total_bytes: Option<u64>,
}

/// The drivers are read by a child process, which exists only if some GPU can be measured.
pub struct GpuMeter {
    tallies: Vec<Tally>,
    /// The step has only parts, so a figure for a whole GPU says nothing of it.
    is_shared: bool,
    /// The GPUs, until the child is started.
    pending: Option<Vec<Gpu>>,
    sampler: Option<DriverProcess>,
}

impl GpuMeter {
    pub fn start(node: &Machine, gpus: &[NodeIndex], is_shared: bool) -> Self {
        let can_measure = gpus.iter().any(|&gpu| node.can_watch(gpu));
        let pending = can_measure.then(|| gpus.iter().map(|&gpu| node[gpu].clone()).collect());
        Self { tallies: vec![Tally::default(); gpus.len()], is_shared, pending, sampler: None }
    }

    /// Call it about once a second in the tasks' ancestor, once they are forked. It never blocks.
    pub fn sample(&mut self) {
        if let Some(gpus) = self.pending.take() {
            let (keeper, is_shared) = (std::process::id(), self.is_shared);
            self.sampler =
                DriverProcess::start(|it| keep_sampling(&gpus, keeper, is_shared, it)).ok();
        }
        let Some(sampler) = &mut self.sampler else { return };
        while let Ok(Some(samples)) = sampler.receive::<Vec<Activity>>(Duration::ZERO) {
            for (tally, sample) in self.tallies.iter_mut().zip(samples) {
                tally.busy_percents += sample.busy_percent.unwrap_or(0);
                tally.busy_samples += u64::from(sample.busy_percent.is_some());
                tally.peak_bytes = tally.peak_bytes.max(sample.used_bytes);
                tally.total_bytes = sample.total_bytes.filter(|&bytes| bytes > 0);
            }
        }
    }

    /// The child, whose memory is not the step's.
    pub fn sampler(&self) -> Option<Pid> {
        self.sampler.as_ref().map(DriverProcess::child)
    }

    /// Takes the last samples and ends the child, which a supervisor would take for a stray.
    pub fn stop(&mut self) {
        self.pending = None;
        self.sample();
        self.sampler = None;
    }

    /// In the order of the GPUs given to `start`.
    pub fn readings(&self) -> Vec<GpuReading> {
        let reading = |tally: &Tally| GpuReading {
            busy: (tally.busy_samples > 0)
                .then(|| tally.busy_percents as f64 / (100 * tally.busy_samples) as f64),
            peak_memory: tally.peak_bytes.map(Bytes),
            size: tally.total_bytes.map(Bytes),
        };
        self.tallies.iter().map(reading).collect()
    }
}

fn keep_sampling(gpus: &[Gpu], keeper: u32, is_shared: bool, mut pipe: PipeWriter) {
    let drivers = Drivers::start(gpus);
    let sample = |gpu| own_share(drivers.activity(gpu).unwrap_or_default(), keeper, is_shared);
    while send(&mut pipe, &Vec::from_iter(gpus.iter().map(sample))).is_ok() {
        thread::sleep(INTERVAL);
    }
}

/// The part of `all` that is of `keeper`'s descendants.
fn own_share(mut all: Activity, keeper: u32, is_shared: bool) -> Activity {
    let processes = all.processes.take().unwrap_or_default();
    let (mut own, mut unseen) = (HashSet::new(), 0);
    for pid in processes.iter().map(|process| process.pid) {
        match Process::with_id(pid).map(|process| process.line().any(|it| it.id == keeper)) {
            Some(is_own) => own.extend(is_own.then_some(pid)),
            None => unseen += 1,
        }
    }
    // The driver names none, or by ids of another PID namespace.
    if own.is_empty() && (processes.is_empty() || unseen > 0) {
        let of_whole = |figure: Option<u64>| figure.filter(|_| !is_shared);
        let (busy_percent, used_bytes) = (of_whole(all.busy_percent), of_whole(all.used_bytes));
        return Activity { busy_percent, used_bytes, ..all };
    }
    let ours = || processes.iter().filter(|process| own.contains(&process.pid));
    let is_alone = ours().count() == processes.len();
    let busy_percent = ours().map(|process| process.busy_percent).sum::<Option<u64>>();
    Activity {
        busy_percent: if is_alone { all.busy_percent } else { busy_percent.map(|it| it.min(100)) },
        used_bytes: ours().map(|process| process.bytes).sum(),
        ..all
    }
}
