//! A made-up machine: the files that its kernel and drivers would have under /sys, /proc and /dev.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use crate::{Outcome, Run, Site, is_root, project};

pub const CPUS: &str = "sys/devices/system/cpu";
pub const NUMA: &str = "sys/devices/system/node";
pub const KFD: &str = "sys/class/kfd/kfd/topology/nodes";

/// A tree of made-up `/sys`, `/proc` and `/dev` files, in the folder `root` of the test's
/// directory.
pub struct Machine {
    pub site: Site,
}

impl Machine {
    /// Makes a machine with CPUs and no GPUs. Each socket is also a NUMA node and an L3 cache. As
    /// on most real machines, the first threads of all cores are numbered before the second
    /// threads.
    pub fn new(sockets: usize, cores_each: usize, threads: usize) -> Self {
        let machine = Self { site: Site::new() };
        machine.site.write("config.toml", machine.site.read("config.toml").replace("gpu = []", ""));
        let cores = sockets * cores_each;
        machine.write(&format!("{CPUS}/online"), &format!("0-{}", cores * threads - 1));
        machine.write(&format!("{CPUS}/smt/active"), if threads > 1 { "1" } else { "0" });
        machine.write(&format!("{NUMA}/online"), &format!("0-{}", sockets - 1));
        for cpu in 0..cores * threads {
            let core = cpu % cores;
            let socket = core / cores_each;
            let near = cpu_list(socket * cores_each, (socket + 1) * cores_each - 1, cores, threads);
            machine.write(
                &format!("{CPUS}/cpu{cpu}/topology/thread_siblings_list"),
                &cpu_list(core, core, cores, threads),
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

    /// Adds a PCI device at `0000:BUS:00.0`, and returns its sysfs directory. `ids` has the form
    /// `10de:1db1`, and `near` is the list of the device's local CPUs.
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

    /// Adds an NVIDIA A100 whose device file is `/dev/nvidiaMINOR`.
    pub fn nvidia(&self, bus: u8, minor: u32, uuid: &str, near: &str) {
        self.pci(bus, 0x0302, "10de:20b0", "nvidia", near);
        let information = format!(
            "Model: \t\t NVIDIA A100-SXM4-40GB\nIRQ:   \t\t 9\nGPU UUID: \t {uuid}\n\
             Device Minor: \t {minor}\nGPU Excluded:\t No"
        );
        self.write(&information_of(bus), &information);
        self.write(&format!("dev/nvidia{minor}"), "");
    }

    /// Adds MIG GPU instance `gi`, with one compute instance, to the card with this minor number.
    /// Their two capability devices get the minor numbers `first` and `first + 1`.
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

    /// Adds a card with the DRM render node `renderD<render>`, and returns its sysfs directory.
    pub fn drm(&self, bus: u8, ids: &str, driver: &str, render: u32, near: &str) -> String {
        let directory = self.pci(bus, 0x0380, ids, driver, near);
        self.write(&format!("{directory}/drm/card{}/dev", render - 128), "");
        self.write(&format!("sys/class/drm/renderD{render}/dev"), "");
        let link = self.path(&format!("sys/class/drm/renderD{render}/device"));
        std::os::unix::fs::symlink(format!("../../../../{directory}"), link).unwrap();
        self.write(&format!("dev/dri/renderD{render}"), "");
        directory
    }

    /// Adds a GPU as node `number` of the topology of AMD's KFD driver. Node 0 is the CPUs.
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

    /// Adds an AMD GPU with its KFD node and its render node, and returns its sysfs directory.
    pub fn amd(&self, number: u32, bus: u8, render: u32, near: &str) -> String {
        self.kfd(number, bus, 0, 0x7408, render);
        self.drm(bus, "1002:7408", "amdgpu", render, near)
    }

    /// Runs `stepctl node --json --topology` on the machine's files, as on a recording of a real
    /// node.
    pub fn recorded(&self) -> Outcome {
        Site::new().stepctl("node --json --topology").arg(self.path("")).run()
    }

    /// Returns a command that runs `script` in a mount namespace, with the made-up GPUs mounted
    /// over the real `/sys`, `/proc` and `/dev`. The CPUs stay the real ones.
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

    /// Like [`Machine::live`], but with no capabilities, so that file modes bind even root.
    pub fn live_without_privilege(&self, script: &str) -> Command {
        self.site.write("unprivileged", script);
        self.live("setpriv --bounding-set=-all --inh-caps=-all sh unprivileged")
    }

    pub fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Adds a line at the top of the test's config.
    pub fn configure(&self, line: &str) {
        self.site.write("config.toml", format!("{line}\n{}", self.site.read("config.toml")));
    }

    /// Builds the stand-in for NVML, which `live` puts on the library path.
    pub fn install_nvml(&self) {
        let mut compiler = self.site.command("cc");
        compiler.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o", "libnvidia-ml.so.1"]);
        assert!(compiler.arg(project("tests/support/nvml.c")).status().unwrap().success());
    }

    /// Returns how many times the stand-in for NVML has been initialised.
    pub fn nvml_starts(&self) -> usize {
        self.site.read("nvml.log").lines().count()
    }
}

/// Returns the kernel's CPU list for every thread of the cores `first` to `last`, on a machine with
/// `cores` cores in all.
fn cpu_list(first: usize, last: usize, cores: usize, threads: usize) -> String {
    let mut ranges = Vec::new();
    for thread in 0..threads {
        ranges.push(format!("{}-{}", first + thread * cores, last + thread * cores));
    }
    ranges.join(",")
}

/// Returns the path of the file in which NVIDIA's driver describes the card at this PCI bus.
pub fn information_of(bus: u8) -> String {
    format!("proc/driver/nvidia/gpus/0000:{bus:02x}:00.0/information")
}
