//! The tasks' whole life, as the user: prologs, launch, supervision, epilogs and the report.

use std::ffi::OsStr;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::unistd::getpid;
use steprun_discover::machine::meter::GpuMeter;
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;

use super::account::{self, account};
use super::outsider_alarm::OutsiderAlarm;
use super::spawner::Spawner;
use super::start::{Start, start_tasks, with_files};
use super::{Step, SupervisorContext, last_report};
use crate::exec::commands::Commands;
use crate::exec::launch::child::{ChildDefaults, OpenFileLimit};
use crate::exec::launch::export::Environment;
use crate::exec::launch::gate::Released;
use crate::exec::launch::program::Program;
use crate::exec::launch::streams::Streams;
use crate::exec::launch::targets::{Names, enclosing_array, job_field};
use crate::exec::supervise::keeper::cancellable;
use crate::exec::supervise::tasks::Cause;
use crate::exec::supervise::watch::Supervisor;
use crate::exec::supervise::{EndPolicy, descendants};
use crate::exit;
use crate::multinode::outer::{SrunHandoff, variable};
use crate::spec::Remark;

pub fn run(step: &Step<'_>, context: SupervisorContext<'_>) -> Result<u8> {
    let (flags, tasks) = (&step.spec.task, step.plan.tasks.len());
    let user = step.facts.user.as_ref();
    let (mut supervisor, policy) = (supervisor(step, context), step.spec.ending().policy());
    let advance_signal = step.spec.ending.signal;
    let advance_signal = advance_signal.map(|it| it.schedule(policy.time_limit)).transpose()?;
    let commands = cancellable(context.launcher, || {
        let mut commands = Commands::find(step.spec, user, &step.plan, &step.world)?;
        commands.keep_within_parts(&step.facts.node, &step.plan)?;
        if let Some(containers) = context.containers {
            commands.replace_arguments(&containers.commands)?;
        }
        Ok(commands)
    })?;
    let environment = &commands.environment;
    step.targets.ensure_ranks_exist(step.world.tasks)?;
    let job = job_field(&step.facts.allocation, &step.ticket.step_id);
    let name = step.spec.job_name();
    let array = array_fields(step, environment);
    let mut names = Names {
        job: &job,
        step: &step.ticket.step_id,
        name: &name,
        node_rank: step.world.node_rank,
        array: array.as_ref().map(|(id, index)| (id.as_str(), index.as_str())),
        item: flags.item.as_ref(),
    };
    // Each node counts its own steps, so two could have one id, and one file.
    let of_srun = variable("SLURM_STEP_ID").filter(|_| variable(SrunHandoff::VARIABLE).is_some());
    let of_srun = of_srun.map(|id| format!("srun{id}"));
    names.step = of_srun.as_deref().unwrap_or(names.step);
    let streams = with_files(step, context, || {
        Streams::new(flags, step.targets, names, context.terminal, step.world.first_rank, tasks)
    })?;
    let pmi = step.peers.server(&step.tasks_by_node, step.world.node_rank)?;
    let defaults = ChildDefaults {
        parent: getpid(),
        signal_mask: context.signals.original_mask,
        open_files: OpenFileLimit::make_room(
            tasks,
            streams.descriptors_per_task()
                + usize::from(commands.prolog.is_some())
                + usize::from(step.peers.passes_sockets()),
        )?,
        controlling_terminal: controlling_terminal(),
    };
    let spawner = Spawner { step, context, defaults: &defaults, environment };

    let mut prolog_outputs = Vec::new();
    if let Some(program) = &commands.prolog {
        let released;
        (released, prolog_outputs) = spawner.start_prologs(program)?;
        let policy = EndPolicy {
            noun: "task prolog",
            end_on_failure: true,
            wait_after_first: None,
            ends_leftovers: false,
            ..policy
        };
        let outcome = supervisor.watch(&released, policy)?;
        ensure_ran(&released, |_| program)?;
        if let Some(signal) = supervisor.asked_to_end {
            return Ok(exit::for_signal(signal));
        } else if matches!(outcome.cause, Some(Cause::OutOfTime | Cause::LauncherKilled)) {
            return Ok(outcome.status());
        } else if outcome.status() != 0 {
            bail!("a task prolog failed, so no task was started");
        } else if commands.epilog.is_some() {
            supervisor.spared = descendants::children();
        }
    }

    account::keep_interim_record(step, &mut supervisor);
    (supervisor.pmi, supervisor.advance_signal) = (pmi, advance_signal);
    let released = match start_tasks(&spawner, &commands, streams, prolog_outputs, &mut supervisor)?
    {
        Start::Released(released) => released,
        Start::CalledOff(status) => return Ok(status),
    };

    let has_parts = !step.plan.hold.parts.is_empty();
    supervisor.meter = step
        .facts
        .is_metered
        .then(|| GpuMeter::start(&step.facts.node, &step.plan.gpus, has_parts));
    let mut alarm = OutsiderAlarm::new(step.facts, &step.plan);
    supervisor.judge_gpus = Some(Box::new(move |snapshot| alarm.warnings(snapshot)));
    let outcome = supervisor.watch(&released, policy)?;
    supervisor.meter.iter_mut().for_each(GpuMeter::stop);
    let mut srun = match supervisor.pmi.take() {
        Some(mut server) => server.launcher.take(),
        None => step.peers.take_launcher(),
    };
    let is_aborted =
        matches!(outcome.cause, Some(Cause::Aborted(_))) && supervisor.asked_to_end.is_none();
    supervisor.advance_signal = None;
    supervisor.spared.clear();
    let undelivered = supervisor.finish_relays(policy)?;
    let is_tasks_doing = matches!(outcome.cause, None | Some(Cause::TaskEnded));
    let status = undelivered.filter(|_| is_tasks_doing).unwrap_or(outcome.status());
    // A step that saves its work and exits with 0 when it is cancelled is not done.
    let status = match supervisor.asked_to_end {
        Some(signal) if status == 0 && account::is_cancelled(step, supervisor.signals) => {
            exit::for_signal(signal)
        }
        _ => status,
    };
    let result = ensure_ran(&released, |rank| commands.of(rank)).map(|()| status);
    step.status.tasks(&outcome, step.world.first_rank);

    if let Some(containers) = context.containers.filter(|_| commands.epilog.is_some()) {
        // An epilog follows its task's container. The launcher reports a failure.
        let _ = containers.end();
    }
    if let Some(program) = commands.epilog.as_ref().filter(|_| !supervisor.is_orphaned())
        && let Err(error) = run_epilogs(&spawner, program, &mut supervisor, policy)
    {
        let text = format!("the task epilog did not run: {error:#}").replace('\n', "; ");
        supervisor.messages.say(Notice::warning(text));
    }
    if supervisor.killed_leftovers {
        step.spec.listener.remark(&Remark::KilledLeftovers);
    }
    context.terminal.inspect(|terminal| terminal.leave());
    let status = result.as_ref().map_or_else(exit::for_error, |status| *status);
    let usage = account(step, &mut supervisor, status, outcome.cause, context.containers);
    let mut report = String::new();
    if step.spec.step.report || step.facts.config.report {
        // With -K, srun ends the other nodes' tasks as soon as this copy has exited.
        let fails_step = status != 0 && policy.end_on_failure && supervisor.asked_to_end.is_none();
        let ends_all = is_aborted || fails_step;
        report = last_report::text(step, usage, srun.as_mut(), ends_all, &mut supervisor.messages);
    }
    supervisor.say_last(&report)?;
    match srun {
        // The other nodes' tasks would wait for ours for ever.
        Some(srun) if is_aborted && step.world.nodes > 1 => srun.abort(),
        srun => drop(srun.map(crate::pmi::Client::finalize)),
    }
    result
}

fn run_epilogs(
    spawner: &Spawner<'_>,
    program: &Program,
    supervisor: &mut Supervisor<'_>,
    tasks: EndPolicy,
) -> Result<()> {
    // Even a step that is out of time has the grace period for them.
    let least = supervisor.started.elapsed() + tasks.grace;
    let policy = EndPolicy {
        noun: "task epilog",
        time_limit: tasks.time_limit.map(|limit| limit.max(least)),
        end_on_failure: false,
        wait_after_first: None,
        ..tasks
    };
    let released = spawner.start_epilogs(program)?;
    supervisor.watch(&released, policy)?;
    ensure_ran(&released, |_| program)
}

/// What `%A` and `%a` stand for, by the tasks' environment.
fn array_fields(step: &Step<'_>, environment: &Environment) -> Option<(String, String)> {
    let is_in_a_task = step.facts.allocation.parent_step.is_some();
    enclosing_array(
        |name| environment.get(name).and_then(OsStr::to_str).map(String::from),
        step.spec.item.is_some() || is_in_a_task,
    )
}

fn controlling_terminal() -> Option<File> {
    File::open("/dev/tty").ok()
}

fn supervisor<'a>(step: &'a Step<'_>, context: SupervisorContext<'a>) -> Supervisor<'a> {
    let mut messages = step.messages();
    messages.held_back = context.terminal.is_some();
    Supervisor {
        plan: &step.plan,
        first_rank: step.world.first_rank,
        cgroups: context.cgroups,
        signals: context.signals,
        launcher: context.launcher,
        started: Instant::now(),
        messages,
        gatherer: None,
        feeders: Vec::new(),
        spared: Vec::new(),
        advance_signal: None,
        pty: None,
        pmi: None,
        meter: None,
        judge_gpus: None,
        interim: None,
        peak_resident: Bytes(0),
        cpu_time: Duration::ZERO,
        asked_to_end: None,
        killed_leftovers: false,
        give_up_at: None,
    }
}

fn ensure_ran<'p>(released: &Released, program_of: impl Fn(usize) -> &'p Program) -> Result<()> {
    match released.failure() {
        Some(failure) => Err(program_of(failure.rank).rejected(failure.errno).into()),
        None => Ok(()),
    }
}
