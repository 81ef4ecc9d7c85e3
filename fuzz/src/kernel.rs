//! What the kernel writes: cgroups' limits, the mount table, and trees of sysfs and procfs.

use std::fs;
use std::path::{Component, Path};

use steprun_cgroup::{Hierarchy, Membership};
use steprun_discover::job::Job;
use steprun_discover::machine::Machine;

use crate::support::{NODES, with_environment};
use crate::{jobs, nodes};

/// Files are parted by `|`, and each starts with its name and a `=`.
fn files_in(input: &[u8]) -> Vec<(String, String)> {
    let text = String::from_utf8_lossy(input);
    let files = text.split('|').filter_map(|file| file.trim_start().split_once('=')).take(64);
    files.map(|(name, text)| (name.into(), text.into())).collect()
}

/// In a pod. A fuzzing build reads each file from the variable of its name.
pub fn cgroup_limits(input: &[u8]) {
    let (node, pod) = (&NODES[0], vec![("KUBERNETES_SERVICE_HOST".into(), "x".into())]);
    with_environment(&files_in(input), || {
        jobs::check(node, Job::supposing(node, "n1", &node.cpus(), &[], pod).unwrap());
    });
}

/// `/proc/self/cgroup`, a `|`, and `/proc/self/mountinfo`.
pub fn mounts(input: &[u8]) {
    let mut files = input.splitn(2, |&byte| byte == b'|');
    let (memberships, mounts) = (files.next().unwrap(), files.next().unwrap_or_default());
    let topmost = b"\n1 1 0:1 / /top rw - cgroup2 none rw\n";
    let supposing = |lines: &[u8], mounts: Vec<u8>| Membership {
        lines: lines.into(),
        mounts: mounts.into(),
        movable: Vec::new(),
    };
    for hierarchy in Hierarchy::ALL {
        let _ = supposing(memberships, mounts.into()).directory(hierarchy);
    }
    // Whatever was mounted before it, the last mount of the whole hierarchy shows our cgroup.
    let covered = supposing(b"0::/job/a", [mounts, topmost].concat());
    assert_eq!(covered.directory(Hierarchy::V2).unwrap(), Path::new("/top/job/a"));
}

/// A recorded node, in a temporary directory. Capitals stand for the long paths.
pub fn tree(input: &[u8]) {
    let root = std::env::temp_dir().join(format!("steprun-fuzz-{}", std::process::id()));
    fs::create_dir(&root).unwrap();
    for (name, text) in files_in(input) {
        let path =
            DIRECTORIES.iter().fold(name, |name, (short, long)| name.replacen(short, long, 1));
        if path.len() < 200 && descends(path.as_ref()) {
            let path = root.join(path);
            let _ = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text));
        }
    }
    let node = Machine::load(&root);
    fs::remove_dir_all(&root).unwrap();
    node.iter().for_each(|it| nodes::check(it));
}

const DIRECTORIES: [(&str, &str); 6] = [
    ("CPU", "sys/devices/system/cpu"),
    ("NUMA", "sys/devices/system/node"),
    ("PCI", "sys/bus/pci/devices"),
    ("DRM", "sys/class/drm"),
    ("KFD", "sys/class/kfd/kfd/topology/nodes"),
    ("NVIDIA", "proc/driver/nvidia"),
];

fn descends(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}
