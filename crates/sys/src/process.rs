//! Forks, execs, signals and reaps the processes of a step.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{mem, ptr};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

pub use crate::fork::{default_action, exit_now, signal};
use crate::sender;

/// Forks with `clone3`, which needs Linux 5.3 and bypasses the C library's fork handlers. Returns the
/// child's id in the parent, and `None` in the child.
///
/// From Linux 5.7 the child can start in the v2 cgroup `into`. Moving it there later would take
/// milliseconds.
///
/// # Safety
/// The child may only make system calls, until it execs or exits.
pub unsafe fn fork_bare(into: Option<BorrowedFd<'_>>) -> nix::Result<Option<Pid>> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // `struct clone_args` is eleven 64-bit words on every architecture.
    let mut arguments = [0u64; 11];
    let [flags, _, _, _, exit_signal, .., cgroup] = &mut arguments;
    *exit_signal = libc::SIGCHLD as u64;
    if let Some(directory) = into {
        *flags = CLONE_INTO_CGROUP;
        *cgroup = directory.as_raw_fd() as u64;
    }
    // SAFETY: the kernel only reads `arguments`. Without CLONE_VM the child gets its own copy of
    // the parent's memory and carries on from here, as after `fork`.
    let child = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    match Errno::result(child)? {
        0 => Ok(None),
        child => Ok(Some(Pid::from_raw(child as i32))),
    }
}

/// A null-terminated array of C strings, as `execve` takes it. The array is built before a fork, so
/// that the child need not allocate.
pub struct StringArray<'a> {
    pointers: Vec<*const c_char>,
    _borrowed: PhantomData<&'a CStr>,
    _owned: Vec<CString>,
}

impl<'a> StringArray<'a> {
    /// Makes the array of the `borrowed` strings, followed by the `owned` ones.
    pub fn new(borrowed: impl IntoIterator<Item = &'a CStr>, owned: Vec<CString>) -> Self {
        let mut pointers: Vec<_> = borrowed.into_iter().map(CStr::as_ptr).collect();
        pointers.extend(owned.iter().map(|string| string.as_ptr()));
        pointers.push(ptr::null());
        Self { pointers, _borrowed: PhantomData, _owned: owned }
    }

    /// Returns the strings that `execve` would get from this array.
    pub fn strings(&self) -> impl Iterator<Item = &CStr> {
        let before_null = self.pointers.iter().take_while(|pointer| !pointer.is_null());
        // SAFETY: the array owns or borrows each string that it points to.
        before_null.map(|&pointer| unsafe { CStr::from_ptr(pointer) })
    }
}

/// Replaces this process with the program at `path`. Returns only on failure. Allocates nothing.
pub fn exec(path: &CStr, arguments: &StringArray<'_>, environment: &StringArray<'_>) -> Errno {
    // SAFETY: both arrays end with a null pointer, and own or borrow the strings that they point to.
    unsafe {
        libc::execve(path.as_ptr(), arguments.pointers.as_ptr(), environment.pointers.as_ptr())
    };
    Errno::last()
}

/// How a process ended. Signals are numbers, since nix has no names for the real-time ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Exited(u8),
    Killed(i32),
}

/// What `wait4` reports about a child that has ended.
pub struct Reaped {
    pub pid: Pid,
    pub end: End,
    /// The largest resident set that the child, or any descendant that the child waited for, has had.
    pub peak_resident_bytes: u64,
    /// The CPU time of the child, and of the descendants that the child waited for.
    pub cpu_time: Duration,
}

/// Reaps any one child that has ended, without waiting. Fails with `ECHILD` if there is no child.
pub fn reap_any() -> nix::Result<Option<Reaped>> {
    wait(-1, libc::WNOHANG)
}

/// Reaps `child` without waiting. Returns `None` if the child is still running.
pub fn reap_if_ended(child: Pid) -> nix::Result<Option<Reaped>> {
    wait(child.as_raw(), libc::WNOHANG)
}

/// Waits until `child` has ended, and reaps it.
pub fn reap(child: Pid) -> nix::Result<Option<Reaped>> {
    wait(child.as_raw(), 0)
}

fn wait(pid: i32, flags: i32) -> nix::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the kernel writes.
    let pid = Errno::result(unsafe { libc::wait4(pid, &mut status, flags, &mut usage) })?;
    if pid == 0 {
        return Ok(None);
    }
    let end = if libc::WIFSIGNALED(status) {
        End::Killed(libc::WTERMSIG(status))
    } else {
        End::Exited(libc::WEXITSTATUS(status) as u8)
    };
    let peak_resident_bytes = usage.ru_maxrss as u64 * 1024;
    let cpu_time = duration_of(usage.ru_utime) + duration_of(usage.ru_stime);
    Ok(Some(Reaped { pid: Pid::from_raw(pid), end, peak_resident_bytes, cpu_time }))
}

fn duration_of(time: libc::timeval) -> Duration {
    Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000)
}

/// Signals a process group. The group must have an unreaped child of this process in it, so that the
/// group's id cannot have been reused.
pub fn signal_members(group: Pid, number: i32) {
    signal(Pid::from_raw(-group.as_raw()), number);
}

/// Signals the process group that the unreaped child `leader` started, and also the child itself if
/// it has moved to another group.
pub fn signal_group(leader: Pid, number: i32) {
    // The child's group is looked up before the first signal. In the other order, a child that
    // changed its group in between could be missed by both signals.
    let leads = nix::unistd::getpgid(Some(leader)) == Ok(leader);
    signal_members(leader, number);
    if !leads {
        signal(leader, number);
    }
}

/// Whether this process's action for `signal` is `SIG_IGN`.
pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: `sigaction` is integers and an optional function, for all of which zero is a value.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: with no new action, `sigaction` only writes the current action to `action`.
    unsafe { libc::sigaction(signal, ptr::null(), &mut action) };
    action.sa_sigaction == libc::SIG_IGN
}

/// Returns the blocked signals that have been sent to this process and not yet been read.
pub fn pending_signals() -> SigSet {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: `pending` is an initialised set, before the call and after it.
    unsafe {
        libc::sigpending(&mut pending);
        SigSet::from_sigset_t_unchecked(pending)
    }
}

/// A reference to a process that need not be a child of this process.
pub enum ProcessHandle {
    /// A pidfd, which never comes to refer to another process.
    Descriptor(OwnedFd),
    /// The bare process id, for kernels before 5.3 and for seccomp filters that forbid `pidfd_open`.
    Id(Pid),
}

impl ProcessHandle {
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: `pidfd_open` takes no pointers.
        match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }) {
            // SAFETY: the descriptor is new, and nothing else owns it.
            Ok(fd) => Ok(Self::Descriptor(unsafe { OwnedFd::from_raw_fd(fd as i32) })),
            Err(Errno::ENOSYS | Errno::EPERM) => Ok(Self::Id(pid)),
            Err(error) => Err(error),
        }
    }

    /// Waits until the process has ended. The process need not be a child, and is not reaped.
    pub fn wait_for_end(&self) {
        match self {
            Self::Descriptor(fd) => {
                let mut ended = [PollFd::new(fd.as_fd(), PollFlags::POLLIN)];
                while poll(&mut ended, PollTimeout::NONE) == Err(Errno::EINTR) {}
            }
            Self::Id(pid) => {
                while kill(*pid, None) != Err(Errno::ESRCH) {
                    std::thread::sleep(Duration::from_millis(250));
                }
            }
        }
    }

    /// Sends `signal` to the process, with `value` attached as by `sigqueue`.
    pub fn signal_with_value(&self, signal: Signal, value: usize) -> nix::Result<()> {
        match self {
            Self::Descriptor(fd) => sender::send_by_pidfd(fd.as_fd(), signal as i32, value),
            Self::Id(pid) => sender::send_value(*pid, signal as i32, value),
        }
    }

    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        let fd = match self {
            Self::Descriptor(fd) => fd.as_raw_fd(),
            Self::Id(pid) => return kill(*pid, signal),
        };
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer is null, which makes `pidfd_send_signal` behave as `kill` does.
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal as i32, no_info, 0) };
        Errno::result(sent).map(drop)
    }
}

/// Whether this program gained privilege when it was run, through setuid, setgid or file capabilities.
pub fn was_raised_by_exec() -> bool {
    // SAFETY: `getauxval` only reads the process's own auxiliary vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

// Link GCC's stack unwinder statically. Loading `libgcc_s.so` would make each launch 5% slower.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
