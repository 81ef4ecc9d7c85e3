//! Capabilities, and how this program was started.

use nix::errno::Errno;

/// Whether exec raised our privilege: setuid, setgid or file capabilities.
pub fn was_raised_by_exec() -> bool {
    // SAFETY: `getauxval` only reads the process's own start-up vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// Empties the effective, permitted and inheritable sets, and with them the ambient one.
pub fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut version_and_pid = [VERSION_3, 0];
    let sets = [[0u32; 3]; 2];
    // SAFETY: version 3 takes a header of two words and two triples of words, as given.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, &mut version_and_pid, &sets) }).map(drop)
}
