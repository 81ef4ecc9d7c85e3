//! Tests of the device filter's program and of the search through mounts, which need no cgroup.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;
use steprun_sys::bpf::Instruction;

use crate::filter::program;
use crate::filter::program::opcode::*;
use crate::locate::find_mounted;
use crate::{Denied, Hierarchy};

/// Interprets a BPF device filter, and returns whether it allows the access that `context` describes.
/// `context` has the fields of `struct bpf_cgroup_dev_ctx`: access and type, major, and minor.
fn allows(program: &[Instruction], context: [u32; 3]) -> bool {
    let mut registers = [0i64; 11];
    let mut next = 0;
    loop {
        let Instruction { opcode, registers: both, offset, immediate } = program[next];
        let source = registers[usize::from(both >> 4)];
        let value = i64::from(immediate);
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

/// Returns major and minor numbers at the edges of their ranges, and those that GPUs have.
fn devices() -> Vec<(u32, u32)> {
    let majors = [0, 1, 195, 226, 2047, 2048, 4095];
    let minors = [0, 1, 195, 255, 256, 0xf_ffff];
    majors.map(|major| minors.map(|minor| (major, minor))).concat()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    #[cfg(target_endian = "little")]
    fn the_program_denies_the_listed_character_devices_and_nothing_else(
        denied in subsequence(devices(), 0..=devices().len()),
        access in 1..8u32,
    ) {
        let denied = Denied::from_iter(denied);
        let program = program(&denied);
        for device in devices() {
            let opens_character = allows(&program, [access << 16 | 2, device.0, device.1]);
            let opens_block = allows(&program, [access << 16 | 1, device.0, device.1]);
            prop_assert_eq!(opens_character, !denied.contains(&device), "{:?}", device);
            prop_assert!(opens_block, "block device {:?}", device);
        }
    }
}

/// Looks for the cgroup `path` among `mounts`. Each mount is given as its root, its mount point, and
/// the last three fields of its line in `mountinfo`.
fn found(mounts: &[(&str, &str, &str)], hierarchy: Hierarchy, path: &str) -> Option<String> {
    let mut mountinfo = String::new();
    for (root, mount_point, rest) in mounts {
        mountinfo += &format!("37 36 0:33 {root} {mount_point} rw shared:9 - {rest}\n");
    }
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
