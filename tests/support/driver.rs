//! A stand-in for NVIDIA's driver: its libraries, its procfs and its device files.

use std::fs;
use std::process::Command;

use super::{Run, Site, project};

pub struct StandInDriver<'a> {
    /// Their minor numbers run against PCI order.
    pub gpus: usize,
    /// One of those in `driver.c`, or empty.
    pub fault: &'a str,
    /// Character devices, to which a filter applies. They need root.
    pub real_devices: bool,
}

impl StandInDriver<'_> {
    /// Without `GPU-`.
    pub fn uuid(gpu: usize) -> String {
        let dash = |byte| if [4, 6, 8, 10].contains(&byte) { "-" } else { "" };
        (0..16).map(|byte: usize| format!("{}{gpu}{byte:x}", dash(byte))).collect()
    }

    /// Runs `script` in a mount namespace in which these are the only GPUs.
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
            let (uuid, minor) = (Self::uuid(gpu), gpus - 1 - gpu);
            let facts = format!("Model: Tesla T4\nGPU UUID: GPU-{uuid}\nDevice Minor: {minor}\n");
            site.write(&format!("{directory}/information"), facts);
            setup += &match real_devices {
                true => format!("mknod -m 666 dev/nvidia{minor} c 195 {minor}\n"),
                false => format!("touch dev/nvidia{minor}\n"),
            };
        }
        setup += "for real in class/drm class/kfd bus/pci/devices; do\n\
            test ! -d /sys/$real || mount -t tmpfs none /sys/$real; done\n\
            touch dev/null; mount --bind /dev/null dev/null\n\
            mount --bind driver /proc/driver; mount --rbind dev /dev\n";
        let mut command = site.command("unshare");
        command.args((!real_devices).then_some("--map-root-user"));
        command.args(["--mount", "sh", "-c", &(setup + script)]);
        command.env("LD_LIBRARY_PATH", site.path(""));
        command
    }
}
