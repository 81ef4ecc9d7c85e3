//! The output relay: gathers the tasks' output a line at a time, in bounded memory, and labels it.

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
/// The memory for all tasks' unfinished lines together. A line that outgrows its task's share is
/// passed on in pieces.
const UNFINISHED_BYTES: usize = 4 << 20;
/// How long a task's output line that is passed on in pieces may pause before other tasks' output
/// is written. Waiting for the line's end could deadlock, because its task may be waiting for one
/// of the others.
const LONG_LINE_PATIENCE: Duration = Duration::from_secs(1);
/// A read of fewer bytes than this counts as a pause in a task's long output line. The number is
/// below 4,095, the most that one read of a pseudo-terminal returns.
const STREAMING_BYTES: usize = 2 << 10;
/// The most that a pipe can hold, unless root has raised `fs.pipe-max-size`.
const FULLEST_PIPE_BYTES: usize = 1 << 20;

/// One stream that the relay reads, such as a task's standard output.
struct TaskOutput {
    /// The reading end of the output stream. `None` once the stream has been closed.
    reader: Option<File>,
    /// The text to put before each line of this output stream. With `None`, the bytes are passed on
    /// untouched.
    label: Option<Vec<u8>>,
    /// The index of the output file, among the relay's sinks, that this stream is written to.
    sink: usize,
    /// The start of a line whose newline has not been read yet.
    unfinished: Vec<u8>,
}

/// Reads the output streams of all tasks, and writes each to its file.
#[derive(Default)]
pub struct Gatherer {
    /// Whether unfinished lines are passed on at once, as `--unbuffered` asks.
    unbuffered: bool,
    sources: Vec<TaskOutput>,
    sinks: Vec<Sink>,
    /// The index in `sinks` for each file, by device and inode. Two names for one file share a
    /// sink, so their lines never mix.
    sink_of_file: HashMap<(u64, u64), usize>,
    /// The buffer for one read from a task's output.
    chunk: Vec<u8>,
    /// The tasks' output, with its rank labels, that the next `flush` writes.
    out: Vec<u8>,
}

impl Gatherer {
    pub fn new(unbuffered: bool) -> Self {
        Self { unbuffered, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Adds an output stream, such as a task's, to be copied to the file `to`. `name` is that
    /// file's name in error messages.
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
        self.sources.push(TaskOutput { reader: Some(reader), label, sink, unfinished: Vec::new() });
        Ok(())
    }

    /// Returns the descriptors that the process that relays the tasks' output must keep open.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let readers = self.sources.iter().filter_map(|source| source.reader.as_ref());
        readers.chain(self.sinks.iter().map(|sink| &sink.file)).map(File::as_raw_fd).collect()
    }

    /// Copies the tasks' output until the stream that was added last is closed, which this
    /// process's parent does when the step has ended. Then passes on what the other streams still
    /// hold. Their own ends of file may never come, since a task can hand its output to a process
    /// outside the step.
    pub fn run(&mut self) -> Result<()> {
        self.chunk = vec![0; CHUNK_BYTES];
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (index, source) in self.sources.iter().enumerate() {
            if let Some(reader) = &source.reader {
                ready.add(reader, EpollEvent::new(EpollFlags::EPOLLIN, index as u64))?;
            }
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
            self.drain(index, &ready)?;
            self.finish(index, &ready)?;
        }
        Ok(())
    }

    /// Passes on what a task's output stream holds now. Stops after as many bytes as a pipe can
    /// hold, in case a process outside the step keeps writing.
    fn drain(&mut self, index: usize, ready: &Epoll) -> Result<()> {
        let mut total = 0;
        while total < FULLEST_PIPE_BYTES {
            match self.pull(index, ready)? {
                0 => break,
                pulled => total += pulled,
            }
        }
        Ok(())
    }

    /// Reads a stream once. If that leaves a long line unfinished in its output file, keeps reading
    /// the same stream until the line ends or pauses, so that other tasks' lines do not split it.
    fn pull_to_end_of_line(&mut self, index: usize, ready: &Epoll) -> Result<()> {
        let mut deadline = None;
        let mut pulled_since_end = 0;
        loop {
            let pulled = self.pull(index, ready)?;
            let source = &self.sources[index];
            if self.sinks[source.sink].open_line != Some(index) {
                return Ok(());
            }
            let Some(reader) = &source.reader else { return Ok(()) };
            // After the step's end, a process outside the step could keep writing one output line
            // for ever, so only a limited amount more is read.
            if self.has_ended() {
                pulled_since_end += pulled;
            }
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

    /// Whether the step has ended, which this relay's parent shows by closing the stream that was
    /// added last. That stream may still hold unread bytes.
    fn has_ended(&self) -> bool {
        self.sources.last().and_then(|last| last.reader.as_ref()).is_none_or(|last| {
            poll(&mut [PollFd::new(last.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
        })
    }

    /// Reads a task's output stream once, and writes its complete lines to their output file.
    /// Returns the number of bytes read.
    fn pull(&mut self, index: usize, ready: &Epoll) -> Result<usize> {
        let share = (UNFINISHED_BYTES / self.sources.len()).clamp(libc::PIPE_BUF, CHUNK_BYTES);
        let source = &mut self.sources[index];
        let Some(reader) = &mut source.reader else { return Ok(0) };
        let count = match reader.read(&mut self.chunk) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(0),
            // A pseudo-terminal reports its end as the error `EIO`.
            Ok(0) | Err(_) => {
                self.finish(index, ready)?;
                return Ok(0);
            }
            Ok(count) => count,
        };
        let bytes = &self.chunk[..count];
        let sink = &mut self.sinks[source.sink];
        if let Some(label) = &source.label {
            let complete = memrchr(b'\n', bytes).map_or(0, |newline| newline + 1);
            let is_long = if complete == 0 {
                sink.open_line == Some(index) || source.unfinished.len() + count > share
            } else {
                count - complete > share
            };
            let (now, later) =
                bytes.split_at(if is_long || self.unbuffered { count } else { complete });
            if !now.is_empty() {
                sink.label(index, label, &source.unfinished, &mut self.out);
                sink.label(index, label, now, &mut self.out);
                source.unfinished.clear();
            }
            source.unfinished.extend_from_slice(later);
        } else {
            self.out.extend_from_slice(bytes);
        }
        self.flush(self.sources[index].sink, ready)?;
        Ok(count)
    }

    /// Passes on a stream's unfinished last line, with a newline added, and closes the stream.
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

    /// Writes the bytes in `self.out` to the output file with the index `sink`.
    fn flush(&mut self, sink: usize, ready: &Epoll) -> Result<()> {
        let written = self.sinks[sink].write(&self.out);
        self.out.clear();
        let Err(error) = written else { return Ok(()) };
        if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) {
            return self.close_streams_of(sink, ready);
        }
        let name = &self.sinks[sink].name;
        Err(error).with_context(|| format!("cannot write the tasks' output to {name}"))
    }

    /// Closes the tasks' streams that lead to output `sink`, whose reader has gone. The tasks then
    /// get `SIGPIPE`, as they would without the relay. The stream that was added last is steprun's
    /// own and stays open, since its end means the step's end.
    fn close_streams_of(&mut self, sink: usize, ready: &Epoll) -> Result<()> {
        let last = self.sources.len() - 1;
        for source in &mut self.sources[..last] {
            if source.sink == sink
                && let Some(reader) = source.reader.take()
            {
                ready.delete(reader)?;
            }
        }
        Ok(())
    }
}
