//! What is running on a GPU now: from NVML for NVIDIA's, and from sysfs for AMD's.

use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};
use steprun_plan::node::{Gpu, NodeIndex, Vendor};

use super::Machine;
use super::driver::{self, Failure, Patience, Question};
use super::pci::DEVICES;
use super::sysfs::amd;
use super::tree::{Tree, field};
use crate::processes::Process;

const KFD: &str = "sys/class/kfd/kfd";

/// The kernel's fixed number for the PID namespace that contains all others.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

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

impl Machine {
    /// Whether a driver can be asked about the GPU.
    pub fn can_watch(&self, gpu: NodeIndex) -> bool {
        let gpu = &self[gpu];
        self.live && (self.nvml_knows(gpu) || gpu.vendor == Vendor::Amd && gpu.pci.is_some())
    }

    /// Takes a snapshot of `gpus`, and touches no other GPU. A GPU that has no driver to ask, as
    /// when NVIDIA's library is not installed, shows no activity.
    pub fn activity(&self, gpus: &[NodeIndex]) -> Vec<Result<Activity, Failure>> {
        let watched: Vec<NodeIndex> =
            gpus.iter().copied().filter(|&it| self.can_watch(it)).collect();
        let questions: Vec<Question> =
            watched.iter().map(|&gpu| Question::Activity(self[gpu].clone().into())).collect();
        let mut answers = driver::ask(&questions, Patience::Full)
            .unwrap_or_else(|error| vec![Err(Failure::Error(error.to_string())); watched.len()])
            .into_iter();
        let mut snapshot = Vec::new();
        for gpu in gpus {
            let answer = if watched.contains(gpu) { answers.next() } else { None };
            snapshot.push(match answer {
                None | Some(Err(Failure::NoLibrary)) => Ok(Activity::default()),
                Some(answer) => answer,
            });
        }
        snapshot
    }
}

/// Only the driver process calls this, since reading amdgpu's files can hang.
pub(super) fn of_amd(gpu: &Gpu) -> Activity {
    let pci = gpu.pci.as_deref().unwrap_or_default();
    let tree = Tree::live();
    let number = |path: String| tree.text(&path).ok()??.parse::<u64>().ok();
    // sysfs has these figures only for a whole card.
    let of_card = |file| number(format!("{DEVICES}/{pci}/{file}")).filter(|_| gpu.part.is_none());
    let memory =
        |figure| gpu.part.is_none().then(|| amd::memory_figure(&tree, pci, figure)).flatten();
    let is_ours = |node: &u32| {
        let facts = tree.text(&format!("{KFD}/topology/nodes/{node}/properties")).ok().flatten();
        let minor = facts.and_then(|facts| Some(field(&facts, "drm_render_minor")?.to_owned()));
        minor.is_some_and(|minor| {
            gpu.devices.iter().any(|it| it.file.ends_with(format!("renderD{minor}")))
        })
    };
    let node = tree
        .numbered(&format!("{KFD}/topology/nodes"), "")
        .unwrap_or_default()
        .into_iter()
        .find(is_ours);
    let id = node.and_then(|node| number(format!("{KFD}/topology/nodes/{node}/gpu_id")));
    // KFD gives the host's process ids, also inside a PID namespace.
    let is_id_ours = std::fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE);
    // KFD lists a process under every GPU that it can open, with 0 for those that it does not use.
    let process = |id, pid| {
        let bytes = number(format!("{KFD}/proc/{pid}/vram_{id}")).filter(|&bytes| bytes > 0)?;
        Some(GpuProcess {
            pid,
            is_id_ours,
            is_graphics: false,
            bytes: Some(bytes),
            busy_percent: None,
        })
    };
    let pids = tree.numbered(&format!("{KFD}/proc"), "").ok();
    Activity {
        busy_percent: of_card("gpu_busy_percent"),
        used_bytes: memory("used"),
        total_bytes: memory("total"),
        processes: id
            .zip(pids)
            .map(|(id, all)| all.into_iter().filter_map(|pid| process(id, pid)).collect())
            .unwrap_or_default(),
        unlisted_memory: UnlistedMemory::MayBeDesktop,
        ..Activity::default()
    }
}
