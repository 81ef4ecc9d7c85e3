//! The steprun that `srun` has started on a node, which runs a sweep's items there as it is told.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::unistd::dup2_stdout;

use super::protocol::Command;
use super::runner::Runner;
use super::stream::{Incoming, encode_event, encode_output};
use super::{Reach, enter_ledger, this_node};
use crate::exec::launch::streams::copy_of;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::multinode::outer::variable;
use crate::step::Step;

struct Server<'a> {
    runner: Runner<'a>,
    signals: &'a Signals,
    commands: Incoming,
    /// The pipe that is the items' standard output.
    items_output: Incoming,
    /// What was our standard output. `None` once the coordinator no longer reads it.
    to_coordinator: Option<File>,
    /// The id that the sweep has in this node's ledger, if that is not the coordinator's ledger.
    local_id: Option<String>,
    /// The signal by which Slurm has asked this step to end.
    ended_by: Option<i32>,
    has_asked_items_to_end: bool,
}

/// Returns when the coordinator has closed our standard input, or Slurm has asked this step to
/// end, and no item is left.
pub fn serve(step: Step<'_>, coordinators_node: &str) -> Result<u8> {
    let Step { spec, facts, .. } = step;
    let is_beside_coordinator = coordinators_node == this_node(facts);
    let ticket = if is_beside_coordinator { None } else { Some(enter_ledger(step)?) };
    let grace = spec.ending().policy().grace;
    let signals = &Signals::block()?;
    signals.drop_echoes();
    let to_coordinator = copy_of(io::stdout())?;
    let (items_output, writer) = io::pipe()?;
    dup2_stdout(writer)?;
    let mut server = Server {
        runner: Runner::new(step, Reach::ThisNode, signals)?,
        signals,
        commands: Incoming::new(copy_of(io::stdin())?)?,
        items_output: Incoming::new(items_output)?,
        to_coordinator: Some(to_coordinator),
        local_id: ticket.as_ref().map(|ticket| ticket.step_id.clone()),
        ended_by: None,
        has_asked_items_to_end: false,
    };
    let mut kill_at = None;
    loop {
        server.carry_out_commands()?;
        server.report();
        let is_orphaned = server.commands.is_closed() || server.to_coordinator.is_none();
        if server.runner.is_idle() && (is_orphaned || server.ended_by.is_some()) {
            return Ok(server.ended_by.map_or(0, exit::for_signal));
        }
        // The coordinator is killed as soon as the batch script has ended, as at the job's time
        // limit. The items keep the time that Slurm gives them, or else have --grace.
        if server.ended_by.is_some() {
            kill_at = None;
        } else if is_orphaned && kill_at.is_none() {
            if !server.has_asked_items_to_end {
                server.relay(libc::SIGTERM);
            }
            kill_at = Some(Instant::now() + grace);
        } else if kill_at.is_some_and(|at| at <= Instant::now()) {
            server.signal(libc::SIGKILL);
            kill_at = Some(Instant::now() + grace.max(Duration::from_secs(1)));
        }
        let descriptors = [
            server.commands.descriptor(),
            server.items_output.descriptor(),
            server.runner.news_descriptor(),
        ];
        match signals.wait_for_any(descriptors.into_iter().flatten().collect(), kill_at)? {
            None | Some(libc::SIGCHLD | libc::SIGWINCH) => {}
            Some(signal) => {
                if signals::asks_to_end(signal) {
                    server.ended_by = Some(signal);
                }
                server.signal(signal);
            }
        }
    }
}

impl Server<'_> {
    fn carry_out_commands(&mut self) -> Result<()> {
        self.commands.read();
        while let Some(command) =
            self.commands.next_command().context("the sweep's commands are garbled")?
        {
            match command {
                Command::Signal(signal) => self.relay(signal),
                Command::Queue(mut item) => {
                    item.sweep = self.local_id.clone().or(item.sweep);
                    item.slurm_step = variable("SLURM_STEP_ID");
                    self.runner.carry_out(Command::Queue(item));
                }
                other => self.runner.carry_out(other),
            }
        }
        Ok(())
    }

    fn signal(&mut self, signal: i32) {
        self.has_asked_items_to_end |= signals::asks_to_end(signal);
        self.runner.carry_out(Command::Signal(signal));
    }

    /// Passes on a signal that is not Slurm's, unless Slurm has just sent the same.
    fn relay(&mut self, signal: i32) {
        if !self.signals.is_relayed_echo(signal) {
            self.signal(signal);
        }
    }

    /// Sends the runner's events, after all the output that the items wrote before them.
    fn report(&mut self) {
        let events = self.runner.take_events();
        self.items_output.read();
        let output = self.items_output.take_bytes();
        let mut bytes = if output.is_empty() { Vec::new() } else { encode_output(&output) };
        bytes.extend(events.iter().flat_map(encode_event));
        if let Some(stream) = &mut self.to_coordinator
            && stream.write_all(&bytes).is_err()
        {
            self.to_coordinator = None;
        }
    }
}
