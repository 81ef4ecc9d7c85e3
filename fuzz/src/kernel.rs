//! Fuzzes the parsers for text that the kernel writes: cgroup limits, the mount table, and the
//! files of sysfs and procfs.

use std::fs;
use std::path::{Component, Path};

use steprun_cgroup::{Hierarchy, Membership};
use steprun_discover::job::Job;
use steprun_discover::machine::Machine;

use crate::support::{NODES, with_environment};
use crate::{jobs, nodes};

/// Splits an input into files. A `|` separates the files, and each file starts with its name and a
/// `=`.
fn files_in(input: &[u8]) -> Vec<(String, String)> {
    let text = String::from_utf8_lossy(input);
    let files = text.split('|').filter_map(|file| file.trim_start().split_once('=')).take(64);
    files.map(|(name, text)| (name.into(), text.into())).collect()
}

/// Reads the cgroup limits of a Kubernetes pod. In a fuzzing build, each cgroup file is read from
/// the environment variable that has the file's name.
pub fn cgroup_limits(input: &[u8]) {
    let node = &NODES[0];
    let pod = vec![("KUBERNETES_SERVICE_HOST".into(), "x".into())];
    with_environment(&files_in(input), || {
        jobs::check(node, Job::supposing(node, "n1", &node.cpus(), &[], pod).unwrap());
    });
}

/// Finds this process's cgroup directory. The input is the text of `/proc/self/cgroup`, a `|`, and
/// the text of `/proc/self/mountinfo`.
pub fn mounts(input: &[u8]) {
    let mut files = input.splitn(2, |&byte| byte == b'|');
    let memberships = files.next().unwrap();
    let mounts = files.next().unwrap_or_default();
    let topmost = b"\n1 1 0:1 / /top rw - cgroup2 none rw\n";
    for hierarchy in Hierarchy::ALL {
        let _ = membership(memberships, mounts.into()).directory(hierarchy);
    }
    // The last mount of the whole cgroup hierarchy decides where the process's cgroup is found,
    // whatever was mounted before it.
    let covered = membership(b"0::/job/a", [mounts, topmost].concat());
    assert_eq!(covered.directory(Hierarchy::V2).unwrap(), Path::new("/top/job/a"));
}

fn membership(cgroups: &[u8], mounts: Vec<u8>) -> Membership {
    Membership { lines: cgroups.into(), mounts: mounts.into(), movable: Vec::new() }
}

/// Writes the input's files to a temporary directory, and discovers a node's hardware from that
/// directory, as if it had copies of the node's `/sys` and `/proc`.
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
    if let Ok(node) = node {
        nodes::check(&node);
    }
}

/// Short names that a fuzz input may use for long paths in sysfs and procfs, since the fuzzer would
/// hardly guess the whole paths.
const DIRECTORIES: [(&str, &str); 6] = [
    ("CPU", "sys/devices/system/cpu"),
    ("NUMA", "sys/devices/system/node"),
    ("PCI", "sys/bus/pci/devices"),
    ("DRM", "sys/class/drm"),
    ("KFD", "sys/class/kfd/kfd/topology/nodes"),
    ("NVIDIA", "proc/driver/nvidia"),
];

/// Whether a path stays below the directory that it is joined to.
fn descends(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}
