//! The `bpf` system call, as far as a cgroup v2 device filter needs it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_NEXT_ID: i32 = 11;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
const QUERY_EFFECTIVE: u32 = 1;

/// More filters than this around one cgroup is an error, `ENOSPC`.
const MAX_FILTERS: usize = 256;

/// The kernel's `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub opcode: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// What a filter that is attached beneath this one does to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descendants {
    /// None can be attached.
    Refused = 0,
    /// It runs instead.
    Replace = 1,
    /// Both run.
    Add = 2,
}

/// The kernel's number for a loaded program.
pub type ProgramId = u32;

/// Calls `bpf` with the leading fields of the kernel's `union bpf_attr`.
///
/// # Safety
/// `attributes` must have the layout that `command` expects, with no padding, and each address
/// in it must be valid for what the command reads or writes there.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> nix::Result<RawFd> {
    // SAFETY: the size is that of `attributes`, and the caller vouches for its contents.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Errno::result(result).map(|value| value as RawFd)
}

/// `EPERM` without `CAP_SYS_ADMIN`, which root in a container may lack, and `ENOSYS` without BPF.
pub fn try_call() -> nix::Result<()> {
    // SAFETY: the three fields are `start_id`, `next_id` and `open_flags`; none is an address.
    match unsafe { bpf(PROG_GET_NEXT_ID, &mut [0u32; 3]) } {
        Err(errno @ (Errno::EPERM | Errno::ENOSYS)) => Err(errno),
        _ => Ok(()),
    }
}

pub fn load_device_filter(program: &[Instruction]) -> nix::Result<OwnedFd> {
    #[repr(C)]
    struct Load {
        program_type: u32,
        length: u32,
        instructions: u64,
        license: u64,
        log_and_flags: [u64; 3],
        name: [u8; 16],
    }
    let mut load = Load {
        program_type: PROG_TYPE_CGROUP_DEVICE,
        length: program.len().try_into().map_err(|_| Errno::E2BIG)?,
        instructions: program.as_ptr() as u64,
        license: c"MIT".as_ptr() as u64,
        log_and_flags: [0; 3],
        name: *b"steprun\0\0\0\0\0\0\0\0\0",
    };
    // SAFETY: the kernel reads `length` instructions and a terminated string, which outlive the
    // call, and returns a new descriptor that nothing else owns.
    unsafe { bpf(PROG_LOAD, &mut load).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn open_program(id: ProgramId) -> nix::Result<OwnedFd> {
    // SAFETY: no field is an address, and the result is a new descriptor that nothing else owns.
    unsafe { bpf(PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn attach_device_filter(
    cgroup: BorrowedFd<'_>,
    program: BorrowedFd<'_>,
    descendants: Descendants,
) -> nix::Result<()> {
    let (cgroup, program) = (cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32);
    let mut attach = [cgroup, program, ATTACH_TYPE_CGROUP_DEVICE, descendants as u32];
    // SAFETY: these are the command's first four fields, and none is an address.
    unsafe { bpf(PROG_ATTACH, &mut attach) }.map(drop)
}

pub fn detach_device_filter(cgroup: BorrowedFd<'_>, program: BorrowedFd<'_>) -> nix::Result<()> {
    let cgroup = cgroup.as_raw_fd() as u32;
    let program = program.as_raw_fd() as u32;
    // SAFETY: these are the command's first three fields, and none is an address.
    unsafe { bpf(PROG_DETACH, &mut [cgroup, program, ATTACH_TYPE_CGROUP_DEVICE]) }.map(drop)
}

/// The kernel's hash of a program's instructions, which it calls the program's tag.
pub fn tag(id: ProgramId) -> nix::Result<u64> {
    #[repr(C)]
    struct Request {
        program: u32,
        length: u32,
        info: u64,
    }
    let program = open_program(id)?;
    // A `struct bpf_prog_info` starts with a type and an id of four bytes each, and then the tag.
    let mut info = [0u64; 2];
    let mut request = Request {
        program: program.as_raw_fd() as u32,
        length: size_of_val(&info) as u32,
        info: info.as_mut_ptr() as u64,
    };
    // SAFETY: the kernel writes at most `length` bytes to `info`, which outlives the call.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(info[1])
}

/// The filters that are attached to `cgroup` itself.
pub fn own_device_filters(cgroup: BorrowedFd<'_>) -> nix::Result<Vec<ProgramId>> {
    query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, 0).map(|(ids, _)| ids)
}

/// Every filter that runs for a process in `cgroup`, wherever it is attached.
pub fn effective_device_filters(cgroup: BorrowedFd<'_>) -> nix::Result<Vec<ProgramId>> {
    query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, QUERY_EFFECTIVE).map(|(ids, _)| ids)
}

/// How the filters of `cgroup` itself are attached, if it has any.
pub fn attachment(cgroup: BorrowedFd<'_>) -> nix::Result<Option<Descendants>> {
    let (ids, flags) = query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, 0)?;
    let mut kinds = [Descendants::Add, Descendants::Replace].into_iter();
    let kind = kinds.find(|&kind| flags & kind as u32 != 0).unwrap_or(Descendants::Refused);
    Ok((!ids.is_empty()).then_some(kind))
}

/// Whether `cgroup` itself has a program that is no device filter, such as a firewall.
pub fn has_other_programs(cgroup: BorrowedFd<'_>) -> bool {
    let mut others = (0..64).filter(|&kind| kind != ATTACH_TYPE_CGROUP_DEVICE);
    others.any(|kind| query(cgroup, kind, 0).is_ok_and(|(ids, _)| !ids.is_empty()))
}

fn query(
    cgroup: BorrowedFd<'_>,
    attach_type: u32,
    query_flags: u32,
) -> nix::Result<(Vec<ProgramId>, u32)> {
    #[repr(C)]
    struct Query {
        cgroup: u32,
        attach_type: u32,
        query_flags: u32,
        attach_flags: u32,
        ids: u64,
        count: u32,
        /// Some kernels write a revision here, however short the caller says that this is.
        later_fields: [u32; 9],
    }
    let mut ids = [0; MAX_FILTERS];
    let mut query = Query {
        cgroup: cgroup.as_raw_fd() as u32,
        attach_type,
        query_flags,
        attach_flags: 0,
        ids: ids.as_mut_ptr() as u64,
        count: MAX_FILTERS as u32,
        later_fields: [0; 9],
    };
    // SAFETY: the kernel writes at most `count` ids into `ids`, and the other addresses are null.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    Ok((ids.get(..query.count as usize).ok_or(Errno::ENOSPC)?.to_vec(), query.attach_flags))
}
