//! What a driver says is running on one GPU.

use serde::{Deserialize, Serialize};

use crate::processes::Process;

const GIB: u64 = 1 << 30;

/// One GPU at one moment, as its driver sees it. `None` is a figure that the driver does not give.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub uuid: Option<String>,
    pub compute_mode: ComputeMode,
    pub busy_percent: Option<u64>,
    pub used_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// NVML leaves out the processes that are outside our PID namespace.
    pub processes: Vec<GpuProcess>,
    pub unlisted_memory: UnlistedMemory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ComputeMode {
    #[default]
    Shared,
    /// Only one process at a time can compute on the GPU.
    Exclusive,
    /// No process can.
    Prohibited,
}

/// What it means when more of a GPU's memory is in use than its listed processes account for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum UnlistedMemory {
    /// A process that we cannot see has it.
    #[default]
    IsUse,
    /// The driver never lists a desktop's programs. That is so for AMD's, and under WSL2.
    MayBeDesktop,
    /// The memory is a NUMA node, where Linux keeps pages after their process has ended.
    MayBeCache,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    /// False if `pid` is known not to be an id in our PID namespace.
    pub is_id_ours: bool,
    /// Whether it has a graphics context, with or without a compute context.
    pub is_graphics: bool,
    pub bytes: Option<u64>,
    pub busy_percent: Option<u64>,
}

impl GpuProcess {
    /// Returns `None` if `/proc` does not show the process, or the driver's id for it is not ours.
    pub fn identify(&self) -> Option<Process> {
        if self.is_id_ours { Process::with_id(self.pid) } else { None }
    }
}

impl Activity {
    /// The most memory that is too little to be a job's: a twentieth of the GPU, from 1G to 2G.
    /// Compositors, terminals and remote desktop daemons have been seen with 6M to 600M.
    pub fn small_bytes(&self) -> u64 {
        (self.total_bytes.unwrap_or(0) / 20).clamp(GIB, 2 * GIB)
    }

    /// The most memory that a desktop's programs are taken to have between them.
    pub fn desktop_bytes(&self) -> u64 {
        (self.total_bytes.unwrap_or(0) / 4).max(self.small_bytes())
    }

    /// Whether the process draws and has little memory, as a desktop's programs do.
    pub fn is_small_graphics(&self, process: &GpuProcess) -> bool {
        process.is_graphics && process.bytes.unwrap_or(0) < self.small_bytes()
    }
}
