//! One place that relayed output goes, and whose line is open in it.

use std::fs::{File, FileType};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use memchr::{memchr_iter, memrchr};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub struct Sink {
    pub file: File,
    pub name: String,
    kind: FileType,
    /// The source whose line has been begun and not ended.
    pub open_line: Option<usize>,
}

impl Sink {
    pub fn new(file: File, name: String, kind: FileType) -> Self {
        Self { file, name, kind, open_line: None }
    }

    /// Appends `bytes` from `source` to `out`, with `label` before each line. Another source's
    /// open line is ended first, so that no line ever holds the bytes of two.
    pub fn label(&mut self, source: usize, label: &[u8], bytes: &[u8], out: &mut Vec<u8>) {
        let mut start = 0;
        for end in memchr_iter(b'\n', bytes).map(|newline| newline + 1).chain([bytes.len()]) {
            if start == end {
                break;
            }
            if self.open_line != Some(source) {
                out.extend(self.open_line.map(|_| b'\n'));
                out.extend_from_slice(label);
            }
            out.extend_from_slice(&bytes[start..end]);
            self.open_line = (bytes[end - 1] != b'\n').then_some(source);
            start = end;
        }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.file.write(&bytes[..self.safe_length(bytes)]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => bytes = &bytes[written..],
                // Whoever shares the descriptor may have made it non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    poll(
                        &mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)],
                        PollTimeout::NONE,
                    )?;
                }
                // The terminal has hung up. Tasks that write to it themselves outlive that too.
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

    /// A pipe keeps only `PIPE_BUF` bytes together, and other steps may be writing to it too.
    fn safe_length(&self, bytes: &[u8]) -> usize {
        let atomic = bytes.get(..libc::PIPE_BUF).filter(|_| self.kind.is_fifo());
        atomic.and_then(|head| memrchr(b'\n', head)).map_or(bytes.len(), |newline| newline + 1)
    }
}
