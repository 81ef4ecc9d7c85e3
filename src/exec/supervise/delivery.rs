//! Delivers the step's last output after the tasks have ended. The reader of that output may never
//! read it, so time limits and signals still apply while waiting.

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

/// How long to wait for the input relays to exit. A relay exits once no process has its pipes open,
/// which may never happen if a task has handed its input to a process outside the step.
const FEEDER_PATIENCE: Duration = Duration::from_secs(1);

impl Supervisor<'_> {
    /// Waits until the output relay has written everything. If output is lost, returns the status
    /// that the step should exit with.
    pub fn finish_relays(&mut self, policy: EndPolicy) -> Result<Option<u8>> {
        self.finish_feeders()?;
        self.messages.relay = None;
        let after_grace = Instant::now() + policy.grace;
        let time_limit = self.time_limit(policy).map(|limit| limit.max(after_grace));
        self.give_up_at = if self.asked_to_end.is_some() { Some(after_grace) } else { time_limit };
        let Some(gatherer) = self.gatherer else { return Ok(None) };
        loop {
            if let Some(reaped) = process::reap_if_ended(gatherer)? {
                let has_failed = self.note_relay_end(&reaped);
                return Ok(if has_failed { Some(exit::REFUSED) } else { None });
            }
            if !self.wait_for_reader(None)? {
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

    /// Waits briefly for the input relays, so that each can leave its stream at the first byte that
    /// no task has read.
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

    /// Writes steprun's messages that could not be written earlier, and then `report`, to standard
    /// error.
    pub fn say_last(&mut self, report: &str) -> Result<()> {
        let text = self.messages.take_deferred() + report;
        for piece in text.as_bytes().chunks(libc::PIPE_BUF) {
            while !stderr_has_room() {
                let stderr = io::stderr();
                if !self.wait_for_reader(Some(PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)))? {
                    return Ok(());
                }
            }
            let _ = io::stderr().write_all(piece);
        }
        Ok(())
    }

    /// Sleeps until a signal arrives, `progress` is ready or `give_up_at` passes. Returns false,
    /// without sleeping, if it is time to give up waiting for a reader to take the step's last
    /// output.
    fn wait_for_reader(&mut self, progress: Option<PollFd<'_>>) -> Result<bool> {
        if self.is_orphaned() || is_due(self.give_up_at) {
            return Ok(false);
        }
        if let Some(signal) = self.signals.wait(progress, self.give_up_at)?
            && signals::asks_to_end(signal)
        {
            self.asked_to_end = Some(signal);
            self.give_up_at = Some(Instant::now());
        }
        Ok(true)
    }
}
