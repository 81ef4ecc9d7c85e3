//! Reads and sets this process's CPU affinity and NUMA memory policy. The system calls are made
//! directly, because glibc's `cpu_set_t` stops at 1,024 CPUs.

use nix::errno::Errno;

/// The most CPUs that a kernel can be built for.
const MAX_CPUS: usize = 8192;
/// The most NUMA nodes that a kernel can be built for.
const MAX_NODES: usize = 1024;

/// A set of CPUs as the kernel stores it. CPU N is bit N % 64 of word N / 64.
pub type CpuMask = [u64; MAX_CPUS / 64];

/// Returns the CPUs that this process may run on.
pub fn affinity() -> nix::Result<CpuMask> {
    let mut mask: CpuMask = [0; _];
    // SAFETY: the kernel writes at most the given number of bytes into `mask`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, 0, size_of_val(&mask), mask.as_mut_ptr())
    })?;
    Ok(mask)
}

/// Pins this process to exactly the CPUs of `mask`. Allocates nothing.
pub fn set_affinity(mask: &[u64]) -> nix::Result<()> {
    ask_for(mask)?;
    // The kernel silently drops CPUs that are offline or outside the cpuset.
    if affinity()?.starts_with(mask) { Ok(()) } else { Err(Errno::EINVAL) }
}

/// Returns the CPUs of this process's cpuset, on any cgroup version. They are found by asking for
/// every CPU, seeing which the kernel grants, and then restoring the affinity.
pub fn cpuset() -> nix::Result<CpuMask> {
    let before = affinity()?;
    let widest = ask_for(&[u64::MAX; MAX_CPUS / 64]).and_then(|()| affinity());
    set_affinity(&before).and(widest)
}

/// Sets this process's affinity to as many of the CPUs in `mask` as the kernel allows.
fn ask_for(mask: &[u64]) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the given number of bytes from `mask`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(mask), mask.as_ptr())
    })
    .map(drop)
}

/// Returns the NUMA nodes that have memory and are in this process's cpuset. The kernel silently
/// drops any other node from a memory policy.
pub fn allowed_memory_nodes() -> nix::Result<Vec<usize>> {
    const MPOL_F_MEMS_ALLOWED: usize = 4;
    let mut mask = [0u64; MAX_NODES / 64];
    let null = std::ptr::null_mut::<i32>();
    // SAFETY: `get_mempolicy` writes one bit fewer than the count that it is given, which is exactly
    // the size of `mask`.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            null,
            &raw mut mask,
            MAX_NODES + 1,
            null,
            MPOL_F_MEMS_ALLOWED,
        )
    })?;
    Ok((0..MAX_NODES).filter(|node| mask[node / 64] >> (node % 64) & 1 == 1).collect())
}

/// Lets this process take memory only from the NUMA nodes `nodes`. Allocates nothing.
pub fn bind_memory(nodes: &[usize]) -> nix::Result<()> {
    set_memory_policy(libc::MPOL_BIND, nodes)
}

/// Has this process take memory from the NUMA node `node` while it has any free. Allocates nothing.
pub fn prefer_memory(node: usize) -> nix::Result<()> {
    set_memory_policy(libc::MPOL_PREFERRED, &[node])
}

fn set_memory_policy(mode: i32, nodes: &[usize]) -> nix::Result<()> {
    let mut mask = [0u64; MAX_NODES / 64];
    for node in nodes {
        *mask.get_mut(node / 64).ok_or(Errno::EINVAL)? |= 1 << (node % 64);
    }
    // SAFETY: `set_mempolicy` reads one bit fewer than the count that it is given, which is exactly
    // the size of `mask`.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, MAX_NODES + 1) })
        .map(drop)
}
