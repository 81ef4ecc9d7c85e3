//! The keeper: a fork of the launcher that starts and supervises the tasks in its stead.
//!
//! Each of the two outlives a `SIGKILL` of the other, ends the tasks, and only then lets go of
//! the hold and the cgroups. Meanwhile the launcher only passes signals on.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getppid, setpgid};
use steprun_sys::process::{self, End};

use super::EndPolicy;
use super::signals::{self, CANCEL, Signals};
use super::watch::is_due;
use crate::exec::relay::terminal::RawMode;

/// How long the keeper has to act on a signal or the time limit before it is sent `CANCEL`.
const PATIENCE: Duration = Duration::from_secs(1);

pub enum KeeperEnd {
    Exited(u8),
    /// It was blocked in [`cancellable`] when this signal came, or else the time limit.
    Cancelled(Option<i32>),
    /// It had not ended long after the time limit, as when a task stops it, and was killed.
    Overdue,
}

/// In the keeper.
pub fn become_keeper(launcher: Pid) -> Result<()> {
    // Out of reach of `kill -9 %1` and `pkill -9 steprun`, which would take both of us.
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    prctl::set_name(c"stepkeeper")?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    ensure!(getppid() == launcher, "the launcher was killed");
    Ok(())
}

/// In the keeper: runs `work`, which can block on a named pipe or a file server. Only a fatal signal
/// ends a wait for the latter, so meanwhile `CANCEL` or the launcher's death kills the keeper.
pub fn cancellable<T>(launcher: Pid, work: impl FnOnce() -> Result<T>) -> Result<T> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    ensure!(getppid() == launcher, "the launcher was killed");
    SigSet::from(CANCEL).thread_unblock()?;
    let result = work();
    SigSet::from(CANCEL).thread_block()?;
    prctl::set_pdeathsig(Signal::SIGCHLD)?;
    result
}

/// How long after the time limit the keeper is killed. The tasks, their output, the epilogs and
/// their end each get a grace period.
pub fn overdue_after(policy: EndPolicy) -> Duration {
    PATIENCE + 4 * (policy.grace + PATIENCE)
}

/// In the launcher. Returns when the keeper has ended. `guard` is a child that is to get `SIGTERM` too.
pub fn forward_signals(
    keeper: Pid,
    guard: Option<Pid>,
    signals: &Signals,
    terminal: Option<&RawMode>,
    policy: EndPolicy,
) -> Result<KeeperEnd> {
    let mut out_of_time_at = policy.time_limit.map(|limit| Instant::now() + limit + PATIENCE);
    let (mut asked_to_end, mut cancel_at, mut kill_at) = (None, None, None);
    loop {
        if out_of_time_at.take_if(|at| is_due(Some(*at))).is_some() {
            cancel_at = Some(Instant::now());
            kill_at = Some(Instant::now() + overdue_after(policy) - PATIENCE);
        }
        if cancel_at.take_if(|at| is_due(Some(*at))).is_some() {
            process::signal(keeper, CANCEL as i32);
        } else if is_due(kill_at) {
            process::signal(keeper, libc::SIGKILL);
            return Ok(KeeperEnd::Overdue);
        }
        let next = [out_of_time_at, cancel_at, kill_at].into_iter().flatten().min();
        match signals.wait(None, next)? {
            None => {}
            Some(libc::SIGCHLD) => match process::reap_if_ended(keeper)?.map(|reaped| reaped.end) {
                None => {}
                Some(End::Exited(status)) => return Ok(KeeperEnd::Exited(status)),
                Some(End::Killed(signal)) if signal == CANCEL as i32 => {
                    return Ok(KeeperEnd::Cancelled(asked_to_end));
                }
                Some(End::Killed(signal)) => {
                    bail!(
                        "the step's keeper was killed by {}, so its tasks were ended",
                        signals::name(signal)
                    )
                }
            },
            Some(libc::SIGTSTP) => {
                process::signal(keeper, libc::SIGTSTP);
                terminal.inspect(|terminal| terminal.leave());
                signals::suspend();
                terminal.inspect(|terminal| terminal.enter());
            }
            Some(signal) => {
                signals.forward(keeper, signal);
                if let (libc::SIGTERM, Some(guard)) = (signal, guard) {
                    process::signal(guard, signal);
                }
                if signals::asks_to_end(signal) {
                    cancel_at.get_or_insert(Instant::now() + PATIENCE);
                    asked_to_end = Some(signal);
                }
            }
        }
    }
}
