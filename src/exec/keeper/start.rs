//! From no task to all of them running, with their relays.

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
use crate::exec::launch::child::Image;
use crate::exec::launch::gate::{Gate, Released};
use crate::exec::launch::streams::{Streams, copy_of, pipe};
use crate::exec::relay;
use crate::exec::supervise::watch::Supervisor;
use crate::exit;

/// After a fork, each page that we write is copied. So this many tasks are prepared, and then forked.
const BATCH: usize = 32;

pub enum Start {
    Released(Released),
    /// The step was ended while the tasks were being set up, and has this status.
    CalledOff(u8),
}

pub fn start_tasks(
    spawner: &Spawner<'_>,
    commands: &Commands,
    mut streams: Streams<'_>,
    prologs: Vec<Rc<File>>,
    supervisor: &mut Supervisor<'_>,
) -> Result<Start> {
    let Spawner { admitted, defaults, environment, context } = *spawner;
    let mut gate = Gate::new(defaults)?;
    let (mut prologs, mut to_print) = (prologs.into_iter(), Vec::new());
    let (tasks, mut batch) = (admitted.plan.tasks.len(), Vec::new());
    for rank in 0..tasks {
        let (child, mut variables) = open_files(admitted, context, || {
            spawner.prepare(rank, &mut streams, supervisor.pmi.as_mut())
        })?;
        if let Some(output) = prologs.next() {
            to_print.push((
                apply_prolog_output(&output, &child, &mut variables)?,
                child.stdio[1].clone(),
            ));
        }
        let cannot_wait = child.has_own_descriptors() || rank + 1 == tasks;
        batch.push((child, commands.of(rank), variables));
        if cannot_wait || batch.len() == BATCH {
            let images: Vec<Image<'_>> = (batch.iter())
                .map(|(_, program, variables)| Image::new(program, environment.with(variables)))
                .collect();
            for (forked, ((child, ..), image)) in
                (rank + 1 - batch.len()..).zip(batch.iter().zip(&images))
            {
                spawner.fork(&mut gate, forked, child, image)?;
            }
            drop(images);
            batch.clear();
            if rank + 1 == tasks {
                spawner.gather(&mut gate)?;
            }
            if let Some(status) = called_off(admitted, supervisor)? {
                return Ok(Start::CalledOff(status));
            }
        }
    }
    start_relays(spawner, &mut streams, supervisor)
        .context("cannot make a process to relay input and output")?;
    cancellable(context.launcher, || {
        admitted.peers.together(supervisor.pmi.as_mut(), || streams.files.commit())?;
        // Only now, since the files have just been emptied.
        to_print.into_iter().try_for_each(|(text, output)| {
            match output.as_deref() {
                Some(mut file) => file.write_all(&text),
                None => copy_of(io::stdout())?.write_all(&text),
            }
            .context("cannot write what the task prolog prints")
        })
    })?;
    // The other nodes may have kept us waiting.
    if let Some(status) = called_off(admitted, supervisor)? {
        return Ok(Start::CalledOff(status));
    }
    drop(streams);
    gate.open().map(Start::Released)
}

/// Runs `work`, which opens the files of `-i`, `-o` and `-e` if there are any.
pub fn open_files<T>(
    admitted: &AdmittedStep<'_>,
    context: KeeperContext<'_>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if admitted.step.targets.has_files() { cancellable(context.launcher, work) } else { work() }
}

/// The step's status, if no task may start any more.
fn called_off(admitted: &AdmittedStep<'_>, supervisor: &mut Supervisor<'_>) -> Result<Option<u8>> {
    let time_limit = admitted.step.spec.ending().policy().time_limit;
    if time_limit.is_some_and(|limit| supervisor.started.elapsed() >= limit) {
        supervisor.messages.relay = None;
        supervisor.messages.say(Notice::warning("out of time (--time) before any task started"));
        return Ok(Some(exit::OUT_OF_TIME));
    }
    let killed = supervisor.is_orphaned().then_some(libc::SIGKILL);
    Ok(supervisor.signals.request_to_end()?.or(killed).map(exit::for_signal))
}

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
        // SAFETY: these are all the descriptors that it has.
        let relay = unsafe { relay::spawn(logger, gatherer.descriptors(), || gatherer.run()) }?;
        supervisor.gatherer = Some(relay);
        supervisor.messages.relay = Some(writer);
    }
    for mut feeder in std::mem::take(&mut streams.feeders) {
        let descriptors = feeder.descriptors();
        let feed = || {
            // Only the shell's foreground job may read the terminal.
            let _ = setpgid(Pid::from_raw(0), spawner.context.launcher_group);
            feeder.run(logger)
        };
        // SAFETY: these are all the descriptors that it has.
        supervisor.feeders.push(unsafe { relay::spawn(logger, descriptors, feed) }?);
    }
    supervisor.pty = streams.pty.take();
    Ok(())
}
