//! Gives each of several tasks a copy of one stream, or any task the input of a terminal or named pipe.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use steprun_plan::message::Notice;
use steprun_sys::descriptor::{queued_bytes, set_blocking};

use super::source::Source;
use super::terminal;
use crate::render::logger::Logger;

const CHUNK_BYTES: usize = 64 << 10;
/// How far the fastest reader may get ahead of the slowest.
const WINDOW_BYTES: usize = 8 << 20;
/// When tasks have read this much, speed counts for more than leaving the source at the exact byte.
const BULK_BYTES: usize = 1 << 20;
const STALL_WARNING_MILLISECONDS: u16 = 5_000;
/// How soon to look again at a terminal whose input is another job's for now.
const BACKGROUND_PAUSE_MILLISECONDS: u16 = 200;

struct Reader {
    rank: usize,
    pipe: File,
    /// How much of the window it has had.
    served: usize,
    /// It is the pseudo-terminal of `--pty`, which does not tell what the task has read.
    is_terminal: bool,
}

pub struct Feeder {
    source: Source,
    has_ended: bool,
    is_in_background: bool,
    readers: Vec<Reader>,
    window: VecDeque<u8>,
    /// How many of the window's last bytes no task has read yet.
    unread: usize,
}

impl Feeder {
    pub fn new(source: File) -> io::Result<Self> {
        Ok(Self {
            source: Source::new(source)?,
            has_ended: false,
            is_in_background: false,
            readers: Vec::new(),
            window: VecDeque::new(),
            unread: 0,
        })
    }

    pub fn add(&mut self, rank: usize, pipe: File) -> io::Result<()> {
        // A pipe of one page has room only when it is empty, which tells us that the task has read.
        resize(&pipe, 1);
        set_blocking(&pipe, false)?;
        self.readers.push(Reader { rank, pipe, served: 0, is_terminal: false });
        Ok(())
    }

    pub fn add_terminal(&mut self, pipe: File) -> io::Result<()> {
        set_blocking(&pipe, false)?;
        self.readers.push(Reader { rank: 0, pipe, served: 0, is_terminal: true });
        Ok(())
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let pipes = self.readers.iter().map(|reader| &reader.pipe);
        pipes.chain([&self.source.file]).map(File::as_raw_fd).collect()
    }

    /// Returns when every task has had all the input, or has closed its end.
    pub fn run(&mut self, logger: Logger) -> Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        let (mut warned, mut total_read) = (false, 0);
        while !self.readers.is_empty() {
            let filled = self.window.len();
            let is_wanted = !self.has_ended
                && (self.unread == 0 || self.source.is_terminal())
                && self.readers.iter().any(|reader| reader.served == filled);
            let is_paused = std::mem::take(&mut self.is_in_background);
            let stalled = is_wanted && filled >= WINDOW_BYTES;
            let limit = match stalled {
                true => Some(STALL_WARNING_MILLISECONDS).filter(|_| !warned),
                false => Some(BACKGROUND_PAUSE_MILLISECONDS).filter(|_| is_paused),
            };
            let events = self.wait(is_wanted && !stalled && !is_paused, limit)?;
            if stalled && events.iter().all(PollFlags::is_empty) {
                self.warn_of_stall(logger);
                warned = true;
            }
            let has_input = events.get(self.readers.len()).is_some_and(|it| !it.is_empty());
            let newly_read = self.serve(&events);
            if total_read < BULK_BYTES && total_read + newly_read >= BULK_BYTES {
                self.readers.iter().for_each(|reader| resize(&reader.pipe, CHUNK_BYTES));
            }
            total_read += newly_read;
            let consumed = self.source.consume(&mut chunk[..newly_read.min(CHUNK_BYTES)]);
            consumed
                .and_then(|()| if has_input { self.fill(&mut chunk) } else { Ok(()) })
                .context("cannot read the tasks' input")?;
            let filled = self.window.len();
            self.readers.retain(|reader| !self.has_ended || reader.served < filled);
        }
        self.give_back_typed_lines(logger);
        Ok(())
    }

    /// What has happened at each reader's pipe, and then at the source if it is `wanted`.
    fn wait(&self, wanted: bool, milliseconds: Option<u16>) -> io::Result<Vec<PollFlags>> {
        let pipes = self.readers.iter().map(|reader| {
            let mut room = PollFlags::empty();
            room.set(PollFlags::POLLOUT, reader.served < self.window.len() || self.unread > 0);
            PollFd::new(reader.pipe.as_fd(), room)
        });
        let source = wanted.then(|| PollFd::new(self.source.file.as_fd(), PollFlags::POLLIN));
        let mut waits: Vec<PollFd<'_>> = pipes.chain(source).collect();
        poll(&mut waits, PollTimeout::from(milliseconds))?;
        Ok(waits.iter().map(|wait| wait.revents().unwrap_or(PollFlags::POLLERR)).collect())
    }

    fn fill(&mut self, chunk: &mut [u8]) -> io::Result<()> {
        if self.readers.is_empty() {
            return Ok(());
        }
        match self.source.peek(chunk) {
            Ok(0) => (self.has_ended, self.unread) = (true, 0),
            Ok(count) => {
                self.window.extend(&chunk[..count]);
                self.unread += count;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => self.has_ended = true,
            // With SIGTTIN blocked, that is what a job in the background is told.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && self.source.is_terminal() => {
                self.is_in_background = true;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Fills the pipes that have room, and drops those that are closed. Returns how many more bytes
    /// the fastest task has read.
    fn serve(&mut self, events: &[PollFlags]) -> usize {
        let (filled, (front, back)) = (self.window.len(), self.window.as_slices());
        let (mut events, mut unread) = (events.iter(), self.unread);
        self.readers.retain_mut(|reader| {
            let Some(&event) = events.next().filter(|event| !event.is_empty()) else { return true };
            let is_open = event == PollFlags::POLLOUT;
            let queued = if is_open { 0 } else { queued_bytes(&reader.pipe).unwrap_or(0) };
            unread = unread.min(filled - reader.served + queued);
            unread = if reader.is_terminal { 0 } else { unread };
            let due = match reader.served.checked_sub(front.len()) {
                None => &front[reader.served..],
                Some(into_back) => &back[into_back..],
            };
            // If this fails, the next `poll` says why.
            reader.served += reader.pipe.write(due).unwrap_or(0);
            is_open
        });
        let served = self.readers.iter().map(|reader| reader.served);
        let done = served.fold(filled - unread, usize::min);
        self.window.drain(..done);
        self.readers.iter_mut().for_each(|reader| reader.served -= done);
        std::mem::replace(&mut self.unread, unread) - unread
    }

    fn give_back_typed_lines(&self, logger: Logger) {
        let typed: Vec<u8> =
            self.window.range(self.window.len() - self.unread..).copied().collect();
        if self.source.is_terminal()
            && !typed.trim_ascii().is_empty()
            && terminal::unread(&self.source.file, typed).is_err()
        {
            logger.say(&Notice::note(
                "no task read what was typed, and this terminal takes no input back; --input=none leaves it for the shell",
            ));
        }
    }

    fn warn_of_stall(&self, logger: Logger) {
        if let Some(slowest) = self.readers.iter().min_by_key(|reader| reader.served) {
            logger.say(&Notice::warning(format!(
                "task {} is not reading its input, and the others wait for it; if only task 0 reads, use --input=0",
                slowest.rank
            )));
        }
    }
}

/// The kernel rounds up to whole pages. If it refuses, the pipe still works.
fn resize(pipe: &File, bytes: usize) {
    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(bytes as i32));
}
