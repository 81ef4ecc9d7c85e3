//! Getting the last output to a reader who may never read it. Time limits and signals still work.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags};
use steprun_plan::message::Notice;
use steprun_sys::process;

use super::messages::stderr_has_room;
use super::signals;
use super::watch::{Supervisor, is_due};
use crate::exit;
use crate::spec::EndPolicy;

/// A feeder ends once no process has its pipes, unless a task has handed one outside the step.
const FEEDER_PATIENCE: Duration = Duration::from_secs(1);

impl Supervisor<'_> {
    /// Lets the relay deliver what it has. Returns the step's status if that does not succeed.
    pub fn finish_relays(&mut self, policy: EndPolicy) -> Result<Option<u8>> {
        self.finish_feeders()?;
        self.messages.relay = None;
        let soon = Instant::now() + policy.grace;
        let time_limit = policy.time_limit.map(|limit| soon.max(self.started + limit));
        self.give_up_at = self.asked_to_end.map(|_| soon).or(time_limit);
        let Some(gatherer) = self.gatherer else { return Ok(None) };
        loop {
            if let Some(reaped) = process::reap_if_ended(gatherer)? {
                return Ok(self.is_failed_relay(&reaped).then_some(exit::REFUSED));
            } else if !self.wait_for_reader(None)? {
                break;
            }
        }
        process::signal(gatherer, libc::SIGKILL);
        process::reap(gatherer)?;
        self.gatherer = None;
        if !self.is_orphaned() {
            self.messages
                .say(Notice::warning("some of the tasks' output was never read, and is lost"));
        }
        Ok(Some(self.asked_to_end.map_or(exit::OUT_OF_TIME, exit::for_signal)))
    }

    /// Lets each leave its source at the first byte that no task has read.
    fn finish_feeders(&mut self) -> Result<()> {
        self.give_up_at = Some(Instant::now() + FEEDER_PATIENCE);
        for feeder in std::mem::take(&mut self.feeders) {
            while process::reap_if_ended(feeder)?.is_none() {
                if !self.wait_for_reader(None)? {
                    process::signal(feeder, libc::SIGKILL);
                    process::reap(feeder)?;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Writes the messages that had to wait, and then `report`, to standard error.
    pub fn say_last(&mut self, report: &str) -> Result<()> {
        let text = self.messages.take_deferred() + report;
        for piece in text.as_bytes().chunks(libc::PIPE_BUF) {
            while !stderr_has_room() {
                let room = |stderr| PollFd::new(stderr, PollFlags::POLLOUT);
                if !self.wait_for_reader(Some(room(io::stderr().as_fd())))? {
                    return Ok(());
                }
            }
            let _ = io::stderr().write_all(piece);
        }
        Ok(())
    }

    /// Sleeps until something happens. Returns false, at once, if it is time to give up.
    fn wait_for_reader(&mut self, progress: Option<PollFd<'_>>) -> Result<bool> {
        if self.is_orphaned() || is_due(self.give_up_at) {
            return Ok(false);
        }
        match self.signals.wait(progress, self.give_up_at)? {
            Some(signal) if signals::asks_to_end(signal) => {
                (self.asked_to_end, self.give_up_at) = (Some(signal), Some(Instant::now()));
            }
            _ => {}
        }
        Ok(true)
    }
}
