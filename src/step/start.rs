//! From no task to all of them running, with their relays.

use std::fs::File;
use std::io;
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::unistd::{Pid, setpgid};

use super::waves::{Programs, Waves};
use crate::launch::alone;
use crate::launch::gate::Gate;
use crate::launch::released::Released;
use crate::launch::streams::{Streams, copy_of, pipe};
use crate::relay;
use crate::supervise::watch::Supervisor;
use crate::sys::descriptor::set_blocking;

pub fn start_tasks(
    waves: &Waves<'_>,
    programs: &Programs,
    mut streams: Streams<'_>,
    prologs: Vec<Rc<File>>,
    supervisor: &mut Supervisor<'_>,
) -> Result<Released> {
    let Waves { step, heritage, environment, .. } = *waves;
    let has_company =
        step.plan.tasks.len() > 1 || step.peers.meets_others() || !streams.are_direct();
    let mut prepare =
        |rank| waves.prepare(rank, &mut streams, prologs.get(rank), supervisor.pmi.as_mut());

    // Only a fork can start in a v2 cgroup, and moving into one costs more than the fork.
    if !has_company && waves.entrance(0).is_none_or(|entrance| entrance.unified.is_none()) {
        let (child, variables) = prepare(0)?;
        return alone::start(heritage, &child, programs.of(0), environment.with(&variables));
    }
    let mut gate = Gate::new(heritage)?;
    for rank in 0..step.plan.tasks.len() {
        let (child, variables) = prepare(rank)?;
        gate.fork(&child, programs.of(rank), environment.with(&variables))?;
    }
    gate.gather()?;
    start_relays(waves, &mut streams, supervisor)
        .context("cannot make a process to relay input and output")?;
    step.peers.together(|| streams.files.commit())?;
    drop(streams);
    gate.open()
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
