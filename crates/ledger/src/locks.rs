//! `fcntl` locks on ranges of bytes.
//!
//! An open file description (OFD) lock is shared by every fork of the process that took the lock,
//! and the kernel frees the lock when the last fork ends. A process lock belongs to one process.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;

/// Sets an OFD lock of `kind` (`F_RDLCK`, `F_WRLCK` or `F_UNLCK`) without waiting. Returns false if
/// a conflicting lock is held through another open file.
pub fn try_set(file: &File, bytes: Range<u64>, kind: i32) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&flock(bytes, kind))) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Returns the full range of any one lock that overlaps `bytes` and is held through another open file.
pub fn find(file: &File, bytes: Range<u64>) -> Option<Range<u64>> {
    if bytes.is_empty() {
        return None;
    }
    let mut lock = flock(bytes, libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    if i32::from(lock.l_type) == libc::F_UNLCK {
        return None;
    }
    let start = lock.l_start as u64;
    // A lock of length 0 reaches to the largest possible offset.
    let end = if lock.l_len == 0 { u64::MAX } else { start + lock.l_len as u64 };
    Some(start..end)
}

/// Takes a process lock for writing. The kernel drops the lock as soon as this process closes any
/// descriptor of the same file.
pub fn set_for_this_process(file: &File, bytes: Range<u64>) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&flock(bytes, libc::F_WRLCK)))?;
    Ok(())
}

/// Returns the process that has a write lock on `bytes`. Returns `None` if no process has the lock,
/// or if the process is outside this PID namespace.
pub fn owning_process(file: &File, bytes: Range<u64>) -> Option<Pid> {
    let mut lock = flock(bytes, libc::F_RDLCK);
    fcntl(file, FcntlArg::F_GETLK(&mut lock)).ok()?;
    if i32::from(lock.l_type) == libc::F_WRLCK && lock.l_pid > 0 {
        Some(Pid::from_raw(lock.l_pid))
    } else {
        None
    }
}

fn flock(bytes: Range<u64>, kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: bytes.start as i64,
        l_len: (bytes.end - bytes.start) as i64,
        l_pid: 0,
    }
}
