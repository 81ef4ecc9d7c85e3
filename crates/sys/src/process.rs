//! Making, replacing, signalling and reaping processes.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{mem, ptr};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;

pub use crate::fork::{default_action, exit_now, signal};
use crate::sender::{self, Origin};

/// As `fork`, but the C library is not told. Needs Linux 5.3. Since 5.7 the child can start in a v2
/// cgroup, which spares a migration of milliseconds.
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
        (*flags, *cgroup) = (CLONE_INTO_CGROUP, directory.as_raw_fd() as u64);
    }
    // SAFETY: the kernel only reads `arguments`. Without CLONE_VM the child gets its own copy of
    // our memory and carries on from here, as after `fork`.
    let child = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) };
    Ok(Some(Pid::from_raw(Errno::result(child)? as i32)).filter(|child| child.as_raw() != 0))
}

/// Strings as `execve` takes them, gathered before the fork.
pub struct StringArray<'a> {
    pointers: Vec<*const c_char>,
    strings: PhantomData<&'a CStr>,
}

impl<'a> FromIterator<&'a CStr> for StringArray<'a> {
    fn from_iter<I: IntoIterator<Item = &'a CStr>>(strings: I) -> Self {
        let pointers = strings.into_iter().map(CStr::as_ptr).chain([ptr::null()]).collect();
        Self { pointers, strings: PhantomData }
    }
}

/// Returns only if it fails. Allocates nothing.
pub fn exec(path: &CStr, arguments: &StringArray<'_>, environment: &StringArray<'_>) -> Errno {
    // SAFETY: both arrays end with a null pointer, and borrow the strings that they point to.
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

pub struct Reaped {
    pub pid: Pid,
    pub end: End,
    /// Of the largest process among it and the descendants that it waited for.
    pub peak_resident_bytes: u64,
    /// Its own and theirs.
    pub cpu_time: Duration,
}

/// Reaps any child that has ended. `ECHILD` says that there are no children at all.
pub fn reap_any() -> nix::Result<Option<Reaped>> {
    wait(-1, libc::WNOHANG)
}

pub fn reap_if_ended(child: Pid) -> nix::Result<Option<Reaped>> {
    wait(child.as_raw(), libc::WNOHANG)
}

/// Waits for the end of `child`.
pub fn reap(child: Pid) -> nix::Result<Option<Reaped>> {
    wait(child.as_raw(), 0)
}

fn wait(pid: i32, flags: i32) -> nix::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers, for which zero is a value.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: both pointers are to live values of the types that the kernel writes.
    let pid = Errno::result(unsafe { libc::wait4(pid, &mut status, flags, &mut usage) })?;
    let end = if libc::WIFSIGNALED(status) {
        End::Killed(libc::WTERMSIG(status))
    } else {
        End::Exited(libc::WEXITSTATUS(status) as u8)
    };
    let peak_resident_bytes = usage.ru_maxrss as u64 * 1024;
    let span = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    let cpu_time = span(usage.ru_utime) + span(usage.ru_stime);
    Ok((pid != 0).then_some(Reaped { pid: Pid::from_raw(pid), end, peak_resident_bytes, cpu_time }))
}

/// Signals a process group that such a child is in.
pub fn signal_members(group: Pid, number: i32) {
    signal(Pid::from_raw(-group.as_raw()), number);
}

/// Signals the process group that such a child leads, and the child itself if it has left.
pub fn signal_group(leader: Pid, number: i32) {
    // Asked first: a daemon that calls `setsid` between the two would be missed by both.
    let leads = nix::unistd::getpgid(Some(leader)) == Ok(leader);
    signal_members(leader, number);
    if !leads {
        signal(leader, number);
    }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: `sigaction` is integers and an optional function, for all of which zero is a value.
    let mut action: libc::sigaction = unsafe { mem::zeroed() };
    // SAFETY: with no new action, the call only writes the present one to `action`.
    unsafe { libc::sigaction(signal, ptr::null(), &mut action) };
    action.sa_sigaction == libc::SIG_IGN
}

/// The blocked signals that have come and not been read.
pub fn pending_signals() -> SigSet {
    let mut pending = *SigSet::empty().as_ref();
    // SAFETY: `pending` is an initialised set, before the call and after it.
    unsafe {
        libc::sigpending(&mut pending);
        SigSet::from_sigset_t_unchecked(pending)
    }
}

pub enum ProcessHandle {
    Descriptor(OwnedFd),
    /// Before Linux 5.3, or under a seccomp filter that old, the id is all there is.
    Id(Pid),
}

impl ProcessHandle {
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: the call takes no pointers.
        match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }) {
            // SAFETY: the descriptor is new, and nothing else owns it.
            Ok(fd) => Ok(Self::Descriptor(unsafe { OwnedFd::from_raw_fd(fd as i32) })),
            Err(Errno::ENOSYS | Errno::EPERM) => Ok(Self::Id(pid)),
            Err(error) => Err(error),
        }
    }

    /// For a process that is not our child.
    pub fn wait_for_end(&self) {
        match self {
            Self::Descriptor(fd) => {
                let end =
                    || poll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
                while end() == Err(Errno::EINTR) {}
            }
            Self::Id(pid) => {
                while kill(*pid, None) != Err(Errno::ESRCH) {
                    std::thread::sleep(Duration::from_millis(250));
                }
            }
        }
    }

    /// Sends `signal` so that the process can tell its `origin`.
    pub fn signal_from(&self, origin: Origin, signal: Signal) -> nix::Result<()> {
        match self {
            Self::Descriptor(fd) => sender::send_by_pidfd(fd.as_fd(), signal as i32, origin),
            Self::Id(pid) => sender::send(*pid, signal as i32, origin),
        }
    }

    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        let fd = match self {
            Self::Descriptor(fd) => fd.as_raw_fd(),
            Self::Id(pid) => return kill(*pid, signal),
        };
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer is null, which the kernel takes as "like kill".
        let sent =
            unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal as i32, no_info, 0) };
        Errno::result(sent).map(drop)
    }
}

/// Whether the process is the one that a user's first call of rootless podman leaves behind. It
/// keeps the user namespace of all that user's containers open, and does no step's work.
pub fn is_podman_pause(pid: Pid) -> bool {
    let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    match read("comm").as_slice() {
        b"podman pause\n" => true,
        b"catatonit\n" => read("cmdline").ends_with(b"\0-P\0"),
        _ => false,
    }
}

/// Whether exec raised our privilege: setuid, setgid or file capabilities.
pub fn was_raised_by_exec() -> bool {
    // SAFETY: `getauxval` only reads the process's own start-up vector.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

// The unwinder, linked in. Loading it as libgcc_s costs a twentieth of a launch.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}
