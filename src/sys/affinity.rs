//! CPU affinity for masks of any size; glibc's `cpu_set_t` stops at 1,024 CPUs.

use nix::errno::Errno;

use crate::limits::MAX_CPUS;
use crate::units::CpuSet;

type Mask = [u64; MAX_CPUS / u64::BITS as usize];

/// The CPUs that this process may run on.
pub fn get() -> nix::Result<CpuSet> {
    Ok(CpuSet::from_words(current_mask()?.to_vec()))
}

/// Pins this process to exactly `cpus`. Allocates nothing.
pub fn set(cpus: &CpuSet) -> nix::Result<()> {
    let wanted = cpus.words();
    // SAFETY: the kernel reads at most the given number of bytes from `wanted`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(wanted), wanted.as_ptr())
    })?;
    // The kernel silently drops CPUs that are offline or outside the cpuset.
    if current_mask()?.starts_with(wanted) { Ok(()) } else { Err(Errno::EINVAL) }
}

/// The CPUs that this process could widen its affinity to: its cpuset, on any cgroup version.
pub fn cpuset() -> nix::Result<CpuSet> {
    let before = get()?;
    let every: Mask = [u64::MAX; _];
    // SAFETY: the kernel reads at most the given number of bytes from `every`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&every), every.as_ptr())
    })?;
    let widest = get();
    set(&before).and(widest)
}

fn current_mask() -> nix::Result<Mask> {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the given number of bytes into `mask`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, 0, size_of_val(&mask), mask.as_mut_ptr())
    })?;
    Ok(mask)
}
