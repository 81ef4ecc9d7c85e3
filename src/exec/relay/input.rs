//! The input relay: copies one stream to the standard input of each task.
//!
//! Input that no task reads must stay in the stream for the next command. So the relay only peeks
//! at the stream, and takes bytes out of it once a task has read them.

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

const CANNOT_READ: &str = "cannot read the tasks' input";
const CHUNK_BYTES: usize = 64 << 10;
/// How far the fastest task may read ahead of the slowest, when all the tasks get a copy of one
/// input.
const WINDOW_BYTES: usize = 8 << 20;
/// Once the tasks have read this much input, their pipes are enlarged. Speed then matters more than
/// leaving every unread byte in the input stream for the next command.
const BULK_BYTES: usize = 1 << 20;
const STALL_WARNING_MILLISECONDS: u16 = 5_000;
/// How long to wait before trying again to read the terminal while steprun is a background job.
const BACKGROUND_PAUSE_MILLISECONDS: u16 = 200;

/// The relay's end of one task's standard input.
struct TaskInput {
    rank: usize,
    pipe: File,
    /// How many bytes from the start of the relay's buffer of input (its window) have been written
    /// to this task.
    written: usize,
    /// Whether `pipe` is the pseudo-terminal of `--pty`, which does not show how much the task has
    /// read.
    is_terminal: bool,
}

impl TaskInput {
    /// Returns how many bytes at the end of the relay's buffered input this task has not read.
    /// `event` is what `poll` has just reported for the task's pipe.
    fn unread_bytes(&self, window_length: usize, event: PollFlags) -> usize {
        if self.is_terminal {
            return 0;
        }
        let unwritten = window_length - self.written;
        if event == PollFlags::POLLOUT {
            return unwritten;
        }
        // The task has closed its end, and may have left bytes in the pipe.
        unwritten + queued_bytes(&self.pipe).unwrap_or(0)
    }

    /// Writes as much of `window`, the buffered input, as this task still lacks and its pipe takes
    /// without blocking.
    fn write_from(&mut self, window: &VecDeque<u8>) {
        let (front, back) = window.as_slices();
        let due = match self.written.checked_sub(front.len()) {
            None => &front[self.written..],
            Some(offset) => &back[offset..],
        };
        // If the write fails, the next `poll` reports the pipe as closed.
        self.written += self.pipe.write(due).unwrap_or(0);
    }
}

/// Copies one input stream to each task.
pub struct Feeder {
    source: Source,
    /// Whether the input stream that is copied to the tasks has reached its end.
    has_ended: bool,
    /// Whether the last read of the terminal failed because steprun is a background job.
    is_in_background: bool,
    tasks: Vec<TaskInput>,
    /// The bytes from the stream that some task has yet to get or to read.
    window: VecDeque<u8>,
    /// How many bytes at the end of `window`, the buffered input, no task has read yet.
    unread: usize,
}

impl Feeder {
    pub fn new(source: File) -> io::Result<Self> {
        Ok(Self {
            source: Source::new(source)?,
            has_ended: false,
            is_in_background: false,
            tasks: Vec::new(),
            window: VecDeque::new(),
            unread: 0,
        })
    }

    /// Adds a task. `pipe` is the writing end of its standard input.
    pub fn add(&mut self, rank: usize, pipe: File) -> io::Result<()> {
        // A pipe of one page is writable only when it is empty, so `poll` shows when the task has
        // read everything.
        resize(&pipe, 1);
        set_blocking(&pipe, false)?;
        self.tasks.push(TaskInput { rank, pipe, written: 0, is_terminal: false });
        Ok(())
    }

    /// Adds the task of `--pty`. `pipe` is the master side of its pseudo-terminal.
    pub fn add_terminal(&mut self, pipe: File) -> io::Result<()> {
        set_blocking(&pipe, false)?;
        self.tasks.push(TaskInput { rank: 0, pipe, written: 0, is_terminal: true });
        Ok(())
    }

    /// Returns the descriptors that the process that relays the tasks' input must keep open.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let pipes = self.tasks.iter().map(|task| &task.pipe);
        pipes.chain([&self.source.file]).map(File::as_raw_fd).collect()
    }

    /// Copies input until every task has had all of it, or has closed its standard input.
    pub fn run(&mut self, logger: Logger) -> Result<()> {
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut has_warned = false;
        let mut total_read = 0;
        while !self.tasks.is_empty() {
            let wants_input = self.wants_input();
            let is_paused = std::mem::take(&mut self.is_in_background);
            let is_stalled = wants_input && self.window.len() >= WINDOW_BYTES;
            let timeout = if is_stalled && !has_warned {
                PollTimeout::from(STALL_WARNING_MILLISECONDS)
            } else if is_paused && !is_stalled {
                PollTimeout::from(BACKGROUND_PAUSE_MILLISECONDS)
            } else {
                PollTimeout::NONE
            };
            let events = self.wait(wants_input && !is_stalled && !is_paused, timeout)?;
            if is_stalled && events.iter().all(PollFlags::is_empty) {
                self.warn_of_stall(logger);
                has_warned = true;
            }
            let has_input = events.get(self.tasks.len()).is_some_and(|source| !source.is_empty());

            let newly_read = self.write_to_tasks(&events);
            if total_read < BULK_BYTES && total_read + newly_read >= BULK_BYTES {
                for task in &self.tasks {
                    resize(&task.pipe, CHUNK_BYTES);
                }
            }
            total_read += newly_read;
            self.source.consume(&mut chunk[..newly_read.min(CHUNK_BYTES)]).context(CANNOT_READ)?;
            if has_input {
                self.fill_window(&mut chunk).context(CANNOT_READ)?;
            }
            if self.has_ended {
                // Closing a task's pipe gives the task its end of file.
                self.tasks.retain(|task| task.written < self.window.len());
            }
        }
        self.give_back_typed_lines(logger);
        Ok(())
    }

    /// Whether some task has had all the buffered input, and the input stream can give new bytes.
    /// Peeking at bytes that no task has read would only return the same bytes again.
    fn wants_input(&self) -> bool {
        !self.has_ended
            && (self.unread == 0 || self.source.is_terminal())
            && self.tasks.iter().any(|task| task.written == self.window.len())
    }

    /// Polls, and returns the events of each task's pipe, followed by those of the stream if
    /// `with_source` is set.
    fn wait(&self, with_source: bool, timeout: PollTimeout) -> io::Result<Vec<PollFlags>> {
        let mut waits = Vec::new();
        for task in &self.tasks {
            let mut wanted = PollFlags::empty();
            wanted.set(PollFlags::POLLOUT, task.written < self.window.len() || self.unread > 0);
            waits.push(PollFd::new(task.pipe.as_fd(), wanted));
        }
        if with_source {
            waits.push(PollFd::new(self.source.file.as_fd(), PollFlags::POLLIN));
        }
        poll(&mut waits, timeout)?;
        Ok(waits.iter().map(|wait| wait.revents().unwrap_or(PollFlags::POLLERR)).collect())
    }

    /// Appends the input stream's next bytes to `window`, the buffer from which the tasks are fed.
    /// `chunk` is scratch space.
    fn fill_window(&mut self, chunk: &mut [u8]) -> io::Result<()> {
        if self.tasks.is_empty() {
            return Ok(());
        }
        match self.source.peek(chunk) {
            Ok(0) => {
                self.has_ended = true;
                self.unread = 0;
            }
            Ok(count) => {
                self.window.extend(&chunk[..count]);
                self.unread += count;
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() == ErrorKind::ConnectionReset => self.has_ended = true,
            // With `SIGTTIN` blocked, a background job gets `EIO` when it reads its terminal.
            Err(error) if error.raw_os_error() == Some(libc::EIO) && self.source.is_terminal() => {
                self.is_in_background = true;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Writes buffered input to the tasks' pipes that have room, drops the pipes that are closed,
    /// and discards input that is no longer needed. Returns how many more bytes the fastest task
    /// has read since the last call.
    fn write_to_tasks(&mut self, events: &[PollFlags]) -> usize {
        let filled = self.window.len();
        let unread_before = self.unread;
        let mut is_open = Vec::with_capacity(self.tasks.len());
        for (task, &event) in self.tasks.iter_mut().zip(events) {
            is_open.push(event.is_empty() || event == PollFlags::POLLOUT);
            if !event.is_empty() {
                self.unread = self.unread.min(task.unread_bytes(filled, event));
                task.write_from(&self.window);
            }
        }
        let mut is_open = is_open.into_iter();
        self.tasks.retain(|_| is_open.next() == Some(true));

        let written = self.tasks.iter().map(|task| task.written);
        let done = written.fold(filled - self.unread, usize::min);
        self.window.drain(..done);
        for task in &mut self.tasks {
            task.written -= done;
        }
        unread_before - self.unread
    }

    /// Puts terminal input that no task has read back into the terminal, for the shell.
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
        if let Some(slowest) = self.tasks.iter().min_by_key(|task| task.written) {
            logger.say(&Notice::warning(format!(
                "task {} is not reading its input, and the others wait for it; if only task 0 reads, use --input=0",
                slowest.rank
            )));
        }
    }
}

/// Sets a pipe's capacity, which the kernel rounds up to whole pages. A failure is ignored, since
/// the pipe still works.
fn resize(pipe: &File, bytes: usize) {
    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(bytes as i32));
}
