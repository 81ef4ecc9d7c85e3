//! How a sweep in a Slurm job talks to its runners: the steprun processes that `srun` starts, one
//! on each node, to launch the sweep's items.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, ChildStdin, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::Pid;
use steprun_sys::descriptor::set_blocking;
use steprun_sys::fork;

use super::protocol::{Command, Event};
use super::stream::{IncomingStream, RunnerMessage, encode_command};
use crate::exec::launch::streams::copy_of;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::slurm::this_node::tie_to_caller;

/// How long the steprun on one of a sweep's nodes has to answer a request to end, before its `srun`
/// gets `SIGTERM`. After as long again, that `srun` gets `SIGKILL`. Slurm itself takes minutes to
/// notice a failed node.
const PATIENCE: Duration = Duration::from_secs(10);

/// The steprun processes that launch a sweep's items on the nodes of a Slurm job, one for each
/// node. Each is known by its node's number.
pub struct RemoteRunners {
    links: Vec<SrunLink>,
    /// The sweep's standard output, which gets the items' output. `None` once a write has failed.
    output: Option<File>,
}

/// The `srun` that has started steprun on one of a sweep's nodes, and the pipes to its standard
/// input and output.
struct SrunLink {
    /// The `srun` process, or `None` once it has been reaped.
    srun: Option<Child>,
    /// The standard input of the steprun on the sweep's node, or `None` once either side has closed
    /// it.
    commands: Option<ChildStdin>,
    /// Commands that the pipe to the sweep's node had no room for. Waiting for room could deadlock,
    /// if that node is itself waiting for this process to read the items' output.
    unsent: Vec<u8>,
    messages: IncomingStream,
    /// Whether the steprun that `srun` starts on the sweep's node has ever written anything.
    has_answered: bool,
    /// The signal that `srun` gets at a deadline, unless the steprun that it started answers first.
    ultimatum: Option<Ultimatum>,
}

#[derive(Clone, Copy)]
struct Ultimatum {
    signal: i32,
    deadline: Instant,
}

impl Ultimatum {
    fn after(delay: Duration, signal: i32) -> Self {
        Self { signal, deadline: Instant::now() + delay }
    }
}

impl RemoteRunners {
    /// Runs the given `srun` command of each node.
    pub fn start(sruns: Vec<process::Command>) -> Result<Self> {
        let mut links = Vec::new();
        for srun in sruns {
            let link = SrunLink::start(srun);
            links.push(link.context("cannot run srun, which takes a sweep to the job's nodes")?);
        }
        Ok(Self { links, output: Some(copy_of(io::stdout())?) })
    }

    pub fn send(&mut self, node: usize, command: &Command) {
        let link = &mut self.links[node];
        if let Command::Signal(signal) = *command
            && signals::asks_to_end(signal)
            && link.srun.is_some()
        {
            // An `srun` that is still waiting for Slurm to start its step runs none of the sweep's
            // items, so it is given no time to end them.
            let patience = if link.has_answered { PATIENCE } else { Duration::ZERO };
            link.ultimatum.get_or_insert(Ultimatum::after(patience, libc::SIGTERM));
        }
        link.unsent.extend(encode_command(command));
        link.flush();
    }

    /// Returns the events that the sweep's nodes have sent since the last call, each with its
    /// node's number. Never waits for a node.
    pub fn receive(&mut self) -> Vec<(usize, Event)> {
        let mut events = Vec::new();
        let mut output = Vec::new();
        for (node, link) in self.links.iter_mut().enumerate() {
            for message in link.receive() {
                match message {
                    RunnerMessage::Event(event) => events.push((node, event)),
                    RunnerMessage::Output(bytes) => output.extend(bytes),
                }
            }
        }
        // The output of the sweep's items is written before their ends are reported, so that no
        // item is logged as done before its output is out.
        if let Some(file) = &mut self.output
            && let Err(error) = file.write_all(&output)
        {
            self.output = None;
            events.insert(0, (0, Event::OutputFailed(error.to_string())));
        }
        events
    }

    /// Returns the pipes to and from a sweep's nodes, for polling. A node may have new events when
    /// one is ready, or on `SIGCHLD`.
    pub fn descriptors(&self) -> Vec<PollFd<'_>> {
        let mut descriptors = Vec::new();
        for link in self.links.iter().filter(|link| link.srun.is_some()) {
            descriptors.extend(link.messages.descriptor());
            if let Some(commands) = &link.commands
                && !link.unsent.is_empty()
            {
                descriptors.push(PollFd::new(commands.as_fd(), PollFlags::POLLOUT));
            }
        }
        descriptors
    }

    /// Tells the steprun on each node that the sweep is over, and waits until Slurm has ended their
    /// steps.
    pub fn finish(mut self, signals: &Signals) -> Result<()> {
        for link in &mut self.links {
            link.commands = None;
            link.ultimatum.get_or_insert(Ultimatum::after(PATIENCE, libc::SIGTERM));
        }
        loop {
            self.receive();
            if self.links.iter().all(|link| link.srun.is_none()) {
                return Ok(());
            }
            let live_links = self.links.iter().filter(|link| link.srun.is_some());
            let deadline = live_links.filter_map(|link| Some(link.ultimatum?.deadline)).min();
            let signal = signals.wait_for_any(self.descriptors(), deadline)?;
            if signal.is_some_and(signals::asks_to_end) {
                for link in &mut self.links {
                    link.ultimatum = Some(Ultimatum::after(Duration::ZERO, libc::SIGKILL));
                }
            }
        }
    }
}

impl SrunLink {
    fn start(mut srun: process::Command) -> io::Result<Self> {
        tie_to_caller(&mut srun);
        let mut child = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let commands = child.stdin.take().ok_or(ErrorKind::BrokenPipe)?;
        let messages = child.stdout.take().ok_or(ErrorKind::BrokenPipe)?;
        set_blocking(&commands, false)?;
        Ok(Self {
            srun: Some(child),
            commands: Some(commands),
            unsent: Vec::new(),
            messages: IncomingStream::new(messages)?,
            has_answered: false,
            ultimatum: None,
        })
    }

    /// Writes as much of the unsent commands for one of a sweep's nodes as the pipe to that node
    /// has room for.
    fn flush(&mut self) {
        while let Some(commands) = &mut self.commands
            && !self.unsent.is_empty()
        {
            match commands.write(&self.unsent) {
                Ok(count) => {
                    self.unsent.drain(..count);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // A failed write means that the node's `srun` has ended. The sweep learns that it
                // has lost the node when `srun` is reaped.
                Err(_) => self.commands = None,
            }
        }
    }

    fn receive(&mut self) -> Vec<RunnerMessage> {
        self.flush();
        let Some(srun) = &mut self.srun else { return Vec::new() };
        let pid = Pid::from_raw(srun.id() as i32);
        let exit_status = exit_status_of(srun);
        if self.messages.read() {
            self.has_answered = true;
            if self.commands.is_some() {
                self.ultimatum = None;
            }
        }
        // The pipe from `srun` is drained only after `srun` has ended. Until then it gets one read
        // at a time, since a sweep's item that never stops printing would keep this loop going.
        while exit_status.is_some() && self.messages.read() {}

        let mut messages = Vec::new();
        while let Some(message) = self.messages.next_message() {
            messages.push(message);
        }
        if let Some(status) = exit_status {
            self.srun = None;
            messages.push(RunnerMessage::Event(Event::Lost(status)));
        } else if let Some(Ultimatum { signal, deadline }) = self.ultimatum
            && deadline <= Instant::now()
        {
            fork::signal(pid, signal);
            self.ultimatum = Some(Ultimatum::after(PATIENCE, libc::SIGKILL));
        }
        messages
    }
}

/// Reaps `srun` if it has ended, and returns its status as a shell would.
fn exit_status_of(srun: &mut Child) -> Option<u8> {
    let Ok(ended) = srun.try_wait() else {
        return Some(exit::REFUSED);
    };
    let status = ended?;
    match status.signal() {
        Some(signal) => Some(exit::for_signal(signal)),
        None => status.code().map(|code| code as u8),
    }
}
