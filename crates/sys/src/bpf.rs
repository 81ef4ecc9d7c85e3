//! The `bpf` system call, as far as a cgroup v2 device filter needs it.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

// The commands of bpf(2), without their prefix `BPF_`.
const PROG_LOAD: i32 = 5;
const PROG_ATTACH: i32 = 8;
const PROG_DETACH: i32 = 9;
const PROG_GET_NEXT_ID: i32 = 11;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const PROG_QUERY: i32 = 16;

const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
/// Makes `PROG_QUERY` list the programs that a cgroup inherits as well as its own.
const QUERY_EFFECTIVE: u32 = 1;

/// The most device filters that can be listed for one cgroup. With more, a query fails with
/// `ENOSPC`.
const MAX_FILTERS: usize = 256;

/// One BPF instruction, laid out as the kernel's `struct bpf_insn`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    pub opcode: u8,
    pub registers: u8,
    pub offset: i16,
    pub immediate: i32,
}

/// How a cgroup's filter combines with a filter that is later attached to a cgroup beneath it. The
/// values are the kernel's attach flags.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Descendants {
    /// No device filter can be attached to a cgroup beneath the one that has this filter.
    Refused = 0,
    /// A descendant cgroup's filter runs instead of its ancestor's filter (`BPF_F_ALLOW_OVERRIDE`).
    Replace = 1,
    /// Both a descendant cgroup's filter and its ancestor's filter run (`BPF_F_ALLOW_MULTI`).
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
    // SAFETY: the size is that of `attributes`, and this function's caller guarantees its layout.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attributes, size_of::<T>()) };
    Errno::result(result).map(|value| value as RawFd)
}

/// Makes a harmless `bpf` call, to see whether this process may use BPF. Fails with `EPERM` without
/// `CAP_SYS_ADMIN`, which root in a container may lack, and with `ENOSYS` on a kernel without BPF.
pub fn try_call() -> nix::Result<()> {
    // SAFETY: the three fields are `start_id`, `next_id` and `open_flags`; none is an address.
    match unsafe { bpf(PROG_GET_NEXT_ID, &mut [0u32; 3]) } {
        Err(errno @ (Errno::EPERM | Errno::ENOSYS)) => Err(errno),
        _ => Ok(()),
    }
}

/// Has the kernel verify and load a device filter. The filter has no effect until it is attached.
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

/// Returns a descriptor for a program that any process has loaded.
pub fn open_program(id: ProgramId) -> nix::Result<OwnedFd> {
    // SAFETY: no field of `PROG_GET_FD_BY_ID` is an address, and the result is a new descriptor that nothing else owns.
    unsafe { bpf(PROG_GET_FD_BY_ID, &mut [id, 0, 0]).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Puts a loaded filter in force for `cgroup` and the cgroups beneath it.
pub fn attach_device_filter(
    cgroup: BorrowedFd<'_>,
    program: BorrowedFd<'_>,
    descendants: Descendants,
) -> nix::Result<()> {
    let cgroup = cgroup.as_raw_fd() as u32;
    let program = program.as_raw_fd() as u32;
    let mut attach = [cgroup, program, ATTACH_TYPE_CGROUP_DEVICE, descendants as u32];
    // SAFETY: the array has the first four fields of `PROG_ATTACH`, and none is an address.
    unsafe { bpf(PROG_ATTACH, &mut attach) }.map(drop)
}

/// Takes a filter off the cgroup that it is attached to.
pub fn detach_device_filter(cgroup: BorrowedFd<'_>, program: BorrowedFd<'_>) -> nix::Result<()> {
    let cgroup = cgroup.as_raw_fd() as u32;
    let program = program.as_raw_fd() as u32;
    // SAFETY: the array has the first three fields of `PROG_DETACH`, and none is an address.
    unsafe { bpf(PROG_DETACH, &mut [cgroup, program, ATTACH_TYPE_CGROUP_DEVICE]) }.map(drop)
}

/// Returns the kernel's hash of a program's instructions, which it calls the program's tag.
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

/// Returns the device filters that are attached to `cgroup` itself.
pub fn own_device_filters(cgroup: BorrowedFd<'_>) -> nix::Result<Vec<ProgramId>> {
    query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, 0).map(|(ids, _)| ids)
}

/// Returns every device filter that runs for a process in `cgroup`, wherever it is attached.
pub fn effective_device_filters(cgroup: BorrowedFd<'_>) -> nix::Result<Vec<ProgramId>> {
    query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, QUERY_EFFECTIVE).map(|(ids, _)| ids)
}

/// Returns how the device filters of `cgroup` itself combine with filters on the cgroups beneath
/// it, or `None` if it has none.
pub fn attachment(cgroup: BorrowedFd<'_>) -> nix::Result<Option<Descendants>> {
    let (ids, flags) = query(cgroup, ATTACH_TYPE_CGROUP_DEVICE, 0)?;
    if ids.is_empty() {
        Ok(None)
    } else if flags & Descendants::Add as u32 != 0 {
        Ok(Some(Descendants::Add))
    } else if flags & Descendants::Replace as u32 != 0 {
        Ok(Some(Descendants::Replace))
    } else {
        Ok(Some(Descendants::Refused))
    }
}

/// Whether `cgroup` itself has a program that is no device filter, such as a firewall.
pub fn has_other_programs(cgroup: BorrowedFd<'_>) -> bool {
    // Kernels keep adding BPF attach types, so every number below 64 is tried. A query of an
    // unknown type fails.
    let mut others = (0..64).filter(|&kind| kind != ATTACH_TYPE_CGROUP_DEVICE);
    others.any(|kind| query(cgroup, kind, 0).is_ok_and(|(ids, _)| !ids.is_empty()))
}

/// Returns the ids of a cgroup's programs of one attach type, and the flags they were attached with.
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
        /// Room for the rest of the kernel's structure. Some kernels write a revision number there,
        /// even if the size that is passed to `bpf` leaves that field out.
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
