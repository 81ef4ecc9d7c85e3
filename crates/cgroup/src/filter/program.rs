//! Builds the BPF program that denies a list of character devices.

use steprun_sys::bpf::Instruction;

use self::opcode::*;
use crate::Denied;

/// The BPF instructions that the program uses. Each works on a register and a constant, unless its
/// name says otherwise.
pub(crate) mod opcode {
    pub const LOAD_WORD: u8 = 0x61;
    pub const SET: u8 = 0xb7;
    pub const AND: u8 = 0x57;
    pub const OR_REGISTER: u8 = 0x4f;
    pub const SHIFT_LEFT: u8 = 0x67;
    pub const SHIFT_RIGHT_SIGNED: u8 = 0xc7;
    pub const SKIP_IF_EQUAL: u8 = 0x15;
    pub const SKIP_UNLESS_EQUAL: u8 = 0x55;
    pub const EXIT: u8 = 0x95;
}

/// The register from which the kernel reads `ALLOW` or `DENY` when the program exits.
const VERDICT: u8 = 0;
/// The register in which the kernel passes the address of a `struct bpf_cgroup_dev_ctx`.
const CONTEXT: u8 = 1;
/// The register that holds the device's type, block or character.
const KIND: u8 = 2;
/// The register that holds the device's major number, and later both of its numbers.
const NUMBER: u8 = 3;
/// The register that holds the device's minor number.
const MINOR: u8 = 4;

// The offsets of the three fields of `struct bpf_cgroup_dev_ctx`.
const ACCESS_TYPE_FIELD: i16 = 0;
const MAJOR_FIELD: i16 = 4;
const MINOR_FIELD: i16 = 8;

const DENY: i32 = 0;
const ALLOW: i32 = 1;
/// The kernel's `BPF_DEVCG_DEV_CHAR`.
const CHARACTER_DEVICE: i32 = 2;
/// A minor number has 20 bits and a major number has 12, so both fit in one 32-bit constant.
const MINOR_BITS: i32 = 20;

const EXIT_INSTRUCTION: Instruction = instruction(EXIT, 0, 0, 0, 0);

/// Returns a program that refuses all access to the devices in `denied`, and allows every other.
pub fn program(denied: &Denied) -> Vec<Instruction> {
    let mut program = vec![
        // Allow anything that is not a character device. The type is the low half of `access_type`.
        compute(SET, VERDICT, ALLOW),
        load(KIND, ACCESS_TYPE_FIELD),
        compute(AND, KIND, 0xffff),
        skip_next(SKIP_IF_EQUAL, KIND, CHARACTER_DEVICE),
        EXIT_INSTRUCTION,
        // Pack the major and minor numbers into one register, so that one comparison tests both.
        load(NUMBER, MAJOR_FIELD),
        load(MINOR, MINOR_FIELD),
        compute(SHIFT_LEFT, NUMBER, MINOR_BITS),
        instruction(OR_REGISTER, NUMBER, MINOR, 0, 0),
        // BPF sign-extends a 32-bit constant before it compares, so sign-extend the register's
        // device number to match.
        compute(SHIFT_LEFT, NUMBER, 32),
        compute(SHIFT_RIGHT_SIGNED, NUMBER, 32),
        compute(SET, VERDICT, DENY),
    ];
    // Exit with the verdict `DENY` at the first listed device that matches.
    for (major, minor) in denied {
        let number = (major << MINOR_BITS) | minor;
        program.extend([skip_next(SKIP_UNLESS_EQUAL, NUMBER, number as i32), EXIT_INSTRUCTION]);
    }
    program.extend([compute(SET, VERDICT, ALLOW), EXIT_INSTRUCTION]);
    program
}

/// Returns an instruction that loads one field of the kernel's context into `register`.
fn load(register: u8, field: i16) -> Instruction {
    instruction(LOAD_WORD, register, CONTEXT, field, 0)
}

fn compute(opcode: u8, register: u8, constant: i32) -> Instruction {
    instruction(opcode, register, 0, 0, constant)
}

/// Returns a conditional jump over the one instruction that follows it.
fn skip_next(opcode: u8, register: u8, constant: i32) -> Instruction {
    instruction(opcode, register, 0, 1, constant)
}

const fn instruction(
    opcode: u8,
    target: u8,
    source: u8,
    offset: i16,
    immediate: i32,
) -> Instruction {
    // The two registers are C bit fields in one byte, whose order depends on the byte order.
    let registers = if cfg!(target_endian = "little") {
        (source << 4) | target
    } else {
        (target << 4) | source
    };
    Instruction { opcode, registers, offset, immediate }
}
