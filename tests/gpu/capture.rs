//! Saves what the kernel and NVIDIA's driver say about this machine, in the layout that
//! `--topology` reads.

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::ProcessInfo;
use serde_json::{Value, json};
use support::{Run, Site};

use crate::cards::{CARDS, Card, NVML, START_TIMES, nvml_cards};
use crate::occupant::Occupant;

const FILES: &str = "
    /proc/devices /proc/meminfo /proc/bus/pci/devices /proc/self/cgroup /proc/self/mounts
    /proc/sys/kernel/hostname /proc/sys/kernel/osrelease $(find /proc/driver/nvidia -type f)
    $cpu/online $cpu/smt/active $cpu/cpu*/topology/*_siblings*
    $cpu/cpu*/cache/index*/level $cpu/cpu*/cache/index*/shared_cpu_*
    $node/online $node/has_* $node/node*/cpulist $node/node*/cpumap $node/node*/meminfo
    $pci/class $pci/vendor $pci/device $pci/uevent $pci/local_cpu* $pci/numa_node";

pub fn copy_kernel_files(site: &Site, root: &Path) {
    let list = format!(
        "cpu=/sys/devices/system/cpu node=/sys/devices/system/node pci='/sys/bus/pci/devices/*'
         printf '%s\\n' {}",
        FILES.replace('\n', " ")
    );
    for path in site.shell(&list).run().succeeds().stdout.lines() {
        // Skip a file in /sys or /proc that cannot be read: some do not exist on every machine, and
        // some are write-only.
        let Ok(contents) = fs::read(path) else { continue };
        let copy = root.join(&path[1..]);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, contents).unwrap();
    }
    let devices = site.shell("LC_ALL=C ls -lnR /dev/nvidia* /dev/dxg /dev/dri").run();
    fs::write(root.join("devices.txt"), devices.stdout).unwrap();
}

fn nvml_answers_for(Card { uuid, device, .. }: &Card) -> String {
    let links = (0..20).map(|number| {
        (
            device.link_wrapper_for(number).is_active(),
            device.link_wrapper_for(number).remote_pci_info(),
        )
    });
    let answers: [(&str, &dyn Debug); 10] = [
        ("name", &device.name()),
        ("PCI", &device.pci_info()),
        ("minor", &device.minor_number()),
        ("persistence mode", &device.is_in_persistent_mode()),
        ("compute mode", &device.compute_mode()),
        ("MIG mode", &device.mig_mode()),
        ("MIG slots", &device.mig_device_count()),
        ("memory", &device.memory_info()),
        ("utilization", &device.utilization_rates()),
        ("NVLinks", &links.collect::<Vec<_>>()),
    ];
    format!("{uuid}\n{}", answers.map(|(what, it)| format!("  {what}: {it:?}\n")).concat())
}

/// Returns, as text, the answer or the error of each NVML call for each card.
pub fn nvml_answers() -> String {
    let cards: String = nvml_cards().iter().map(nvml_answers_for).collect();
    format!("driver: {:?}\nGPUs: {:?}\n{cards}", NVML.sys_driver_version(), NVML.device_count())
}

/// Returns how long NVML takes to start, and what it shows of the first card while that is idle,
/// runs CUDA and runs OpenGL.
pub fn driver_figures(site: &Site) -> Value {
    let card = &CARDS[0];
    let mut views = json!({"uuid": card.uuid, "pci": card.pci, "idle": view(card, None)});
    let cuda = Occupant::computing(site, card);
    views["with_a_cuda_program"] = view(card, Some(&cuda));
    drop(cuda);
    views["with_a_small_graphics_program"] = match Occupant::drawing(site, card, 32) {
        Ok(graphics) => view(card, Some(&graphics)),
        Err(why) => json!({"error": why}),
    };
    let [to_start, to_get_handles] = START_TIMES.get().unwrap();
    json!({
        "seconds_to_start_nvml": to_start.as_secs_f64(),
        "seconds_to_get_all_handles": to_get_handles.as_secs_f64(),
        "first_card": views,
    })
}

/// Returns a card's memory and process lists as NVML shows them now. The result includes the PID of
/// `program` as `program_id`, so that a reader can tell whether NVML lists the PIDs of this PID
/// namespace.
fn view(card: &Card, program: Option<&Occupant>) -> Value {
    let memory = card.device.memory_info().ok();
    json!({
        "program_id": program.map(Occupant::id),
        "total_bytes": memory.as_ref().map(|memory| memory.total),
        "reserved_bytes": memory.as_ref().map(|memory| memory.reserved),
        "used_bytes": memory.as_ref().map(|memory| memory.used),
        "compute_processes": processes(card.device.running_compute_processes()),
        "graphics_processes": processes(card.device.running_graphics_processes()),
    })
}

fn processes(list: Result<Vec<ProcessInfo>, NvmlError>) -> Value {
    let list = match list {
        Ok(list) => list,
        Err(error) => return json!({"error": error.to_string()}),
    };
    let mut described = Vec::new();
    for process in list {
        let bytes = match process.used_gpu_memory {
            UsedGpuMemory::Used(bytes) => Some(bytes),
            UsedGpuMemory::Unavailable => None,
        };
        described.push(json!({"id": process.pid, "bytes": bytes}));
    }
    described.into()
}
