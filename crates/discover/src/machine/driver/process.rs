//! A child process that may hang, and the lines of JSON that are exchanged with it.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl::{set_name, set_pdeathsig};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::socket::{MsgFlags, send};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use steprun_sys::fork::{self, silence};

/// A child process that is killed and reaped when this value is dropped. Dropping a copy of the
/// value in a fork does nothing.
pub struct Child(Pid);

impl Child {
    /// Forks a child that runs `work` with one end of a socket pair, and returns the other end.
    ///
    /// The child closes every inherited descriptor except `kept`, so that a hung child holds no
    /// lock and keeps no pipe open. `work` must not use or drop any of the closed descriptors. The
    /// child ignores the terminal's signals, and is killed when its parent ends.
    #[expect(unsafe_code)]
    pub fn start(
        kept: Option<RawFd>,
        work: impl FnOnce(UnixStream),
    ) -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let parent = getpid();
        let kept = kept.into_iter().chain([theirs.as_raw_fd()]).collect();
        let body = || {
            let is_ready = set_pdeathsig(Signal::SIGKILL).is_ok()
                && getppid() == parent
                && set_name(c"stepdriver").is_ok()
                && SigSet::all().thread_block().is_ok()
                && silence().is_ok();
            if is_ready {
                let _ = catch_unwind(AssertUnwindSafe(|| work(theirs)));
            }
            0
        };
        // SAFETY: steprun's processes have one thread, and `work` uses only the file descriptors in
        // `kept`.
        let child = unsafe { fork::spawn(kept, body) }?;
        Ok((Self(child), ours))
    }

    pub fn id(&self) -> Pid {
        self.0
    }

    /// Whether the child is still running. In any process but the child's parent, the answer is
    /// false.
    pub fn is_running(&self) -> bool {
        waitpid(self.0, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The child is checked before each signal, because other code in this process may have
        // reaped it and its id may have been reused. A child that is stuck in the kernel does not
        // die, and is left behind after about a second.
        let mut pause = Duration::from_micros(20);
        while self.is_running() && pause < Duration::from_secs(1) {
            let _ = kill(self.0, Signal::SIGKILL);
            thread::sleep(pause);
            pause *= 2;
        }
    }
}

/// One end of a socket that carries a message of JSON on each line.
pub struct Channel {
    socket: UnixStream,
    received: Vec<u8>,
}

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket, received: Vec::new() }
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        let mut unsent = line.as_bytes();
        while !unsent.is_empty() {
            unsent = &unsent[send(self.descriptor(), unsent, MsgFlags::MSG_NOSIGNAL)?..];
        }
        Ok(())
    }

    /// Returns the next message. The error is `TimedOut` if none comes within `limit`, and
    /// `UnexpectedEof` if the other end has closed. With no limit it waits for ever.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: Option<Duration>) -> io::Result<T> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        loop {
            if let Some(end) = self.received.iter().position(|&byte| byte == b'\n') {
                let line: Vec<u8> = self.received.drain(..=end).collect();
                return Ok(serde_json::from_slice(&line)?);
            }
            let timeout = deadline.map_or(PollTimeout::NONE, |deadline| {
                let left = deadline.saturating_duration_since(Instant::now());
                PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX)
            });
            match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], timeout) {
                Ok(0) => return Err(ErrorKind::TimedOut.into()),
                Err(Errno::EINTR) => continue,
                ready => ready?,
            };
            let mut buffer = [0; 4096];
            match self.socket.read(&mut buffer)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => self.received.extend_from_slice(&buffer[..count]),
            }
        }
    }
}
