//! The stream that the input relay copies. Bytes that no task reads are left in the stream, for the
//! next program that reads it.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, FileTypeExt};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, recv};
use steprun_sys::descriptor::tee;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Pipe,
    Socket,
    File,
    /// A terminal, whose input cannot be peeked at without taking it.
    Terminal,
}

/// An input stream that can be peeked at first and consumed later.
pub struct Source {
    pub file: File,
    /// The kind of input, such as a pipe or a terminal, found once at the start, because `isatty`
    /// fails on a terminal that has hung up.
    kind: Kind,
}

impl Source {
    pub fn new(file: File) -> io::Result<Self> {
        let kind = match file.metadata()?.file_type() {
            kind if kind.is_fifo() => Kind::Pipe,
            kind if kind.is_socket() => Kind::Socket,
            _ if file.is_terminal() => Kind::Terminal,
            _ => Kind::File,
        };
        Ok(Self { file, kind })
    }

    pub fn is_terminal(&self) -> bool {
        self.kind == Kind::Terminal
    }

    /// Copies the stream's next bytes to `chunk`, and returns their number. Except in a terminal,
    /// the bytes stay in the stream until [`Self::consume`].
    pub fn peek(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        match self.kind {
            Kind::Pipe => {
                let (mut copy, writer) = io::pipe()?;
                let count = tee(&self.file, writer, chunk.len())?;
                copy.read_exact(&mut chunk[..count])?;
                Ok(count)
            }
            Kind::Socket => {
                Ok(recv(self.file.as_raw_fd(), chunk, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)?)
            }
            Kind::File => {
                let offset = self.file.stream_position()?;
                self.file.read_at(chunk, offset)
            }
            Kind::Terminal => self.file.read(chunk),
        }
    }

    /// Removes `scratch.len()` bytes, which were peeked at before, from the stream.
    pub fn consume(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        // Another process may have taken the bytes meanwhile, and then `read` would block.
        let mut ready = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        if self.is_terminal() || scratch.is_empty() || poll(&mut ready, PollTimeout::ZERO)? == 0 {
            return Ok(());
        }
        self.file.read(scratch).map(drop)
    }
}
