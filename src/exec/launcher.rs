//! The launcher: the process that makes a step's cgroups, forks its keeper, and cleans up after it.
//!
//! The launcher and the keeper share the step's hold and cgroups. If either is killed, the other ends
//! the tasks first, and only then removes the cgroups and gives the hold back. While the keeper
//! lives, the launcher does nothing but pass signals on to it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::unistd::{Pid, getpgrp, getpid};
use steprun_plan::message::Notice;
use steprun_sys::fork::fork;
use steprun_sys::process::{self, End};

use super::keeper;
use super::relay::terminal::RawMode;
use super::supervise::descendants::Descendants;
use super::supervise::signals::{self, CANCEL, Signals};
use super::supervise::watch::is_due;
use super::{AdmittedStep, container_tasks, preflight, tell_observer};
use crate::containers::Containers;
use crate::exit;
use crate::spec::EndPolicy;
use crate::step::confine::{Confined, Confiner};

/// How long the keeper has to act on a signal or the time limit. After that the launcher assumes
/// that the keeper is blocked on a file, and sends it `CANCEL`.
const KEEPER_PATIENCE: Duration = Duration::from_secs(1);

/// What the launcher sets up before it forks the keeper, which inherits a copy.
///
/// Each field undoes its work when it is dropped, in this order: the terminal is restored, the
/// step's last processes are killed, and then the step's cgroups are removed.
pub(super) struct Prepared<'a> {
    /// The user's terminal, which `--pty` has put in raw mode.
    pub terminal: Option<RawMode>,
    pub descendants: Descendants<'a>,
    pub cgroups: Confined,
    pub launcher: Pid,
    /// The launcher's process group, which is the job that the user's shell knows.
    pub launcher_group: Pid,
}

/// The result of trying to fork the keeper.
enum Forked<'a> {
    InLauncher {
        prepared: Prepared<'a>,
        keeper: Pid,
    },
    InKeeper(Prepared<'a>),
    /// This signal asked the step to end before the keeper was forked.
    CalledOff(i32),
}

/// Runs an admitted step to its end, and returns its exit status. The hold has been given back by then.
pub fn run(admitted: AdmittedStep<'_>, confiner: &Confiner) -> Result<u8> {
    let step = admitted.step;
    let containers = container_tasks::prepare(step, &admitted.plan, &admitted.ticket.step_id)?;
    let signals = Signals::block()?;
    let job = &step.facts.allocation;
    // Inside a Slurm step, one signal can arrive twice: from Slurm, and from the steprun that called srun.
    if job.parent_step.is_none() && job.slurm.as_ref().is_some_and(|slurm| slurm.within_step) {
        signals.drop_echoes();
    }
    signals.name_canceller(admitted.messages(), step.spec.sweep.detach);

    let outcome = match confine_and_fork(&admitted, confiner, &signals) {
        Ok(Forked::InKeeper(prepared)) => keeper::run(admitted, prepared, containers, &signals),
        Ok(Forked::InLauncher { prepared, keeper }) => {
            follow_keeper(&admitted, prepared, keeper, containers.as_ref(), &signals)
        }
        Ok(Forked::CalledOff(signal)) => Ok(exit::for_signal(signal)),
        Err(error) => Err(error),
    };

    let gpus = admitted.plan.gpus.clone();
    admitted.end_hold(containers);
    tell_observer(step, &gpus, &signals, matches!(outcome, Ok(0)));
    let status = outcome?;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(status)
}

/// Makes the step's cgroups, and forks its keeper.
fn confine_and_fork<'a>(
    admitted: &AdmittedStep<'_>,
    confiner: &Confiner,
    signals: &'a Signals,
) -> Result<Forked<'a>> {
    let step = admitted.step;
    let cgroups = confiner.create(&step.facts.node, &admitted.plan)?;
    if cgroups.may_swap {
        step.logger.say(&Notice::warning(
            "swap extends the memory limit, as the kernel does not count it; boot with swapaccount=1",
        ));
    }
    let prepared = Prepared {
        descendants: Descendants::adopt(signals, admitted.messages())?,
        terminal: preflight::terminal(step.spec)?,
        cgroups,
        launcher: getpid(),
        launcher_group: getpgrp(),
    };
    if let Some(terminal) = &prepared.terminal {
        terminal.enter();
    }
    // A signal that has arrived already must stop the step here. The keeper could start the tasks
    // before the launcher had passed the signal on.
    if let Some(signal) = signals.request_to_end()? {
        return Ok(Forked::CalledOff(signal));
    }
    // SAFETY: the launcher has one thread.
    #[expect(unsafe_code)]
    match unsafe { fork() }.context("cannot make the step's keeper")? {
        Some(keeper) => Ok(Forked::InLauncher { prepared, keeper }),
        None => Ok(Forked::InKeeper(prepared)),
    }
}

/// Waits for the keeper, ends whatever it has left running, and returns the step's exit status.
fn follow_keeper(
    admitted: &AdmittedStep<'_>,
    mut prepared: Prepared<'_>,
    keeper: Pid,
    containers: Option<&Containers>,
    signals: &Signals,
) -> Result<u8> {
    let step = admitted.step;
    admitted.peers.leave_to_keeper();
    // A manager follows SIGTERM with a SIGKILL of every process, the containers' guard included. So
    // in a manager's job the guard gets SIGTERM too, and stops the containers while it still can.
    let guard = match (containers, &step.facts.allocation.job) {
        (Some(Containers { guard: Some(guard), .. }), Some(_)) => Some(guard.pid),
        _ => None,
    };
    let policy = step.spec.ending().policy();
    let end = wait_for_keeper(keeper, guard, signals, prepared.terminal.as_ref(), policy);
    let mut messages = admitted.messages();
    if end.is_err() {
        keeper::warn_of_memory(admitted, &prepared.cgroups.counters(), &mut messages);
    }
    match end? {
        KeeperEnd::Exited(status) => {
            prepared.descendants.spare_all();
            Ok(status)
        }
        KeeperEnd::Cancelled(signal) => Ok(exit::for_signal(signal)),
        KeeperEnd::BlockedAtTimeLimit => {
            let text = "out of time (--time) while waiting for a file: no task started";
            messages.say(Notice::warning(text));
            Ok(exit::OUT_OF_TIME)
        }
        KeeperEnd::Overdue => {
            let text = "out of time (--time), and its keeper has not ended it: killing it";
            messages.say(Notice::warning(text));
            Ok(exit::OUT_OF_TIME)
        }
    }
}

/// How a step's keeper ended.
enum KeeperEnd {
    /// The keeper ended the step, and exited with the step's status.
    Exited(u8),
    /// The keeper was blocked on a file when this signal asked the step to end.
    Cancelled(i32),
    /// The keeper was blocked on a file when the step's time ran out.
    BlockedAtTimeLimit,
    /// The keeper was still there long after the time limit, as when a task has stopped it with
    /// `SIGSTOP`, and the launcher killed it.
    Overdue,
}

/// Returns how long after the time limit the launcher kills the keeper. That allows four grace
/// periods: for the tasks, for their last output, for the epilogs, and for ending the epilogs.
pub fn overdue_after(policy: EndPolicy) -> Duration {
    KEEPER_PATIENCE + 4 * (policy.grace + KEEPER_PATIENCE)
}

/// Passes signals on to the keeper until it has ended. `guard` is a process that also gets `SIGTERM`.
fn wait_for_keeper(
    keeper: Pid,
    guard: Option<Pid>,
    signals: &Signals,
    terminal: Option<&RawMode>,
    policy: EndPolicy,
) -> Result<KeeperEnd> {
    let mut out_of_time_at =
        policy.time_limit.map(|limit| Instant::now() + limit + KEEPER_PATIENCE);
    let mut cancel_at = None;
    let mut kill_at = None;
    let mut asked_to_end = None;
    loop {
        if is_due(out_of_time_at) {
            out_of_time_at = None;
            cancel_at = Some(Instant::now());
            kill_at = Some(Instant::now() + overdue_after(policy) - KEEPER_PATIENCE);
        }
        if is_due(cancel_at) {
            cancel_at = None;
            process::signal(keeper, CANCEL as i32);
        } else if is_due(kill_at) {
            process::signal(keeper, libc::SIGKILL);
            return Ok(KeeperEnd::Overdue);
        }

        let next_deadline = [out_of_time_at, cancel_at, kill_at].into_iter().flatten().min();
        match signals.wait(None, next_deadline)? {
            None => {}
            Some(libc::SIGCHLD) => {
                if let Some(reaped) = process::reap_if_ended(keeper)? {
                    return keeper_end(reaped.end, asked_to_end);
                }
            }
            Some(libc::SIGTSTP) => {
                process::signal(keeper, libc::SIGTSTP);
                suspend(terminal);
            }
            Some(signal) => {
                signals.forward(keeper, signal);
                if let (libc::SIGTERM, Some(guard)) = (signal, guard) {
                    process::signal(guard, signal);
                }
                if signals::asks_to_end(signal) {
                    cancel_at.get_or_insert(Instant::now() + KEEPER_PATIENCE);
                    asked_to_end = Some(signal);
                }
            }
        }
    }
}

/// Interprets the keeper's wait status. `asked_to_end` is the last signal that asked the step to end.
fn keeper_end(end: End, asked_to_end: Option<i32>) -> Result<KeeperEnd> {
    match end {
        End::Exited(status) => Ok(KeeperEnd::Exited(status)),
        End::Killed(signal) if signal == CANCEL as i32 => match asked_to_end {
            Some(signal) => Ok(KeeperEnd::Cancelled(signal)),
            None => Ok(KeeperEnd::BlockedAtTimeLimit),
        },
        End::Killed(signal) => {
            let name = signals::name(signal);
            bail!("the step's keeper was killed by {name}, so its tasks were ended")
        }
    }
}

/// Stops the launcher for Ctrl-Z. The shell gets the terminal back in its normal mode meanwhile.
fn suspend(terminal: Option<&RawMode>) {
    if let Some(terminal) = terminal {
        terminal.leave();
    }
    signals::suspend();
    if let Some(terminal) = terminal {
        terminal.enter();
    }
}
