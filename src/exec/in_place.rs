//! For a process that becomes its task by `exec`, as under `--per-rank` and `steprun-starter`.
//!
//! No launcher stays behind to give such a step's hold back. So a small keeper is left beside the
//! task, which starts nothing and only waits for the task and its descendants to end.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{chdir, getpid, setsid};
use steprun_ledger::Ticket;
use steprun_plan::Task;
use steprun_sys::process::{self, End, ProcessHandle};
use steprun_sys::{descriptor, fork};

use super::launch::child;

/// How often the keeper looks for processes that the task has left running. They are not the
/// keeper's children, so no signal says when they end.
const LOOK_INTERVAL: Duration = Duration::from_millis(250);

/// Gives this process the CPU affinity and the memory policy that the plan has for `task`.
pub fn pin(task: &Task) -> Result<()> {
    child::place(task).map_err(|(stage, errno)| anyhow!("cannot {}: {errno}", stage.action()))
}

/// Hands `ticket` to a new keeper, which gives the hold back when this process and everything that
/// it starts have ended.
#[expect(unsafe_code)]
pub fn leave_hold_with_keeper(ticket: Ticket) -> Result<()> {
    let task = ProcessHandle::open(getpid())?;
    // The keeper is a grandchild, so that the task's program has no child that it did not start.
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
    // There is no wait status if the outer launcher has left `SIGCHLD` ignored.
    ensure!(matches!(end, None | Some(End::Exited(0))), "cannot make the rank's keeper");
    ticket.mark_processes();
    std::mem::forget(ticket);
    Ok(())
}

/// Takes the keeper out of the task's session and closes the task's descriptors in it. An outer
/// launcher signals the task's process group, and waits until the task's streams are closed.
#[expect(unsafe_code)]
fn detach() -> Result<()> {
    setsid()?;
    chdir("/")?;
    prctl::set_name(c"stepkeeper")?;
    // SAFETY: no Rust value owns an inherited descriptor. Each one that steprun owns closes on exec.
    unsafe { fork::close_where(descriptor::is_passed_on) }?;
    Ok(fork::silence()?)
}

/// The whole life of the keeper that stays beside `task`.
fn keep_hold(ticket: Ticket, task: &ProcessHandle) -> ! {
    // If the record cannot be watched, the hold still has to last until the task has ended.
    let _ = keep_record_while_task_runs(&ticket, task);
    task.wait_for_end();
    while ticket.has_own_processes() {
        ticket.keep_record();
        std::thread::sleep(LOOK_INTERVAL);
    }
    drop(ticket);
    process::exit_now(0)
}

/// Writes the step's record again whenever someone removes the record, until `task` has ended.
fn keep_record_while_task_runs(ticket: &Ticket, task: &ProcessHandle) -> Result<()> {
    let ProcessHandle::Descriptor(pidfd) = task else { return Ok(()) };
    // The ledger has the kernel send SIGCHLD when a file is removed from the state directory.
    let sigchld = SigSet::from(Signal::SIGCHLD);
    sigchld.thread_block()?;
    let removals = SignalFd::with_flags(&sigchld, SfdFlags::SFD_NONBLOCK)?;
    loop {
        let check_at = ticket.keep_record();
        let timeout = check_at.map(|time| time.saturating_duration_since(Instant::now()).into());
        let mut events =
            [pidfd.as_fd(), removals.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
        ppoll(&mut events, timeout, None)?;
        if events[0].any().unwrap_or(true) {
            return Ok(());
        }
        removals.read_signal()?;
    }
}
