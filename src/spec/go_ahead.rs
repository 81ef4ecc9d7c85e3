//! How the caller of `--async` says that it has printed the step's id, so that the step may start.

use std::io::PipeReader;
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A pipe to which the caller writes one byte. Nobody reads the byte, so every fork can see it.
#[derive(Debug)]
pub struct GoAhead(PipeReader);

impl GoAhead {
    pub fn new(pipe: PipeReader) -> Self {
        Self(pipe)
    }

    /// Returns false if the caller has ended without writing, as after Ctrl-C.
    pub fn wait(&self) -> bool {
        let mut polled = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        while poll(&mut polled, PollTimeout::NONE) == Err(Errno::EINTR) {}
        polled[0].revents().is_some_and(|events| events.contains(PollFlags::POLLIN))
    }
}
