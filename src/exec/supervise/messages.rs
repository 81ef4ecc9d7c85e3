//! steprun's own messages while tasks run. Writing one never blocks, and never splits a task's
//! labelled line.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use steprun_plan::message::Notice;

use crate::render::logger::Logger;

/// Writes a step's messages to standard error. A message that cannot be written at once is deferred
/// until the step ends.
pub struct Messages {
    logger: Logger,
    /// The words that begin each message, such as `step 3 (train)`.
    subject: String,
    /// A pipe to the output relay, if the step has one. Messages then go through the relay, and
    /// closing the pipe tells the relay to finish.
    pub relay: Option<File>,
    /// Whether all messages are deferred, because a task is using the terminal in raw mode.
    pub held_back: bool,
    deferred: String,
}

impl Messages {
    pub fn new(logger: Logger, subject: String) -> Self {
        Self { logger, subject, relay: None, held_back: false, deferred: String::new() }
    }

    pub fn say(&mut self, notice: Notice) {
        let notice = Notice { text: format!("{}: {}", self.subject, notice.text), ..notice };
        let Some(line) = self.logger.line(&notice) else { return };
        let said = match &mut self.relay {
            _ if self.held_back => false,
            Some(relay) => relay.write_all(line.as_bytes()).is_ok(),
            None => stderr_has_room() && io::stderr().write_all(line.as_bytes()).is_ok(),
        };
        if !said {
            self.deferred += &line;
        }
    }

    /// Returns steprun's messages that could not be written earlier, for the caller to write.
    pub fn take_deferred(&mut self) -> String {
        std::mem::take(&mut self.deferred)
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        if !self.deferred.is_empty() && stderr_has_room() {
            let _ = io::stderr().write_all(self.deferred.as_bytes());
        }
    }
}

/// Whether a write to standard error would not block. For a pipe, this holds for up to `PIPE_BUF`
/// bytes.
pub fn stderr_has_room() -> bool {
    poll(&mut [PollFd::new(io::stderr().as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
}
