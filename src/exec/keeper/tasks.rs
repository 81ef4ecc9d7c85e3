//! Takes a step's tasks through their whole life: runs the prologs, starts and supervises the
//! tasks, runs the epilogs, and prints the report.

use std::ffi::OsStr;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::getpid;
use steprun_discover::machine::meter::GpuMeter;
use steprun_plan::units::Bytes;
use steprun_pmi as pmi;
use steprun_sys::process::End;

use super::hooks::{self, PrologEnd};
use super::outsider_alarm::OutsiderAlarm;
use super::spawner::{Spawner, ensure_ran};
use super::start::{TasksStart, open_files, start_tasks};
use super::{KeeperContext, account, cancellable, last_report};
use crate::exec::AdmittedStep;
use crate::exec::commands::Commands;
use crate::exec::launch::child::{ChildDefaults, OpenFileLimit};
use crate::exec::launch::export::Environment;
use crate::exec::launch::gate::Released;
use crate::exec::launch::streams::Streams;
use crate::exec::supervise::descendants;
use crate::exec::supervise::tasks::{Cause, StepOutcome};
use crate::exec::supervise::watch::Supervisor;
use crate::exit;
use crate::multinode::outer::{SrunHandoff, variable};
use crate::spec::targets::{Names, enclosing_array, job_field};
use crate::step::observer::TaskEnd;

/// Starts the step's tasks, and returns the step's exit status when they have all ended.
pub fn run(admitted: &AdmittedStep<'_>, context: KeeperContext<'_>) -> Result<u8> {
    let AdmittedStep { step, plan, world, peers, .. } = admitted;
    let policy = step.end_policy(plan);
    let mut supervisor = new_supervisor(admitted, context);
    let advance_signal = match step.spec.ending.signal {
        Some(signal) => Some(signal.schedule(policy.time_limit)?),
        None => None,
    };

    // Everything that can fail is found or opened before any process is forked.
    let commands = cancellable(context.launcher, || find_commands(admitted, context))?;
    // The tasks' arguments and environment are never freed. A task that shares this process's memory
    // reads them until its `exec` is done, and after a fork, freeing them would cost page faults.
    let commands = ManuallyDrop::new(commands);
    step.targets.ensure_ranks_exist(world.tasks)?;
    let fields = FileNameFields::of(admitted, &commands.environment);
    let names = fields.names(admitted);
    let streams = open_files(admitted, context, || {
        let flags = &step.spec.task;
        Streams::new(
            flags,
            step.targets,
            names,
            context.terminal,
            world.first_rank,
            plan.tasks.len(),
        )
    })?;
    let pmi_server = peers.server(&admitted.tasks_by_node, world.node_rank)?;
    let descriptors_per_task = streams.descriptors_per_task()
        + usize::from(commands.prolog.is_some())
        + usize::from(peers.passes_sockets());
    let defaults = ChildDefaults {
        parent: getpid(),
        signal_mask: context.signals.original_mask,
        open_files: OpenFileLimit::make_room(plan.tasks.len(), descriptors_per_task)?,
        controlling_terminal: File::open("/dev/tty").ok(),
    };
    let spawner =
        Spawner { admitted, context, defaults: &defaults, environment: &commands.environment };

    let mut prolog_outputs = Vec::new();
    if let Some(program) = &commands.prolog {
        match hooks::run_prologs(&spawner, program, &mut supervisor, policy)? {
            PrologEnd::Succeeded(outputs) => prolog_outputs = outputs,
            PrologEnd::CalledOff(status) => return Ok(status),
        }
        // A daemon that a prolog has started may be meant for the epilog to stop, so it is not
        // killed when the tasks end.
        if commands.epilog.is_some() {
            supervisor.spared = descendants::children();
        }
    }

    account::keep_interim_record(admitted, context.invocation, &mut supervisor);
    supervisor.pmi = pmi_server;
    supervisor.advance_signal = advance_signal;
    let released = match start_tasks(&spawner, &commands, streams, prolog_outputs, &mut supervisor)?
    {
        TasksStart::Released(released) => released,
        TasksStart::CalledOff(status) => return Ok(status),
    };

    watch_gpus(admitted, &mut supervisor);
    let outcome = supervisor.watch(&released, policy)?;
    finish(&spawner, &commands, &released, &outcome, &mut supervisor)
}

/// Does all that follows the end of the last task, and returns the step's exit status.
fn finish(
    spawner: &Spawner<'_>,
    commands: &Commands,
    released: &Released,
    outcome: &StepOutcome,
    supervisor: &mut Supervisor<'_>,
) -> Result<u8> {
    let Spawner { admitted, context, .. } = *spawner;
    let step = admitted.step;
    let policy = step.end_policy(&admitted.plan);
    if let Some(meter) = &mut supervisor.meter {
        meter.stop();
    }
    let mut srun = match supervisor.pmi.take() {
        Some(mut server) => server.launcher.take(),
        None => admitted.peers.take_launcher(),
    };
    let was_aborted =
        matches!(outcome.cause, Some(Cause::Aborted(_))) && supervisor.asked_to_end.is_none();
    supervisor.advance_signal = None;
    supervisor.spared.clear();

    let status_of_lost_output = supervisor.finish_relays(policy)?;
    let status = exit_status(admitted, supervisor, outcome, status_of_lost_output);
    let result = ensure_ran(released, |rank| commands.of(rank)).map(|()| status);
    tell_task_ends(admitted, outcome);

    if let Some(program) = &commands.epilog {
        // An epilog must run after its task's container has ended. If a container cannot be ended,
        // this process's parent reports that later.
        if let Some(containers) = context.containers {
            let _ = containers.end();
        }
        if !supervisor.is_orphaned() {
            hooks::run_epilogs(spawner, program, supervisor, policy);
        }
    }
    if supervisor.killed_leftovers {
        step.observer.killed_leftovers();
    }
    if let Some(terminal) = context.terminal {
        terminal.leave();
    }

    let status = result.as_ref().map_or_else(exit::for_error, |status| *status);
    let usage = account::record_usage(admitted, supervisor, status, outcome.cause, context);
    let mut report = String::new();
    if step.spec.step.report || step.facts.config.report {
        // With -K, srun kills the other nodes' tasks as soon as this node's steprun has exited.
        let fails_step = status != 0 && policy.end_on_failure && supervisor.asked_to_end.is_none();
        let ends_all = was_aborted || fails_step;
        report =
            last_report::text(admitted, usage, srun.as_mut(), ends_all, &mut supervisor.messages);
    }
    supervisor.say_last(&report)?;
    if let Some(srun) = srun {
        part_from_srun(srun, was_aborted && admitted.world.nodes > 1);
    }
    result
}

/// Closes this node's PMI connection to `srun`. After a task's `MPI_Abort`, the other nodes' tasks
/// would wait for this node's for ever, so `aborts` has `srun` end them.
fn part_from_srun(srun: pmi::Client, aborts: bool) {
    if aborts {
        srun.abort();
    } else {
        let _ = srun.finalize();
    }
}

/// Returns the step's exit status. `status_of_lost_output` is set if the tasks' output could not all
/// be written.
fn exit_status(
    admitted: &AdmittedStep<'_>,
    supervisor: &Supervisor<'_>,
    outcome: &StepOutcome,
    status_of_lost_output: Option<u8>,
) -> u8 {
    let status = match (outcome.cause, status_of_lost_output) {
        (None | Some(Cause::TaskEnded), Some(status)) => status,
        _ => outcome.status(),
    };
    // A task that is cancelled may save its work and exit with 0. Its step has not succeeded.
    match supervisor.asked_to_end {
        Some(signal) if status == 0 && account::is_cancelled(admitted, supervisor.signals) => {
            exit::for_signal(signal)
        }
        _ => status,
    }
}

fn tell_task_ends(admitted: &AdmittedStep<'_>, outcome: &StepOutcome) {
    for (rank, task) in (admitted.world.first_rank..).zip(&outcome.tasks) {
        admitted.step.observer.task_ended(&TaskEnd {
            rank,
            status: task.status(),
            signal: match task.end {
                End::Killed(signal) => Some(signal),
                End::Exited(_) => None,
            },
            ended_by_steprun: task.ended_by_steprun,
            out_of_memory: task.out_of_memory,
        });
    }
}

/// Finds each task's program, and enters the tasks' directory.
fn find_commands(admitted: &AdmittedStep<'_>, context: KeeperContext<'_>) -> Result<Commands> {
    let AdmittedStep { step, plan, world, .. } = admitted;
    let mut commands = Commands::find(*step, plan, world)?;
    commands.keep_within_parts(&step.facts.node, plan)?;
    if let Some(containers) = context.containers {
        commands.replace_arguments(&containers.commands)?;
    }
    Ok(commands)
}

/// Makes `supervisor` measure the step's GPUs, and warn of processes outside steprun on them, if
/// the step asks for that.
fn watch_gpus<'a>(admitted: &'a AdmittedStep<'_>, supervisor: &mut Supervisor<'a>) {
    let facts = admitted.step.facts;
    let plan = &admitted.plan;
    if facts.is_metered {
        let has_parts = !plan.hold.parts.is_empty();
        supervisor.meter = Some(GpuMeter::start(&facts.node, &plan.gpus, has_parts));
    }
    let mut alarm = OutsiderAlarm::new(facts, plan);
    supervisor.judge_gpus = Some(Box::new(move |snapshot| alarm.warnings(snapshot)));
}

/// The values of the `%` fields in the file names of `-i`, `-o` and `-e`.
struct FileNameFields {
    job: String,
    step: String,
    name: String,
    /// The values of `%A` and `%a`, in a sweep or a Slurm job array.
    array: Option<(String, String)>,
}

impl FileNameFields {
    fn of(admitted: &AdmittedStep<'_>, tasks_environment: &Environment) -> Self {
        let step = admitted.step;
        let step_id = &admitted.ticket.step_id;
        let is_in_a_task = step.facts.allocation.parent_step.is_some();
        Self {
            job: job_field(&step.facts.allocation, step_id),
            // Each node numbers its own steps, so two steps on different nodes could have one id
            // and write one file. A step of several nodes therefore uses Slurm's id.
            step: match (variable(SrunHandoff::VARIABLE), variable("SLURM_STEP_ID")) {
                (Some(_), Some(slurm_id)) => format!("srun{slurm_id}"),
                _ => step_id.clone(),
            },
            name: step.spec.job_name(),
            array: enclosing_array(
                |name| tasks_environment.get(name).and_then(OsStr::to_str).map(String::from),
                step.item.is_some() || is_in_a_task,
            ),
        }
    }

    fn names<'a>(&'a self, admitted: &AdmittedStep<'a>) -> Names<'a> {
        Names {
            job: &self.job,
            step: &self.step,
            name: &self.name,
            node_rank: admitted.world.node_rank,
            array: self.array.as_ref().map(|(id, index)| (id.as_str(), index.as_str())),
            item: admitted.step.item.map(|item| &item.files),
        }
    }
}

fn new_supervisor<'a>(
    admitted: &'a AdmittedStep<'_>,
    context: KeeperContext<'a>,
) -> Supervisor<'a> {
    let mut messages = admitted.messages();
    // While the terminal is in raw mode, a message would garble the task's screen.
    messages.held_back = context.terminal.is_some();
    Supervisor {
        plan: &admitted.plan,
        ticket: &admitted.ticket,
        first_rank: admitted.world.first_rank,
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
