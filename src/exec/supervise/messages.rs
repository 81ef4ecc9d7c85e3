//! What we say while tasks run. It never blocks, and never lands in the middle of a labelled line.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use steprun_plan::message::Notice;

use crate::render::logger::Logger;

/// What could not be said at once is kept for the step's end.
pub struct Messages {
    logger: Logger,
    /// What each line starts with.
    subject: String,
    /// A pipe to the output relay, if there is one. Closing it tells the relay to finish.
    pub relay: Option<File>,
    /// The terminal is raw, and a task's.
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

/// For `PIPE_BUF` bytes, if it is a pipe.
pub fn stderr_has_room() -> bool {
    poll(&mut [PollFd::new(io::stderr().as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
}
