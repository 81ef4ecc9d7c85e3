//! Which of our processes does what, and who cleans up whichever of them is killed.

use anyhow::{Context, Result, anyhow};
use nix::unistd::{Pid, getpgrp, getpid};

use super::{Options, Step, tasks};
use crate::confine::{Host, StepCgroups};
use crate::exit;
use crate::launch::{child, identity};
use crate::message::Refusal;
use crate::relay::terminal::RawMode;
use crate::supervise::descendants::Descendants;
use crate::supervise::keeper;
use crate::supervise::signals::Signals;
use crate::sys::process;

/// Where the process that supervises the tasks stands.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub signals: &'a Signals,
    pub cgroups: Option<&'a StepCgroups>,
    pub terminal: Option<&'a RawMode>,
    /// The launcher, if this process is its keeper.
    pub launcher: Option<Pid>,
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
    let mut descendants = Descendants::adopt(signals, step.voice)?;
    let terminal = terminal(step.options)?;
    let terminal = terminal.as_ref().inspect(|terminal| terminal.enter());
    let post = Post {
        signals,
        cgroups: cgroups.as_ref(),
        terminal,
        launcher: None,
        launcher_group: getpgrp(),
    };
    if !needs_keeper(&step) && cgroups.is_none() && !descendants.has_strangers() {
        return tasks::run(&step, post);
    }

    let launcher = getpid();
    if let Some(keeper) = process::fork().context("cannot make the step's keeper")? {
        step.peers.leave_to_keeper();
        let status = keeper::attend(keeper, signals, terminal)?;
        descendants.spare_all();
        return Ok(status);
    }

    descendants = Descendants::adopt(signals, step.voice)?;
    let outcome = settle_in(&step, post, launcher)
        .and_then(|()| tasks::run(&step, Post { launcher: Some(launcher), ..post }));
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

/// A lone task that holds nothing can do without one, which saves a fork.
fn needs_keeper(step: &Step<'_>) -> bool {
    let flags = &step.options.task;
    step.plan.tasks.len() > 1
        || !step.plan.hold.is_empty()
        || step.allocation.user.is_some()
        || flags.pty
        || flags.task_prolog.is_some()
        || flags.task_epilog.is_some()
}

fn settle_in(step: &Step<'_>, post: Post<'_>, launcher: Pid) -> Result<()> {
    if let Some(user) = &step.allocation.user {
        // From inside, so that `-i /dev/nvidia3` is no way past the device filter.
        if let Some(cgroups) = post.cgroups {
            child::enter(&cgroups.step_entrance()?, false)
                .map_err(|errno| anyhow!("cannot enter the step's cgroup: {errno}"))?;
        }
        identity::become_user(user)?;
    }
    keeper::take_post(launcher)
}
