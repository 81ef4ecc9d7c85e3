//! From no task to all of them running, with their relays.

use std::fs::File;
use std::io::{self, Write};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::unistd::{Pid, setpgid};

use super::commands::Commands;
use super::waves::{Waves, obey_prolog};
use crate::launch::alone;
use crate::launch::child::Image;
use crate::launch::gate::Gate;
use crate::launch::released::Released;
use crate::launch::streams::{Streams, copy_of, pipe};
use crate::relay;
use crate::supervise::watch::Supervisor;
use crate::sys::descriptor::set_blocking;

/// After a fork, each page that we write is copied. So this many tasks are prepared, and then forked.
const BATCH: usize = 32;

pub enum Start {
    Released(Released),
    /// By this signal, which came while the tasks were being set up.
    CalledOff(i32),
}

pub fn start_tasks(
    waves: &Waves<'_>,
    commands: &Commands,
    mut streams: Streams<'_>,
    prologs: Vec<Rc<File>>,
    supervisor: &mut Supervisor<'_>,
) -> Result<Start> {
    let Waves { step, heritage, environment, post } = *waves;
    let is_alone = step.plan.tasks.len() == 1
        && prologs.is_empty()
        && !step.peers.meets_others()
        && streams.are_direct();
    // Only a fork can start in a v2 cgroup, and moving into one costs more than the fork.
    if is_alone && waves.entrance(0).is_none_or(|entrance| entrance.unified.is_none()) {
        let (child, variables) = waves.prepare(0, &mut streams, supervisor.pmi.as_mut())?;
        return alone::start(heritage, &child, commands.of(0), environment.with(&variables))
            .map(Start::Released);
    }

    let mut gate = Gate::new(heritage)?;
    let (mut prologs, mut to_print) = (prologs.into_iter(), Vec::new());
    let (tasks, mut batch) = (step.plan.tasks.len(), Vec::new());
    for rank in 0..tasks {
        let (child, mut variables) = waves.prepare(rank, &mut streams, supervisor.pmi.as_mut())?;
        if let Some(output) = prologs.next() {
            to_print.push((obey_prolog(&output, &child, &mut variables)?, child.stdio[1].clone()));
        }
        let cannot_wait = child.has_own_descriptors() || rank + 1 == tasks;
        batch.push((child, commands.of(rank), variables));
        if cannot_wait || batch.len() == BATCH {
            let images: Vec<Image<'_>> = (batch.iter())
                .map(|(_, program, variables)| Image::new(program, environment.with(variables)))
                .collect();
            batch
                .iter()
                .zip(&images)
                .try_for_each(|((child, ..), image)| gate.fork(child, image))?;
            drop(images);
            batch.clear();
        }
    }
    gate.gather()?;
    if let Some(signal) = post.signals.request_to_end()? {
        return Ok(Start::CalledOff(signal));
    }
    start_relays(waves, &mut streams, supervisor)
        .context("cannot make a process to relay input and output")?;
    step.peers.together(|| streams.files.commit())?;
    // Only now, since the files have just been emptied.
    for (text, output) in to_print {
        match output.as_deref() {
            Some(mut file) => file.write_all(&text),
            None => copy_of(io::stdout())?.write_all(&text),
        }
        .context("cannot write what the task prolog prints")?;
    }
    drop(streams);
    gate.open().map(Start::Released)
}

fn start_relays(
    waves: &Waves<'_>,
    streams: &mut Streams<'_>,
    supervisor: &mut Supervisor<'_>,
) -> Result<()> {
    let voice = waves.step.voice;
    if !streams.gatherer.is_empty() {
        let (reader, writer) = pipe()?;
        set_blocking(&writer, false)?;
        let gatherer = &mut streams.gatherer;
        gatherer.add(reader, Some(String::new()), &copy_of(io::stderr())?, "standard error")?;
        supervisor.gatherer = Some(relay::spawn(voice, gatherer.descriptors(), || gatherer.run())?);
        supervisor.messages.relay = Some(writer);
    }
    if let Some(mut feeder) = streams.take_feeder() {
        let descriptors = feeder.descriptors();
        let feed = || {
            // Only the shell's foreground job may read the terminal.
            let _ = setpgid(Pid::from_raw(0), waves.post.launcher_group);
            feeder.run(voice)
        };
        supervisor.feeder = Some(relay::spawn(voice, descriptors, feed)?);
    }
    supervisor.pty = streams.pty.take();
    Ok(())
}
