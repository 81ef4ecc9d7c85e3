//! A stand-in for NVIDIA's driver: its libraries, its procfs and its device files.

use std::fs;
use std::process::Command;

use super::{Run, Site, project};

/// The made-up NVIDIA GPUs that [`StandInDriver::shell`] shows to a script.
pub struct StandInDriver<'a> {
    /// The number of GPUs. The first in PCI order has the highest minor number.
    pub gpus: usize,
    /// The name of a deliberate fault for the stand-in GPU driver, as `driver.c` lists them, or
    /// empty for no fault.
    pub fault: &'a str,
    /// Whether `/dev/nvidiaN` are character devices, which a device filter can deny. Making them
    /// needs root. Otherwise they are plain files.
    pub real_devices: bool,
}

impl StandInDriver<'_> {
    /// Returns the UUID of the GPU with this index, without the prefix `GPU-`.
    pub fn uuid(gpu: usize) -> String {
        let mut uuid = String::new();
        for byte in 0..16_usize {
            if [4, 6, 8, 10].contains(&byte) {
                uuid.push('-');
            }
            uuid += &format!("{gpu}{byte:x}");
        }
        uuid
    }

    /// Returns a command that runs `script` in a mount namespace whose only GPUs are the stand-ins.
    pub fn shell(&self, site: &Site, script: &str) -> Command {
        let Self { gpus, fault, real_devices } = *self;
        site.command("cc")
            .args(["-shared", "-fPIC", "-o", "libcuda.so.1"])
            .args([format!("-DGPUS={gpus}"), format!("-DFAULT={fault:?}")])
            .arg(project("tests/support/driver.c"))
            .run()
            .succeeds();
        fs::copy(site.path("libcuda.so.1"), site.path("libnvidia-ml.so.1")).unwrap();
        let mut setup = String::from("set -e; mkdir -p driver dev; mkdir -m 1777 dev/shm\n");
        for gpu in 0..gpus {
            let directory = format!("driver/nvidia/gpus/0000:0{}:00.0", gpu + 1);
            fs::create_dir_all(site.path(&directory)).unwrap();
            let uuid = Self::uuid(gpu);
            let minor = gpus - 1 - gpu;
            let facts = format!("Model: Tesla T4\nGPU UUID: GPU-{uuid}\nDevice Minor: {minor}\n");
            site.write(&format!("{directory}/information"), facts);
            if real_devices {
                setup += &format!("mknod -m 666 dev/nvidia{minor} c 195 {minor}\n");
            } else {
                setup += &format!("touch dev/nvidia{minor}\n");
            }
        }
        setup += "for real in class/drm class/kfd bus/pci/devices; do\n\
            test ! -d /sys/$real || mount -t tmpfs none /sys/$real; done\n\
            touch dev/null; mount --bind /dev/null dev/null\n\
            mount --bind driver /proc/driver; mount --rbind dev /dev\n";
        let mut command = site.command("unshare");
        if !real_devices {
            command.arg("--map-root-user");
        }
        command.args(["--mount", "sh", "-c", &(setup + script)]);
        command.env("LD_LIBRARY_PATH", site.path(""));
        command
    }
}
