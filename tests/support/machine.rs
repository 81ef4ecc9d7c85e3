//! A made-up machine: the files that its kernel and drivers would have under /sys, /proc and /dev.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use crate::{Outcome, Run, Site, is_root, project};

pub const CPUS: &str = "sys/devices/system/cpu";
pub const NUMA: &str = "sys/devices/system/node";
pub const KFD: &str = "sys/class/kfd/kfd/topology/nodes";

pub struct Machine {
    pub site: Site,
}

impl Machine {
    /// Each socket is also a NUMA node and an L3 cache. A core's threads are far apart in number.
    pub fn new(sockets: usize, cores_each: usize, threads: usize) -> Self {
        let machine = Self { site: Site::new() };
        machine.site.write("config.toml", machine.site.read("config.toml").replace("gpu = []", ""));
        let cores = sockets * cores_each;
        let list = |first: usize, last: usize| {
            let runs =
                (0..threads).map(|it| format!("{}-{}", first + it * cores, last + it * cores));
            runs.collect::<Vec<_>>().join(",")
        };
        machine.write(&format!("{CPUS}/online"), &format!("0-{}", cores * threads - 1));
        machine.write(&format!("{CPUS}/smt/active"), if threads > 1 { "1" } else { "0" });
        machine.write(&format!("{NUMA}/online"), &format!("0-{}", sockets - 1));
        for cpu in 0..cores * threads {
            let (core, socket) = (cpu % cores, cpu % cores / cores_each);
            let near = list(socket * cores_each, (socket + 1) * cores_each - 1);
            machine.write(
                &format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list"),
                &list(core, core),
            );
            machine.write(&format!("{CPUS}/cpu{cpu}/topology/core_siblings_list"), &near);
            machine.write(&format!("{CPUS}/cpu{cpu}/cache/index3/level"), "3");
            machine.write(&format!("{CPUS}/cpu{cpu}/cache/index3/shared_cpu_list"), &near);
            machine.write(&format!("{NUMA}/node{socket}/cpulist"), &near);
        }
        machine
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.site.path("root").join(path)
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), format!("{text}\n")).unwrap();
    }

    pub fn append(&self, path: &str, line: &str) {
        self.write(path, &(fs::read_to_string(self.path(path)).unwrap_or_default() + line));
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.path(path)).or_else(|_| fs::remove_dir_all(self.path(path))).unwrap();
    }

    /// A device at `0000:BUS:00.0`, whose `ids` are as in `10de:1db1`. Returns its directory.
    pub fn pci(&self, bus: u8, class: u32, ids: &str, driver: &str, near: &str) -> String {
        let directory = format!("sys/bus/pci/devices/0000:{bus:02x}:00.0");
        let (vendor, device) = ids.split_once(':').unwrap();
        let bound = if driver.is_empty() { String::new() } else { format!("DRIVER={driver}\n") };
        let uevent =
            format!("{bound}PCI_ID={}\nPCI_SLOT_NAME=0000:{bus:02x}:00.0", ids.to_uppercase());
        self.write(&format!("{directory}/class"), &format!("0x{class:04x}00"));
        self.write(&format!("{directory}/vendor"), &format!("0x{vendor}"));
        self.write(&format!("{directory}/device"), &format!("0x{device}"));
        self.write(&format!("{directory}/local_cpulist"), near);
        self.write(&format!("{directory}/uevent"), &uevent);
        self.write(&format!("sys/bus/pci/drivers/{driver}/bind"), "");
        self.append("proc/bus/pci/devices", &format!("{bus:02x}00\t{vendor}{device}\t0\t{driver}"));
        directory
    }

    pub fn nvidia(&self, bus: u8, minor: u32, uuid: &str, near: &str) {
        self.pci(bus, 0x0302, "10de:20b0", "nvidia", near);
        let information = format!(
            "Model: \t\t NVIDIA A100-SXM4-40GB\nIRQ:   \t\t 9\nGPU UUID: \t {uuid}\n\
             Device Minor: \t {minor}\nGPU Excluded:\t No"
        );
        self.write(&information_of(bus), &information);
        self.write(&format!("dev/nvidia{minor}"), "");
    }

    /// Compute instance 0 of GPU instance `gi`, whose capabilities have minors `first` and the next.
    pub fn mig(&self, minor: u32, gi: u32, first: u32) {
        let directory = format!("proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gi}");
        for (file, minor) in [("access", first), ("ci0/access", first + 1)] {
            self.write(
                &format!("{directory}/{file}"),
                &format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292"),
            );
            self.write(&format!("dev/nvidia-caps/nvidia-cap{minor}"), "");
        }
        self.write(
            "proc/devices",
            "Character devices:\n195 nvidia\n509 nvidia-caps-imex-channels\n511 nvidia-caps",
        );
    }

    /// A card with a render node. Returns its directory.
    pub fn drm(&self, bus: u8, ids: &str, driver: &str, render: u32, near: &str) -> String {
        let directory = self.pci(bus, 0x0380, ids, driver, near);
        self.write(&format!("{directory}/drm/card{}/dev", render - 128), "");
        self.write(&format!("sys/class/drm/renderD{render}/dev"), "");
        let link = self.path(&format!("sys/class/drm/renderD{render}/device"));
        std::os::unix::fs::symlink(format!("../../../../{directory}"), link).unwrap();
        self.write(&format!("dev/dri/renderD{render}"), "");
        directory
    }

    /// KFD's node `number`, after a node 0 for the CPUs.
    pub fn kfd(&self, number: u32, bus: u8, partition: u32, device: u32, render: u32) {
        self.write(
            &format!("{KFD}/0/properties"),
            "cpu_cores_count 8\nsimd_count 0\nlocation_id 0",
        );
        let properties = format!(
            "cpu_cores_count 0\nsimd_count 440\ngfx_target_version 90010\nvendor_id 4098\ndevice_id {device}\n\
             location_id {}\ndomain 0\ndrm_render_minor {render}\nunique_id {bus}",
            u32::from(bus) << 8 | partition
        );
        self.write(&format!("{KFD}/{number}/properties"), &properties);
        self.write("dev/kfd", "");
    }

    pub fn amd(&self, number: u32, bus: u8, render: u32, near: &str) -> String {
        self.kfd(number, bus, 0, 0x7408, render);
        self.drm(bus, "1002:7408", "amdgpu", render, near)
    }

    /// `stepctl node --json` on the machine as a recording.
    pub fn recorded(&self) -> Outcome {
        Site::new().stepctl("node --json --topology").arg(self.path("")).run()
    }

    /// Runs `script` in a mount namespace of its own, where the GPUs are this machine's and the
    /// CPUs are the real ones.
    pub fn live(&self, script: &str) -> Command {
        let mut mounts = String::from("set -e; cd root\n");
        for path in ["proc/driver", "proc/bus", "sys/class", "sys/bus", "dev"] {
            fs::create_dir_all(self.path(path)).unwrap();
        }
        mounts += "touch proc/devices dev/null; mount --bind /dev/null dev/null\n\
            for path in proc/driver proc/bus proc/devices sys/class sys/bus dev; do\n\
            mount --no-mtab --rbind $path /$path; done; cd ..\n";
        let mut command = self.site.command("unshare");
        if !is_root() {
            command.args(["--user", "--map-root-user"]);
        }
        command.args(["--mount", "--propagation=private", "sh", "-c", &(mounts + script)]);
        command
            .env("LD_LIBRARY_PATH", self.site.path(""))
            .env("NVML_LOG", self.site.path("nvml.log"));
        command
    }

    /// The same, where files' modes hold even for root.
    pub fn live_without_privilege(&self, script: &str) -> Command {
        self.site.write("unprivileged", script);
        self.live("setpriv --bounding-set=-all --inh-caps=-all sh unprivileged")
    }

    pub fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Adds a line to the config.
    pub fn configure(&self, line: &str) {
        self.site.write("config.toml", format!("{line}\n{}", self.site.read("config.toml")));
    }

    /// Builds the stand-in for NVML, which `live` puts on the library path.
    pub fn install_nvml(&self) {
        let mut compiler = self.site.command("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "libnvidia-ml.so.1"]);
        assert!(compiler.arg(project("tests/support/nvml.c")).status().unwrap().success());
    }

    pub fn nvml_starts(&self) -> usize {
        self.site.read("nvml.log").lines().count()
    }
}

pub fn information_of(bus: u8) -> String {
    format!("proc/driver/nvidia/gpus/0000:{bus:02x}:00.0/information")
}
