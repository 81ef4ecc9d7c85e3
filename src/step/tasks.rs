//! The tasks' whole life, as the user: prologs, launch, supervision, epilogs and the report.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::{Pid, getpid, setpgid};

use super::processes::Post;
use super::waves::{Programs, Waves};
use super::{Options, Step, mpi};
use crate::allocation::User;
use crate::hold::{Measured, MeasuredGpu};
use crate::launch::child::Heritage;
use crate::launch::export::Environment;
use crate::launch::gate::Released;
use crate::launch::open_files::OpenFileLimit;
use crate::launch::pattern::Names;
use crate::launch::program::Program;
use crate::launch::streams::{Streams, copy_of, null, pipe};
use crate::message::Notice;
use crate::node::meter::GpuMeter;
use crate::supervise::Policy;
use crate::supervise::messages::Messages;
use crate::supervise::outcome::Outcome;
use crate::supervise::watch::Supervisor;
use crate::sys::descriptor::{Tripwire, set_blocking};
use crate::units::Bytes;
use crate::{relay, report};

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
    let mut streams =
        Streams::new(flags, &step.targets, names(step, &name, &environment), post.terminal, tasks)?;
    let mut pmi = mpi::server(step.options, tasks)?;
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

    let mut gate = waves.fork_tasks(&programs, &mut streams, &prolog_outputs, pmi.as_mut())?;
    supervisor.pmi = pmi;
    let first = gate.gather()?[0];
    start_relays(step, post, &mut streams, &mut supervisor)?;
    // With no keeper to do it, the kernel ends the task's children if we are killed.
    let _tripwire = post.launcher.is_none().then(|| Tripwire::for_group(first)).transpose()?;
    step.peers.together(|| streams.files.commit())?;
    drop((streams, prolog_outputs));
    let released = gate.open()?;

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

fn start_relays(
    step: &Step<'_>,
    post: Post<'_>,
    streams: &mut Streams<'_>,
    supervisor: &mut Supervisor<'_>,
) -> Result<()> {
    const NO_PROCESS: &str = "cannot make a process to relay input and output";
    if !streams.gatherer.is_empty() {
        let (reader, writer) = pipe()?;
        set_blocking(&writer, false)?;
        let gatherer = &mut streams.gatherer;
        gatherer.add(reader, Some(String::new()), &copy_of(io::stderr())?, "standard error")?;
        supervisor.gatherer = Some(
            relay::spawn(step.voice, gatherer.descriptors(), || gatherer.run())
                .context(NO_PROCESS)?,
        );
        supervisor.messages.relay = Some(writer);
    }
    if let Some(mut feeder) = streams.take_feeder() {
        let descriptors = feeder.descriptors();
        let feed = || {
            // Only the shell's foreground job may read the terminal.
            let _ = setpgid(Pid::from_raw(0), post.launcher_group);
            feeder.run(step.voice)
        };
        supervisor.feeder = Some(relay::spawn(step.voice, descriptors, feed).context(NO_PROCESS)?);
    }
    supervisor.pty = streams.pty.take();
    Ok(())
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

/// Records what the step used, and says so where that is due.
fn account(
    step: &Step<'_>,
    mut supervisor: Supervisor<'_>,
    status: u8,
    wants_report: bool,
) -> Result<()> {
    let counters = supervisor.cgroups.map(|cgroups| cgroups.counters()).unwrap_or_default();
    let reaped = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let reaped_time = Duration::from_micros(
        (reaped.user_time() + reaped.system_time()).num_microseconds() as u64,
    );
    let readings = supervisor.meter.take().map(|meter| meter.readings()).unwrap_or_default();
    let measured = Measured {
        wall_time: supervisor.started.elapsed(),
        cpu_time: counters.cpu_time.or(Some(reaped_time)),
        peak_memory: counters.peak_memory.or(Some(supervisor.peak_resident)),
        oom_kills: counters.oom_kills,
        status,
        gpus: readings
            .iter()
            .map(|gpu| MeasuredGpu { busy: gpu.busy, peak_memory: gpu.peak_memory })
            .collect(),
    };
    drop(supervisor);
    if counters.oom_kills > Some(0) {
        let figure = |bytes: Option<Bytes>| bytes.map_or("unknown".into(), Bytes::rounded);
        let (limit, peak) = (figure(step.plan.confinement.memory), figure(counters.peak_memory));
        step.voice.say(&Notice::warning(format!(
            "the step ran out of memory, and the kernel killed part of it: limit {limit}, peak {peak}; ask for more with --mem"
        )));
    }
    let usage = step.ticket.usage(&step.plan, &measured);
    if let Err(error) = step.ticket.record_usage(&usage) {
        step.voice.say(&Notice::warning(format!("{error:#}")));
    }
    if wants_report {
        let _ = io::stderr().write_all(report::usage::text(&usage).as_bytes());
    }
    Ok(())
}
