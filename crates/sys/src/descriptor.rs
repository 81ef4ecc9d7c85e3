//! Operations on file descriptors: taking over inherited descriptors, passing descriptors through a
//! Unix socket, and looking into pipes.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

pub use crate::fork::duplicate;

/// Returns a copy of the inherited descriptor `number`, and keeps programs that this process runs
/// from inheriting the original, unless the original is a standard stream.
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

/// Whether the descriptor `number` is open and stays open across exec. Such a descriptor came from
/// the process that ran steprun, since every descriptor that steprun opens closes on exec.
pub fn is_passed_on(number: RawFd) -> bool {
    // SAFETY: `F_GETFD` touches no memory.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// Returns the numbers of the descriptors that a program run by this process would inherit.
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

/// Receives a descriptor that [`send`] sent. The descriptor closes on exec.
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

/// Renumbers `descriptor` to `least` or higher. The new descriptor closes on exec.
pub fn move_up(descriptor: OwnedFd, least: RawFd) -> nix::Result<OwnedFd> {
    let number = fcntl(&descriptor, FcntlArg::F_DUPFD_CLOEXEC(least))?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}

/// Makes `number` a copy of `descriptor`, as if this process had inherited it.
///
/// # Safety
/// No value may own the descriptor `number`, since whatever is open there gets closed.
pub unsafe fn install(descriptor: &OwnedFd, number: RawFd) -> nix::Result<()> {
    // SAFETY: `dup2` takes no pointers, and this function's caller guarantees that no value owns `number`.
    Errno::result(unsafe { libc::dup2(descriptor.as_raw_fd(), number) }).map(drop)
}

pub fn close_on_exec(number: RawFd) {
    // SAFETY: `F_SETFD` touches no memory, and leaves the descriptor open for its owner.
    unsafe { libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC) };
}

pub fn set_blocking(descriptor: impl AsFd, blocking: bool) -> nix::Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(&descriptor, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_NONBLOCK, !blocking);
    fcntl(&descriptor, FcntlArg::F_SETFL(flags)).map(drop)
}

/// Copies up to `limit` bytes from the head of one pipe to another, without consuming them.
pub fn tee(from: impl AsFd, to: impl AsFd, limit: usize) -> nix::Result<usize> {
    let from = from.as_fd().as_raw_fd();
    let to = to.as_fd().as_raw_fd();
    // SAFETY: `tee` takes no pointers.
    Errno::result(unsafe { libc::tee(from, to, limit, libc::SPLICE_F_NONBLOCK) })
        .map(|count| count as usize)
}

/// Returns the number of unread bytes in a pipe. `pipe` may be either end of the pipe.
pub fn queued_bytes(pipe: impl AsFd) -> nix::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: FIONREAD writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_fd().as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}
