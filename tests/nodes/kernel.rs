//! Tests of discovery against a real kernel: its sysfs with SMT and NUMA, and its device filter.

use std::fs;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use support::isolated;
use support::{Run, Site};

use crate::machine::Machine;
use crate::node_of;

/// Checks that steprun finds the same CPU topology as hwloc does, and returns the number of
/// cores.
fn agrees_with_hwloc() -> usize {
    let site = Site::new();
    let ours = site.stepctl("node --json").run().json();
    let export = site.command("lstopo-no-graphics").args(["--of", "xml"]).run().succeeds();
    let theirs = node_of(export.stdout).json();
    for key in ["cores", "sockets", "l3", "numa"] {
        assert_eq!(ours[key], theirs[key], "{key}");
    }
    assert_eq!(ours["numa"].as_array().unwrap().len(), 2);
    ours["cores"].as_array().unwrap().len()
}

/// A change to a file under /sys/devices/system/cpu, which is undone when this value is
/// dropped.
struct Setting(String, &'static str);

impl Setting {
    fn new(file: &str, value: &str, usual: &'static str) -> Self {
        let path = format!("/sys/devices/system/cpu/{file}");
        fs::write(&path, value).unwrap();
        Self(path, usual)
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        fs::write(&self.0, self.1).unwrap();
    }
}

#[test]
#[ignore = "needs the guest"]
fn discovery_agrees_with_hwloc_as_cpus_go_offline() {
    let cores = agrees_with_hwloc();
    assert_eq!(cores, 8);
    // With these CPUs offline, the first core has one thread left and the third core has none.
    let _offline = [1, 4, 5].map(|cpu| Setting::new(&format!("cpu{cpu}/online"), "0", "1"));
    assert_eq!(agrees_with_hwloc(), cores - 1);
}

fn step_that_tries_both_capabilities(kind: &str) -> String {
    let try_both = "for n in 5 9; do head -c0 /dev/nvidia-caps/nvidia-cap$n && echo $n; done; true";
    format!("NVML_MIG=1 steprun --gres=gpu:{kind}:1 sh -c '{try_both}'")
}

#[test]
#[ignore = "needs root and a C compiler"]
fn a_task_can_open_the_capabilities_of_its_own_mig_instance_alone() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        let config = machine.site.read("config.toml").replace("'none'", "'step'");
        machine.site.write("config.toml", config);
        machine.install_nvml();
        machine.nvidia(1, 0, "GPU-10", "0");
        machine.mig(0, 1, 4);
        machine.mig(0, 5, 8);
        // The MIG capability files are given the major number of /dev/null and /dev/zero,
        // so that they can really be opened.
        machine.write("proc/devices", "  1 nvidia-caps");
        for minor in [5, 9] {
            let file = machine.path(&format!("dev/nvidia-caps/nvidia-cap{minor}"));
            fs::remove_file(&file).unwrap();
            mknod(&file, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(1, minor)).unwrap();
        }
        machine
            .live(&step_that_tries_both_capabilities("3g.20gb"))
            .run()
            .prints(&["5"])
            .says(&["Operation not permitted"]);
        machine
            .live(&step_that_tries_both_capabilities("2g.10gb"))
            .run()
            .prints(&["9"])
            .says(&["Operation not permitted"]);
    });
}
