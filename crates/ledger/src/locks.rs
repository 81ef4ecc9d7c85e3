//! Locks on ranges of bytes, which the kernel frees when the last fork of their taker ends.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

/// False if another's lock is in the way.
pub fn try_set(file: &File, bytes: Range<u64>, kind: i32) -> io::Result<bool> {
    match fcntl(file, FcntlArg::F_OFD_SETLK(&flock(bytes, kind))) {
        Ok(_) => Ok(true),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// The whole extent of one of the others' locks that touch `bytes`.
pub fn find(file: &File, bytes: Range<u64>) -> Option<Range<u64>> {
    if bytes.is_empty() {
        return None;
    }
    let mut lock = flock(bytes, libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
    let start = lock.l_start as u64;
    let end = if lock.l_len == 0 { 1 << 63 } else { start + lock.l_len as u64 };
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(start..end)
}

pub fn flock(bytes: Range<u64>, kind: i32) -> libc::flock {
    let (l_type, l_whence) = (kind as i16, libc::SEEK_SET as i16);
    let (l_start, l_len) =
        (bytes.start as i64, (bytes.end - bytes.start).min(i64::MAX as u64) as i64);
    libc::flock { l_type, l_whence, l_start, l_len, l_pid: 0 }
}
