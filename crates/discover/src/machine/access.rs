//! Which GPUs this process can open, found without opening any: that would initialise them.

use std::cell::LazyCell;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use steprun_plan::node::{Device, Gpu, NodeIndex, Vendor};

use super::Machine;
use super::tree::Tree;

impl Machine {
    /// The GPUs that the kernel lets this process open. Only for a discovered node.
    pub fn openable_gpus(&self) -> Vec<NodeIndex> {
        let can_open = opener();
        self.gpu_indices().filter(|&index| can_open(&self[index])).collect()
    }
}

/// Its card's file, if the mode keeps this user out. A cgroup's denial is another error.
pub fn forbidden_file(gpu: &Gpu) -> Option<&Path> {
    let file = gpu.devices.first()?.file.as_path();
    (access(file, AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EACCES)).then_some(file)
}

pub fn opener() -> impl Fn(&Gpu) -> bool {
    let dev_is_the_hosts = LazyCell::new(dev_is_the_hosts);
    move |gpu| {
        let can_open = |device: &Device| {
            // A MIG capability is only ever read.
            let is_capability = gpu.is_mig() && device.major != Device::NVIDIA_MAJOR;
            let write = if is_capability { AccessFlags::empty() } else { AccessFlags::W_OK };
            match access(&device.file, AccessFlags::R_OK | write) {
                Ok(()) => true,
                // NVIDIA's files are made on first use, but a container has all it will ever get.
                Err(Errno::ENOENT) => gpu.vendor == Vendor::Nvidia && *dev_is_the_hosts,
                Err(_) => false,
            }
        };
        !gpu.denied && gpu.devices.iter().all(can_open)
    }
}

pub fn dev_is_the_hosts() -> bool {
    let mounts = Tree::live().records("proc/self/mounts").ok().flatten().unwrap_or_default();
    let topmost = mounts.lines().rev().find_map(|line| line.split_once(" /dev "));
    topmost.is_none_or(|(_, rest)| rest.starts_with("devtmpfs "))
}
