//! Finds which GPUs this process can open. No device file is opened to find out, since opening one
//! would initialise its GPU.

use std::cell::OnceCell;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use steprun_plan::node::{Device, Gpu, NodeIndex, Vendor};

use super::Machine;
use super::tree::Tree;

impl Machine {
    /// Returns the GPUs that the kernel lets this process open. The answer means nothing for a node
    /// that was read from a description.
    pub fn openable_gpus(&self) -> Vec<NodeIndex> {
        let access = Access::default();
        self.gpu_indices().filter(|&index| access.can_open(&self[index])).collect()
    }
}

/// Returns the GPU's device file if the file's mode keeps this user out. A denial by a cgroup gives
/// another errno, and does not count.
pub fn forbidden_file(gpu: &Gpu) -> Option<&Path> {
    let file = gpu.devices.first()?.file.as_path();
    match access(file, AccessFlags::R_OK | AccessFlags::W_OK) {
        Err(Errno::EACCES) => Some(file),
        _ => None,
    }
}

/// Checks whether this process could open GPUs' device files, and reads the mount table at most
/// once for all the checks.
#[derive(Default)]
pub struct Access {
    dev_is_the_hosts: OnceCell<bool>,
}

impl Access {
    /// Whether this process could open every device file of the GPU.
    pub fn can_open(&self, gpu: &Gpu) -> bool {
        !gpu.denied && gpu.devices.iter().all(|device| self.can_open_device(gpu, device))
    }

    fn can_open_device(&self, gpu: &Gpu, device: &Device) -> bool {
        // The capability files of a MIG instance are only ever opened for reading.
        let is_capability = gpu.is_mig() && device.major != Device::NVIDIA_MAJOR;
        let write = if is_capability { AccessFlags::empty() } else { AccessFlags::W_OK };
        match access(&device.file, AccessFlags::R_OK | write) {
            Ok(()) => true,
            // On a host, NVIDIA's libraries create a missing device file on first use. In a
            // container, a missing file stays missing.
            Err(Errno::ENOENT) => {
                gpu.vendor == Vendor::Nvidia && *self.dev_is_the_hosts.get_or_init(dev_is_the_hosts)
            }
            Err(_) => false,
        }
    }
}

/// Whether `/dev` is the host's own, and not a directory that a container runtime has filled.
pub fn dev_is_the_hosts() -> bool {
    // `procfs::mounts` is not used, since it fails if any mount point's name is not UTF-8.
    let mounts = Tree::live().records("proc/self/mounts").ok().flatten().unwrap_or_default();
    let topmost = mounts.lines().rev().find_map(|line| line.split_once(" /dev "));
    topmost.is_none_or(|(_, rest)| rest.starts_with("devtmpfs "))
}
