//! Running an admitted step: which of our processes does what, and who cleans up after which.

mod account;
mod last_report;
mod outsider_alarm;
mod spawner;
mod start;
mod tasks;

use anyhow::{Context, Result};
use nix::unistd::{Pid, getpgrp, getpid, getppid};
use steprun_ledger::Ticket;
use steprun_plan::Plan;
use steprun_plan::message::{Notice, RefusalKind};
use steprun_sys::fork::fork;

use crate::containers::Containers;
use crate::exec::environment::World;
use crate::exec::launch::targets::Targets;
use crate::exec::relay::terminal::RawMode;
use crate::exec::supervise::descendants::Descendants;
use crate::exec::supervise::keeper::{self, KeeperEnd};
use crate::exec::supervise::messages::Messages;
use crate::exec::supervise::signals::Signals;
use crate::exit;
use crate::multinode::parallel::Peers;
use crate::render::status::StatusStream;
use crate::spec::{Remark, StepSpec};
use crate::step::admit::containers;
use crate::step::admit::preflight::terminal;
use crate::step::confine::{Confined, Confiner};
use crate::step::facts::Facts;

/// A step that has its plan, and holds what it needs.
pub struct Step<'a> {
    pub spec: &'a StepSpec,
    pub targets: &'a Targets,
    pub facts: &'a Facts,
    pub plan: Plan,
    pub world: World,
    pub tasks_by_node: Vec<usize>,
    pub peers: Peers,
    pub status: &'a StatusStream,
    pub ticket: Ticket,
}

/// What the keeper has from the launcher.
#[derive(Clone, Copy)]
pub struct SupervisorContext<'a> {
    pub signals: &'a Signals,
    pub cgroups: &'a Confined,
    /// If the step's command starts a container.
    pub containers: Option<&'a Containers>,
    pub terminal: Option<&'a RawMode>,
    pub launcher: Pid,
    /// The job that the user's shell knows.
    pub launcher_group: Pid,
}

pub fn run(mut step: Step<'_>, confiner: &Confiner) -> Result<u8> {
    let containers = containers::prepare(step.spec, step.facts, &step.plan, &step.ticket.step_id)?;
    let launcher = getpid();
    let signals = Signals::block()?;
    let allocation = &step.facts.allocation;
    if allocation.parent_step.is_none()
        && allocation.slurm.as_ref().is_some_and(|job| job.within_step)
    {
        signals.drop_echoes();
    }
    signals.name_canceller(step.messages(), step.spec.sweep.detach);
    let listener = &step.spec.listener;
    let gpus = step.plan.gpus.clone();
    let outcome = run_and_clean_up(&mut step, confiner, &signals, containers.as_ref());
    end_hold(step, containers, launcher);
    if signals.end_origin().is_some() {
        listener.remark(&Remark::Cancelled);
    } else if !matches!(outcome, Ok(0)) {
        listener.remark(&Remark::FailedOn(gpus));
    }
    let status = outcome?;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(status)
}

/// Gives the hold back once the step's containers have ended. If they may still run, the hold is
/// left to last as long as a process with the step's mark does.
fn end_hold(step: Step<'_>, containers: Option<Containers>, launcher: Pid) {
    let Some(containers) = containers else { return };
    // In the keeper, while the launcher lives: the launcher will see to it.
    if getppid() == launcher {
        std::mem::forget(step.ticket);
    } else if let Err(warning) = containers.end() {
        step.messages().say(warning);
        std::mem::forget(step.ticket);
    }
}

/// Values are dropped from the bottom up: processes end, and then cgroups go.
fn run_and_clean_up(
    step: &mut Step<'_>,
    confiner: &Confiner,
    signals: &Signals,
    containers: Option<&Containers>,
) -> Result<u8> {
    let cgroups = confiner
        .create(&step.facts.node, &step.plan)
        .map_err(exit::refused(RefusalKind::Unconfined))?;
    if cgroups.may_swap {
        step.spec.logger().say(&Notice::warning(
            "swap extends the memory limit, as the kernel does not count it; boot with swapaccount=1",
        ));
    }
    let mut descendants = Descendants::adopt(signals, step.messages())?;
    let terminal = terminal(step.spec)?;
    let terminal = terminal.as_ref().inspect(|terminal| terminal.enter());
    let context = SupervisorContext {
        signals,
        cgroups: &cgroups,
        containers,
        terminal,
        launcher: getpid(),
        launcher_group: getpgrp(),
    };
    // The keeper could release the tasks before we had passed this on.
    if let Some(signal) = signals.request_to_end()? {
        return Ok(exit::for_signal(signal));
    }

    // SAFETY: the launcher has one thread.
    #[expect(unsafe_code)]
    if let Some(keeper) = unsafe { fork() }.context("cannot make the step's keeper")? {
        step.peers.leave_to_keeper();
        // Only a manager follows SIGTERM with a SIGKILL that also takes the containers' guard.
        let guard = match (containers, &step.facts.allocation.job) {
            (Some(Containers { guard: Some(guard), .. }), Some(_)) => Some(guard.pid),
            _ => None,
        };
        let end =
            keeper::forward_signals(keeper, guard, signals, terminal, step.spec.ending().policy());
        let out_of_time = |text: &str| {
            step.messages().say(Notice::warning(format!("out of time (--time){text}")));
            exit::OUT_OF_TIME
        };
        return Ok(
            match end.inspect_err(|_| {
                account::warn_of_memory(step, &cgroups.counters(), &mut step.messages())
            })? {
                KeeperEnd::Exited(status) => {
                    descendants.spare_all();
                    status
                }
                KeeperEnd::Cancelled(Some(signal)) => exit::for_signal(signal),
                KeeperEnd::Cancelled(None) => {
                    out_of_time(" while waiting for a file: no task started")
                }
                KeeperEnd::Overdue => out_of_time(", and its keeper has not ended it: killing it"),
            },
        );
    }

    descendants = Descendants::adopt(signals, step.messages())?;
    let outcome = set_up_keeper(context).and_then(|()| tasks::run(step, context));
    drop(descendants);
    cgroups.leave_to_launcher();
    outcome
}

impl Step<'_> {
    /// Its lines name the step, since steps side by side share a terminal or a log.
    pub fn messages(&self) -> Messages {
        let (id, name) = (&self.ticket.step_id, self.spec.step_name());
        Messages::new(self.spec.logger(), format!("step {id} ({name})"))
    }
}

fn set_up_keeper(context: SupervisorContext<'_>) -> Result<()> {
    keeper::become_keeper(context.launcher)?;
    // Before it opens the tasks' files, so that `-i /dev/nvidia3` is no way past the device filter.
    context.cgroups.move_keeper(None).map_err(exit::refused(RefusalKind::Unconfined))
}
