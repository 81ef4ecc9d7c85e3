//! A reference to a process that cannot come to mean a later one with the same id.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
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
