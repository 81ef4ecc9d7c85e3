//! Writes the tasks' relayed output to one file, pipe or terminal.

use std::fs::{File, FileType};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use memchr::{memchr_iter, memrchr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// An output file, pipe or terminal that several tasks may share.
pub struct Sink {
    pub file: File,
    /// The output file's name in error messages.
    pub name: String,
    kind: FileType,
    /// The index of the task's output stream that has begun a line in this output file and not yet
    /// ended it.
    pub open_line: Option<usize>,
}

impl Sink {
    pub fn new(file: File, name: String, kind: FileType) -> Self {
        Self { file, name, kind, open_line: None }
    }

    /// Appends `bytes` from the stream `source` to `out`, with `label` before each line. If another
    /// stream has a line open, that line is ended first, so that no line mixes two tasks' bytes.
    pub fn label(&mut self, source: usize, label: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
        let mut start = 0;
        for end in memchr_iter(b'\n', bytes).map(|newline| newline + 1).chain([bytes.len()]) {
            if start == end {
                break;
            }
            if self.open_line != Some(source) {
                if self.open_line.is_some() {
                    out.push(b'\n');
                }
                out.extend_from_slice(label);
            }
            out.extend_from_slice(&bytes[start..end]);
            self.open_line = if bytes[end - 1] == b'\n' { None } else { Some(source) };
            start = end;
        }
    }

    /// Writes all of `bytes`, and blocks for as long as that takes.
    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.file.write(&bytes[..self.next_write_length(bytes)]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                // Another process that shares the descriptor may have made it non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    poll(
                        &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    )?;
                }
                // The terminal has hung up. Drop the output and go on: a task that wrote to the
                // terminal directly would not be killed by a failed write either.
                Err(error)
                    if error.raw_os_error() == Some(libc::EIO) && self.kind.is_char_device() =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns how much of `bytes` to write in one call. Other steps may write to the same pipe, and
    /// only writes of up to `PIPE_BUF` bytes are atomic, so each write to a pipe ends at a newline.
    fn next_write_length(&self, bytes: &[u8]) -> usize {
        if self.kind.is_fifo()
            && let Some(atomic) = bytes.get(..libc::PIPE_BUF)
            && let Some(newline) = memrchr(b'\n', atomic)
        {
            return newline + 1;
        }
        bytes.len()
    }
}
