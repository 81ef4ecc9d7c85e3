//! The coordinator's end of the runners that `srun` has started, one on each node of a Slurm job.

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

use super::Runners;
use super::protocol::{Command, Event};
use super::stream::{Incoming, Message, encode_command};
use crate::exec::launch::streams::copy_of;
use crate::exec::supervise::signals::{self, Signals};
use crate::exit;
use crate::slurm::this_node::tie_to_caller;

/// How long a runner has to answer a request to end. Then its `srun` gets `SIGTERM`, and after as
/// long again `SIGKILL`. Slurm itself takes minutes to notice that a node has failed.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct RemoteRunners {
    links: Vec<Link>,
    /// Our standard output, which gets the items'. `None` once a write has failed.
    output: Option<File>,
}

/// One `srun`, and the pipes to its standard input and output.
struct Link {
    /// `None` once it has been reaped.
    srun: Option<Child>,
    commands: Option<ChildStdin>,
    /// Commands that the pipe had no room for. Waiting for room could deadlock with a runner that
    /// is waiting for us to read its items' output.
    unsent: Vec<u8>,
    messages: Incoming,
    has_answered: bool,
    /// When `srun` gets which signal, unless the runner is heard from before.
    give_up: Option<(Instant, i32)>,
}

impl RemoteRunners {
    /// Starts an `srun` for each node.
    pub fn start(sruns: Vec<process::Command>) -> Result<Self> {
        let links = sruns.into_iter().map(Link::start).collect::<io::Result<_>>();
        let links = links.context("cannot run srun, which takes a sweep to the job's nodes")?;
        Ok(Self { links, output: Some(copy_of(io::stdout())?) })
    }

    /// Tells the runners that the sweep is over, and waits until Slurm has ended their steps.
    pub fn finish(mut self, signals: &Signals) -> Result<()> {
        for link in &mut self.links {
            link.commands = None;
            link.give_up.get_or_insert((Instant::now() + PATIENCE, libc::SIGTERM));
        }
        loop {
            self.receive();
            if self.links.iter().all(|link| link.srun.is_none()) {
                return Ok(());
            }
            let next = self.links.iter().filter_map(|link| Some(link.give_up?.0)).min();
            let signal = signals.wait_for_any(self.descriptors(), next)?;
            if signal.is_some_and(signals::asks_to_end) {
                for link in &mut self.links {
                    link.give_up = Some((Instant::now(), libc::SIGKILL));
                }
            }
        }
    }
}

impl Runners for RemoteRunners {
    fn send(&mut self, node: usize, command: Command) {
        let link = &mut self.links[node];
        if let Command::Signal(signal) = command
            && signals::asks_to_end(signal)
            && link.srun.is_some()
        {
            // An `srun` that is still waiting for its step has no items to be patient with.
            let patience = if link.has_answered { PATIENCE } else { Duration::ZERO };
            link.give_up.get_or_insert((Instant::now() + patience, libc::SIGTERM));
        }
        link.unsent.extend(encode_command(&command));
        link.flush();
    }

    fn receive(&mut self) -> Vec<(usize, Event)> {
        let mut events = Vec::new();
        let mut outputs = Vec::new();
        for (node, link) in self.links.iter_mut().enumerate() {
            for message in link.receive() {
                match message {
                    Message::Event(event) => events.push((node, event)),
                    Message::Output(output) => outputs.extend(output),
                }
            }
        }
        // Before the events are handled, so that no item is logged as done before its output is out.
        if let Some(file) = &mut self.output
            && let Err(error) = file.write_all(&outputs)
        {
            self.output = None;
            events.insert(0, (0, Event::OutputFailed(error.to_string())));
        }
        events
    }

    fn descriptors(&self) -> Vec<PollFd<'_>> {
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
}

impl Link {
    fn start(mut srun: process::Command) -> io::Result<Self> {
        tie_to_caller(&mut srun);
        let mut child = srun.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (Some(commands), Some(messages)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(ErrorKind::BrokenPipe.into());
        };
        set_blocking(&commands, false)?;
        Ok(Self {
            srun: Some(child),
            commands: Some(commands),
            unsent: Vec::new(),
            messages: Incoming::new(messages)?,
            has_answered: false,
            give_up: None,
        })
    }

    fn flush(&mut self) {
        while let Some(commands) = &mut self.commands
            && !self.unsent.is_empty()
        {
            match commands.write(&self.unsent) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // `srun` has ended, which is reported when it is reaped.
                Err(_) => self.commands = None,
            }
        }
    }

    fn receive(&mut self) -> Vec<Message> {
        self.flush();
        let Some(srun) = &mut self.srun else { return Vec::new() };
        let pid = Pid::from_raw(srun.id() as i32);
        let status = match srun.try_wait() {
            Ok(None) => None,
            Ok(Some(status)) => {
                status.code().map(|code| code as u8).or(status.signal().map(exit::for_signal))
            }
            Err(_) => Some(exit::REFUSED),
        };
        let mut is_heard = self.messages.read();
        self.has_answered |= is_heard;
        if is_heard && self.commands.is_some() {
            self.give_up = None;
        }
        // Only the last time is the pipe read to its end: a talkative item would keep us here.
        while is_heard && status.is_some() {
            is_heard = self.messages.read();
        }
        let mut messages = Vec::from_iter(std::iter::from_fn(|| self.messages.next_message()));
        if let Some(status) = status {
            self.srun = None;
            self.give_up = None;
            messages.push(Message::Event(Event::Lost(status)));
        } else if let Some((at, signal)) = self.give_up
            && at <= Instant::now()
        {
            fork::signal(pid, signal);
            self.give_up = Some((Instant::now() + PATIENCE, libc::SIGKILL));
        }
        messages
    }
}
