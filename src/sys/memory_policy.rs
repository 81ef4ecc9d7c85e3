//! Which NUMA nodes a process's memory comes from.

use nix::errno::Errno;

/// The most NUMA nodes that a kernel can be built for.
const MAX_NODES: usize = 1024;

/// The nodes that have memory and are in our cpuset. The kernel silently drops others from a policy.
pub fn allowed() -> nix::Result<Vec<usize>> {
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
pub fn bind(nodes: &[usize]) -> nix::Result<()> {
    set(libc::MPOL_BIND, nodes)
}

pub fn prefer(node: usize) -> nix::Result<()> {
    set(libc::MPOL_PREFERRED, &[node])
}

fn set(mode: i32, nodes: &[usize]) -> nix::Result<()> {
    let mut mask = [0u64; MAX_NODES / 64];
    for node in nodes {
        *mask.get_mut(node / 64).ok_or(Errno::EINVAL)? |= 1 << (node % 64);
    }
    // SAFETY: the kernel reads one bit fewer than it is told, which is all of `mask`.
    Errno::result(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &mask, MAX_NODES + 1) })
        .map(drop)
}
