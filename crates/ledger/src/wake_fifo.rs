//! How a waiter sleeps until a record ends.
//!
//! One thread cannot block on several locks, and inotify allows a user only 128 instances. So a
//! record that others may wait for has a FIFO beside it, which its step keeps open for writing.
//! However the step ends, the kernel hangs up on those who listen. A FIFO only says "look again":
//! the lock is the truth.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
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

use crate::directory::Directory;
use crate::name::{Kind, Name};
use crate::state::Entry;

/// Leaves room under the usual limit of 1,024 descriptors.
const MAX_FIFOS: usize = 900;

/// How soon a waiter looks again at a record whose FIFO it cannot rely on. That is nearly always
/// one whose step is half way through exiting, and otherwise one that was killed or removed.
const SHORTEST_DELAY: Duration = Duration::from_micros(100);
pub const LONGEST_DELAY: Duration = Duration::from_secs(1);

pub struct WakeFifo(File);

impl WakeFifo {
    /// Among several users' steps, any of them may write to a waiter's FIFO, for `wake_for`.
    pub fn create(directory: &Directory, record: &Name, is_communal: bool) -> io::Result<Self> {
        let mode = if is_communal && record.kind == Kind::Waits { 0o666 } else { 0o644 };
        let name = record.with_kind(Kind::WakeFifo).to_string();
        mkfifoat(directory.handle(), name.as_str(), Mode::S_IRUSR | Mode::S_IWUSR)?;
        let opened = directory.open_entry(&name, OFlag::O_RDWR);
        opened
            .and_then(|fifo| fifo.set_permissions(Permissions::from_mode(mode)).map(|()| fifo))
            .map(Self)
            .inspect_err(|_| directory.remove(&name))
    }

    /// For when a fork still has it open. There is plenty, since each late listener takes a byte.
    pub fn wake(&self) {
        let _ = (&self.0).write(&[0; 512]);
    }

    pub fn is_unwritten(&self) -> bool {
        (&self.0).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }
}

fn open(Entry { name, directory }: &Entry, access: OFlag) -> Option<WakeFifo> {
    let fifo = directory.open_entry(&name.with_kind(Kind::WakeFifo).to_string(), access).ok()?;
    let metadata = fifo.metadata().ok()?;
    (metadata.file_type().is_fifo() && metadata.nlink() == 1).then_some(WakeFifo(fifo))
}

/// Wakes those that sleep behind a waiter that is stopped, and so cannot.
pub fn wake_for(waiter: &Entry) {
    open(waiter, OFlag::O_RDWR).iter().for_each(WakeFifo::wake);
}

#[derive(Default)]
pub struct Sleeper {
    /// The records whose FIFOs have let us down, and for how long we last slept on that account.
    unreliable: Vec<Name>,
    delay: Option<Duration>,
}

impl Sleeper {
    /// Returns when one of `records` may have ended, or at the deadline. `None` is a step with no
    /// FIFO. Ctrl-Z, Ctrl-C and their like have their usual effect, but only after `step_aside`.
    /// That is given the sender of the signal, if another process has asked the step to end.
    ///
    /// The result is true if the deadline came, and every record is known to be still there.
    pub fn sleep(
        &mut self,
        records: &[Option<&Entry>],
        deadline: Option<Instant>,
        step_aside: impl FnOnce(Option<Sender>),
    ) -> io::Result<bool> {
        let interruptions = Interruptions::hold_back()?;
        self.unreliable.retain(|name| records.iter().flatten().any(|it| it.name == *name));
        let mut fifos = Vec::new();
        for entry in records.iter().flatten() {
            if !self.unreliable.contains(&entry.name) {
                let fifo = (fifos.len() < MAX_FIFOS).then(|| open(entry, OFlag::O_RDONLY));
                match fifo.flatten().filter(WakeFifo::is_unwritten) {
                    Some(WakeFifo(fifo)) => fifos.push((&entry.name, fifo)),
                    None => self.unreliable.push(entry.name.clone()),
                }
            }
        }
        let longer = self.delay.map_or(SHORTEST_DELAY, |delay| LONGEST_DELAY.min(delay * 2));
        self.delay = (fifos.len() < records.len()).then_some(longer);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));

        let sources =
            fifos.iter().map(|(_, fifo)| fifo.as_fd()).chain([interruptions.source.as_fd()]);
        let mut polled: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut polled, self.delay.into_iter().chain(left).min().map(Into::into), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let is_ready = |fd: &PollFd| fd.any().unwrap_or(true);
        let was_quiet = self.delay.is_none() && !polled.iter().any(is_ready);
        // A FIFO wakes us once. One whose record lives on must not keep us spinning.
        let woken = fifos.iter().zip(&polled).filter(|(_, fd)| is_ready(fd));
        for ((name, _), _) in woken {
            self.unreliable.push((*name).clone());
            self.delay = None;
        }
        if polled.last().is_some_and(is_ready) {
            step_aside(interruptions.canceller()?);
        }
        Ok(was_quiet)
    }
}

/// Keeps the signals that would stop or end a waiter pending, and visible, until it is dropped.
struct Interruptions {
    source: SignalFd,
    mask_before: SigSet,
}

impl Interruptions {
    fn hold_back() -> io::Result<Self> {
        let mask_before = SigSet::thread_get_mask()?;
        let signals = [Signal::SIGTSTP, Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
        let signals: SigSet =
            signals.into_iter().filter(|&one| !mask_before.contains(one)).collect();
        let source =
            SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        signals.thread_block()?;
        Ok(Self { source, mask_before })
    }

    /// The process that sent the pending signal, if that will end us. The signal stays pending.
    fn canceller(&self) -> io::Result<Option<Sender>> {
        let Some(received) = self.source.read_signal()? else { return Ok(None) };
        let signal = Signal::try_from(received.ssi_signo as i32)?;
        raise(signal)?;
        let sender = Sender::of(&received);
        let ends_us = signal != Signal::SIGTSTP && !process::is_ignored(signal as i32);
        Ok((ends_us && sender.is_outside_process()).then_some(sender))
    }
}

impl Drop for Interruptions {
    fn drop(&mut self) {
        let _ = self.mask_before.thread_set_mask();
    }
}
