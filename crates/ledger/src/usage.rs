//! What a step had and used.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::name::is_id;

pub const VERSION: u32 = 1;

/// Past any real step's. One line, which any user can write, must not make the job's sums infinite.
const MAX_FIGURE: f64 = 1e15;

/// What ended a step whose tasks did not end by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndedBy {
    /// `stepctl cancel`, or any request to end a detached step or a sweep's item.
    Cancel,
    /// The step's own `--time`.
    TimeLimit,
    /// The job's manager, once the job's time had run out.
    JobTimeLimit,
    /// The job's manager, for another reason, such as `scancel`, a requeue or preemption.
    Manager,
    /// `SIGKILL`, with no warning.
    Kill,
    /// Any other signal that asks a step to end. A later release's reasons are read as this.
    #[serde(other)]
    Signal,
}

/// What the supervisor saw. `None` is a figure that it could not measure.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub wall_time: Duration,
    pub cpu_time: Option<Duration>,
    pub peak_memory: Option<Bytes>,
    pub oom_kills: Option<u64>,
    pub met_memory_limit: Option<bool>,
    pub status: u8,
    pub ended_by: Option<EndedBy>,
    pub command: String,
    /// In the order of the plan's GPUs. Those past its end were not measured.
    pub gpus: Vec<MeasuredGpu>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct MeasuredGpu {
    /// The mean, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
    pub size: Option<Bytes>,
}

/// One line of the log, and one step of `stepctl usage --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub version: u32,
    pub step: String,
    pub name: String,
    /// As a shell would take it, cut short if it is long. Only the owner and root can read it.
    #[serde(default)]
    pub command: Option<String>,
    pub uid: u32,
    /// Seconds since 1970.
    pub started: u64,
    pub waited_seconds: f64,
    pub seconds: f64,
    pub status: u8,
    #[serde(default)]
    pub ended_by: Option<EndedBy>,
    pub tasks: usize,
    pub cpus: usize,
    /// Whether it asked for its CPUs, or only inherited them.
    pub held_cpus: bool,
    pub cpu_seconds: Option<f64>,
    pub memory_limit_bytes: Option<u64>,
    pub held_memory: bool,
    pub peak_memory_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
    /// After such a kill: whether it was the step's own limit that was met.
    pub met_memory_limit: Option<bool>,
    /// Whether it asked for its GPUs, or only inherited them. Older records do not say.
    #[serde(default)]
    pub held_gpus: Option<bool>,
    pub gpus: Vec<GpuUsage>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUsage {
    pub index: NodeIndex,
    pub busy: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// What the step held of it, if only a part, and its size if the step held it whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_bytes: Option<u64>,
    /// How much of the GPU `part_bytes` is, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_share: Option<f64>,
}

impl GpuUsage {
    /// How much of the GPU the step had, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.part_share.unwrap_or(1.0).min(1.0)
    }
}

impl Usage {
    pub fn parse(line: &[u8]) -> Option<Self> {
        let usage: Self = serde_json::from_slice(line).ok()?;
        let times = [Some(usage.waited_seconds), Some(usage.seconds), usage.cpu_seconds];
        let shares = usage.gpus.iter().flat_map(|gpu| [gpu.busy, gpu.part_share]);
        let mut figures = times.into_iter().chain(shares).flatten();
        let is_sound = usage.version == VERSION
            && is_id(&usage.step)
            && usage.gpus.len() <= MAX_GPUS
            && figures.all(|figure| (0.0..MAX_FIGURE).contains(&figure));
        let command = usage.command.as_deref().map(crate::shortened_command);
        is_sound.then(|| Self { name: crate::shortened(&usage.name), command, ..usage })
    }

    /// A step that was cancelled or ran out of time has failed, whatever its tasks exited with.
    pub fn has_failed(&self) -> bool {
        self.status != 0 || self.ended_by.is_some_and(|cause| cause != EndedBy::Signal)
    }

    /// An older record shows a hold only if it has a GPU's size or the step's part of it.
    pub fn holds_gpus(&self) -> bool {
        let has_size = |gpu: &GpuUsage| gpu.part_bytes.or(gpu.whole_bytes).is_some();
        self.held_gpus.unwrap_or_else(|| self.gpus.iter().any(has_size))
    }

    /// Whether a task of another step started it, so that the other's figures include its own.
    pub fn is_nested(&self) -> bool {
        self.step.contains('.')
    }
}
