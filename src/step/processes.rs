//! Which of our processes does what, and who cleans up whichever of them is killed.

use anyhow::{Context, Result, anyhow};
use nix::unistd::{Pid, getpgrp, getpid};

use super::{Options, Step, tasks};
use crate::confine::{Host, StepCgroups};
use crate::exit;
use crate::launch::{child, identity};
use crate::message::{Notice, Refusal};
use crate::relay::terminal::RawMode;
use crate::supervise::descendants::Descendants;
use crate::supervise::keeper::{self, KeeperEnd};
use crate::supervise::messages::Messages;
use crate::supervise::signals::Signals;
use crate::sys::process;

/// What the keeper has from the launcher.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub signals: &'a Signals,
    pub cgroups: Option<&'a StepCgroups>,
    pub terminal: Option<&'a RawMode>,
    pub launcher: Pid,
    /// The job that the user's shell knows.
    pub launcher_group: Pid,
}

/// There is no `host` only if the plan confines nothing.
pub fn run(step: Step<'_>, host: Option<&Host>) -> Result<u8> {
    let signals = Signals::block()?;
    let status = run_and_clean_up(step, host, &signals)?;
    if status == exit::for_signal(libc::SIGINT) {
        signals.die_if_interrupted();
    }
    Ok(status)
}

/// Values are dropped from the bottom up: processes end, then cgroups go, and the hold goes last.
fn run_and_clean_up(step: Step<'_>, host: Option<&Host>, signals: &Signals) -> Result<u8> {
    let cgroups = host.map_or(Ok(None), |host| StepCgroups::create(host, step.node, &step.plan))?;
    step.voice.say_all(&cgroups.as_ref().and_then(StepCgroups::warning));
    let mut descendants = Descendants::adopt(signals, step.messages())?;
    let terminal = terminal(step.options)?;
    let terminal = terminal.as_ref().inspect(|terminal| terminal.enter());
    let post = Post {
        signals,
        cgroups: cgroups.as_ref(),
        terminal,
        launcher: getpid(),
        launcher_group: getpgrp(),
    };
    // The keeper could release the tasks before we had passed this on.
    if let Some(signal) = signals.request_to_end()? {
        return Ok(exit::for_signal(signal));
    }

    if let Some(keeper) = process::fork().context("cannot make the step's keeper")? {
        step.peers.leave_to_keeper();
        let out_of_time = |text: &str| {
            step.messages().say(Notice::warning(format!("out of time (--time){text}")));
            exit::OUT_OF_TIME
        };
        return Ok(
            match keeper::attend(keeper, signals, terminal, step.options.ending().policy())? {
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
    let outcome = settle_in(&step, post).and_then(|()| tasks::run(&step, post));
    drop(descendants);
    if step.allocation.user.is_some() {
        // We are inside them, and no longer root. The launcher removes them.
        std::mem::forget(cgroups);
    }
    outcome
}

pub fn terminal(options: &Options) -> Result<Option<RawMode>, Refusal> {
    options.task.pty.then(RawMode::prepare).transpose().map_err(|_| {
        Refusal::new("--pty needs a terminal on standard input")
            .remedy("for unbuffered output alone, use -u")
    })
}

impl Step<'_> {
    /// Its lines name the step, since steps side by side share a terminal or a log.
    pub fn messages(&self) -> Messages {
        let (id, name) = (&self.ticket.step_id, self.options.step_name());
        Messages::new(self.voice, format!("step {id} ({name})"))
    }
}

fn settle_in(step: &Step<'_>, post: Post<'_>) -> Result<()> {
    if let Some(user) = &step.allocation.user {
        // From inside, so that `-i /dev/nvidia3` is no way past the device filter.
        if let Some(cgroups) = post.cgroups {
            child::enter(&cgroups.step_entrance()?, false)
                .map_err(|errno| anyhow!("cannot enter the step's cgroup: {errno}"))?;
        }
        // It may ask a directory server for the user's groups.
        keeper::cancellable(post.launcher, || identity::become_user(user))?;
    }
    keeper::take_post(post.launcher)
}
