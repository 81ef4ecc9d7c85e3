//! The cgroup v2 device filter: its BPF program, and putting that in force beside others' filters.
//!
//! A manager may attach its filter so that one beneath it runs instead, as Slurm does. Ours denies
//! only GPUs, so by itself it would give a step every other device that its job was refused.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use steprun_sys::bpf::{self, Descendants, Instruction, ProgramId};

use self::opcode::*;
use crate::{Denied, Obstacle, obstacle, slurm};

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
    for (major, minor) in denied {
        let number = (major << MINOR_BITS) | minor;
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

/// Whether the kernel will let a filter be attached beneath `cgroup`.
pub(crate) fn probe(cgroup: &Path) -> Result<(), Obstacle> {
    const NEEDS: &str = "it takes CAP_NET_ADMIN, and a kernel with CONFIG_CGROUP_BPF";
    if in_force(cgroup).or_else(|error| obstacle(format!("{error:#}"), NEEDS))?.is_empty() {
        return Ok(());
    }
    let Some(closed) = closed_ancestor(cgroup) else { return Ok(()) };
    if repeated_slurm_filter(closed).is_some() {
        return Ok(());
    }
    let cause = format!("the device filter of {} allows no other beneath it", closed.display());
    obstacle(cause, "start steprun outside that cgroup: under Slurm, in the batch script")
}

/// The nearest cgroup at or above `cgroup` that has a filter, if that allows no other beneath it.
fn closed_ancestor(cgroup: &Path) -> Option<&Path> {
    for ancestor in cgroup.ancestors() {
        let directory = File::open(ancestor).ok()?;
        match bpf::attachment(directory.as_fd()) {
            Ok(Some(Descendants::Refused)) => return Some(ancestor),
            Ok(Some(_)) => return None,
            Ok(None) | Err(_) => {}
        }
    }
    None
}

/// The filter of the Slurm task's cgroup `task`, if it has the same instructions as the step's
/// filter that it replaces. That is so for a task that is not bound to some of its step's GPUs.
fn repeated_slurm_filter(task: &Path) -> Option<ProgramId> {
    slurm::trusted_step_of(task)?;
    let own = bpf::own_device_filters(File::open(task).ok()?.as_fd()).ok()?;
    let [filter] = own[..] else { return None };
    let tag = bpf::tag(filter).ok()?;
    let above = in_force(task.parent()?).ok()?;
    above.iter().any(|&other| bpf::tag(other) == Ok(tag)).then_some(filter)
}

/// Lets filters be attached beneath `cgroup`, where only a repeated filter of Slurm's forbids it.
/// Detaching that filter opens no device, because its twin on the step's cgroup then runs.
pub(crate) fn make_room(cgroup: &Path) -> Result<()> {
    let Some(task) = closed_ancestor(cgroup) else { return Ok(()) };
    let Some(filter) = repeated_slurm_filter(task) else { return Ok(()) };
    let directory = File::open(task)?;
    let detached = bpf::open_program(filter)
        .and_then(|program| bpf::detach_device_filter(directory.as_fd(), program.as_fd()));
    match detached {
        // Another step of the same task has just detached it.
        Ok(()) | Err(Errno::ENOENT) => Ok(()),
        Err(errno) => {
            Err(errno).context("cannot detach the repeated device filter of Slurm's task")
        }
    }
}

/// The filters that run for a process in `cgroup`.
pub(crate) fn in_force(cgroup: &Path) -> Result<Vec<ProgramId>> {
    let query = || anyhow::Ok(bpf::effective_device_filters(File::open(cgroup)?.as_fd())?);
    query().with_context(|| format!("cannot list the device filters of {}", cgroup.display()))
}

/// Denies `denied` in an empty cgroup, keeping in force both its inherited filters and `carried`.
pub(crate) fn deny(cgroup: BorrowedFd<'_>, denied: &Denied, carried: &[ProgramId]) -> Result<()> {
    let in_force = || bpf::effective_device_filters(cgroup).context("cannot list device filters");
    let attach =
        |program: OwnedFd| bpf::attach_device_filter(cgroup, program.as_fd(), Descendants::Add);

    let mut kept = in_force()?;
    kept.extend(carried);
    kept.sort_unstable();
    kept.dedup();

    if !denied.is_empty() {
        let ours = load(&program(denied)).context("cannot load the device filter")?;
        attach(ours).context("cannot attach the device filter")?;
    }
    // The first filter that is attached here replaces an inherited one of Slurm's. If that first
    // filter is a carried one, it takes a second pass to put the replaced filter back.
    for _ in 0..2 {
        let surviving = in_force()?;
        for &id in kept.iter().filter(|id| !surviving.contains(id)) {
            let attached = bpf::open_program(id).and_then(attach);
            attached.with_context(|| format!("cannot keep device filter {id} in force"))?;
        }
    }
    let now = in_force()?;
    let keeps_all = kept.iter().all(|id| now.contains(id));
    ensure!(keeps_all, "the step's device filter would displace one that is already in force");
    Ok(())
}

fn load(program: &[Instruction]) -> nix::Result<OwnedFd> {
    match bpf::load_device_filter(program) {
        // Before Linux 5.11, all of root's programs count against its limit on locked memory.
        Err(Errno::EPERM) => {
            let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
            setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
            let loaded = bpf::load_device_filter(program);
            setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard)?;
            loaded
        }
        loaded => loaded,
    }
}
