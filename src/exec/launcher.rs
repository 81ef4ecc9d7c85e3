//! The launcher is the steprun that the user started. It makes a step's cgroups, forks the keeper
//! process, which supervises the tasks, and cleans up after the keeper.
//!
//! The launcher and the keeper share the step's reserved resources and cgroups. If either is
//! killed, the other ends the tasks first, and only then removes the cgroups and releases the
//! resources. While the keeper lives, the launcher does nothing but pass signals on to it.
//!
//! A plain steprun is the launcher of one step, in [`run`]. A sweep is the launcher of all its items,
//! each of which it starts with [`start_beside_others`].

use anyhow::{Context, Result};
use nix::unistd::{Pid, getpgrp, getpid};
use steprun_ledger::Ticket;
use steprun_plan::message::Notice;
use steprun_sys::fork::fork;
use steprun_sys::process::{self, End};

use super::keeper::{self, Prepared};
use super::keeper_watch::KeeperWatch;
pub use super::keeper_watch::overdue_after;
use super::relay::terminal::RawMode;
use super::supervise::descendants::Descendants;
use super::supervise::signals::{self, Signals};
use super::{AdmittedStep, container_tasks, preflight};
use crate::containers::Containers;
use crate::exit;
use crate::multinode::parallel::Peers;
use crate::step::confine::{Confined, Confiner};
use crate::step::facts::Facts;

/// The result of trying to fork the keeper process, which supervises the tasks.
enum Forked<'a> {
    InLauncher {
        prepared: Prepared<'a>,
        keeper: Pid,
    },
    InKeeper(Prepared<'a>),
    /// This signal asked the step to end before the process that starts the tasks was forked.
    CalledOff(i32),
}

/// Blocks all signals in this process, which reads them from the returned value from now on.
pub fn block_signals(facts: &Facts) -> Result<Signals> {
    let signals = Signals::block()?;
    let job = &facts.allocation;
    // Inside a Slurm step, one signal can arrive twice: from Slurm, and from the steprun that called srun.
    if job.parent_step.is_none() && job.slurm.as_ref().is_some_and(|slurm| slurm.within_step) {
        signals.drop_echoes();
    }
    Ok(signals)
}

/// Runs an admitted step to its end, and returns its exit status. The step's resources have been
/// released by then.
pub fn run(admitted: AdmittedStep<'_>, confiner: &Confiner) -> Result<u8> {
    let step = admitted.step;
    let containers = container_tasks::prepare(step, &admitted.plan, &admitted.ticket.step_id)?;
    let signals = block_signals(step.facts)?;
    signals.name_canceller(admitted.messages(), step.spec.sweep.detach);

    let outcome = match confine_and_fork(&admitted, confiner, &signals) {
        Ok(Forked::InKeeper(prepared)) => keeper::run(admitted, prepared, containers, &signals),
        Ok(Forked::InLauncher { prepared, keeper }) => {
            follow_keeper(&admitted, prepared, keeper, containers.as_ref(), &signals)
        }
        Ok(Forked::CalledOff(signal)) => Ok(exit::for_signal(signal)),
        Err(error) => Err(error),
    };

    admitted.end_hold(containers);
    if signals.end_origin().is_some() {
        step.observer.cancelled();
    }
    let status = outcome?;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(status)
}

/// Makes the step's cgroups, and forks the keeper process, which supervises the step's tasks.
fn confine_and_fork<'a>(
    admitted: &AdmittedStep<'_>,
    confiner: &Confiner,
    signals: &'a Signals,
) -> Result<Forked<'a>> {
    let mut prepared = confine(admitted, confiner)?;
    prepared.descendants = Some(Descendants::adopt(signals, admitted.messages())?);
    prepared.terminal = preflight::terminal(admitted.step.spec)?;
    if let Some(terminal) = &prepared.terminal {
        terminal.enter();
    }
    // A signal that has arrived already must stop the step here, before the fork. The child could
    // otherwise start the tasks before this process had passed the signal on.
    if let Some(signal) = signals.request_to_end()? {
        return Ok(Forked::CalledOff(signal));
    }
    match fork_keeper()? {
        Some(keeper) => Ok(Forked::InLauncher { prepared, keeper }),
        None => Ok(Forked::InKeeper(prepared)),
    }
}

/// Makes the step's cgroups, in the process that will clean up after the step.
fn confine<'a>(admitted: &AdmittedStep<'_>, confiner: &Confiner) -> Result<Prepared<'a>> {
    let step = admitted.step;
    let cgroups = confiner.create(&step.facts.node, &admitted.plan)?;
    if cgroups.may_swap {
        step.logger.say(&Notice::warning(
            "swap extends the memory limit, as the kernel does not count it; boot with swapaccount=1",
        ));
    }
    Ok(Prepared {
        terminal: None,
        descendants: None,
        cgroups,
        launcher: getpid(),
        launcher_group: getpgrp(),
    })
}

/// Forks the keeper process, which supervises the tasks. Returns the child's process id in the
/// parent, and `None` in the child.
#[expect(unsafe_code)]
fn fork_keeper() -> Result<Option<Pid>> {
    // SAFETY: this process has one thread.
    unsafe { fork() }.context("cannot make the step's keeper")
}

/// Waits for the keeper process, which supervises the tasks. Then ends whatever it has left
/// running, and returns the step's exit status.
fn follow_keeper(
    admitted: &AdmittedStep<'_>,
    mut prepared: Prepared<'_>,
    keeper: Pid,
    containers: Option<&Containers>,
    signals: &Signals,
) -> Result<u8> {
    admitted.peers.leave_to_keeper();
    // A manager follows SIGTERM with a SIGKILL of every process, including the guard process that
    // ends the step's containers. So in a manager's job the guard gets SIGTERM too, and stops the
    // containers while it still can.
    let guard = match (containers, &admitted.step.facts.allocation.job) {
        (Some(Containers { guard: Some(guard), .. }), Some(_)) => Some(guard.pid),
        _ => None,
    };
    let mut watch = KeeperWatch::new(keeper, admitted);
    let end = wait_for_keeper(&mut watch, guard, signals, prepared.terminal.as_ref())?;
    // If the keeper process, which supervises the tasks, has exited by itself, it has ended all the
    // step's processes.
    if let (End::Exited(_), Some(descendants)) = (end, &mut prepared.descendants) {
        descendants.spare_all();
    }
    watch.status_after(end, &prepared.cgroups)
}

/// Passes signals on to the keeper process, which supervises the tasks, until it has ended.
/// `guard`, the process that ends the step's containers, also gets any `SIGTERM`.
fn wait_for_keeper(
    watch: &mut KeeperWatch,
    guard: Option<Pid>,
    signals: &Signals,
    terminal: Option<&RawMode>,
) -> Result<End> {
    loop {
        watch.act_on_deadlines();
        let Some(signal) = signals.wait(None, watch.next_deadline())? else { continue };
        if signal == libc::SIGCHLD {
            match process::reap_if_ended(watch.pid)? {
                Some(reaped) => return Ok(reaped.end),
                None => continue,
            }
        }
        watch.pass_on(signals, signal);
        match (signal, guard) {
            (libc::SIGTSTP, _) => suspend(terminal),
            (libc::SIGTERM, Some(guard)) => process::signal(guard, signal),
            _ => {}
        }
    }
}

/// Stops this process for Ctrl-Z. The shell gets the terminal back in its normal mode meanwhile.
fn suspend(terminal: Option<&RawMode>) {
    if let Some(terminal) = terminal {
        terminal.leave();
    }
    signals::suspend();
    if let Some(terminal) = terminal {
        terminal.enter();
    }
}

/// What a sweep's process keeps for one of the steps that it runs side by side. Dropping this value
/// removes the step's cgroups and then releases the step's resources, so the step's processes must
/// have ended by then.
pub struct LaunchedStep {
    pub keeper: KeeperWatch,
    pub cgroups: Confined,
    /// Keeps the port of `--mpi=torch` reserved.
    peers: Peers,
    ticket: Ticket,
}

/// Makes the cgroups of a step that has no terminal and no container, and forks the keeper process,
/// which first calls `in_keeper` and then runs the step's tasks. The calling process must be a
/// subreaper, and must watch and reap the keeper.
pub fn start_beside_others(
    admitted: AdmittedStep<'_>,
    confiner: &Confiner,
    signals: &Signals,
    in_keeper: impl FnOnce(&AdmittedStep<'_>),
) -> Result<LaunchedStep> {
    let prepared = confine(&admitted, confiner)?;
    let Some(keeper) = fork_keeper()? else {
        in_keeper(&admitted);
        // `stepctl` signals the process that supervises this step's tasks directly, and not its
        // parent, so only that process can say who has cancelled the step.
        signals.name_canceller(admitted.messages(), admitted.step.spec.sweep.detach);
        keeper::run(admitted, prepared, None, signals)
    };
    let keeper = KeeperWatch::new(keeper, &admitted);
    let AdmittedStep { peers, ticket, .. } = admitted;
    Ok(LaunchedStep { keeper, cgroups: prepared.cgroups, peers, ticket })
}

impl LaunchedStep {
    /// Drops this value without releasing the step's resources or removing its cgroups. Call this
    /// in a forked child that has nothing to do with this step.
    pub fn disown_in_fork(self) {
        self.ticket.close_in_fork();
        std::mem::forget((self.keeper, self.cgroups, self.peers));
    }
}
