//! How a waiter sleeps until a record ends.
//!
//! One thread cannot block on several locks, and inotify allows a user only 128 instances. So a
//! record that others may wait for has a FIFO beside it, which its step keeps open for writing.
//! However the step ends, the kernel hangs up on those who listen. A bell only says "look again":
//! the lock is the truth.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::Mode;
use nix::unistd::mkfifoat;

use super::directory::Directory;
use super::name::{Kind, Name};

/// Leaves room under the usual limit of 1,024 descriptors.
const MAX_BELLS: usize = 900;

/// How soon a waiter looks again at a record whose bell it cannot rely on. That is nearly always
/// one whose step is half way through exiting.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_secs(1);

pub struct Bell(File);

impl Bell {
    pub fn hang(directory: &Directory, record: &Name) -> io::Result<Self> {
        let name = record.with_kind(Kind::Bell).to_string();
        mkfifoat(directory.handle(), name.as_str(), Mode::S_IRUSR | Mode::S_IWUSR)?;
        let opened = directory.open_entry(&name, OFlag::O_RDWR);
        opened
            .and_then(|fifo| fifo.set_permissions(Permissions::from_mode(0o644)).map(|()| fifo))
            .map(Self)
            .inspect_err(|_| directory.remove(&name))
    }

    /// For when a fork still has it open. There is plenty, since each late listener takes a byte.
    pub fn ring(&self) {
        let _ = (&self.0).write(&[0; 512]);
    }
}

/// `None` if the bell is gone or has rung already.
fn listen(directory: &Directory, record: &Name) -> Option<File> {
    let name = record.with_kind(Kind::Bell).to_string();
    let mut fifo = directory.open_entry(&name, OFlag::O_RDONLY).ok()?;
    let is_silent = fifo.metadata().ok()?.file_type().is_fifo()
        && fifo.read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    is_silent.then_some(fifo)
}

#[derive(Default)]
pub struct Sleeper {
    /// The records whose bells have let us down, and for how long we last slept on that account.
    unreliable: Vec<Name>,
    nap: Duration,
}

impl Sleeper {
    /// Returns when one of `records` may have ended, or at the deadline. Ctrl-Z, Ctrl-C and
    /// their like have their usual effect, but only after a call of `step_aside`.
    pub fn sleep(
        &mut self,
        directory: &Directory,
        records: &[&Name],
        deadline: Option<Instant>,
        step_aside: impl FnOnce(),
    ) -> io::Result<()> {
        let interruptions = Interruptions::hold_back()?;
        self.unreliable.retain(|name| records.contains(&name));
        let is_first_doubt = self.unreliable.is_empty();
        let mut bells = Vec::new();
        for &name in records {
            if !self.unreliable.contains(name) {
                match (bells.len() < MAX_BELLS).then(|| listen(directory, name)).flatten() {
                    Some(bell) => bells.push((name, bell)),
                    None => self.unreliable.push(name.clone()),
                }
            }
        }
        self.nap = if is_first_doubt { SHORTEST_NAP } else { LONGEST_NAP.min(self.nap * 2) };
        let nap = (!self.unreliable.is_empty()).then_some(self.nap);
        let nap = if records.is_empty() { Some(LONGEST_NAP) } else { nap };
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));

        let sources =
            bells.iter().map(|(_, bell)| bell.as_fd()).chain([interruptions.source.as_fd()]);
        let mut polled: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match ppoll(&mut polled, nap.into_iter().chain(left).min().map(Into::into), None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let is_ready = |fd: &PollFd| fd.any().unwrap_or(true);
        // A bell rings once. One whose record lives on must not keep us spinning.
        let rung = bells.iter().zip(&polled).filter(|(_, fd)| is_ready(fd));
        self.unreliable.extend(rung.map(|((name, _), _)| (*name).clone()));
        if polled.last().is_some_and(is_ready) {
            step_aside();
        }
        Ok(())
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
        let source = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
        signals.thread_block()?;
        Ok(Self { source, mask_before })
    }
}

impl Drop for Interruptions {
    fn drop(&mut self) {
        let _ = self.mask_before.thread_set_mask();
    }
}
