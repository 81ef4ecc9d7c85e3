//! What the tasks leave running gets time to end by itself, then `SIGTERM`, then `SIGKILL`.
//!
//! The `gzip` of `> >(gzip >out.gz)` is still writing when its task has ended.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::unistd::{Pid, getpgid, getpgrp};
use steprun_discover::machine::meter::GpuMeter;
use steprun_plan::message::Notice;
use steprun_sys::process;

use super::descendants::{LOOK_INTERVAL, children, with_descendants};
use super::signals;
use super::tasks::RunningTasks;
use super::watch::{Supervisor, is_due};
use crate::containers::guard::is_working_guard;

/// A wait that lasts longer than this is explained to the user.
const EXPLAIN_AFTER: Duration = Duration::from_secs(5);

impl Supervisor<'_> {
    pub(super) fn end_leftovers(&mut self, tasks: &mut RunningTasks<'_>) -> Result<()> {
        self.let_leftovers_finish(tasks)?;
        // In a step that we have ended, they share the tasks' grace period.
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
        let what = |left: &[Pid]| format!("what the {noun}s left running ({})", names(left));
        self.messages.say(Notice::warning(format!("ending {}", what(&left))));
        let mut told = HashSet::new();
        while !left.is_empty() {
            for group in self.groups_of(&left).into_iter().filter(|&group| told.insert(group)) {
                process::signal_members(group, libc::SIGCONT);
                process::signal_members(group, libc::SIGTERM);
            }
            if is_due(kill_at) {
                let text = format!("killing {}, which outlasted SIGTERM (--grace)", what(&left));
                self.messages.say(Notice::warning(text));
                left.iter().for_each(|&child| process::signal_group(child, libc::SIGKILL));
                break;
            }
            self.sleep_beside(&left, kill_at)?;
            left = self.leftovers(tasks);
        }
        Ok(())
    }

    /// Returns when the leftovers have ended, their time is up, or a signal asks for the end.
    /// One that sleeps has as long as one that works: it may be about to save a result.
    fn let_leftovers_finish(&mut self, tasks: &mut RunningTasks<'_>) -> Result<()> {
        let time_limit = tasks.policy.time_limit.map(|limit| self.started + limit);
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
                    "waiting for what the {}s left running ({}), for up to {} s (--grace)",
                    tasks.policy.noun,
                    names(&left),
                    tasks.policy.grace.as_secs()
                )));
            }
            if self.sleep_beside(&left, Some(until))? {
                return Ok(());
            }
        }
    }

    /// Our children that the tasks or hooks left. None if the launcher was killed: they get no time then.
    fn leftovers(&mut self, tasks: &mut RunningTasks<'_>) -> Vec<Pid> {
        let mut left = children();
        if !left.is_empty() {
            self.reap(tasks);
            left = children();
        }
        let sampler = self.meter.as_ref().and_then(GpuMeter::sampler);
        let is_left = |child: &Pid| {
            let serves_mpi = self.pmi.as_ref().is_some_and(|pmi| pmi.children.contains(child));
            let is_ours = self.is_relay(*child) || Some(*child) == sampler || serves_mpi;
            let is_spared = self.spared.contains(child)
                || process::is_podman_pause(*child)
                || is_working_guard(*child);
            !is_ours && !is_spared
        };
        left.retain(|child| is_left(child) && !self.is_orphaned());
        left
    }

    /// Passes a signal on, and returns true if it asks for the step's end instead.
    fn sleep_beside(&mut self, left: &[Pid], until: Option<Instant>) -> Result<bool> {
        let until = until.into_iter().fold(Instant::now() + LOOK_INTERVAL, Instant::min);
        match self.signals.wait(None, Some(until))? {
            None | Some(libc::SIGCHLD) => {}
            Some(signal) if signals::asks_to_end(signal) => {
                self.asked_to_end = Some(signal);
                return Ok(true);
            }
            Some(signal) => {
                let groups = self.groups_of(left);
                groups.into_iter().for_each(|group| process::signal_members(group, signal));
            }
        }
        Ok(false)
    }

    /// A group's id cannot become another's while a child of ours is in it.
    fn groups_of(&self, children: &[Pid]) -> BTreeSet<Pid> {
        let ours = [Some(getpgrp()), getpgid(Some(self.launcher)).ok()];
        let groups = children.iter().filter_map(|&child| getpgid(Some(child)).ok());
        groups.filter(|&group| !ours.contains(&Some(group))).collect()
    }
}

fn names(children: &[Pid]) -> String {
    let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).ok();
    let names: BTreeSet<String> = with_descendants(children.to_vec()).filter_map(name).collect();
    names.iter().take(8).map(|name| name.trim_end()).collect::<Vec<_>>().join(", ")
}
