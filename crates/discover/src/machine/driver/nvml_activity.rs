//! Asks NVML what is running on one of NVIDIA's GPUs. This module runs only in the child process
//! that steprun forks to call GPU drivers.

use nvml_wrapper::enum_wrappers::device::ComputeMode as NvmlComputeMode;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};
use steprun_plan::node::Gpu;

use super::snapshot::{Activity, ComputeMode, GpuProcess, UnlistedMemory};
use super::{DriverFailure, nvidia_procfs, nvml_cards};
use crate::machine::tree::Tree;

/// NVML's field `NVML_FI_DEV_GET_GPU_RECOVERY_ACTION`, which says whether a GPU needs a reset or
/// the node a reboot.
const RECOVERY_ACTION: FieldId = FieldId(230);

/// How many entries fit in the buffer with which NVML is first asked for a GPU's processes. Few
/// GPUs have more processes, so one call is usually enough.
const FIRST_ROOM_FOR_PROCESSES: u32 = 128;

/// Takes a snapshot of an NVIDIA GPU or MIG instance. A card that needs a reset is an error.
pub fn of(library: &Nvml, gpu: &Gpu) -> Result<Activity, DriverFailure> {
    let address = gpu.pci.as_deref().unwrap_or_default();
    let devices = nvml_cards::devices_at(library, address).map_err(nvml_cards::failure)?;
    let (_, card) = &devices[0];
    if let Some(action) = recovery_action(card) {
        return Err(DriverFailure::Error(format!("NVML says that it needs {action}")));
    }
    let Some((_, device)) = devices.iter().find(|(part, _)| *part == gpu.part) else {
        return Err(DriverFailure::Error("NVML no longer lists this MIG instance".into()));
    };
    read(device, address).map_err(nvml_cards::failure)
}

/// Returns what has to be done before the card can run programs again, if anything.
fn recovery_action(card: &Device<'_>) -> Option<&'static str> {
    let sample = card.field_values_for(&[RECOVERY_ACTION]).ok()?.pop()?.ok()?;
    let action = match sample.value.ok()? {
        SampleValue::U32(action) => action.into(),
        SampleValue::U64(action) => action,
        _ => return None,
    };
    // The numbers are the values of `nvmlDeviceGpuRecoveryAction_t`. The value 3 only asks for
    // peer-to-peer traffic to end, so the card can still be used.
    match action {
        1 | 4 => Some("a reset (`nvidia-smi --gpu-reset`)"),
        2 => Some("a reboot of the node"),
        _ => None,
    }
}

fn read(device: &Device<'_>, address: &str) -> Result<Activity, NvmlError> {
    // The GPU's processes are listed before its used memory is read. In the other order, a process
    // that ends in between would leave memory that no listed process accounts for.
    let mut processes = processes(device)?;
    let memory = if_supported(device.memory_info())?;
    let compute_mode = match if_supported(device.compute_mode())? {
        Some(NvmlComputeMode::Prohibited) => ComputeMode::Prohibited,
        Some(NvmlComputeMode::Default) | None => ComputeMode::Shared,
        Some(_) => ComputeMode::Exclusive,
    };
    add_loads(device, &mut processes);
    let tree = Tree::live();
    let unlisted_memory = if nvidia_procfs::has_numa_memory(&tree, address) {
        UnlistedMemory::MayBeCache
    } else if tree.has("dev/dxg") {
        UnlistedMemory::MayBeDesktop
    } else {
        UnlistedMemory::IsUse
    };
    Ok(Activity {
        uuid: device.uuid().ok(),
        compute_mode,
        busy_percent: device.utilization_rates().ok().map(|rates| rates.gpu.into()),
        used_bytes: memory.map(|memory| memory.used),
        total_bytes: nvml_cards::size(device),
        processes,
        unlisted_memory,
    })
}

/// Returns `None` for an NVML error which only means that the figure is not available on this GPU,
/// with this driver or to this user. Any other error is a failure of the GPU.
fn if_supported<T>(outcome: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(
            NvmlError::NotSupported
            | NvmlError::NoPermission
            | NvmlError::InvalidArg
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Joins NVML's lists of compute processes, MPS clients and graphics processes.
fn processes(device: &Device<'_>) -> Result<Vec<GpuProcess>, NvmlError> {
    let library = device.nvml().lib();
    let lists = [
        (&library.nvmlDeviceGetComputeRunningProcesses_v3, false),
        (&library.nvmlDeviceGetMPSComputeRunningProcesses_v3, false),
        (&library.nvmlDeviceGetGraphicsRunningProcesses_v3, true),
    ];
    let mut all: Vec<GpuProcess> = Vec::new();
    for (function, is_graphics) in lists {
        #[expect(unsafe_code, reason = "nvml-wrapper loses processes that start between its calls")]
        let listed = nvml_sym(function.as_ref()).and_then(|function| {
            // SAFETY: NVML's handle is valid while `device` is, and `list` passes a buffer with
            // room for `count` entries.
            list(|count, room| nvml_try(unsafe { function(device.handle(), count, room) }))
        });
        // Under gVisor all processes have the same id. So two entries with one id count as one
        // process only if they come from different lists of NVML's, such as compute and graphics.
        let earlier = all.len();
        for info in if_supported(listed)?.unwrap_or_default() {
            match all[..earlier].iter_mut().find(|process| process.pid == info.pid) {
                Some(process) => process.is_graphics |= is_graphics,
                None => all.push(process(&info, is_graphics)),
            }
        }
    }
    Ok(all)
}

/// Calls one of NVML's functions that fill in an array of processes, with more room each time until
/// all the processes fit. The array's element type must be a plain C struct of integers.
#[expect(unsafe_code)]
fn list<Element: Clone + Into<ProcessInfo>>(
    call: impl Fn(&mut u32, *mut Element) -> Result<(), NvmlError>,
) -> Result<Vec<ProcessInfo>, NvmlError> {
    let mut room = FIRST_ROOM_FOR_PROCESSES;
    loop {
        // The array is twice as long as NVML is told, since early R535 drivers write larger
        // elements than the header declares.
        //
        // SAFETY: an element has only integers, so all zeros is a valid value.
        let mut entries = vec![unsafe { std::mem::zeroed::<Element>() }; 2 * room as usize];
        let mut count = room;
        match call(&mut count, entries.as_mut_ptr()) {
            Err(NvmlError::InsufficientSize(_)) if count > room => room = count.saturating_mul(2),
            Err(error) => return Err(error),
            Ok(()) => {
                return Ok(entries.into_iter().take(count as usize).map(Into::into).collect());
            }
        }
    }
}

fn process(info: &ProcessInfo, is_graphics: bool) -> GpuProcess {
    GpuProcess {
        pid: info.pid,
        // gVisor reports every user of a GPU as process 1.
        is_id_ours: info.pid > 1,
        is_graphics,
        bytes: match info.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        },
        busy_percent: None,
    }
}

/// Fills in how busy each process keeps the GPU. The call is slow, and is skipped for a GPU with
/// one process, since that process accounts for the GPU's whole load.
fn add_loads(device: &Device<'_>, processes: &mut [GpuProcess]) {
    if processes.len() < 2 {
        return;
    }
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let a_second_ago = now.as_secs().saturating_sub(1) * 1_000_000;
    let Ok(samples) = device.process_utilization_stats(a_second_ago) else { return };
    for process in processes {
        let own = samples.iter().filter(|sample| sample.pid == process.pid);
        process.busy_percent = Some(own.map(|sample| sample.sm_util.into()).max().unwrap_or(0));
    }
}
