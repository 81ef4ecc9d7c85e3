//! How much a step's own processes use of its GPUs.

use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use super::Machine;
use super::activity::{Activity, GpuProcess};
use super::driver;
use super::driver::process::{Channel, Child};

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

/// One look at one GPU.
#[derive(Serialize, Deserialize)]
struct Sample {
    whole: Activity,
    own: Share,
}

/// What the step's own processes use of a GPU. `None` is a figure that cannot be told.
#[derive(Default, Serialize, Deserialize)]
struct Share {
    busy_percent: Option<u64>,
    bytes: Option<u64>,
}

/// A child process takes the samples, and exists only if some GPU can be measured.
pub struct GpuMeter {
    tallies: Vec<Tally>,
    /// The step has only parts, so a figure for a whole GPU says nothing of it.
    is_shared: bool,
    /// The node and the step's GPUs, until the child is started.
    pending: Option<(Machine, Vec<NodeIndex>)>,
    sampler: Option<(Child, Channel)>,
}

impl GpuMeter {
    pub fn start(node: &Machine, gpus: &[NodeIndex], is_shared: bool) -> Self {
        let can_measure = gpus.iter().any(|&gpu| node.can_watch(gpu));
        let pending = can_measure.then(|| (node.clone(), gpus.to_vec()));
        Self { tallies: vec![Tally::default(); gpus.len()], is_shared, pending, sampler: None }
    }

    /// Call it about once a second in the tasks' ancestor, once they are forked. It never blocks.
    /// Returns the latest snapshot of the GPUs, or nothing if no new one has come.
    pub fn sample(&mut self) -> Vec<Activity> {
        if let Some((node, gpus)) = self.pending.take() {
            let keeper = std::process::id();
            let started = Child::start(driver::descriptor_for_child(), |socket| {
                keep_sampling(&node, &gpus, keeper, self.is_shared, &Channel::new(socket))
            });
            self.sampler = started.ok().map(|(child, socket)| (child, Channel::new(socket)));
        }
        let mut latest = Vec::new();
        while let Some((_, channel)) = &mut self.sampler
            && let Ok(samples) = channel.receive::<Vec<Sample>>(Some(Duration::ZERO))
        {
            for (tally, Sample { whole, own }) in self.tallies.iter_mut().zip(&samples) {
                tally.busy_percents += own.busy_percent.unwrap_or(0);
                tally.busy_samples += u64::from(own.busy_percent.is_some());
                tally.peak_bytes = tally.peak_bytes.max(own.bytes);
                tally.total_bytes = tally.total_bytes.max(whole.total_bytes.filter(|&it| it > 0));
            }
            latest = samples.into_iter().map(|sample| sample.whole).collect();
        }
        latest
    }

    /// The child, whose memory is not the step's.
    pub fn sampler(&self) -> Option<Pid> {
        self.sampler.as_ref().map(|(child, _)| child.id())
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

fn keep_sampling(node: &Machine, gpus: &[NodeIndex], keeper: u32, is_shared: bool, to: &Channel) {
    driver::keep();
    loop {
        let mut samples = Vec::new();
        for activity in node.activity(gpus) {
            let whole = activity.unwrap_or_default();
            samples.push(Sample { own: own_share(&whole, keeper, is_shared), whole });
        }
        if to.send(&samples).is_err() {
            return;
        }
        thread::sleep(INTERVAL);
    }
}

/// Returns the part of a GPU's activity that is due to the descendants of `keeper`.
fn own_share(whole: &Activity, keeper: u32, is_shared: bool) -> Share {
    let mut own: Vec<&GpuProcess> = Vec::new();
    let mut has_others = false;
    let mut has_unidentified = false;
    for process in &whole.processes {
        match process.identify().map(|it| it.is_of_step(keeper)) {
            Some(true) => own.push(process),
            _ if whole.is_small_graphics(process) && process.is_id_ours => {}
            Some(false) => has_others = true,
            None => has_unidentified = true,
        }
    }
    // The step's processes may be among those that the driver leaves out, or names by ids that are
    // not ours. Then only the figures of the whole GPU are known.
    if own.is_empty() && (has_unidentified || !has_others) {
        if is_shared {
            return Share::default();
        }
        return Share { busy_percent: whole.busy_percent, bytes: whole.used_bytes };
    }
    let busy_percent = if has_others || has_unidentified {
        own.iter().map(|process| process.busy_percent).sum::<Option<u64>>().map(|it| it.min(100))
    } else {
        whole.busy_percent
    };
    Share { busy_percent, bytes: own.iter().map(|process| process.bytes).sum() }
}
