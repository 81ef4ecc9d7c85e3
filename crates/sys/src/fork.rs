//! Forks a process, and sets up the child's descriptors, signals and capabilities.

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, RawFd};

use nix::errno::Errno;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout};

/// Forks. Returns the child's id in the parent, and `None` in the child.
///
/// # Safety
/// The process must have one thread, or the child could inherit a lock that another thread holds.
pub unsafe fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: this function's caller guarantees that the process has one thread.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Forks a child that runs `body`, and then exits with the status that `body` returns. The child has
/// only the standard streams and the descriptors `kept` open. Returns the child's id.
///
/// # Safety
/// The process must have one thread. `body` must not use or drop a descriptor that is not in `kept`.
pub unsafe fn spawn(mut kept: Vec<RawFd>, body: impl FnOnce() -> u8) -> nix::Result<Pid> {
    // SAFETY: this function's caller guarantees that the process has one thread.
    if let Some(child) = unsafe { fork() }? {
        return Ok(child);
    }
    kept.sort_unstable();
    // SAFETY: the child never returns to its parent's code, and `body` uses only `kept`.
    let closed = unsafe { close_where(|number| kept.binary_search(&number).is_err()) };
    exit_now(if closed.is_ok() { body() } else { 1 })
}

/// Closes each descriptor above 2 for which `is_unwanted` returns true.
///
/// # Safety
/// No value that owns a closed descriptor may be used or dropped afterwards.
pub unsafe fn close_where(is_unwanted: impl Fn(RawFd) -> bool) -> io::Result<()> {
    // The list is complete before anything is closed, since reading it takes a descriptor too.
    let names = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<RawFd> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    for number in open {
        if number > libc::STDERR_FILENO && is_unwanted(number) {
            // SAFETY: this function's caller guarantees that the descriptor is not used again.
            unsafe { libc::close(number) };
        }
    }
    Ok(())
}

/// Ends a forked child without the exit handlers and buffer flushes that belong to its parent.
pub fn exit_now(status: u8) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Sends `signal` to a child. The child must not have been reaped, or its id could by now belong to
/// another process.
pub fn signal(child: Pid, signal: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(child.as_raw(), signal) };
}

/// Gives `signal` its default action. Allocates nothing.
pub fn default_action(signal: i32) {
    // SAFETY: no handler is installed, so no Rust code will run in a signal's context.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Puts `/dev/null` in place of the standard streams. A process that reads the old output up to its
/// end then need not wait for this process to exit.
pub fn silence() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?)
}

/// Returns a copy of the inherited descriptor `number`. The copy closes on exec.
pub fn duplicate(number: RawFd) -> nix::Result<File> {
    // SAFETY: duplicating touches no memory, and fails on a number that is not open.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the kernel has just made `copy`, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(copy) })
}

/// Empties this process's effective, permitted and inheritable capabilities. The kernel then empties
/// the ambient capabilities too.
pub fn drop_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    // A process id of 0 means the calling thread.
    let mut version_and_pid = [VERSION_3, 0];
    let sets = [[0u32; 3]; 2];
    // SAFETY: version 3 of `capset` takes a header of two words and two triples of words, as given.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, &mut version_and_pid, &sets) }).map(drop)
}
