//! Supports a steprun process that becomes its task by `exec`, as under `--per-rank` and
//! `steprun-starter`.
//!
//! After the `exec`, something must still release the step's GPUs, CPUs and memory. So a small
//! keeper process is left beside the task. It starts nothing, and only waits for the task and its
//! descendants to end.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{chdir, getpid, setsid};
use steprun_ledger::Ticket;
use steprun_plan::Task;
use steprun_sys::process::{self, End, ProcessHandle};
use steprun_sys::{descriptor, fork};

use super::launch::child;

/// How often the keeper process that stays beside a task looks for processes that the task has left
/// running. They are not the keeper's children, so no signal says when they end.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// The time between `SIGTERM` and `SIGKILL` for a step that has outlasted the config's time limit.
const GRACE: Duration = Duration::from_secs(30);

/// Gives this process the CPU affinity and the memory policy that the plan has for `task`.
pub fn pin(task: &Task) -> Result<()> {
    child::place(task).map_err(|(stage, errno)| anyhow!("cannot {}: {errno}", stage.action()))
}

/// Hands `ticket` to a newly forked keeper process, which releases the step's resources when this
/// process and everything that it starts have ended.
#[expect(unsafe_code)]
pub fn leave_hold_with_keeper(ticket: Ticket) -> Result<()> {
    let task = ProcessHandle::open(getpid())?;
    // The keeper process, which waits beside the task to release the step's resources, is forked as
    // a grandchild, so that the task's program has no child that it did not start.
    // SAFETY: this process has one thread.
    let Some(child) = unsafe { fork::fork() }.context("cannot make the rank's keeper")? else {
        if detach().is_err() {
            process::exit_now(1)
        }
        // SAFETY: a forked process has one thread.
        match unsafe { fork::fork() } {
            Ok(None) => keep_hold(ticket, &task),
            Ok(Some(_)) => process::exit_now(0),
            Err(_) => process::exit_now(1),
        }
    };
    let end = process::reap(child).ok().flatten().map(|reaped| reaped.end);
    // There is no wait status if the program that started steprun, such as `mpirun`, has left
    // `SIGCHLD` ignored.
    ensure!(matches!(end, None | Some(End::Exited(0))), "cannot make the rank's keeper");
    ticket.mark_processes();
    std::mem::forget(ticket);
    Ok(())
}

/// Takes this process, which waits beside the task, out of the task's session, and closes its
/// copies of the task's descriptors. A program such as `mpirun` or `srun` signals the task's
/// process group, and waits until the task's streams are closed.
#[expect(unsafe_code)]
fn detach() -> Result<()> {
    setsid()?;
    chdir("/")?;
    prctl::set_name(c"stepkeeper")?;
    // SAFETY: no Rust value owns an inherited descriptor. Each one that steprun owns closes on exec.
    unsafe { fork::close_where(descriptor::is_passed_on) }?;
    Ok(fork::silence()?)
}

/// The main function of the keeper process that stays beside `task`, and releases the step's
/// resources once the task and its descendants have ended.
fn keep_hold(ticket: Ticket, task: &ProcessHandle) -> ! {
    // Even if this process cannot supervise the step, the step's resources must stay reserved until
    // the step has ended.
    if supervise(&ticket, task).is_err() {
        task.wait_for_end();
        while ticket.has_own_processes() {
            std::thread::sleep(LOOK_INTERVAL);
        }
    }
    drop(ticket);
    process::exit_now(0)
}

/// Returns when `task` and all that it started have ended. Meanwhile this writes the step's record again if
/// someone removes the record, and ends the step's processes at a time limit that the config has set.
fn supervise(ticket: &Ticket, task: &ProcessHandle) -> Result<()> {
    // steprun has asked the kernel to send SIGCHLD when a file, such as this step's record, is
    // removed from the state directory.
    let sigchld = SigSet::from(Signal::SIGCHLD);
    sigchld.thread_block()?;
    let removals = SignalFd::with_flags(&sigchld, SfdFlags::SFD_NONBLOCK)?;
    let mut end_at = ticket.time_limit().map(|limit| Instant::now() + limit);
    let mut ending_signal = Signal::SIGTERM;
    let mut has_task_ended = false;
    while !has_task_ended || ticket.has_own_processes() {
        if end_at.is_some_and(|time| time <= Instant::now()) {
            ticket.signal_own_processes(ending_signal);
            ending_signal = Signal::SIGKILL;
            end_at = Some(Instant::now() + GRACE);
        }
        let deadline = ticket.keep_record().into_iter().chain(end_at).min();
        match task {
            _ if has_task_ended => std::thread::sleep(LOOK_INTERVAL),
            ProcessHandle::Id(pid) => {
                std::thread::sleep(LOOK_INTERVAL);
                has_task_ended = kill(*pid, None) == Err(Errno::ESRCH);
            }
            ProcessHandle::Descriptor(pidfd) => {
                let timeout = deadline.map(|time| time.saturating_duration_since(Instant::now()));
                let sources = [pidfd.as_fd(), removals.as_fd()];
                let mut events = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
                ppoll(&mut events, timeout.map(Into::into), None)?;
                has_task_ended = events[0].any().unwrap_or(true);
                removals.read_signal()?;
            }
        }
    }
    Ok(())
}
