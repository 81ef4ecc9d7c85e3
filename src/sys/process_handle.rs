//! A reference to a process that cannot come to mean a later one with the same id.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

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
