//! Making a process, and what a new one does first.

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, RawFd};

use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout};

/// Returns the child's id in the parent, and `None` in the child.
///
/// # Safety
/// The process must have one thread, or the child could inherit a lock that another holds.
pub unsafe fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: the caller vouches for it.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Runs `body` in a child that has only the standard streams and `kept`, and exits with its status.
///
/// # Safety
/// As for [`fork`], and `body` may use or drop no other descriptor of the parent's.
pub unsafe fn spawn(mut kept: Vec<RawFd>, body: impl FnOnce() -> u8) -> nix::Result<Pid> {
    // SAFETY: the caller vouches for it.
    if let Some(child) = unsafe { fork() }? {
        return Ok(child);
    }
    kept.sort_unstable();
    // SAFETY: this never returns, so of the values that own descriptors only those of `body` are used.
    let closed = unsafe { close_where(|number| kept.binary_search(&number).is_err()) };
    exit_now(if closed.is_ok() { body() } else { 1 })
}

/// Closes each descriptor past the standard streams that `is_unwanted`.
///
/// # Safety
/// No value that owns one of those may be used or dropped afterwards.
pub unsafe fn close_where(is_unwanted: impl Fn(RawFd) -> bool) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for number in open.into_iter().filter(|&it| it > libc::STDERR_FILENO && is_unwanted(it)) {
        // SAFETY: the caller vouches for it.
        unsafe { libc::close(number) };
    }
    Ok(())
}

/// Ends a forked child without running anything that belongs to its parent.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Signals a child that has not been reaped, so that its id cannot be another's by now.
pub fn signal(child: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(child.as_raw(), signal) };
}

/// Gives `signal` its default action. Allocates nothing.
pub fn default_action(signal: i32) {
    // SAFETY: no handler is installed, so no code of ours will run in a signal's context.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Puts `/dev/null` in place of the standard streams, so that no reader waits for this process.
pub fn silence() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?)
}

/// A copy of the inherited descriptor `number`, which closes on exec.
pub fn duplicate(number: RawFd) -> nix::Result<File> {
    // SAFETY: duplicating touches no memory, and fails on a number that is not open.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just made `copy`, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(copy) })
}

/// Empties the effective, permitted and inheritable sets, and with them the ambient one.
pub fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let mut version_and_pid = [VERSION_3, 0];
    let sets = [[0u32; 3]; 2];
    // SAFETY: version 3 takes a header of two words and two triples of words, as given.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, &mut version_and_pid, &sets) }).map(drop)
}
