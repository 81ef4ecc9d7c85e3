//! Starts all of a step's tasks or none, with the processes that relay their input and output.

use std::fs::File;
use std::io::{self, Write};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::unistd::{Pid, setpgid};
use steprun_plan::message::Notice;
use steprun_sys::descriptor::set_blocking;

use super::KeeperContext;
use super::cancellable;
use super::spawner::{Spawner, apply_prolog_output};
use crate::exec::AdmittedStep;
use crate::exec::commands::Commands;
use crate::exec::launch::child::{Child, Image};
use crate::exec::launch::gate::{Gate, Released};
use crate::exec::launch::streams::{Streams, copy_of, pipe};
use crate::exec::relay;
use crate::exec::supervise::watch::Supervisor;
use crate::exit;

/// After a fork, the kernel copies each page that the parent process writes to. Preparing this many
/// tasks first, and then forking them all, keeps that copying small.
const BATCH: usize = 32;

/// The result of trying to start a step's tasks.
pub enum TasksStart {
    /// Every task is running.
    Released(Released),
    /// The step was ended while its tasks were being set up, and exits with this status.
    CalledOff(u8),
}

/// A task whose streams are open, and that has not been forked yet.
struct PreparedTask<'a> {
    rank: usize,
    child: Child<'a>,
    image: Rc<Image<'a>>,
}

/// Text that a task's prolog wants printed on the task's standard output.
struct PrologText {
    text: Vec<u8>,
    /// The task's standard output, or `None` if the task uses steprun's own.
    output: Option<Rc<File>>,
}

/// Forks every task, and lets them all exec once all are set up, here and on the step's other nodes.
/// If anything fails before then, no task's program runs.
pub fn start_tasks(
    spawner: &Spawner<'_>,
    commands: &Commands,
    mut streams: Streams<'_>,
    prolog_outputs: Vec<Rc<File>>,
    supervisor: &mut Supervisor<'_>,
) -> Result<TasksStart> {
    let Spawner { admitted, defaults, context, .. } = *spawner;
    let tasks = admitted.plan.tasks.len();
    let mut gate = Gate::new(defaults)?;
    let mut prolog_outputs = prolog_outputs.into_iter();
    let mut prolog_texts = Vec::new();
    let mut batch = Vec::new();
    for rank in 0..tasks {
        let (child, mut variables) = open_files(admitted, context, || {
            spawner.prepare(rank, &mut streams, supervisor.pmi.as_mut())
        })?;
        if let Some(output) = prolog_outputs.next() {
            let text = apply_prolog_output(&output, &child, &mut variables)?;
            prolog_texts.push(PrologText { text, output: child.stdio[1].clone() });
        }
        // Tasks are forked in batches. A task with file descriptors of its own ends its batch, so
        // that few descriptors are open at a time.
        let is_last = rank + 1 == tasks;
        let ends_batch = is_last || child.has_own_descriptors() || batch.len() + 1 == BATCH;
        let image = Image::new(commands.of(rank), spawner.environment.with(variables));
        batch.push(PreparedTask { rank, child, image: Rc::new(image) });
        if !ends_batch {
            continue;
        }
        for PreparedTask { rank, child, image } in &batch {
            spawner.fork_task(&mut gate, *rank, child, image)?;
        }
        batch.clear();
        if is_last {
            spawner.gather(&mut gate)?;
        }
        if let Some(status) = called_off(admitted, supervisor)? {
            return Ok(TasksStart::CalledOff(status));
        }
    }

    start_relays(spawner, &mut streams, supervisor)
        .context("cannot make a process to relay input and output")?;
    cancellable(context.launcher, || {
        // Committing the output files truncates them, so the text that the task prologs want
        // printed is written only afterwards.
        admitted.peers.together(supervisor.pmi.as_mut(), || streams.files.commit())?;
        print_prolog_texts(prolog_texts).context("cannot write what the task prolog prints")
    })?;
    // The wait for the other nodes may have been long, so check once more whether a signal has
    // asked the step to end.
    if let Some(status) = called_off(admitted, supervisor)? {
        return Ok(TasksStart::CalledOff(status));
    }
    drop(streams);
    gate.open().map(TasksStart::Released)
}

fn print_prolog_texts(texts: Vec<PrologText>) -> Result<()> {
    for PrologText { text, output } in texts {
        match output.as_deref() {
            Some(mut file) => file.write_all(&text)?,
            None => copy_of(io::stdout())?.write_all(&text)?,
        }
    }
    Ok(())
}

/// Runs `work`, which opens the files of `-i`, `-o` and `-e`. Opening a file can block, so if the
/// step has any such files, this process's parent can cancel the wait with a signal.
pub fn open_files<T>(
    admitted: &AdmittedStep<'_>,
    context: KeeperContext<'_>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if admitted.step.targets.has_files() { cancellable(context.launcher, work) } else { work() }
}

/// Returns the step's exit status if no task may start any more: the time is up, a signal has asked
/// the step to end, or the steprun that the user started has been killed.
fn called_off(admitted: &AdmittedStep<'_>, supervisor: &mut Supervisor<'_>) -> Result<Option<u8>> {
    let time_limit = admitted.step.end_policy(&admitted.plan).time_limit;
    if time_limit.is_some_and(|limit| supervisor.started.elapsed() >= limit) {
        supervisor.messages.relay = None;
        supervisor.messages.say(Notice::warning("out of time (--time) before any task started"));
        return Ok(Some(exit::OUT_OF_TIME));
    }
    let killed = supervisor.is_orphaned().then_some(libc::SIGKILL);
    Ok(supervisor.signals.request_to_end()?.or(killed).map(exit::for_signal))
}

/// Forks the processes that label the tasks' output and copy their input, if the step needs any.
#[expect(unsafe_code)]
fn start_relays(
    spawner: &Spawner<'_>,
    streams: &mut Streams<'_>,
    supervisor: &mut Supervisor<'_>,
) -> Result<()> {
    let logger = spawner.admitted.step.logger;
    if !streams.gatherer.is_empty() {
        let (reader, writer) = pipe()?;
        set_blocking(&writer, false)?;
        let gatherer = &mut streams.gatherer;
        gatherer.add(reader, Some(String::new()), &copy_of(io::stderr())?, "standard error")?;
        // SAFETY: `descriptors` lists every descriptor that `gatherer`, the output relay, owns.
        let relay = unsafe { relay::spawn(logger, gatherer.descriptors(), || gatherer.run()) }?;
        supervisor.gatherer = Some(relay);
        supervisor.messages.relay = Some(writer);
    }
    for mut feeder in std::mem::take(&mut streams.feeders) {
        let descriptors = feeder.descriptors();
        let feed = || {
            // Only the shell's foreground job may read the terminal, so the process that relays the
            // tasks' input joins that job's process group.
            let _ = setpgid(Pid::from_raw(0), spawner.context.launcher_group);
            feeder.run(logger)
        };
        // SAFETY: `descriptors` lists every descriptor that `feeder`, the input relay, owns.
        supervisor.feeders.push(unsafe { relay::spawn(logger, descriptors, feed) }?);
    }
    supervisor.pty = streams.pty.take();
    Ok(())
}
