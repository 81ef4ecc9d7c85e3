//! What sysfs says is running on one of AMD's GPUs. Only the driver process calls this, since reading
//! amdgpu's files can hang.

use std::os::unix::fs::MetadataExt;

use steprun_plan::node::Gpu;

use super::snapshot::{Activity, GpuProcess, UnlistedMemory};
use crate::machine::amd_memory::memory_figure;
use crate::machine::pci::DEVICES;
use crate::machine::tree::{Tree, field};

const KFD: &str = "sys/class/kfd/kfd";

/// The kernel's fixed number for the PID namespace that contains all others.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn of(gpu: &Gpu) -> Activity {
    let pci = gpu.pci.as_deref().unwrap_or_default();
    let tree = Tree::live();
    let number = |path: String| tree.text(&path).ok()??.parse::<u64>().ok();
    // sysfs has these figures only for a whole card.
    let of_card = |file| number(format!("{DEVICES}/{pci}/{file}")).filter(|_| gpu.part.is_none());
    let memory = |figure| gpu.part.is_none().then(|| memory_figure(&tree, pci, figure)).flatten();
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
