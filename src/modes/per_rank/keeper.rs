//! The process that keeps the hold of a `--per-rank` step, whose launcher becomes the task.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl;
use nix::unistd::{chdir, getpid, setsid};
use steprun_ledger::Ticket;
use steprun_sys::process::{self, End, ProcessHandle};
use steprun_sys::{descriptor, fork};

/// Leaves the ticket with a keeper, which gives it back when this process and all that it starts
/// have ended.
#[expect(unsafe_code)]
pub fn start(ticket: Ticket) -> Result<()> {
    let rank = ProcessHandle::open(getpid())?;
    // By two forks, so that the program has no child that it did not start.
    // SAFETY: this process has one thread, and so has its child.
    let fork = || unsafe { fork::fork() };
    let Some(middle) = fork().context("cannot make the rank's keeper")? else {
        match detach().and_then(|()| Ok(fork()?)) {
            Ok(None) => keep(ticket, &rank),
            forked => process::exit_now(forked.is_err().into()),
        }
    };
    let end = process::reap(middle).ok().flatten().map(|reaped| reaped.end);
    // There is no status if the launcher left SIGCHLD ignored.
    ensure!(matches!(end, None | Some(End::Exited(0))), "cannot make the rank's keeper");
    ticket.mark_processes();
    std::mem::forget(ticket);
    Ok(())
}

/// The outer launcher waits until the rank's streams and sockets are closed, and signals its group.
#[expect(unsafe_code)]
fn detach() -> Result<()> {
    setsid()?;
    chdir("/")?;
    prctl::set_name(c"stepkeeper")?;
    // SAFETY: no value owns those, since all that we open or claim closes on exec.
    unsafe { fork::close_where(descriptor::is_passed_on) }?;
    Ok(fork::silence()?)
}

fn keep(ticket: Ticket, rank: &ProcessHandle) -> ! {
    rank.wait_for_end();
    // What the rank leaves running is not our child, so nothing tells us when it ends.
    while ticket.has_own_processes() {
        std::thread::sleep(Duration::from_millis(250));
    }
    drop(ticket);
    process::exit_now(0)
}
