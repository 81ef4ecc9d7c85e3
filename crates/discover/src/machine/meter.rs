//! How much a step's GPUs are used. The figures are each GPU's as a whole, whoever uses it.

use std::io::PipeWriter;
use std::thread;
use std::time::Duration;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use steprun_plan::node::{Gpu, NodeIndex, Vendor};
use steprun_plan::units::Bytes;

use super::driver_process::{DriverProcess, send};
use super::pci::DEVICES;
use super::tree::Tree;
use super::{Machine, nvml};

const INTERVAL: Duration = Duration::from_secs(1);

/// What was seen of one GPU. `None` is a figure that could not be measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuReading {
    pub gpu: NodeIndex,
    /// The mean share of the time that it was busy, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Sample {
    busy_percent: Option<u64>,
    memory_bytes: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    busy_percents: u64,
    busy_samples: u64,
    peak_bytes: Option<u64>,
}

/// The drivers are read by a child process, which exists only if some GPU can be measured.
pub struct GpuMeter {
    tallies: Vec<(NodeIndex, Tally)>,
    /// The GPUs, until the child is started.
    pending: Option<Vec<Gpu>>,
    sampler: Option<DriverProcess>,
}

impl GpuMeter {
    pub fn start(node: &Machine, gpus: &[NodeIndex]) -> Self {
        let measurable =
            gpus.iter().any(|&gpu| node.nvml_knows(&node[gpu]) || is_amd_card(&node[gpu]));
        Self {
            tallies: gpus.iter().map(|&gpu| (gpu, Tally::default())).collect(),
            pending: (node.live && measurable)
                .then(|| gpus.iter().map(|&gpu| node[gpu].clone()).collect()),
            sampler: None,
        }
    }

    /// Call it about once a second, once the tasks are forked. It never blocks.
    pub fn sample(&mut self) {
        if let Some(gpus) = self.pending.take() {
            self.sampler = DriverProcess::start(|pipe| keep_sampling(&gpus, pipe)).ok();
        }
        let Some(sampler) = &mut self.sampler else { return };
        while let Ok(Some(samples)) = sampler.receive::<Vec<Sample>>(Duration::ZERO) {
            for ((_, tally), sample) in self.tallies.iter_mut().zip(samples) {
                tally.busy_percents += sample.busy_percent.unwrap_or(0);
                tally.busy_samples += u64::from(sample.busy_percent.is_some());
                tally.peak_bytes = tally.peak_bytes.max(sample.memory_bytes);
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
        let reading = |&(gpu, tally): &(NodeIndex, Tally)| GpuReading {
            gpu,
            busy: (tally.busy_samples > 0)
                .then(|| tally.busy_percents as f64 / (100 * tally.busy_samples) as f64),
            peak_memory: tally.peak_bytes.map(Bytes),
        };
        self.tallies.iter().map(reading).collect()
    }
}

/// sysfs has no figures for a partition alone.
fn is_amd_card(gpu: &Gpu) -> bool {
    gpu.vendor == Vendor::Amd && gpu.pci.is_some() && gpu.part.is_none()
}

fn keep_sampling(gpus: &[Gpu], mut pipe: PipeWriter) {
    let is_nvidia = |gpu: &Gpu| gpu.vendor == Vendor::Nvidia;
    let nvml = gpus.iter().any(is_nvidia).then(nvml::start).and_then(Result::ok);
    let handle = |gpu: &Gpu| {
        let devices =
            nvml::devices_at(nvml.as_ref().filter(|_| is_nvidia(gpu))?, gpu.pci.as_ref()?);
        devices.ok()?.into_iter().find(|(part, _)| *part == gpu.part).map(|(_, device)| device)
    };
    let handles: Vec<_> = gpus.iter().map(handle).collect();
    let sample = |(gpu, handle): (&Gpu, &Option<nvml_wrapper::Device<'_>>)| match handle {
        Some(device) => Sample {
            busy_percent: device.utilization_rates().ok().map(|rates| rates.gpu.into()),
            memory_bytes: device.memory_info().ok().map(|memory| memory.used),
        },
        None => Sample {
            busy_percent: amd_figure(gpu, "gpu_busy_percent"),
            memory_bytes: amd_figure(gpu, "mem_info_vram_used"),
        },
    };
    while send(&mut pipe, &gpus.iter().zip(&handles).map(sample).collect::<Vec<_>>()).is_ok() {
        thread::sleep(INTERVAL);
    }
}

fn amd_figure(gpu: &Gpu, file: &str) -> Option<u64> {
    let address = gpu.pci.as_ref().filter(|_| is_amd_card(gpu))?;
    Tree::live().text(&format!("{DEVICES}/{address}/{file}")).ok()??.parse().ok()
}
