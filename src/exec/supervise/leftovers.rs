//! Ends the processes that the tasks leave running. These leftovers first get time to end by
//! themselves, then `SIGTERM`, and then `SIGKILL`.
//!
//! The first wait matters: the `gzip` of `> >(gzip >out.gz)` is still writing when its task has
//! ended.

use std::collections::{BTreeSet, HashSet};

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::{Pid, getpgid, getpgrp};
use steprun_discover::machine::meter::GpuMeter;
use steprun_discover::processes::Process;
use steprun_ledger::is_podman_pause;
use steprun_plan::message::Notice;
use steprun_sys::process;

use super::descendants::{LOOK_INTERVAL, children, with_descendants};
use super::signals;
use super::tasks::RunningTasks;
use super::watch::{Supervisor, is_due};
use crate::containers::guard::is_working_guard;

/// If the wait for processes that the tasks left running lasts longer than this, a message tells
/// the user why steprun is waiting.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);

/// Returns words for a message, such as "what the tasks left running (gzip, sleep)".
fn describe(noun: &str, left: &[Pid]) -> String {
    format!("what the {noun}s left running ({})", names(left))
}

impl Supervisor<'_> {
    /// Waits for the processes that the tasks left running, and signals those that outstay
    /// `--grace`.
    pub(super) fn end_leftovers(&mut self, tasks: &mut RunningTasks<'_>) -> Result<()> {
        self.let_leftovers_finish(tasks)?;
        // If steprun itself ended the step, the processes that the tasks left running get only what
        // remains of the tasks' grace period.
        let kill_at = match tasks.cause {
            None => Some(Instant::now() + tasks.policy.grace),
            Some(_) => tasks.kill_at,
        };
        let mut left = self.leftovers(tasks);
        if left.is_empty() || kill_at.is_none() {
            return Ok(());
        }
        self.killed_leftovers = true;
        let noun = tasks.policy.noun;
        self.messages.say(Notice::warning(format!("ending {}", describe(noun, &left))));
        let mut signalled = HashSet::new();
        while !left.is_empty() {
            for group in self.groups_of(&left) {
                if signalled.insert(group) {
                    process::signal_members(group, libc::SIGCONT);
                    process::signal_members(group, libc::SIGTERM);
                }
            }
            if is_due(kill_at) {
                let text =
                    format!("killing {}, which outlasted SIGTERM (--grace)", describe(noun, &left));
                self.messages.say(Notice::warning(text));
                for &child in &left {
                    process::signal_group(child, libc::SIGKILL);
                }
                break;
            }
            self.wait_for_signal(&left, kill_at)?;
            left = self.leftovers(tasks);
        }
        Ok(())
    }

    /// Waits until the processes that the tasks left running have ended, their time is up, or a
    /// signal asks the step to end. A sleeping process gets as long as a busy one, since it may be
    /// about to save a result.
    fn let_leftovers_finish(&mut self, tasks: &mut RunningTasks<'_>) -> Result<()> {
        let time_limit = self.time_limit(tasks.policy);
        let until = time_limit.into_iter().fold(Instant::now() + tasks.policy.grace, Instant::min);
        let mut explain_at = Some(Instant::now() + EXPLAIN_AFTER);
        loop {
            let left = self.leftovers(tasks);
            if left.is_empty() || tasks.cause.is_some() || is_due(Some(until)) {
                return Ok(());
            }
            if is_due(explain_at) {
                explain_at = None;
                self.messages.say(Notice::note(format!(
                    "waiting for {}, for up to {} s (--grace)",
                    describe(tasks.policy.noun, &left),
                    tasks.policy.grace.as_secs()
                )));
            }
            if self.wait_for_signal(&left, Some(until))? {
                return Ok(());
            }
        }
    }

    /// Returns the children that the tasks, prologs or epilogs left running. The list is empty if
    /// this process's parent was killed, because then nothing is waited for.
    fn leftovers(&mut self, tasks: &mut RunningTasks<'_>) -> Vec<Pid> {
        let mut left = children();
        if left.is_empty() {
            return left;
        }
        self.reap(tasks);
        if self.is_orphaned() {
            return Vec::new();
        }
        left = children();
        left.retain(|&child| !self.serves_step(child) && !self.is_spared(child));
        left
    }

    /// Whether the child is one of steprun's own: a relay, the GPU sampler or a PMI process.
    fn serves_step(&self, child: Pid) -> bool {
        self.is_relay(child)
            || self.meter.as_ref().and_then(GpuMeter::sampler) == Some(child)
            || self.pmi.as_ref().is_some_and(|pmi| pmi.children.contains(&child))
    }

    /// Whether the child is meant to outlive the tasks.
    fn is_spared(&self, child: Pid) -> bool {
        self.spared.contains(&child) || is_podman_pause(child) || is_working_guard(child)
    }

    /// Sleeps until a signal arrives, but at most a second and not past `until`. Returns true if the
    /// signal asks the step to end. Any other signal is passed on to the processes in `left`.
    fn wait_for_signal(&mut self, left: &[Pid], until: Option<Instant>) -> Result<bool> {
        let until = until.into_iter().fold(Instant::now() + LOOK_INTERVAL, Instant::min);
        match self.signals.wait(None, Some(until))? {
            None | Some(libc::SIGCHLD) => {}
            Some(signal) if signals::asks_to_end(signal) => {
                self.asked_to_end = Some(signal);
                return Ok(true);
            }
            Some(signal) => {
                for group in self.groups_of(left) {
                    process::signal_members(group, signal);
                }
            }
        }
        Ok(false)
    }

    /// Returns the process groups of these children, except steprun's own groups. They are safe to
    /// signal: a group's id cannot be reused while an unreaped child is in it.
    fn groups_of(&self, children: &[Pid]) -> BTreeSet<Pid> {
        let own_groups = [Some(getpgrp()), getpgid(Some(self.launcher)).ok()];
        let groups = children.iter().filter_map(|&child| getpgid(Some(child)).ok());
        groups.filter(|&group| !own_groups.contains(&Some(group))).collect()
    }
}

/// Returns up to eight different program names from these processes and their descendants.
fn names(children: &[Pid]) -> String {
    let mut names = BTreeSet::new();
    for pid in with_descendants(children.to_vec()) {
        if let Some(process) = Process::with_id(pid.as_raw() as u32) {
            names.insert(process.program);
        }
    }
    names.into_iter().take(8).collect::<Vec<_>>().join(", ")
}
