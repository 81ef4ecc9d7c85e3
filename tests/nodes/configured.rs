//! Tests of GPUs that the config lists in `[[gpu]]` entries.

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::json;
use support::{Outcome, Run, Site, isolated};

use crate::column;
use crate::machine::Machine;

#[test]
fn entries_replace_discovery_in_their_own_order() {
    let site = Site::new()
        .with_gpu("file = '/dev/full'\ntype = 'b'\nvendor = 'AMD'")
        .with_gpu("file = '/dev/zero'");
    let node = site.stepctl("node --json").run().json();
    assert_eq!(node["gpus"][0]["devices"], json!([{"file": "/dev/full", "major": 1, "minor": 7}]));
    assert_eq!(column(&node, "vendor"), json!(["amd", "nvidia"]));
    assert_eq!(column(&node, "type"), json!(["b", null]));
}

#[test]
fn an_entry_that_is_not_a_gpu_of_its_own_is_refused() {
    for (entry, cause) in [
        ("file = '/dev/no-such-gpu'", "/dev/no-such-gpu: No such file"),
        ("file = '/dev'", "not a character device"),
        ("file = '/dev/../dev/zero'", "the same device as /dev/zero"),
        ("file = '/dev/zero'", "has [[gpu]] file /dev/zero twice"),
        ("file = '/dev/full'\ncpus = '8191'", "near CPU 8191"),
        ("file = '/dev/full'\nvendor = 'arm'", "arm"),
    ] {
        Site::new().with_gpus(1).with_gpu(entry).stepctl("node").run().is_refused(&[cause]);
    }
}

/// Gives the GPU's device file the given mode, and runs `stepctl job` as the user nobody.
#[track_caller]
fn job_seen_by_nobody(site: &Site, mode: &str) -> Outcome {
    let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    let script = format!("chmod 755 .; chmod {mode} gpu0; {nobody} bin/stepctl job");
    site.shell(&script).run().succeeds()
}

#[test]
#[ignore = "needs root"]
fn gpus_whose_files_the_user_may_not_open_do_not_vanish_in_silence() {
    let site = Site::new().with_device_files(1);
    site.install_programs();
    job_seen_by_nobody(&site, "660").says(&["can open none of the node's GPUs", "gpu0"]);
    assert_eq!(job_seen_by_nobody(&site, "666").stderr, "");
}

/// Writes a config file of the text in `policy`, followed by an entry for each
/// `/dev/nvidia<minor>`.
fn configure_gpus(machine: &Machine, policy: &str, minors: &[u32]) {
    let entries: String =
        minors.iter().map(|it| format!("[[gpu]]\nfile = '/dev/nvidia{it}'\n")).collect();
    machine.site.write("config.toml", format!("{policy}{entries}"));
}

#[test]
#[ignore = "needs root"]
fn entries_for_real_gpus_are_counted_as_cuda_counts_them() {
    isolated(|| {
        let machine = Machine::new(1, 1, 1);
        let policy = machine.site.read("config.toml");
        for (bus, minor) in [(1, 2), (2, 1), (3, 0)] {
            machine.nvidia(bus, minor, &format!("GPU-{bus}"), "0");
        }
        // The device files need no driver behind them, since steprun only reads their numbers
        // and never opens them.
        for minor in [0, 1, 2, 255] {
            let file = machine.path(&format!("dev/nvidia{minor}"));
            let _ = std::fs::remove_file(&file);
            mknod(&file, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(195, minor)).unwrap();
        }
        // The config leaves out the GPU on PCI bus 1, but CUDA still counts that GPU as its
        // device 0.
        configure_gpus(&machine, &policy, &[0, 1]);
        let plan = machine.live("steprun --dry-run --json").run().json();
        assert_eq!(plan["tasks"][0]["env"]["CUDA_VISIBLE_DEVICES"], "2,1");
        configure_gpus(&machine, &policy, &[255]);
        machine.live("stepctl node").run().is_refused(&["not the file of a GPU"]);
    });
}
