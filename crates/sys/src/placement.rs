//! A process's CPUs and NUMA nodes, in masks of any size: glibc's `cpu_set_t` stops at 1,024 CPUs.

use nix::errno::Errno;

/// The most that a kernel can be built for.
const MAX_CPUS: usize = 8192;
const MAX_NODES: usize = 1024;

pub type CpuMask = [u64; MAX_CPUS / 64];

/// The CPUs that this process may run on.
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

/// The CPUs that this process could widen its affinity to: its cpuset, on any cgroup version.
pub fn cpuset() -> nix::Result<CpuMask> {
    let before = affinity()?;
    let widest = ask_for(&[u64::MAX; MAX_CPUS / 64]).and_then(|()| affinity());
    set_affinity(&before).and(widest)
}

fn ask_for(mask: &[u64]) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the given number of bytes from `mask`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(mask), mask.as_ptr())
    })
    .map(drop)
}

/// The nodes that have memory and are in our cpuset. The kernel silently drops others from a policy.
pub fn allowed_memory_nodes() -> nix::Result<Vec<usize>> {
    const MPOL_F_MEMS_ALLOWED: usize = 4;
    let (mut mask, none) = ([0u64; MAX_NODES / 64], std::ptr::null_mut::<i32>());
    // SAFETY: the kernel writes one bit fewer than it is told, which is all of `mask`, and nothing else.
    Errno::result(unsafe {
        let (call, bits) = (libc::SYS_get_mempolicy, MAX_NODES + 1);
        libc::syscall(call, none, &raw mut mask, bits, none, MPOL_F_MEMS_ALLOWED)
    })?;
    Ok((0..MAX_NODES).filter(|node| mask[node / 64] >> (node % 64) & 1 == 1).collect())
}

/// Neither of these allocates.
pub fn bind_memory(nodes: &[usize]) -> nix::Result<()> {
    set_memory_policy(libc::MPOL_BIND, nodes)
}

pub fn prefer_memory(node: usize) -> nix::Result<()> {
    set_memory_policy(libc::MPOL_PREFERRED, &[node])
}

fn set_memory_policy(mode: i32, nodes: &[usize]) -> nix::Result<()> {
    let mut mask = [0u64; MAX_NODES / 64];
    for node in nodes {
        *mask.get_mut(node / 64).ok_or(Errno::EINVAL)? |= 1 << (node % 64);
    }
    // SAFETY: the kernel reads one bit fewer than it is told, which is all of `mask`.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, MAX_NODES + 1) })
        .map(drop)
}
