//! The steprun that `srun` has started on one node of a Slurm job. It runs the items that a sweep's
//! main process, the coordinator, sends to that node.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::PollFd;
use nix::unistd::dup2_stdout;

use super::event_loop::Controller;
use super::protocol::{Command, Event};
use super::stream::{IncomingStream, encode_event, encode_output};
use super::{Reach, runner, this_node};
use crate::exec::launch::streams::copy_of;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::multinode::outer::variable;
use crate::step::{Step, admit};

/// One node's connection to the process that hands out a sweep's items, over the standard streams
/// that `srun` has given this process.
struct CoordinatorLink<'a> {
    signals: &'a Signals,
    commands: IncomingStream,
    /// The pipe that is the standard output of the sweep's items on this node.
    items_output: IncomingStream,
    /// This process's original standard output, which `srun` carries to the sweep's main process.
    /// `None` once that process no longer reads it.
    to_coordinator: Option<File>,
    /// The id under which `stepctl` lists the sweep on this node. `None` if the user started the
    /// sweep on this node, where it has an id already.
    local_sweep_id: Option<String>,
    /// The signals that this process has received, and has not yet passed on to the sweep's items.
    unsent_signals: Vec<i32>,
    has_asked_items_to_end: bool,
    grace: Duration,
    state: LinkState,
}

#[derive(Clone, Copy)]
enum LinkState {
    Connected,
    /// The sweep's main process has gone. The items on this node have been asked to end, and are
    /// killed at `kill_at`.
    Orphaned {
        kill_at: Instant,
    },
    /// Slurm has sent this signal to end the Slurm step that runs the sweep's items on this node,
    /// and will kill those items itself.
    EndedBySlurm(i32),
}

/// Runs the items that the sweep's main process sends to this node. Returns when no item is left,
/// and either that process has closed this one's standard input or Slurm has asked this step to
/// end.
pub fn serve(step: Step<'_>, coordinators_node: &str) -> Result<u8> {
    let is_beside_coordinator = coordinators_node == this_node(step.facts);
    let ticket =
        if is_beside_coordinator { None } else { Some(admit::list_without_hold(step, None)?) };
    let signals = &Signals::block()?;
    signals.drop_echoes();
    let to_coordinator = copy_of(io::stdout())?;
    let (items_output, writer) = io::pipe()?;
    dup2_stdout(writer)?;
    let mut link = CoordinatorLink {
        signals,
        commands: IncomingStream::new(copy_of(io::stdin())?)?,
        items_output: IncomingStream::new(items_output)?,
        to_coordinator: Some(to_coordinator),
        local_sweep_id: ticket.as_ref().map(|ticket| ticket.step_id.clone()),
        unsent_signals: Vec::new(),
        has_asked_items_to_end: false,
        grace: step.spec.ending().policy().grace,
        state: LinkState::Connected,
    };
    runner::run(step, Reach::ThisNode, signals, &mut link)?;
    match link.state {
        LinkState::EndedBySlurm(signal) => Ok(exit::for_signal(signal)),
        LinkState::Connected | LinkState::Orphaned { .. } => Ok(0),
    }
}

impl CoordinatorLink<'_> {
    /// Sends `events` to the sweep's main process, after all the output that the sweep's items
    /// wrote before those events.
    fn send(&mut self, events: &[Event]) {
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

    fn receive(&mut self) -> Result<Vec<Command>> {
        let mut commands = Vec::new();
        self.commands.read();
        while let Some(command) =
            self.commands.next_command().context("the sweep's commands are garbled")?
        {
            match command {
                Command::Signal(signal) => self.relay(signal),
                // The sweep's main process sent this item before it learnt that the Slurm step on
                // this node is ending, so the item is handed back unstarted.
                Command::Queue(item) if !matches!(self.state, LinkState::Connected) => {
                    self.send(&[Event::withdrawn(item.values.index)]);
                }
                Command::Queue(mut item) => {
                    item.sweep = self.local_sweep_id.clone().or(item.sweep);
                    item.slurm_step = variable("SLURM_STEP_ID");
                    commands.push(Command::Queue(item));
                }
                Command::Start | Command::Withdraw => commands.push(command),
            }
        }
        Ok(commands)
    }

    /// Passes on to the sweep's items a signal that did not come from Slurm, unless Slurm has just
    /// sent the same signal.
    fn relay(&mut self, signal: i32) {
        if !self.signals.is_relayed_echo(signal) {
            self.signal_items(signal);
        }
    }

    fn signal_items(&mut self, signal: i32) {
        self.has_asked_items_to_end |= signals::asks_to_end(signal);
        self.unsent_signals.push(signal);
    }

    /// Ends the sweep's items on this node if the sweep's main process has gone. Slurm kills that
    /// process as soon as the batch script has ended, as at the job's time limit. The items then
    /// have `--grace` to end, unless Slurm signals this step too, which gives them Slurm's own
    /// grace time.
    fn end_items_if_orphaned(&mut self, commands: &mut Vec<Command>) {
        let has_lost_coordinator = self.commands.is_closed() || self.to_coordinator.is_none();
        match self.state {
            LinkState::Connected if has_lost_coordinator => {
                commands.push(Command::Withdraw);
                if !self.has_asked_items_to_end {
                    self.relay(libc::SIGTERM);
                }
                self.state = LinkState::Orphaned { kill_at: Instant::now() + self.grace };
            }
            LinkState::Orphaned { kill_at } if kill_at <= Instant::now() => {
                self.signal_items(libc::SIGKILL);
                let pause = self.grace.max(Duration::from_secs(1));
                self.state = LinkState::Orphaned { kill_at: Instant::now() + pause };
            }
            _ => {}
        }
    }
}

impl Controller for CoordinatorLink<'_> {
    fn exchange(&mut self, events: Vec<Event>) -> Result<Vec<Command>> {
        self.send(&events);
        let mut commands = self.receive()?;
        self.end_items_if_orphaned(&mut commands);
        commands.extend(self.unsent_signals.drain(..).map(Command::Signal));
        Ok(commands)
    }

    fn take_signal(&mut self, signal: i32) {
        if signals::asks_to_end(signal) {
            self.state = LinkState::EndedBySlurm(signal);
        }
        self.signal_items(signal);
    }

    fn prepare_to_sleep(&mut self) -> Option<Instant> {
        match self.state {
            LinkState::Orphaned { kill_at } => Some(kill_at),
            LinkState::Connected | LinkState::EndedBySlurm(_) => None,
        }
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
        self.commands.descriptor().into_iter().chain(self.items_output.descriptor()).collect()
    }

    fn has_finished(&self) -> bool {
        !matches!(self.state, LinkState::Connected)
    }
}
