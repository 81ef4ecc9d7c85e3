//! How a waiting step sleeps until another step ends.
//!
//! One thread cannot block on several file locks, and inotify allows each user only 128 instances. So
//! a record that other steps may wait for has a FIFO beside it, which the record's step keeps open for
//! writing. However that step ends, the kernel reports a hang-up to the FIFO's readers. A wake-up only
//! means that the ledger should be read again: the record's lock says whether the step has ended.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::Mode;
use nix::unistd::mkfifoat;
use steprun_sys::process;
use steprun_sys::sender::Sender;

use crate::name::{Kind, Name};
use crate::state::RecordPath;

/// The most FIFOs that a step sleeps on, which leaves room under the usual limit of 1,024 descriptors.
const MAX_FIFOS: usize = 900;

/// How soon a waiting step first reads the ledger again when it cannot rely on another step's FIFO.
/// The delay starts short, because that other step is nearly always in the middle of exiting.
const SHORTEST_DELAY: Duration = Duration::from_micros(100);
/// The longest time between two readings of the ledger by a step that has no FIFO to rely on.
pub const LONGEST_DELAY: Duration = Duration::from_secs(1);

/// The open FIFO beside a step's record in the ledger, which wakes waiting steps when that step
/// ends.
pub struct WakeFifo(File);

impl WakeFifo {
    /// Creates the FIFO beside the record at `path`. Where several users share the job, any of them may
    /// write to a waiting step's FIFO, so that they can wake the steps behind a stopped step.
    pub fn create(path: &RecordPath, is_communal: bool) -> io::Result<Self> {
        let mode = if is_communal && path.name.kind == Kind::Waits { 0o666 } else { 0o644 };
        let name = path.name.with_kind(Kind::WakeFifo).to_string();
        mkfifoat(path.directory.handle(), name.as_str(), Mode::S_IRUSR | Mode::S_IWUSR)?;
        let fifo = path.directory.open_entry(&name, OFlag::O_RDWR)?;
        fifo.set_permissions(Permissions::from_mode(mode))?;
        Ok(Self(fifo))
    }

    /// Opens the FIFO beside another step's record. Returns `None` for a file that is not a FIFO, and
    /// for a hard link, which could lead to another program's FIFO.
    fn open(path: &RecordPath, access: OFlag) -> Option<Self> {
        let name = path.name.with_kind(Kind::WakeFifo).to_string();
        let fifo = path.directory.open_entry(&name, access).ok()?;
        let metadata = fifo.metadata().ok()?;
        if metadata.file_type().is_fifo() && metadata.nlink() == 1 {
            Some(Self(fifo))
        } else {
            None
        }
    }

    /// Wakes the steps that sleep on this step's FIFO, even if a forked process keeps the FIFO
    /// open. Many bytes are written, because each step that opens the FIFO later consumes one byte
    /// to find out whether it has been written to.
    pub fn wake(&self) {
        let _ = (&self.0).write(&[0; 512]);
    }

    /// Whether the FIFO is empty and still has a writer, so that a reader would sleep on it.
    pub fn is_unwritten(&self) -> bool {
        (&self.0).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Wakes the waiting step whose record is at `path`, and the steps that sleep behind that step.
pub fn wake_sleepers_on(path: &RecordPath) {
    if let Some(fifo) = WakeFifo::open(path, OFlag::O_RDWR) {
        fifo.wake();
    }
}

/// Remembers, from one sleep of a waiting step to the next, which other steps' FIFOs cannot be
/// relied on to report those steps' ends.
#[derive(Default)]
pub struct FifoWatcher {
    /// The other steps' records in the ledger whose FIFO cannot be relied on to report that step's
    /// end: the FIFO is missing, or has woken this step although the record is still there.
    unreliable: Vec<Name>,
    /// The time limit that the last sleep had because some step's FIFO could not be relied on to
    /// report that step's end.
    delay: Option<Duration>,
}

/// The FIFOs that a waiting step has opened for one sleep.
pub struct OpenFifos {
    fifos: Vec<(Name, WakeFifo)>,
    /// When the step must read the ledger again, if some watched step has no FIFO to report its end.
    pub look_again_at: Option<Instant>,
}

impl OpenFifos {
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.fifos.iter().map(|(_, fifo)| fifo.descriptor()).collect()
    }
}

impl FifoWatcher {
    /// Opens the FIFO of each of `records`. An element that is `None` stands for a step with no FIFO.
    pub fn open(&mut self, records: &[Option<&RecordPath>]) -> OpenFifos {
        self.unreliable.retain(|name| records.iter().flatten().any(|path| path.name == *name));
        let mut fifos = Vec::new();
        for path in records.iter().flatten() {
            if self.unreliable.contains(&path.name) {
                continue;
            }
            if fifos.len() < MAX_FIFOS
                && let Some(fifo) = WakeFifo::open(path, OFlag::O_RDONLY)
                && fifo.is_unwritten()
            {
                fifos.push((path.name.clone(), fifo));
            } else {
                self.unreliable.push(path.name.clone());
            }
        }
        self.delay = match self.delay {
            _ if fifos.len() == records.len() => None,
            None => Some(SHORTEST_DELAY),
            Some(delay) => Some(LONGEST_DELAY.min(delay * 2)),
        };
        OpenFifos { fifos, look_again_at: self.delay.map(|delay| Instant::now() + delay) }
    }

    /// Notes which FIFOs woke the step. `is_ready` has one element for each of `open.descriptors()`.
    pub fn note_wake_ups(&mut self, open: &OpenFifos, is_ready: &[bool]) {
        for ((name, _), &is_ready) in open.fifos.iter().zip(is_ready) {
            if is_ready {
                // A FIFO that has woken this step stays readable, so sleeping on it again would be
                // a busy loop.
                self.unreliable.push(name.clone());
                self.delay = None;
            }
        }
    }
}

/// Sleeps until a descriptor is readable or hung up, or until `deadline`. Returns for each descriptor
/// whether it is ready.
pub fn wait_for_any(
    descriptors: &[BorrowedFd],
    deadline: Option<Instant>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<PollFd> =
        descriptors.iter().map(|&descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
    let timeout =
        deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
    match ppoll(&mut polled, timeout, None) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled.iter().map(|fd| fd.any().unwrap_or(true)).collect()),
        Err(error) => Err(error.into()),
    }
}

/// Blocks the signals that would stop or end a waiting step, so that the step can leave the queue
/// first. A pending signal has its usual effect when this value is dropped.
pub struct BlockedSignals {
    source: SignalFd,
    mask_before: SigSet,
}

impl BlockedSignals {
    pub fn block() -> io::Result<Self> {
        let mask_before = SigSet::thread_get_mask()?;
        let signals = [Signal::SIGTSTP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
        let signals: SigSet =
            signals.into_iter().filter(|&signal| !mask_before.contains(signal)).collect();
        let source =
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        signals.thread_block()?;
        Ok(Self { source, mask_before })
    }

    /// Returns a descriptor that is readable while one of the blocked signals is pending.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }

    /// Returns the sender of the pending signal, if another process sent the signal and the signal will
    /// end the step. The signal stays pending.
    pub fn canceller(&self) -> io::Result<Option<Sender>> {
        let Some(received) = self.source.read_signal()? else { return Ok(None) };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        raise(signal)?;
        let sender = Sender::of(&received);
        let ends_step = signal != Signal::SIGTSTP && !process::is_ignored(signal as i32);
        if ends_step && sender.is_outside_process() { Ok(Some(sender)) } else { Ok(None) }
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        let _ = self.mask_before.thread_set_mask();
    }
}
