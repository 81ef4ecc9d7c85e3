//! The tasks' whole life, as the user: prologs, launch, supervision, epilogs and the report.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use nix::unistd::getpid;

use super::account::account;
use super::processes::Post;
use super::start::start_tasks;
use super::waves::{Programs, Waves};
use super::{Options, Step, mpi};
use crate::allocation::User;
use crate::launch::child::Heritage;
use crate::launch::export::Environment;
use crate::launch::open_files::OpenFileLimit;
use crate::launch::pattern::Names;
use crate::launch::program::Program;
use crate::launch::released::Released;
use crate::launch::streams::{Streams, null};
use crate::node::meter::GpuMeter;
use crate::supervise::Policy;
use crate::supervise::messages::Messages;
use crate::supervise::outcome::Outcome;
use crate::supervise::watch::Supervisor;
use crate::sys::descriptor::Tripwire;
use crate::units::Bytes;

pub fn run(step: &Step<'_>, post: Post<'_>) -> Result<u8> {
    let (flags, tasks) = (&step.options.task, step.plan.tasks.len());
    let mut environment = enter_surroundings(step.options, step.allocation.user.as_ref())?;
    let programs = Programs::find(step, &environment)?;
    let find_hook =
        |name: &OsString| Program::find(std::slice::from_ref(name), environment.get("PATH"));
    let prolog = flags.task_prolog.as_ref().map(find_hook).transpose()?;
    let epilog = flags.task_epilog.as_ref().map(find_hook).transpose()?;
    if let Some(list) = &flags.export {
        environment.export(list, &step.plan.tasks[0].env)?;
    }

    step.targets.ensure_ranks_exist(step.world.tasks)?;
    let name = step.options.step_name();
    let streams =
        Streams::new(flags, &step.targets, names(step, &name, &environment), post.terminal, tasks)?;
    let pmi = mpi::server(step.options, tasks)?;
    let heritage = Heritage {
        parent: getpid(),
        signal_mask: post.signals.original_mask,
        open_files: OpenFileLimit::make_room(
            tasks,
            streams.descriptors_per_task()
                + usize::from(prolog.is_some())
                + usize::from(pmi.is_some()),
        )?,
        controlling_terminal: controlling_terminal(),
    };
    let waves = Waves { step, post, heritage: &heritage, environment: &environment };
    let mut supervisor = supervisor(step, post);
    let policy = step.options.ending().policy();

    let mut prolog_outputs = Vec::new();
    if let Some(program) = &prolog {
        let released;
        (released, prolog_outputs) = waves.start_prologs(program)?;
        let policy =
            Policy { noun: "task prolog", end_on_failure: true, wait_after_first: None, ..policy };
        let outcome = watch(&mut supervisor, &released, policy, |_| program)?;
        if outcome.status() == crate::exit::OUT_OF_TIME || supervisor.asked_to_end {
            return Ok(outcome.status().max(1));
        } else if outcome.status() != 0 {
            bail!("a task prolog failed, so no task was started");
        }
    }

    supervisor.pmi = pmi;
    let released = start_tasks(&waves, &programs, streams, prolog_outputs, &mut supervisor)?;
    // With no keeper to do it, the kernel ends the task's children if we are killed.
    let _tripwire =
        post.launcher.is_none().then(|| Tripwire::for_group(released.pids[0])).transpose()?;

    let wants_report = step.options.step.report || step.config.report;
    supervisor.meter = wants_report.then(|| GpuMeter::start(step.node, &step.plan.gpus));
    let outcome = watch(&mut supervisor, &released, policy, |rank| programs.of(rank));
    supervisor.meter.iter_mut().for_each(GpuMeter::stop);
    supervisor.pmi = None;
    let undelivered = supervisor.finish_relays(policy)?;
    let outcome = outcome?;
    let status = undelivered.filter(|_| outcome.cause.is_none()).unwrap_or(outcome.status());
    step.status.tasks(&outcome, step.world.first_rank);

    if let Some(program) = epilog.as_ref().filter(|_| !supervisor.is_orphaned()) {
        // Even a step that is out of time has the grace period for them.
        let time_limit =
            policy.time_limit.map(|limit| limit.max(supervisor.started.elapsed() + policy.grace));
        let policy = Policy {
            noun: "task epilog",
            time_limit,
            end_on_failure: false,
            wait_after_first: None,
            ..policy
        };
        watch(&mut supervisor, &waves.start_epilogs(program)?, policy, |_| program)?;
    }
    post.terminal.inspect(|terminal| terminal.leave());
    account(step, supervisor, status, wants_report)?;
    Ok(status)
}

/// Changes to the tasks' directory, and returns the environment that they start from.
pub fn enter_surroundings(options: &Options, user: Option<&User>) -> Result<Environment> {
    let mut environment = match user {
        Some(user) => {
            Environment::from_pairs(user.env.iter().map(|(name, value)| (name, Some(value))))?
        }
        None => {
            Environment::from_pairs(std::env::vars_os().map(|(name, value)| (name, Some(value))))?
        }
    };
    if options.inputs.allocation.as_deref() == Some(Path::new("-")) {
        nix::unistd::dup2_stdin(null()?)?;
    }
    for directory in user.and_then(|user| user.cwd.as_ref()).into_iter().chain(&options.task.chdir)
    {
        std::env::set_current_dir(directory)
            .with_context(|| format!("cannot work in {}", directory.display()))?;
        environment.set("PWD".as_ref(), Some(std::env::current_dir()?.as_os_str()))?;
    }
    Ok(environment)
}

fn names<'a>(step: &'a Step<'_>, name: &'a str, environment: &'a Environment) -> Names<'a> {
    let variable = |name| environment.get(name).and_then(OsStr::to_str);
    Names {
        job: step.allocation.job.as_deref().unwrap_or("0"),
        step: &step.ticket.step_id,
        name,
        node_rank: step.world.node_rank,
        array: variable("SLURM_ARRAY_JOB_ID").zip(variable("SLURM_ARRAY_TASK_ID")),
    }
}

fn controlling_terminal() -> Option<File> {
    File::open("/dev/tty").ok()
}

fn supervisor<'a>(step: &'a Step<'_>, post: Post<'a>) -> Supervisor<'a> {
    let mut messages = Messages::new(step.voice);
    messages.held_back = post.terminal.is_some();
    Supervisor {
        plan: &step.plan,
        first_rank: step.world.first_rank,
        cgroups: post.cgroups,
        signals: post.signals,
        launcher: post.launcher,
        started: Instant::now(),
        messages,
        gatherer: None,
        feeder: None,
        pty: None,
        pmi: None,
        meter: None,
        peak_resident: Bytes(0),
        asked_to_end: false,
    }
}

fn watch<'p>(
    supervisor: &mut Supervisor<'_>,
    released: &Released,
    policy: Policy,
    program_of: impl Fn(usize) -> &'p Program,
) -> Result<Outcome> {
    let outcome = supervisor.watch(released, policy)?;
    match released.failure() {
        Some(failure) => Err(program_of(failure.rank).rejected(failure.errno).into()),
        None => Ok(outcome),
    }
}
