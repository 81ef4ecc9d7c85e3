//! Gives each of several tasks a copy of one stream, or any task the terminal's input.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::message::{Notice, Voice};
use crate::sys::descriptor::set_blocking;

const CHUNK_BYTES: usize = 64 << 10;
/// How far the fastest reader may get ahead of the slowest.
const WINDOW_BYTES: usize = 8 << 20;
const STALL_WARNING_MILLISECONDS: u16 = 5_000;
/// How soon to look again at a terminal whose input is another job's for now.
const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

struct Reader {
    rank: usize,
    pipe: File,
    /// How much of the window it has had.
    served: usize,
}

pub struct Feeder {
    source: Option<File>,
    /// Asked at the start: one that has hung up no longer says so.
    is_terminal: bool,
    readers: Vec<Reader>,
    window: VecDeque<u8>,
}

impl Feeder {
    pub fn new(source: File) -> Self {
        let is_terminal = source.is_terminal();
        Self { source: Some(source), is_terminal, readers: Vec::new(), window: VecDeque::new() }
    }

    pub fn add(&mut self, rank: usize, pipe: File) -> io::Result<()> {
        set_blocking(&pipe, false)?;
        self.readers.push(Reader { rank, pipe, served: 0 });
        Ok(())
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let pipes = self.readers.iter().map(|reader| &reader.pipe);
        pipes.chain(&self.source).map(File::as_raw_fd).collect()
    }

    /// Returns when every task has had all the input, or has closed its end.
    pub fn run(&mut self, voice: Voice) -> Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut warned = false;
        while !self.readers.is_empty() {
            let filled = self.window.len();
            let one_waits = self.readers.iter().any(|reader| reader.served == filled);
            let source = self.source.as_ref().filter(|_| one_waits && filled < WINDOW_BYTES);
            let stalled = one_waits && source.is_none() && !warned;

            let behind = self.readers.iter().filter(|reader| reader.served < filled);
            let mut waits: Vec<PollFd<'_>> = behind
                .map(|reader| PollFd::new(reader.pipe.as_fd(), PollFlags::POLLOUT))
                .chain(source.map(|source| PollFd::new(source.as_fd(), PollFlags::POLLIN)))
                .collect();
            let limit = PollTimeout::from(stalled.then_some(STALL_WARNING_MILLISECONDS));
            if poll(&mut waits, limit)? == 0 {
                self.warn_of_stall(voice);
                warned = true;
            } else if source.is_some() && waits.last().and_then(PollFd::any) == Some(true) {
                self.fill(&mut chunk).context("cannot read the tasks' input")?;
            }
            self.serve();
        }
        Ok(())
    }

    fn fill(&mut self, chunk: &mut [u8]) -> io::Result<()> {
        let Some(source) = &mut self.source else { return Ok(()) };
        match source.read(chunk) {
            Ok(0) => self.source = None,
            Ok(count) => self.window.extend(&chunk[..count]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // With SIGTTIN blocked, that is what a job in the background is told.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && self.is_terminal => {
                std::thread::sleep(BACKGROUND_PAUSE);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn serve(&mut self) {
        let (front, back) = self.window.as_slices();
        self.readers.retain_mut(|reader| {
            let due = match reader.served.checked_sub(front.len()) {
                None => &front[reader.served..],
                Some(into_back) => &back[into_back..],
            };
            match reader.pipe.write(due) {
                Ok(written) => reader.served += written,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => return false,
            }
            self.source.is_some() || reader.served < self.window.len()
        });
        let served_to_all = self.readers.iter().map(|reader| reader.served).min().unwrap_or(0);
        self.window.drain(..served_to_all);
        self.readers.iter_mut().for_each(|reader| reader.served -= served_to_all);
    }

    fn warn_of_stall(&self, voice: Voice) {
        if let Some(slowest) = self.readers.iter().min_by_key(|reader| reader.served) {
            voice.say(&Notice::warning(format!(
                "task {} is not reading its input, and the others wait for it; if only task 0 reads, use --input=0",
                slowest.rank
            )));
        }
    }
}
