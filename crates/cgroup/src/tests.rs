//! The parts that are pure functions.

use std::path::Path;

use steprun_sys::bpf::Instruction;

use crate::filter::opcode::*;
use crate::filter::program;
use crate::locate::find_mounted;
use crate::{Denied, Hierarchy};

/// Runs a program as the kernel would.
fn allows(program: &[Instruction], context: [u32; 3]) -> bool {
    let (mut registers, mut next) = ([0i64; 11], 0);
    loop {
        let Instruction { opcode, registers: both, offset, immediate } = program[next];
        let (source, value) = (registers[usize::from(both >> 4)], i64::from(immediate));
        let target = &mut registers[usize::from(both & 15)];
        next += 1;
        match opcode {
            LOAD_WORD => *target = context[offset as usize / 4].into(),
            SET => *target = value,
            AND => *target &= value,
            OR_REGISTER => *target |= source,
            SHIFT_LEFT => *target <<= value,
            SHIFT_RIGHT_SIGNED => *target >>= value,
            SKIP_IF_EQUAL => next += usize::from(*target == value) * offset as usize,
            SKIP_UNLESS_EQUAL => next += usize::from(*target != value) * offset as usize,
            EXIT => return registers[0] == 1,
            _ => panic!("unknown opcode {opcode:#x}"),
        }
    }
}

#[test]
#[cfg(target_endian = "little")]
fn the_program_denies_the_listed_character_devices_and_nothing_else() {
    let majors = [0, 1, 195, 226, 2047, 2048, 4095];
    let minors = [0, 1, 195, 255, 256, 0xf_ffff];
    let all = majors.map(|major| minors.map(|minor| (major, minor))).concat();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let denied: Denied = all.iter().copied().filter(|_| rng.bool()).collect();
        let program = program(&denied);
        for device in &all {
            let access = rng.u32(1..8) << 16;
            let opens = |kind| allows(&program, [access | kind, device.0, device.1]);
            assert_eq!(opens(2), !denied.contains(device), "{device:?}");
            assert!(opens(1), "block device {device:?}");
        }
    }
}

fn found(mounts: &[(&str, &str, &str)], hierarchy: Hierarchy, path: &str) -> Option<String> {
    let line = |(root, at, rest)| format!("37 36 0:33 {root} {at} rw shared:9 - {rest}\n");
    let mountinfo: String = mounts.iter().copied().map(line).collect();
    let directory = find_mounted(mountinfo.as_bytes(), hierarchy, Path::new(path));
    directory.map(|directory| directory.display().to_string())
}

#[test]
fn each_controller_is_found_in_its_own_mount() {
    let mounts = [
        ("/", r"/c\040g/cpuset", "cgroup cgroup rw,cpuset"),
        ("/", "/cg/cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/", "/cg/two", "cgroup2 cgroup2 rw"),
    ];
    assert_eq!(found(&mounts, Hierarchy::V1("cpuset"), "/a").unwrap(), "/c g/cpuset/a");
    assert_eq!(found(&mounts, Hierarchy::V2, "/").unwrap(), "/cg/two");
    assert_eq!(found(&mounts, Hierarchy::V1("devices"), "/"), None);
}

#[test]
fn a_mount_of_a_subtree_shows_only_what_is_in_it() {
    let mounts = [("/docker/ab", "/cg", "cgroup2 cgroup2 rw")];
    assert_eq!(found(&mounts, Hierarchy::V2, "/docker/ab/job").unwrap(), "/cg/job");
    assert_eq!(found(&mounts, Hierarchy::V2, "/docker/abc"), None);
}

#[test]
fn a_cgroup_above_ours_is_never_taken_for_it() {
    let hosts = ("/../..", "/cg", "cgroup2 cgroup2 rw");
    let namespaces = ("/", "/cg", "cgroup2 cgroup2 rw");
    assert_eq!(found(&[hosts], Hierarchy::V2, "/"), None);
    assert_eq!(found(&[namespaces], Hierarchy::V2, "/../other"), None);
    assert_eq!(found(&[namespaces, hosts], Hierarchy::V2, "/"), None);
    assert_eq!(found(&[hosts, namespaces], Hierarchy::V2, "/").unwrap(), "/cg");
}
