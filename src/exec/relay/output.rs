//! Gathers the tasks' output, a line at a time and in bounded memory.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use memchr::memrchr;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use steprun_sys::descriptor::set_blocking;

use super::sink::Sink;

const CHUNK_BYTES: usize = 64 << 10;
/// For all unfinished lines together. A line that outgrows its share is passed on in pieces.
const UNFINISHED_BYTES: usize = 4 << 20;
/// How long such a line may only trickle before others get their turn. Waiting for its end could
/// deadlock: its task may be waiting for one of them.
const LONG_LINE_PATIENCE: Duration = Duration::from_secs(1);
/// Less than this at a time is a trickle. A pseudo-terminal gives at most 4,095 bytes.
const STREAMING_BYTES: usize = 2 << 10;
/// The most that a pipe holds, unless root has said otherwise.
const FULLEST_PIPE_BYTES: usize = 1 << 20;

struct Source {
    reader: Option<File>,
    /// `None` passes the bytes on untouched.
    label: Option<Vec<u8>>,
    sink: usize,
    unfinished: Vec<u8>,
}

#[derive(Default)]
pub struct Gatherer {
    /// Pass on unfinished lines at once.
    unbuffered: bool,
    sources: Vec<Source>,
    sinks: Vec<Sink>,
    /// By device and inode, so that two names for one file share its open line.
    sink_of_file: HashMap<(u64, u64), usize>,
    chunk: Vec<u8>,
    out: Vec<u8>,
}

impl Gatherer {
    pub fn new(unbuffered: bool) -> Self {
        Self { unbuffered, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub fn add(
        &mut self,
        reader: File,
        label: Option<String>,
        to: &File,
        name: &str,
    ) -> io::Result<()> {
        let found = to.metadata()?;
        let sink = *self.sink_of_file.entry((found.dev(), found.ino())).or_insert(self.sinks.len());
        if sink == self.sinks.len() {
            self.sinks.push(Sink::new(to.try_clone()?, name.into(), found.file_type()));
        }
        set_blocking(&reader, false)?;
        let label = label.map(String::into_bytes);
        self.sources.push(Source { reader: Some(reader), label, sink, unfinished: Vec::new() });
        Ok(())
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let readers = self.sources.iter().filter_map(|source| source.reader.as_ref());
        readers.chain(self.sinks.iter().map(|sink| &sink.file)).map(File::as_raw_fd).collect()
    }

    /// Relays until the last source that was added ends, and then what the others still hold.
    /// A task may have handed its end to a process outside the step, so theirs may never come.
    pub fn run(&mut self) -> Result<()> {
        self.chunk = vec![0; CHUNK_BYTES];
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (index, reader) in
            self.sources.iter().filter_map(|source| source.reader.as_ref()).enumerate()
        {
            ready.add(reader, EpollEvent::new(EpollFlags::EPOLLIN, index as u64))?;
        }
        let mut events = [EpollEvent::empty(); 64];
        while self.sources.last().is_some_and(|last| last.reader.is_some()) {
            let count = match ready.wait(&mut events, PollTimeout::NONE) {
                Err(Errno::EINTR) => 0,
                count => count?,
            };
            for event in &events[..count] {
                self.pull_to_end_of_line(event.data() as usize, &ready)?;
            }
        }
        for index in 0..self.sources.len() {
            let mut left = FULLEST_PIPE_BYTES;
            while let Some(pulled @ 1..) =
                (left > 0).then(|| self.pull(index, &ready)).transpose()?
            {
                left = left.saturating_sub(pulled);
            }
            self.finish(index, &ready)?;
        }
        Ok(())
    }

    fn pull_to_end_of_line(&mut self, index: usize, ready: &Epoll) -> Result<()> {
        let (mut deadline, mut pulled_since_end) = (None, 0);
        loop {
            let pulled = self.pull(index, ready)?;
            let source = &self.sources[index];
            let in_long_line = self.sinks[source.sink].open_line == Some(index);
            let Some(reader) = source.reader.as_ref().filter(|_| in_long_line) else {
                return Ok(());
            };
            // Once the tasks have ended, only a process that they left can keep a line going.
            pulled_since_end += if self.has_ended() { pulled } else { 0 };
            if pulled_since_end > FULLEST_PIPE_BYTES {
                return Ok(());
            }
            if pulled >= STREAMING_BYTES {
                deadline = Some(Instant::now() + LONG_LINE_PATIENCE);
            }
            let left = deadline
                .map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now()));
            let mut more = [PollFd::new(reader.as_fd(), PollFlags::POLLIN)];
            if left.is_zero() || poll(&mut more, PollTimeout::try_from(left)?) == Ok(0) {
                return Ok(());
            }
        }
    }

    /// Whether the last source has been closed, though it may not have been read to its end.
    fn has_ended(&self) -> bool {
        self.sources.last().and_then(|last| last.reader.as_ref()).is_none_or(|last| {
            poll(&mut [PollFd::new(last.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
        })
    }

    /// Reads once, passes on what is ready, and returns how much it read.
    fn pull(&mut self, index: usize, ready: &Epoll) -> Result<usize> {
        let share = (UNFINISHED_BYTES / self.sources.len()).clamp(libc::PIPE_BUF, CHUNK_BYTES);
        let source = &mut self.sources[index];
        let Some(reader) = &mut source.reader else { return Ok(0) };
        let count = match reader.read(&mut self.chunk) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            // A pseudo-terminal ends with EIO.
            Ok(0) | Err(_) => return self.finish(index, ready).map(|()| 0),
            Ok(count) => count,
        };
        let (bytes, sink) = (&self.chunk[..count], &mut self.sinks[source.sink]);
        if let Some(label) = &source.label {
            let lines = memrchr(b'\n', bytes).map_or(0, |newline| newline + 1);
            let is_long = match lines {
                0 => sink.open_line == Some(index) || source.unfinished.len() + count > share,
                _ => count - lines > share,
            };
            let (now, later) =
                bytes.split_at(if is_long || self.unbuffered { count } else { lines });
            if !now.is_empty() {
                sink.label(index, label, &source.unfinished, &mut self.out);
                sink.label(index, label, now, &mut self.out);
                source.unfinished.clear();
            }
            source.unfinished.extend_from_slice(later);
        } else {
            self.out.extend_from_slice(bytes);
        }
        self.flush(self.sources[index].sink, ready).map(|()| count)
    }

    /// Ends the source's last line, and closes it.
    fn finish(&mut self, index: usize, ready: &Epoll) -> Result<()> {
        let source = &mut self.sources[index];
        let Some(reader) = source.reader.take() else { return Ok(()) };
        ready.delete(reader)?;
        let sink = &mut self.sinks[source.sink];
        if let Some(label) = &source.label {
            sink.label(index, label, &std::mem::take(&mut source.unfinished), &mut self.out);
            if sink.open_line == Some(index) {
                sink.label(index, label, b"\n", &mut self.out);
            }
        }
        self.flush(self.sources[index].sink, ready)
    }

    fn flush(&mut self, sink: usize, ready: &Epoll) -> Result<()> {
        let written = self.sinks[sink].write(&self.out);
        self.out.clear();
        let closed = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
        if written.as_ref().is_err_and(|error| closed.contains(&error.kind())) {
            // The tasks then meet a closed pipe, just as they would without us.
            let tasks = self.sources.len() - 1;
            let cut_off = self.sources[..tasks].iter_mut().filter(|source| source.sink == sink);
            return Ok(cut_off
                .filter_map(|source| source.reader.take())
                .try_for_each(|reader| ready.delete(reader))?);
        }
        written
            .with_context(|| format!("cannot write the tasks' output to {}", self.sinks[sink].name))
    }
}
