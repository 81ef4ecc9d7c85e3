//! Descriptors that we were handed by number, and ones with a job beyond reading and writing.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

pub use crate::fork::duplicate;

/// A private copy of the inherited descriptor `number`, which tasks will not inherit unless it
/// is a standard stream.
pub fn claim(number: RawFd) -> nix::Result<File> {
    let copy = duplicate(number)?;
    if number > libc::STDERR_FILENO {
        close_on_exec(number);
    }
    Ok(copy)
}

pub fn is_writable(descriptor: impl AsFd) -> bool {
    fcntl(descriptor, FcntlArg::F_GETFL)
        .is_ok_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
}

/// Whether `number` is open, and the user's: all of our own close on exec.
pub fn is_passed_on(number: RawFd) -> bool {
    // SAFETY: reading the flag touches no memory.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// The numbers of all the descriptors that a program which we run would inherit.
pub fn passed_on() -> io::Result<Vec<RawFd>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_string_lossy().parse().map_err(io::Error::other)?;
        if is_passed_on(number) {
            numbers.push(number);
        }
    }
    Ok(numbers)
}

/// Sends a copy of the open descriptor `number` to the process at the other end of `socket`.
pub fn send(socket: &UnixStream, number: RawFd) -> nix::Result<()> {
    let rights = [ControlMessage::ScmRights(&[number])];
    let byte = [IoSlice::new(b"d")];
    sendmsg::<()>(socket.as_raw_fd(), &byte, &rights, MsgFlags::MSG_NOSIGNAL, None).map(drop)
}

/// Receives a descriptor that [`send`] sent. It closes on exec.
pub fn receive(socket: &UnixStream) -> nix::Result<OwnedFd> {
    let mut byte = [0];
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let mut space = nix::cmsg_space!(RawFd);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(numbers)) if numbers.len() == 1 => {
            // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
            Ok(unsafe { OwnedFd::from_raw_fd(numbers[0]) })
        }
        _ => Err(Errno::EBADMSG),
    }
}

/// Renumbers `descriptor` to `least` or higher. It still closes on exec.
pub fn move_up(descriptor: OwnedFd, least: RawFd) -> nix::Result<OwnedFd> {
    let number = fcntl(&descriptor, FcntlArg::F_DUPFD_CLOEXEC(least))?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Makes `number` a copy of `descriptor`, as if this process had inherited it.
///
/// # Safety
/// No value may own `number`.
pub unsafe fn install(descriptor: &OwnedFd, number: RawFd) -> nix::Result<()> {
    // SAFETY: the call takes no pointers, and the caller vouches for what it may close.
    Errno::result(unsafe { libc::dup2(descriptor.as_raw_fd(), number) }).map(drop)
}

pub fn close_on_exec(number: RawFd) {
    // SAFETY: setting the flag touches no memory, and leaves the descriptor open for its owner.
    unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
}

pub fn set_blocking(descriptor: impl AsFd, blocking: bool) -> nix::Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(&descriptor, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_NONBLOCK, !blocking);
    fcntl(&descriptor, FcntlArg::F_SETFL(flags)).map(drop)
}

/// Copies up to `limit` bytes from the head of one pipe to another, and leaves them in the first.
pub fn tee(from: impl AsFd, to: impl AsFd, limit: usize) -> nix::Result<usize> {
    let (from, to) = (from.as_fd().as_raw_fd(), to.as_fd().as_raw_fd());
    // SAFETY: the call takes no pointers.
    Errno::result(unsafe { libc::tee(from, to, limit, libc::SPLICE_F_NONBLOCK) })
        .map(|count| count as usize)
}

/// How many bytes are in the pipe of which this is either end.
pub fn queued_bytes(pipe: impl AsFd) -> nix::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}
