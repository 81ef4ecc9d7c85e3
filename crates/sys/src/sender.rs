//! Tells who has sent a signal. When one steprun process forwards a signal to another, it attaches
//! the signal's origin as the value of `sigqueue`.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, mem, ptr};

use nix::errno::Errno;
use nix::sys::signalfd::siginfo;
use nix::unistd::{Pid, User, getppid};

/// What the receiver of a signal needs to know about where it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A user has run `stepctl cancel`.
    Cancellation,
    /// A process of root's has sent the signal, as a resource manager's daemon does.
    Root,
    /// An ordinary user's process or the terminal has sent the signal.
    Other,
}

impl Origin {
    /// Returns the `sigqueue` value that stands for this origin. The base is an arbitrary number that
    /// other programs are unlikely to send.
    pub fn tag(self) -> usize {
        0x57e9_0000 + self as usize
    }
}

/// The sender of a signal that was read from a signalfd.
#[derive(Clone, Copy, Debug)]
pub struct Sender {
    pub origin: Origin,
    uid: u32,
    /// The sender's process id. It is 0 for the kernel, and for a sender in an outer PID namespace.
    pid: u32,
    is_process: bool,
}

impl Sender {
    pub fn of(received: &siginfo) -> Self {
        // The kernel's own signals, such as the terminal's, have a positive `si_code`.
        let is_process = received.ssi_code <= 0;
        let is_queued = received.ssi_code == libc::SI_QUEUE;
        let tagged = [Origin::Cancellation, Origin::Root, Origin::Other]
            .into_iter()
            .find(|origin| is_queued && origin.tag() as u64 == received.ssi_ptr);
        let origin = match tagged {
            Some(origin) => origin,
            None if is_process && received.ssi_uid == 0 => Origin::Root,
            None => Origin::Other,
        };
        Self { origin, uid: received.ssi_uid, pid: received.ssi_pid, is_process }
    }

    /// Whether the signal came from a process other than this process's parent. The parent only
    /// forwards signals that others have sent.
    pub fn is_outside_process(&self) -> bool {
        self.is_process && (self.pid == 0 || self.pid != getppid().as_raw() as u32)
    }
}

/// Names the sender for a message, as in `alice (stepctl cancel)` or `alice (process 4711)`.
impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match User::from_uid(self.uid.into()) {
            Ok(Some(user)) => f.write_str(&user.name)?,
            _ => write!(f, "uid {}", self.uid)?,
        }
        match self.origin {
            Origin::Cancellation => f.write_str(" (stepctl cancel)"),
            _ if self.pid == 0 => Ok(()),
            _ => write!(f, " (process {})", self.pid),
        }
    }
}

/// Sends `signal` to `receiver`, with a value attached from which [`Sender::of`] reads `origin`.
pub fn send(receiver: Pid, signal: i32, origin: Origin) -> nix::Result<()> {
    send_value(receiver, signal, origin.tag())
}

/// Sends `signal` to `receiver`, with `value` attached as by `sigqueue`.
pub(crate) fn send_value(receiver: Pid, signal: i32, value: usize) -> nix::Result<()> {
    let value = libc::sigval { sival_ptr: ptr::without_provenance_mut(value) };
    // SAFETY: `sigqueue` passes the value on as a number, and never dereferences it.
    Errno::result(unsafe { libc::sigqueue(receiver.as_raw(), signal, value) }).map(drop)
}

/// Sends `signal` to the process of `pidfd`, with `value` attached as by `sigqueue`.
pub(crate) fn send_by_pidfd(pidfd: BorrowedFd<'_>, signal: i32, value: usize) -> nix::Result<()> {
    /// The start of a `siginfo_t` whose code is `SI_QUEUE`. libc has no way to set these fields.
    #[repr(C)]
    struct Queued {
        _header: [i32; 3],
        fields: QueuedFields,
    }
    #[repr(C)]
    struct QueuedFields {
        pid: libc::pid_t,
        uid: libc::uid_t,
        value: usize,
    }
    let fields = QueuedFields {
        pid: nix::unistd::getpid().as_raw(),
        uid: nix::unistd::getuid().as_raw(),
        value,
    };
    // SAFETY: `siginfo_t` is plain integers, for which zero is a value.
    let mut info: libc::siginfo_t = unsafe { mem::zeroed() };
    // SAFETY: `Queued` is smaller than `siginfo_t`, and the write needs no alignment.
    unsafe { (&raw mut info).cast::<Queued>().write_unaligned(Queued { _header: [0; 3], fields }) };
    info.si_signo = signal;
    info.si_code = libc::SI_QUEUE;
    // SAFETY: the kernel only reads `info`.
    let sent =
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, &info, 0) };
    Errno::result(sent).map(drop)
}
