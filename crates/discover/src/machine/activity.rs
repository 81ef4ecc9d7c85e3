//! What is running on a GPU now: from NVML for NVIDIA's, and from sysfs for AMD's.

use std::time::Duration;

use anyhow::{Result, anyhow};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};
use steprun_plan::node::{Gpu, NodeIndex, Vendor};

use super::pci::DEVICES;
use super::tree::{Tree, field};
use super::{Machine, driver_process, nvml};

const KFD: &str = "sys/class/kfd/kfd";

/// For a driver to start, and then for each GPU. Steps may be queued behind the one that asks.
const PATIENCE: Duration = Duration::from_secs(10);

/// `None` is what the driver does not tell.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    pub busy_percent: Option<u64>,
    pub used_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Those that compute. A desktop's are not among them.
    pub processes: Option<Vec<GpuProcess>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    /// Inside a PID namespace, it may be the host's.
    pub pid: u32,
    pub bytes: Option<u64>,
    pub busy_percent: Option<u64>,
}

impl Machine {
    /// Whether a driver can be asked about it.
    pub fn can_watch(&self, gpu: NodeIndex) -> bool {
        let gpu = &self[gpu];
        self.live && (self.nvml_knows(gpu) || gpu.vendor == Vendor::Amd && gpu.pci.is_some())
    }

    /// For each of `gpus`, its activity or why that is unknown. No other GPU is touched.
    pub fn activity(&self, gpus: &[NodeIndex]) -> Vec<Result<Activity, String>> {
        if !gpus.iter().any(|&gpu| self.can_watch(gpu)) {
            return vec![Ok(Activity::default()); gpus.len()];
        }
        let asked = Vec::from_iter(gpus.iter().map(|&gpu| self[gpu].clone()));
        let start = || Ok((Drivers::start(&asked), gpus.len()));
        let ask = |drivers: &Drivers, at: usize| drivers.activity(&asked[at]);
        let answers = driver_process::ask_each(Some(PATIENCE), start, ask);
        answers.unwrap_or_else(|error| vec![Err(format!("{error:#}")); gpus.len()])
    }

    /// Fills in the sizes that the config has not given.
    pub fn learn_sizes(&mut self, gpus: &[NodeIndex]) {
        let mut unknown = gpus.to_vec();
        unknown.retain(|&gpu| self[gpu].memory.is_none() && self[gpu].fault.is_none());
        for (gpu, activity) in unknown.iter().zip(self.activity(&unknown)) {
            let size = activity.ok().and_then(|it| it.total_bytes).filter(|&bytes| bytes > 0);
            self.node.gpus[gpu.0].memory = size.map(steprun_plan::units::Bytes);
        }
    }
}

/// Only for a child process, since a driver can hang.
pub(super) struct Drivers(Option<Nvml>);

impl Drivers {
    /// Without NVIDIA's library nothing is known, and nothing could compute either.
    pub(super) fn start(gpus: &[Gpu]) -> Self {
        let is_nvidia = |gpu: &Gpu| gpu.vendor == Vendor::Nvidia && gpu.pci.is_some();
        Self(gpus.iter().any(is_nvidia).then(nvml::start).and_then(Result::ok))
    }

    pub(super) fn activity(&self, gpu: &Gpu) -> Result<Activity> {
        match (gpu.vendor, &gpu.pci, &self.0) {
            (Vendor::Nvidia, Some(pci), Some(nvml)) => {
                let devices =
                    nvml::devices_at(nvml, pci).map_err(|it| anyhow!("NVML says: {it}"))?;
                let own = devices.into_iter().find(|(part, _)| *part == gpu.part);
                Ok(own.map(|(_, device)| of_nvidia(&device)).unwrap_or_default())
            }
            (Vendor::Amd, Some(pci), _) => Ok(of_amd(gpu, pci)),
            _ => Ok(Activity::default()),
        }
    }
}

fn of_nvidia(device: &Device<'_>) -> Activity {
    let memory = device.memory_info().ok();
    let running = device.running_compute_processes().ok();
    // One process has all the load, so the driver's slower call is for GPUs that have several.
    let is_shared = running.as_ref().is_some_and(|it| it.len() > 1);
    let a_second_ago =
        std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(1);
    let loads = is_shared.then(|| device.process_utilization_stats(a_second_ago * 1_000_000).ok());
    let loads = loads.flatten();
    let process = |it: nvml_wrapper::struct_wrappers::device::ProcessInfo| {
        let own = loads.as_ref().map(|all| all.iter().filter(|load| load.pid == it.pid));
        GpuProcess {
            pid: it.pid,
            bytes: if let UsedGpuMemory::Used(bytes) = it.used_gpu_memory {
                Some(bytes)
            } else {
                None
            },
            busy_percent: own.map(|own| own.map(|load| load.sm_util.into()).max().unwrap_or(0)),
        }
    };
    Activity {
        busy_percent: device.utilization_rates().ok().map(|rates| rates.gpu.into()),
        used_bytes: memory.as_ref().map(|memory| memory.used),
        // The driver keeps some for itself.
        total_bytes: memory.map(|memory| memory.total.saturating_sub(memory.reserved)),
        processes: running.map(|all| all.into_iter().map(process).collect()),
    }
}

fn of_amd(gpu: &Gpu, pci: &str) -> Activity {
    let tree = Tree::live();
    let number = |path: String| tree.text(&path).ok()??.parse::<u64>().ok();
    // sysfs has these figures only for a whole card.
    let of_card = |file| number(format!("{DEVICES}/{pci}/{file}")).filter(|_| gpu.part.is_none());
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
    // KFD lists a process under every GPU that it can open, with 0 for those that it does not use.
    let process = |id, pid| {
        let bytes = number(format!("{KFD}/proc/{pid}/vram_{id}")).filter(|&bytes| bytes > 0)?;
        Some(GpuProcess { pid, bytes: Some(bytes), busy_percent: None })
    };
    let pids = tree.numbered(&format!("{KFD}/proc"), "").ok();
    Activity {
        busy_percent: of_card("gpu_busy_percent"),
        used_bytes: of_card("mem_info_vram_used"),
        total_bytes: of_card("mem_info_vram_total"),
        processes: id
            .zip(pids)
            .map(|(id, all)| all.into_iter().filter_map(|pid| process(id, pid)).collect()),
    }
}
