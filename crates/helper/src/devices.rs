//! Decides which devices an ordinary user may ask the helper to deny.
//!
//! A device filter holds for setuid programs too. A user who could have any device denied could take
//! `/dev/null` or `/dev/urandom` from such a program, and so make it misbehave with root's rights.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use anyhow::{Result, bail, ensure};
use nix::sys::stat::{major, minor};
use steprun_cgroup::{Denied, DeviceNumber};

/// The major number of `/dev/nvidia0` and its like.
const NVIDIA_MAJOR: u32 = 195;
/// The major number of the devices in `/dev/dri`, through which AMD's and Intel's GPUs are used.
const DRM_MAJOR: u32 = 226;

/// Fails if any of `devices` is neither a GPU driver's device nor one of `extra_devices`.
pub fn ensure_are_gpus(devices: &Denied, extra_devices: &Denied) -> Result<()> {
    // The devices of MIG instances get their major number when NVIDIA's driver is loaded, which may
    // be after the helper has started. So the list of drivers is read for each request.
    let drivers = fs::read_to_string("/proc/devices")?;
    for &(major, minor) in devices.difference(extra_devices) {
        let mig_driver = format!("{major} nvidia-caps");
        let is_gpu = major == NVIDIA_MAJOR
            || major == DRM_MAJOR
            || drivers.lines().any(|line| line.trim() == mig_driver);
        ensure!(is_gpu, "device {major}:{minor} is not of a GPU driver that the helper knows");
    }
    Ok(())
}

/// Returns the major and minor numbers of the character device `file`.
pub fn number_of(file: &OsStr) -> Result<DeviceNumber> {
    match fs::metadata(file) {
        Ok(device) if device.file_type().is_char_device() => {
            Ok((major(device.rdev()) as u32, minor(device.rdev()) as u32))
        }
        _ => bail!("{file:?} is not a character device"),
    }
}
