//! Receives signals as events. No handler is installed: all signals are blocked, and read from a
//! signalfd.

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

/// The signal by which steprun kills its keeper process, which supervises the tasks, if that
/// process may be blocked, such as in opening a FIFO. Linux never sends `SIGSTKFLT` itself, and it
/// dumps no core.
pub const CANCEL: Signal = Signal::SIGSTKFLT;

/// The signals that are never passed on to tasks, because they concern only steprun's own processes
/// and their reads and writes.
const NOT_FOR_TASKS: [i32; 5] =
    [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTIN, libc::SIGTTOU, CANCEL as i32];

/// This process's signalfd, and what is known from the signals read so far.
pub struct Signals {
    descriptor: SignalFd,
    /// The signal mask that steprun was started with.
    pub original_mask: SigSet,
    /// Whether a `SIGINT` has come from Ctrl-C, and not from `kill`.
    interrupted_from_terminal: Cell<bool>,
    /// Where the latest signal that asks the step to end came from. Once this is `stepctl cancel`,
    /// later signals do not change it.
    end_origin: Cell<Option<Origin>>,
    /// The number that `sigqueue` attached to the signal that was last read.
    attached_value: Cell<Option<u64>>,
    announcer: RefCell<Option<Announcer>>,
    /// The filter for duplicate signals, which is set only inside a Slurm step.
    echoes: RefCell<Option<Echoes>>,
}

/// The means to print, once, who has cancelled the step.
struct Announcer {
    /// The process that prints who has cancelled the step. Its forks get the same signals, and stay
    /// silent.
    process: Pid,
    messages: Messages,
    is_detached: bool,
}

impl Signals {
    /// Blocks all signals, and opens a signalfd for them.
    pub fn block() -> nix::Result<Self> {
        let all = SigSet::all();
        let original_mask = all.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // If the caller left `SIGCHLD` ignored, the kernel would discard the tasks' exit statuses.
        process::default_action(libc::SIGCHLD);
        let descriptor =
            SignalFd::with_flags(&all, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(Self {
            descriptor,
            original_mask,
            interrupted_from_terminal: Cell::new(false),
            end_origin: Cell::new(None),
            attached_value: Cell::new(None),
            announcer: RefCell::new(None),
            echoes: RefCell::new(None),
        })
    }

    /// From now on, reads a signal only once if it comes both from Slurm and through the job's
    /// script. Call this in a steprun that `srun` has started.
    pub fn drop_echoes(&self) {
        self.echoes.replace(Some(Echoes::default()));
    }

    /// Whether a signal that the job's script passed on over a socket duplicates one from Slurm. If
    /// it does not, the same signal from Slurm will count as the duplicate.
    pub fn is_relayed_echo(&self, signal: i32) -> bool {
        self.echoes.borrow_mut().as_mut().is_some_and(|echoes| echoes.is_echo(signal, false))
    }

    fn is_echo(&self, received: &siginfo) -> bool {
        let mut echoes = self.echoes.borrow_mut();
        let Some(echoes) = echoes.as_mut() else { return false };
        // Only a signal sent by a process can be a duplicate. The kernel's own have a positive
        // `si_code`.
        let is_from_parent = received.ssi_pid as i32 == getppid().as_raw();
        let signal = received.ssi_signo as i32;
        received.ssi_code <= 0 && signal != libc::SIGCHLD && echoes.is_echo(signal, is_from_parent)
    }

    /// Makes this process print who cancels the step, when that happens. For a detached step, any
    /// signal from outside that asks it to end counts as a cancellation.
    pub fn name_canceller(&self, messages: Messages, is_detached: bool) {
        self.announcer.replace(Some(Announcer { process: getpid(), messages, is_detached }));
    }

    /// Returns where the signal that asked the step to end came from, if there has been one.
    pub fn end_origin(&self) -> Option<Origin> {
        self.end_origin.get()
    }

    /// Returns, once, the number that `sigqueue` attached to the latest signal that had one.
    pub fn take_attached_value(&self) -> Option<u64> {
        self.attached_value.take()
    }

    /// Whether `stepctl cancel` has asked the step to end.
    pub fn was_cancelled(&self) -> bool {
        self.end_origin() == Some(Origin::Cancellation)
    }

    /// Sends a received signal on to a child. A signal that asks the step to end also carries where
    /// it first came from, such as `stepctl cancel`.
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

    /// Sleeps until a signal arrives, `other` is ready or `deadline` passes. Returns the signal,
    /// unless it is a duplicate or concerns only steprun.
    pub fn wait(
        &self,
        other: Option<PollFd<'_>>,
        deadline: Option<Instant>,
    ) -> nix::Result<Option<i32>> {
        self.wait_for_any(other.into_iter().collect(), deadline)
    }

    /// Like [`Self::wait`], but wakes when any of `others` is ready.
    pub fn wait_for_any(
        &self,
        others: Vec<PollFd<'_>>,
        deadline: Option<Instant>,
    ) -> nix::Result<Option<i32>> {
        let signal_arrival = PollFd::new(self.descriptor.as_fd(), PollFlags::POLLIN);
        let mut waits: Vec<_> = [signal_arrival].into_iter().chain(others).collect();
        let left =
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        match ppoll(&mut waits, left, None) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
        let Some(received) = self.descriptor.read_signal()? else { return Ok(None) };
        if received.ssi_code == libc::SI_QUEUE {
            self.attached_value.set(Some(received.ssi_ptr));
        }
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
        if NOT_FOR_TASKS.contains(&number) {
            return Ok(None);
        }
        Ok(Some(number))
    }

    /// Returns a pending signal that asks the step to end, without waiting. If there is none, the
    /// other pending signals are left unread.
    pub fn request_to_end(&self) -> nix::Result<Option<i32>> {
        while process::pending_signals().iter().any(|signal| asks_to_end(signal as i32)) {
            if let Some(signal) = self.wait(None, None)?.filter(|&signal| asks_to_end(signal)) {
                return Ok(Some(signal));
            }
        }
        Ok(None)
    }

    /// After Ctrl-C, kills this process with `SIGINT`. A shell leaves a loop on Ctrl-C only if the
    /// command itself dies of that signal.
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

/// Whether the signal is one that asks a process to end, and was not ignored when steprun started,
/// as `SIGHUP` is under `nohup`.
pub fn asks_to_end(signal: i32) -> bool {
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM].contains(&signal)
        && !process::is_ignored(signal)
}

/// Returns a name such as `SIGTERM`, or "signal 40" for a signal that has none.
pub fn name(signal: i32) -> String {
    Signal::try_from(signal)
        .map_or_else(|_| format!("signal {signal}"), |signal| signal.to_string())
}
