//! How commands, events and the items' output travel over `srun`'s standard streams.
//!
//! The runner's standard input has a line of JSON for each command. Its standard output has a
//! marked line for each event, and each piece of the items' output after a marked line with the
//! piece's length. Every message ends with a newline, since Slurm passes on only whole lines. The
//! items' errors go to the runner's standard error, and need no framing.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags};
use steprun_sys::descriptor::{queued_bytes, set_blocking};

use super::protocol::{Command, Event};

const EVENT_MARK: &str = "steprun-event ";
const OUTPUT_MARK: &str = "steprun-output ";

/// What a runner writes to its standard output.
pub enum Message {
    Event(Event),
    Output(Vec<u8>),
}

pub fn encode_command(command: &Command) -> Vec<u8> {
    json_line("", command)
}

pub fn encode_event(event: &Event) -> Vec<u8> {
    json_line(EVENT_MARK, event)
}

pub fn encode_output(output: &[u8]) -> Vec<u8> {
    [format!("{OUTPUT_MARK}{}\n", output.len()).as_bytes(), output, b"\n"].concat()
}

fn json_line(mark: &str, value: &impl serde::Serialize) -> Vec<u8> {
    let json = serde_json::to_string(value).expect("commands and events have no maps");
    format!("{mark}{json}\n").into_bytes()
}

/// The reading end of a stream, with what has come of the next message.
pub struct Incoming {
    /// `None` once the writer has closed it.
    source: Option<File>,
    received: Vec<u8>,
}

impl Incoming {
    pub fn new(source: impl Into<OwnedFd>) -> io::Result<Self> {
        let source = File::from(source.into());
        set_blocking(&source, false)?;
        Ok(Self { source: Some(source), received: Vec::new() })
    }

    pub fn is_closed(&self) -> bool {
        self.source.is_none()
    }

    pub fn descriptor(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.source.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    /// Reads all that is in the pipe now, without blocking. Returns whether anything came.
    pub fn read(&mut self) -> bool {
        let Some(source) = &mut self.source else { return false };
        // A read of no bytes could not tell an empty pipe from a closed one.
        let mut buffer = vec![0; queued_bytes(&*source).unwrap_or(0).max(libc::PIPE_BUF)];
        match source.read(&mut buffer) {
            Ok(count) if count > 0 => {
                self.received.extend(&buffer[..count]);
                return true;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.source = None,
        }
        false
    }

    /// Returns all that has been read, for a stream that is not divided into messages.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.received)
    }

    /// Returns the next command, if all of it has been read.
    pub fn next_command(&mut self) -> serde_json::Result<Option<Command>> {
        let Some(end) = memchr::memchr(b'\n', &self.received) else { return Ok(None) };
        let line = Vec::from_iter(self.received.drain(..=end));
        serde_json::from_slice(&line).map(Some)
    }

    /// Returns the next message, if all of it has been read. A line with no mark, such as one that
    /// the site's task prolog prints, is output.
    pub fn next_message(&mut self) -> Option<Message> {
        let line_length = memchr::memchr(b'\n', &self.received)? + 1;
        let line = String::from_utf8_lossy(&self.received[..line_length]);
        let event = line.strip_prefix(EVENT_MARK).and_then(|json| serde_json::from_str(json).ok());
        let length = line.strip_prefix(OUTPUT_MARK).and_then(|it| it.trim().parse::<u32>().ok());
        let (message, taken) = match (event, length) {
            (Some(event), _) => (Message::Event(event), line_length),
            (None, Some(length)) => {
                let end = line_length + length as usize;
                let with_newline = self.received.get(line_length..=end)?;
                (Message::Output(with_newline[..length as usize].into()), end + 1)
            }
            (None, None) => (Message::Output(self.received[..line_length].into()), line_length),
        };
        self.received.drain(..taken);
        Some(message)
    }
}
