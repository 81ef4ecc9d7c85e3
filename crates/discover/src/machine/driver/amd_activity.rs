//! Reads from sysfs what is running on one of AMD's GPUs. This module runs only in the child
//! process that steprun forks to call GPU drivers, since reading amdgpu's files can hang.

use std::os::unix::fs::MetadataExt;

use steprun_plan::node::Gpu;

use super::snapshot::{Activity, GpuProcess, UnlistedMemory};
use crate::machine::amd_memory::memory_figure;
use crate::machine::pci::DEVICES;
use crate::machine::tree::{Tree, field};

const KFD: &str = "sys/class/kfd/kfd";

/// The kernel's fixed number for the PID namespace that contains all others.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

/// Takes a snapshot of the load, the memory and the processes of an AMD GPU.
pub fn of(gpu: &Gpu) -> Activity {
    let tree = Tree::live();
    let mut activity = Activity {
        processes: processes(&tree, gpu).unwrap_or_default(),
        unlisted_memory: UnlistedMemory::MayBeDesktop,
        ..Activity::default()
    };
    // sysfs has the load and the memory of a whole card, but not of a partition.
    if gpu.part.is_none() {
        let address = gpu.pci.as_deref().unwrap_or_default();
        activity.busy_percent = tree.number(&format!("{DEVICES}/{address}/gpu_busy_percent"));
        activity.used_bytes = memory_figure(&tree, address, "used");
        activity.total_bytes = memory_figure(&tree, address, "total");
    }
    activity
}

/// Returns the processes that have memory on the GPU, as the KFD driver lists them.
fn processes(tree: &Tree, gpu: &Gpu) -> Option<Vec<GpuProcess>> {
    let gpu_id = kfd_id(tree, gpu)?;
    // KFD gives the host's process ids, even to a reader inside a PID namespace.
    let is_id_ours = std::fs::metadata("/proc/self/ns/pid")
        .is_ok_and(|namespace| namespace.ino() == INITIAL_PID_NAMESPACE);
    let mut processes = Vec::new();
    for pid in tree.numbered(&format!("{KFD}/proc"), "").ok()? {
        // KFD lists a process under every GPU that the process can open, with 0 bytes for the GPUs
        // that it does not use.
        let bytes = tree.number(&format!("{KFD}/proc/{pid}/vram_{gpu_id}"));
        if bytes > Some(0) {
            processes.push(GpuProcess {
                pid,
                is_id_ours,
                is_graphics: false,
                bytes,
                busy_percent: None,
            });
        }
    }
    Some(processes)
}

/// Returns the `gpu_id` of the KFD topology node that has the GPU's render node.
fn kfd_id(tree: &Tree, gpu: &Gpu) -> Option<u64> {
    let nodes = format!("{KFD}/topology/nodes");
    for node in tree.numbered(&nodes, "").ok()? {
        if let Ok(Some(properties)) = tree.text(&format!("{nodes}/{node}/properties"))
            && let Some(minor) = field(&properties, "drm_render_minor")
            && gpu.devices.iter().any(|device| device.file.ends_with(format!("renderD{minor}")))
        {
            return tree.number(&format!("{nodes}/{node}/gpu_id"));
        }
    }
    None
}
