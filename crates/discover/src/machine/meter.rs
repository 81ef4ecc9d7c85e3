//! Measures how much a step's own processes use its GPUs, for the usage report and for the GPU
//! memory limits of steps that share a GPU.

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

/// What a step used of one GPU over its whole run. `None` is a figure that could not be measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuReading {
    /// The mean share of the time that the step kept the GPU busy, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
    pub size: Option<Bytes>,
}

/// The running totals of the samples of one GPU.
#[derive(Clone, Copy, Default)]
struct Tally {
    busy_percents: u64,
    busy_samples: u64,
    peak_bytes: Option<u64>,
    total_bytes: Option<u64>,
}

/// One measurement of one GPU: the whole GPU's activity, and the step's share of that.
#[derive(Serialize, Deserialize)]
struct Sample {
    whole: Activity,
    own: Share,
}

/// What the step's own processes use of a GPU. `None` is a figure that cannot be attributed to the
/// step.
#[derive(Default, Serialize, Deserialize)]
struct Share {
    busy_percent: Option<u64>,
    bytes: Option<u64>,
}

/// Samples a step's GPUs once a second. A child process takes the samples, so that a hung driver
/// cannot block the step's supervisor.
pub struct GpuMeter {
    tallies: Vec<Tally>,
    /// Whether the step has reserved only some of each GPU's memory, and may share those GPUs with
    /// other steps. A figure for a whole GPU then says nothing about the step.
    is_shared: bool,
    sampler: Sampler,
}

/// The state of the child process that takes the samples.
enum Sampler {
    /// The child process that samples the GPUs will be started by the first call of
    /// [`GpuMeter::sample`].
    NotStarted {
        node: Box<Machine>,
        gpus: Vec<NodeIndex>,
    },
    Running {
        child: Child,
        channel: Channel,
    },
    /// No child process samples the GPUs, because no GPU can be measured or measuring has been
    /// stopped.
    Off,
}

impl GpuMeter {
    /// Prepares to measure `gpus`. `is_shared` says that the step has reserved only some of each
    /// GPU's memory, so that other steps may use the same GPUs.
    pub fn start(node: &Machine, gpus: &[NodeIndex], is_shared: bool) -> Self {
        let sampler = if gpus.iter().any(|&gpu| node.can_watch(gpu)) {
            Sampler::NotStarted { node: Box::new(node.clone()), gpus: gpus.to_vec() }
        } else {
            Sampler::Off
        };
        Self { tallies: vec![Tally::default(); gpus.len()], is_shared, sampler }
    }

    /// Collects the samples that have arrived, without blocking. Returns the latest snapshot of
    /// each GPU, or nothing if no new snapshot has come.
    ///
    /// The process that forked the step's tasks calls this about once a second, starting after the
    /// last fork.
    pub fn sample(&mut self) -> Vec<Activity> {
        if let Sampler::NotStarted { node, gpus } = &self.sampler {
            let keeper = std::process::id();
            let started = Child::start(driver::descriptor_for_child(), |socket| {
                keep_sampling(node, gpus, keeper, self.is_shared, &Channel::new(socket))
            });
            self.sampler = match started {
                Ok((child, socket)) => Sampler::Running { child, channel: Channel::new(socket) },
                Err(_) => Sampler::Off,
            };
        }
        let mut latest = Vec::new();
        while let Sampler::Running { channel, .. } = &mut self.sampler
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

    /// Returns the id of the sampling process, so that its memory is not counted as the step's.
    pub fn sampler(&self) -> Option<Pid> {
        match &self.sampler {
            Sampler::Running { child, .. } => Some(child.id()),
            Sampler::NotStarted { .. } | Sampler::Off => None,
        }
    }

    /// Collects the last samples of GPU use and ends the sampling process. The process that
    /// supervises the step's tasks would otherwise take the sampling process for one that a task
    /// left behind.
    pub fn stop(&mut self) {
        if matches!(self.sampler, Sampler::Running { .. }) {
            self.sample();
        }
        self.sampler = Sampler::Off;
    }

    /// Returns a reading for each GPU, in the order in which the GPUs were given to
    /// [`Self::start`].
    pub fn readings(&self) -> Vec<GpuReading> {
        self.tallies.iter().map(Tally::reading).collect()
    }
}

impl Tally {
    fn reading(&self) -> GpuReading {
        let busy = match self.busy_samples {
            0 => None,
            samples => Some(self.busy_percents as f64 / (100 * samples) as f64),
        };
        GpuReading {
            busy,
            peak_memory: self.peak_bytes.map(Bytes),
            size: self.total_bytes.map(Bytes),
        }
    }
}

/// The main loop of the child process that samples a step's GPU use, which sends samples until the
/// channel closes.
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

/// Returns the part of a GPU's activity that is due to the descendants of the process `keeper`,
/// which supervises the step.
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
    // The GPU driver may leave the step's processes out of its list, or list them by ids from
    // another PID namespace. In that case only the figures of the whole GPU are known.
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
