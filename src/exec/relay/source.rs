//! The stream that a feeder copies. What no task reads is left in it, for whoever reads it next.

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
    /// Its input cannot be seen without being taken.
    Terminal,
}

pub struct Source {
    pub file: File,
    /// Asked at the start: a terminal that has hung up no longer says that it is one.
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

    /// Copies its next bytes to `chunk`. They stay in it until `consume`, unless it is a terminal.
    pub fn peek(&mut self, chunk: &mut [u8]) -> io::Result<usize> {
        match self.kind {
            Kind::Pipe => {
                let (mut copy, writer) = io::pipe()?;
                let count = tee(&self.file, writer, chunk.len())?;
                copy.read_exact(&mut chunk[..count]).map(|()| count)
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

    /// Takes as many bytes as `scratch` has room for, which were peeked before.
    pub fn consume(&mut self, scratch: &mut [u8]) -> io::Result<()> {
        // Another reader may have come first, and then `read` would block.
        let mut ready = [PollFd::new(self.file.as_fd(), PollFlags::POLLIN)];
        if self.is_terminal() || scratch.is_empty() || poll(&mut ready, PollTimeout::ZERO)? == 0 {
            return Ok(());
        }
        self.file.read(scratch).map(drop)
    }
}
