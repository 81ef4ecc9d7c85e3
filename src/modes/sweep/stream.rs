//! How a sweep's commands, events and output travel over the standard streams of `srun`.
//!
//! A runner is the steprun that `srun` starts on a node to launch the sweep's items. Its standard
//! input has a line of JSON for each command. Its standard output has a line with a fixed prefix
//! for each event, and each piece of the items' output after a prefixed line that gives the piece's
//! length. Every message ends with a newline, since Slurm passes on only whole lines. The items'
//! errors go to the runner's standard error, and need no framing.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags};
use steprun_sys::descriptor::{queued_bytes, set_blocking};

use super::protocol::{Command, Event};

const EVENT_MARK: &str = "steprun-event ";
const OUTPUT_MARK: &str = "steprun-output ";

/// What the steprun that `srun` starts on one of a sweep's nodes writes to its standard output.
pub enum RunnerMessage {
    Event(Event),
    /// Bytes that the sweep's items have written to their standard output.
    Output(Vec<u8>),
}

pub fn encode_command(command: &Command) -> Vec<u8> {
    json_line("", command)
}

pub fn encode_event(event: &Event) -> Vec<u8> {
    json_line(EVENT_MARK, event)
}

pub fn encode_output(output: &[u8]) -> Vec<u8> {
    let heading = format!("{OUTPUT_MARK}{}\n", output.len());
    [heading.as_bytes(), output, b"\n"].concat()
}

fn json_line(mark: &str, value: &impl serde::Serialize) -> Vec<u8> {
    let json = serde_json::to_string(value).expect("commands and events have no maps");
    format!("{mark}{json}\n").into_bytes()
}

/// The reading end of a pipe, with the bytes that have been read from it and not yet decoded.
pub struct IncomingStream {
    /// The pipe, or `None` once its writer has closed it.
    pipe: Option<File>,
    received: Vec<u8>,
}

impl IncomingStream {
    pub fn new(pipe: impl Into<OwnedFd>) -> io::Result<Self> {
        let pipe = File::from(pipe.into());
        set_blocking(&pipe, false)?;
        Ok(Self { pipe: Some(pipe), received: Vec::new() })
    }

    pub fn is_closed(&self) -> bool {
        self.pipe.is_none()
    }

    /// Returns the descriptor to poll for more bytes, unless the pipe is closed.
    pub fn descriptor(&self) -> Option<PollFd<'_>> {
        Some(PollFd::new(self.pipe.as_ref()?.as_fd(), PollFlags::POLLIN))
    }

    /// Reads all that is in the pipe now, without blocking. Returns whether any byte came.
    pub fn read(&mut self) -> bool {
        let Some(pipe) = &mut self.pipe else { return false };
        // The buffer is never empty: a read of no bytes cannot tell an empty pipe from a closed one.
        let mut buffer = vec![0; queued_bytes(&*pipe).unwrap_or(0).max(libc::PIPE_BUF)];
        match pipe.read(&mut buffer) {
            Ok(count) if count > 0 => {
                self.received.extend(&buffer[..count]);
                true
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => false,
            _ => {
                self.pipe = None;
                false
            }
        }
    }

    /// Returns all the bytes that have been read, for a stream that is not divided into messages.
    pub fn take_bytes(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.received)
    }

    /// Returns the next command from the sweep's main process, if the whole command has been read.
    pub fn next_command(&mut self) -> serde_json::Result<Option<Command>> {
        let Some(newline) = memchr::memchr(b'\n', &self.received) else { return Ok(None) };
        let line: Vec<u8> = self.received.drain(..=newline).collect();
        serde_json::from_slice(&line).map(Some)
    }

    /// Returns the next message from one of a sweep's nodes, if the whole message has been read. A
    /// line without steprun's prefix, such as one that the site's task prolog prints, counts as
    /// output.
    pub fn next_message(&mut self) -> Option<RunnerMessage> {
        let line_length = memchr::memchr(b'\n', &self.received)? + 1;
        let line = String::from_utf8_lossy(&self.received[..line_length]);
        if let Some(json) = line.strip_prefix(EVENT_MARK)
            && let Ok(event) = serde_json::from_str(json)
        {
            self.received.drain(..line_length);
            return Some(RunnerMessage::Event(event));
        }
        if let Some(digits) = line.strip_prefix(OUTPUT_MARK)
            && let Ok(length) = digits.trim().parse::<u32>()
        {
            let output_end = line_length + length as usize;
            // A message with output of a sweep's items ends with a newline after that output. The
            // message is incomplete until the newline has come.
            if self.received.len() <= output_end {
                return None;
            }
            let output = self.received[line_length..output_end].to_vec();
            self.received.drain(..=output_end);
            return Some(RunnerMessage::Output(output));
        }
        Some(RunnerMessage::Output(self.received.drain(..line_length).collect()))
    }
}
