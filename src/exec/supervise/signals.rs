//! Signals as events. No handler is ever installed: they are blocked, and read from a descriptor.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use nix::unistd::{Pid, getpid, getppid};
use steprun_plan::message::Notice;
use steprun_sys::process;
use steprun_sys::sender::{self, Origin, Sender};

use super::echo::Echoes;
use super::messages::Messages;

/// From the launcher to a keeper that may be blocked. Linux never sends it, and it dumps no core.
pub const CANCEL: Signal = Signal::SIGSTKFLT;

/// These are about our own reading and writing, so they mean nothing to a task.
const OURS_ALONE: [i32; 5] =
    [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTIN, libc::SIGTTOU, CANCEL as i32];

pub struct Signals {
    descriptor: SignalFd,
    pub original_mask: SigSet,
    interrupted_from_terminal: Cell<bool>,
    /// Where the latest request to end came from. A cancellation is never forgotten.
    end_origin: Cell<Option<Origin>>,
    announcer: RefCell<Option<Announcer>>,
    echoes: RefCell<Option<Echoes>>,
}

/// Says who has cancelled a step.
struct Announcer {
    /// The process that does so. Its forks get the same signals, and stay silent.
    process: Pid,
    messages: Messages,
    is_detached: bool,
}

impl Signals {
    pub fn block() -> nix::Result<Self> {
        let all = SigSet::all();
        let original_mask = all.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // If it were left ignored, the kernel would discard the tasks' exit statuses.
        process::default_action(libc::SIGCHLD);
        let descriptor =
            SignalFd::with_flags(&all, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            descriptor,
            original_mask,
            interrupted_from_terminal: Cell::new(false),
            end_origin: Cell::new(None),
            announcer: RefCell::new(None),
            echoes: RefCell::new(None),
        })
    }

    /// In a task of Slurm: from now on, a signal that comes both from Slurm and by way of the job's
    /// script is read once.
    pub fn drop_echoes(&self) {
        self.echoes.replace(Some(Echoes::default()));
    }

    /// Whether a signal that has come as a message only repeats one from Slurm. If not, the same
    /// signal from Slurm will be taken for its echo.
    pub fn is_relayed_echo(&self, signal: i32) -> bool {
        self.echoes.borrow_mut().as_mut().is_some_and(|echoes| echoes.is_echo(signal, false))
    }

    fn is_echo(&self, received: &siginfo) -> bool {
        let mut echoes = self.echoes.borrow_mut();
        let Some(echoes) = echoes.as_mut() else { return false };
        // Only a process's signal can be an echo. The kernel's own have positive codes.
        let is_from_parent = received.ssi_pid as i32 == getppid().as_raw();
        let signal = received.ssi_signo as i32;
        received.ssi_code <= 0 && signal != libc::SIGCHLD && echoes.is_echo(signal, is_from_parent)
    }

    /// Has this process say who cancels it, when that happens. For a detached step, any request
    /// to end is a cancellation.
    pub fn name_canceller(&self, messages: Messages, is_detached: bool) {
        self.announcer.replace(Some(Announcer { process: getpid(), messages, is_detached }));
    }

    /// Where the request to end came from, if there has been one.
    pub fn end_origin(&self) -> Option<Origin> {
        self.end_origin.get()
    }

    /// Whether `stepctl cancel` has asked the step to end.
    pub fn was_cancelled(&self) -> bool {
        self.end_origin() == Some(Origin::Cancellation)
    }

    /// Sends a signal that we have read on to a child, with its origin if it is a request to end.
    pub fn forward(&self, child: Pid, signal: i32) {
        match self.end_origin() {
            Some(origin) if asks_to_end(signal) => drop(sender::send(child, signal, origin)),
            _ => process::signal(child, signal),
        }
    }

    fn note_request_to_end(&self, sender: Sender) {
        if !self.was_cancelled() {
            self.end_origin.set(Some(sender.origin));
        }
        let mut slot = self.announcer.borrow_mut();
        if let Some(announcer) = slot.as_mut()
            && announcer.process == getpid()
            && sender.is_outside_process()
            && (announcer.is_detached || sender.origin == Origin::Cancellation)
        {
            announcer.messages.say(Notice::warning(format!("cancelled by {sender}")));
            *slot = None;
        }
    }

    /// Sleeps until a signal comes, `other` is ready or `deadline` passes.
    pub fn wait(
        &self,
        other: Option<PollFd<'_>>,
        deadline: Option<Instant>,
    ) -> nix::Result<Option<i32>> {
        self.wait_for_any(other.into_iter().collect(), deadline)
    }

    /// As [`Self::wait`], until any of `others` is ready.
    pub fn wait_for_any(
        &self,
        others: Vec<PollFd<'_>>,
        deadline: Option<Instant>,
    ) -> nix::Result<Option<i32>> {
        let ours = PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN);
        let mut waits: Vec<_> = [ours].into_iter().chain(others).collect();
        let left =
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut waits, left, None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
        let Some(received) = self.descriptor.read_signal()? else { return Ok(None) };
        if self.is_echo(&received) {
            return Ok(None);
        }
        let number = received.ssi_signo as i32;
        if number == libc::SIGINT && received.ssi_code == libc::SI_KERNEL {
            self.interrupted_from_terminal.set(true);
        }
        if asks_to_end(number) {
            self.note_request_to_end(Sender::of(&received));
        }
        Ok(Some(number).filter(|number| !OURS_ALONE.contains(number)))
    }

    /// A signal that has already come and asks the step to end. If none has, all are left unread.
    pub fn request_to_end(&self) -> nix::Result<Option<i32>> {
        while process::pending_signals().iter().any(|signal| asks_to_end(signal as i32)) {
            if let Some(signal) = self.wait(None, None)?.filter(|&signal| asks_to_end(signal)) {
                return Ok(Some(signal));
            }
        }
        Ok(None)
    }

    /// A shell breaks out of a loop on Ctrl-C only if the command itself dies of it.
    pub fn die_if_interrupted(&self) {
        if self.interrupted_from_terminal.get() {
            let _ =
                raise(Signal::SIGINT).and_then(|()| SigSet::from(Signal::SIGINT).thread_unblock());
        }
    }
}

/// Stops this process, so that its shell sees the job stop. Returns once it is continued.
pub fn suspend() {
    let _ = raise(Signal::SIGSTOP);
}

/// Whether the sender wants the step to end, and the user has not ruled that out, as with `nohup`.
pub fn asks_to_end(signal: i32) -> bool {
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal)
        && !process::is_ignored(signal)
}

pub fn name(signal: i32) -> String {
    Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
