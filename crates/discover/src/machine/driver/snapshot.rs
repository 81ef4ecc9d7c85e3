//! Defines the snapshot of what a GPU driver says is running on one GPU.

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
    /// The processes that use the GPU. NVML leaves out any that are outside steprun's PID
    /// namespace.
    pub processes: Vec<GpuProcess>,
    pub unlisted_memory: UnlistedMemory,
}

/// NVIDIA's compute mode, which limits how many processes may compute on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ComputeMode {
    #[default]
    Shared,
    /// Only one process at a time can compute on the GPU.
    Exclusive,
    /// No process can compute on the GPU.
    Prohibited,
}

/// What it means when more of a GPU's memory is in use than its listed processes account for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum UnlistedMemory {
    /// GPU memory that no listed process accounts for belongs to a process that steprun cannot see.
    #[default]
    IsUse,
    /// GPU memory that no listed process accounts for may belong to a desktop's programs. AMD's
    /// driver, and NVIDIA's under WSL2, never list those.
    MayBeDesktop,
    /// GPU memory that no listed process accounts for may be page cache. The GPU's memory is a NUMA
    /// node, and Linux keeps pages there after their process has ended.
    MayBeCache,
}

/// A process that a GPU's driver lists as using the GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: u32,
    /// False if `pid` is known not to be an id in steprun's PID namespace.
    pub is_id_ours: bool,
    /// Whether the process has a graphics context on the GPU. It may have a compute context too.
    pub is_graphics: bool,
    pub bytes: Option<u64>,
    pub busy_percent: Option<u64>,
}

impl GpuProcess {
    /// Looks the process up in `/proc`. Returns `None` if `/proc` does not show the process, or if
    /// the driver's id is from another PID namespace.
    pub fn identify(&self) -> Option<Process> {
        if self.is_id_ours { Process::with_id(self.pid) } else { None }
    }
}

impl Activity {
    /// Says why no step can use the GPU, although the driver has answered for the GPU.
    pub fn fault(&self) -> Option<&'static str> {
        if self.compute_mode == ComputeMode::Prohibited {
            return Some(
                "its compute mode is PROHIBITED; root can change that with `nvidia-smi -c`",
            );
        }
        None
    }

    /// Returns the amount of GPU memory below which a process is taken not to be a compute job: a
    /// twentieth of the GPU, kept between 1G and 2G. Compositors, terminals and remote desktop
    /// daemons have been seen to use 6M to 600M.
    pub fn small_bytes(&self) -> u64 {
        (self.total_bytes.unwrap_or(0) / 20).clamp(GIB, 2 * GIB)
    }

    /// Returns the most GPU memory that all of a desktop's programs together are assumed to use.
    pub fn desktop_bytes(&self) -> u64 {
        (self.total_bytes.unwrap_or(0) / 4).max(self.small_bytes())
    }

    /// Whether the process has a graphics context and uses little GPU memory, as a desktop's
    /// programs do.
    pub fn is_small_graphics(&self, process: &GpuProcess) -> bool {
        process.is_graphics && process.bytes.unwrap_or(0) < self.small_bytes()
    }
}
