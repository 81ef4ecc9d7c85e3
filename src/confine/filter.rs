//! Which devices a filter denies, and the BPF program that says so. Both are pure functions.

use std::collections::BTreeSet;

use crate::node::{Node, NodeIndex};
use crate::sys::bpf::Instruction;

/// A character device, as the kernel knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

pub type Denied = BTreeSet<DeviceNumber>;

/// The devices of the node's other GPUs, except those that one of `own` needs too.
pub fn denied(node: &Node, own: &[NodeIndex]) -> Denied {
    let numbers = |gpu: NodeIndex| {
        let devices = node[gpu].devices.iter();
        devices.map(|device| DeviceNumber { major: device.major, minor: device.minor })
    };
    let needed: Denied = own.iter().copied().flat_map(numbers).collect();
    node.gpu_indices().flat_map(numbers).filter(|number| !needed.contains(number)).collect()
}

const LOAD_WORD: u8 = 0x61;
const SET: u8 = 0xb7;
const AND: u8 = 0x57;
const OR_REGISTER: u8 = 0x4f;
const SHIFT_LEFT: u8 = 0x67;
const SHIFT_RIGHT_SIGNED: u8 = 0xc7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

/// Registers. The kernel passes a `struct bpf_cgroup_dev_ctx`, and reads the verdict on exit.
const VERDICT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const NUMBER: u8 = 3;
const MINOR: u8 = 4;

const DENY: i32 = 0;
const ALLOW: i32 = 1;
const CHARACTER_DEVICE: i32 = 2;
const MINOR_BITS: i32 = 20;

/// A filter that refuses all access to `denied`, and allows the rest.
pub fn program(denied: &Denied) -> Vec<Instruction> {
    let load = |register, offset| instruction(LOAD_WORD, register, CONTEXT, offset, 0);
    let compute = |opcode, register, value| instruction(opcode, register, 0, 0, value);
    let skip_one = |opcode, register, value| instruction(opcode, register, 0, 1, value);
    let exit = instruction(EXIT, 0, 0, 0, 0);

    let mut program = vec![
        // Anything but a character device is allowed.
        compute(SET, VERDICT, ALLOW),
        load(KIND, 0),
        compute(AND, KIND, 0xffff),
        skip_one(SKIP_IF_EQUAL, KIND, CHARACTER_DEVICE),
        exit,
        // Both numbers in 32 bits, with the sign extended as that of a constant is.
        load(NUMBER, 4),
        load(MINOR, 8),
        compute(SHIFT_LEFT, NUMBER, MINOR_BITS),
        instruction(OR_REGISTER, NUMBER, MINOR, 0, 0),
        compute(SHIFT_LEFT, NUMBER, 32),
        compute(SHIFT_RIGHT_SIGNED, NUMBER, 32),
        compute(SET, VERDICT, DENY),
    ];
    for device in denied {
        let number = (device.major << MINOR_BITS) | device.minor;
        program.extend([skip_one(SKIP_UNLESS_EQUAL, NUMBER, number as i32), exit]);
    }
    program.extend([compute(SET, VERDICT, ALLOW), exit]);
    program
}

fn instruction(opcode: u8, target: u8, source: u8, offset: i16, immediate: i32) -> Instruction {
    let (low, high) =
        if cfg!(target_endian = "little") { (target, source) } else { (source, target) };
    Instruction { opcode, registers: (high << 4) | low, offset, immediate }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;
    use crate::node::{Device, Gpu};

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
    fn the_program_denies_the_listed_character_devices_and_nothing_else() {
        let majors = [0, 1, 195, 226, 2047, 2048, 4095];
        let minors = [0, 1, 195, 255, 256, 0xf_ffff];
        let all = majors.map(|major| minors.map(|minor| DeviceNumber { major, minor })).concat();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let denied: Denied = all.iter().copied().filter(|_| rng.bool()).collect();
            let program = program(&denied);
            for device in &all {
                let access = rng.u32(1..8) << 16;
                let opens = |kind| allows(&program, [access | kind, device.major, device.minor]);
                assert_eq!(opens(2), !denied.contains(device), "{device:?}");
                assert!(opens(1), "block device {device:?}");
            }
        }
    }

    #[test]
    fn a_device_shared_with_an_own_gpu_is_not_denied() {
        let gpu = |numbers: &[(u32, u32)]| {
            let device = |&(major, minor)| Device { file: "".into(), major, minor };
            Gpu { devices: numbers.iter().map(device).collect(), ..Gpu::default() }
        };
        let gpus = vec![gpu(&[(195, 0), (236, 12)]), gpu(&[(195, 0), (236, 21)]), gpu(&[(195, 1)])];
        let node = Node { gpus, ..Node::default() };
        let numbers = |own: &[NodeIndex]| -> Vec<_> {
            denied(&node, own).iter().map(|device| (device.major, device.minor)).collect()
        };
        assert_eq!(numbers(&[NodeIndex(0)]), [(195, 1), (236, 21)]);
        assert_eq!(numbers(&[]), [(195, 0), (195, 1), (236, 12), (236, 21)]);
    }
}
