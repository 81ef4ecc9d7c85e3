//! The record of one step that has ended: what it ran, what it had and what it used.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use steprun_plan::limits::MAX_GPUS;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::name::is_id;

/// The version of the format of a usage record.
pub const VERSION: u32 = 1;

/// A usage log's record with a larger figure than this is rejected. Any user can write a record,
/// and one record must not be able to make a job's sums infinite.
const MAX_FIGURE: f64 = 1e15;

/// What ended a step whose tasks did not end by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EndedBy {
    /// `stepctl cancel` ended the step, or a signal ended a detached step or a sweep's item.
    Cancel,
    /// The step ran past its own `--time`.
    TimeLimit,
    /// The resource manager ended the step because the job's time had run out.
    JobTimeLimit,
    /// The resource manager ended the step for another reason, such as `scancel` or preemption.
    Manager,
    /// `SIGKILL` ended the step with no warning.
    Kill,
    /// The step ran outside any job and left no exit status: the machine went down, or all the
    /// step's processes were killed at once.
    Lost,
    /// Another signal asked the step to end. A reason that a later release adds is read as `Signal`.
    #[serde(other)]
    Signal,
}

/// The figures that were measured while a step ran. `None` is a figure that could not be measured.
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
    /// The figures of each GPU, in the order of the plan's GPUs. Empty if no GPU was sampled.
    pub gpus: Vec<MeasuredGpu>,
}

/// The figures that were measured on one of a step's GPUs.
#[derive(Clone, Copy, Debug, Default)]
pub struct MeasuredGpu {
    /// The GPU's mean load over the step's run, from 0 to 1.
    pub busy: Option<f64>,
    pub peak_memory: Option<Bytes>,
    /// The total memory of the GPU.
    pub size: Option<Bytes>,
}

/// One line of a usage log, which is also one step in `stepctl usage --json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub version: u32,
    pub step: String,
    pub name: String,
    /// The tasks' command, quoted as for a shell and cut short if it is long. Only the step's
    /// owner and root can read the command.
    #[serde(default)]
    pub command: Option<String>,
    /// How steprun was called for the step. Only the step's owner and root can read this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation: Option<Invocation>,
    /// The id of the sweep that the step was an item of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<String>,
    pub uid: u32,
    /// When the step's tasks started, in seconds since 1970.
    pub started: u64,
    pub waited_seconds: f64,
    pub seconds: f64,
    pub status: u8,
    #[serde(default)]
    pub ended_by: Option<EndedBy>,
    pub tasks: usize,
    pub cpus: usize,
    /// True if the step asked for its CPUs, and false if the step only inherited them.
    pub held_cpus: bool,
    pub cpu_seconds: Option<f64>,
    pub memory_limit_bytes: Option<u64>,
    pub held_memory: bool,
    pub peak_memory_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
    /// After an out-of-memory kill: true if the step had reached its own limit, and false if the
    /// job or the node had run out of memory.
    pub met_memory_limit: Option<bool>,
    /// True if the step asked for its GPUs, and false if the step only inherited them. `None` in
    /// the records of earlier releases.
    #[serde(default)]
    pub held_gpus: Option<bool>,
    pub gpus: Vec<GpuUsage>,
}

/// What a step had and used of one GPU.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUsage {
    pub index: NodeIndex,
    pub busy: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    /// How much of the GPU's memory the step held, if the step held only a part of the GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_bytes: Option<u64>,
    /// The total memory of the GPU, if the step held the whole GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_bytes: Option<u64>,
    /// `part_bytes` as a share of the GPU's total memory, from 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_share: Option<f64>,
}

/// The working directory and the arguments of a call of steprun, for `stepctl rerun` to repeat.
/// The environment is not kept, because environments often contain tokens and passwords.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Invocation {
    pub directory: OsText,
    /// The words of the command line after `steprun`.
    pub arguments: Vec<OsText>,
}

impl Invocation {
    /// A command line of more bytes than this is not kept, so that the step's record in the usage
    /// log stays small.
    const MAX_BYTES: usize = 16 << 10;

    /// Describes the calling process. Returns `None` if its command line is too long to keep, or
    /// if its working directory has been removed.
    pub fn of_this_process() -> Option<Self> {
        let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
        if arguments.iter().map(|word| word.len() + 1).sum::<usize>() > Self::MAX_BYTES {
            return None;
        }
        Some(Self {
            directory: std::env::current_dir().ok()?.into_os_string().into(),
            arguments: arguments.into_iter().map(OsText::from).collect(),
        })
    }

    /// Returns the word `steprun`, followed by the arguments.
    pub fn command_line(&self) -> Vec<OsString> {
        let arguments = self.arguments.iter().map(OsText::to_os_string);
        std::iter::once("steprun".into()).chain(arguments).collect()
    }
}

/// A path or an argument in JSON: a string if it is valid UTF-8, and otherwise a list of bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum OsText {
    Utf8(String),
    Bytes(Vec<u8>),
}

impl From<OsString> for OsText {
    fn from(text: OsString) -> Self {
        match text.into_string() {
            Ok(text) => Self::Utf8(text),
            Err(text) => Self::Bytes(text.into_vec()),
        }
    }
}

impl OsText {
    pub fn to_os_string(&self) -> OsString {
        match self {
            Self::Utf8(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()),
        }
    }
}

impl GpuUsage {
    /// Returns how much of the GPU the step had, from 0 to 1.
    pub fn share(&self) -> f64 {
        self.part_share.unwrap_or(1.0).min(1.0)
    }
}

impl Usage {
    /// Reads one line of a usage log. Returns `None` if the line is garbled, has another format
    /// version, or has a figure that no real step could have.
    pub fn parse(line: &[u8]) -> Option<Self> {
        let mut usage: Self = serde_json::from_slice(line).ok()?;
        let is_sound = usage.version == VERSION
            && is_id(&usage.step)
            && usage.sweep.as_deref().is_none_or(is_id)
            && usage.gpus.len() <= MAX_GPUS
            && usage.figures().all(|figure| (0.0..MAX_FIGURE).contains(&figure));
        if !is_sound {
            return None;
        }
        usage.name = crate::shortened(&usage.name);
        usage.command = usage.command.as_deref().map(crate::shortened_command);
        Some(usage)
    }

    /// Returns the floating-point figures in this record of a step's usage.
    fn figures(&self) -> impl Iterator<Item = f64> {
        let times = [Some(self.waited_seconds), Some(self.seconds), self.cpu_seconds];
        let shares = self.gpus.iter().flat_map(|gpu| [gpu.busy, gpu.part_share]);
        times.into_iter().chain(shares).flatten()
    }

    /// Removes the fields that only the step's owner and root may read.
    pub fn remove_private_fields(&mut self) {
        self.command = None;
        self.invocation = None;
    }

    /// A step that was cancelled or ran out of time has failed, whatever its tasks exited with.
    pub fn has_failed(&self) -> bool {
        self.status != 0 || self.ended_by.is_some_and(|cause| cause != EndedBy::Signal)
    }

    /// Whether the step held its GPUs. A record of an earlier release does not say, and is taken to
    /// have held its GPUs if it has a GPU's size or an amount of GPU memory that the step held.
    pub fn holds_gpus(&self) -> bool {
        match self.held_gpus {
            Some(held) => held,
            None => self.gpus.iter().any(|gpu| gpu.part_bytes.or(gpu.whole_bytes).is_some()),
        }
    }

    /// Whether a task of another step started this step. The outer step's figures then include
    /// this step's figures.
    pub fn is_nested(&self) -> bool {
        self.step.contains('.')
    }
}
