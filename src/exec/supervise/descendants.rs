//! Makes sure that no process that a step started outlives the step, even a daemon in a session of
//! its own. steprun is a child subreaper, so every orphan becomes its child.

use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use steprun_discover::processes;
use steprun_ledger::is_podman_pause;
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;
use steprun_sys::process;

use super::messages::Messages;
use super::signals::Signals;
use crate::containers::guard::is_working_guard;

/// How often to look for new children. The kernel sends no signal when it reparents an orphan to a
/// subreaper.
pub const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// How long the guard process that ends a nested step's containers is spared from `SIGKILL`, so
/// that it can finish.
const GUARD_PATIENCE: Duration = Duration::from_secs(120);
/// How long a process may survive `SIGKILL` before a warning names it.
const SLOW_TO_DIE: Duration = Duration::from_secs(30);

/// While this value lives, orphaned descendants become children of this process. Dropping it kills
/// all descendants, except podman's pause process, which belongs to the user and not to the step.
pub struct Descendants<'a> {
    signals: &'a Signals,
    messages: Messages,
    /// The children that this process already had, which are not the step's. A shell that execs
    /// steprun leaves its own children to steprun, such as the `tee` of `> >(tee log)`.
    inherited: Vec<Pid>,
}

impl<'a> Descendants<'a> {
    /// Makes this process a child subreaper.
    pub fn adopt(signals: &'a Signals, messages: Messages) -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        Ok(Self { signals, messages, inherited: children() })
    }

    /// Exempts all present children from being killed. Call this when the step is known to have
    /// left nothing running, so that any adopted process is someone else's.
    pub fn spare_all(&mut self) {
        self.inherited = children();
    }
}

impl Drop for Descendants<'_> {
    fn drop(&mut self) {
        let mut killer = ChildKiller::start();
        while !killer.kill_children(&self.inherited, &mut self.messages) {
            let _ = self.signals.wait(None, Some(Instant::now() + LOOK_INTERVAL));
        }
    }
}

/// Kills the descendants of a subreaper, in as many calls as that takes.
pub struct ChildKiller {
    started: Instant,
    has_warned: bool,
}

impl ChildKiller {
    pub fn start() -> Self {
        Self { started: Instant::now(), has_warned: false }
    }

    /// Kills the descendants of this process, except the children `spared` and their descendants.
    /// Returns whether none is left. If some are, call this again on `SIGCHLD` or after
    /// [`LOOK_INTERVAL`].
    ///
    /// Only direct children are signalled, because their PIDs cannot be reused before they are
    /// reaped; their own children are adopted for the next round. This never waits for a child, since
    /// a tracee or the init of a PID namespace cannot be reaped before certain other processes are.
    pub fn kill_children(&mut self, spared: &[Pid], messages: &mut Messages) -> bool {
        loop {
            let mut generation = children();
            generation.retain(|&child| !spared.contains(&child) && !is_podman_pause(child));
            if generation.is_empty() {
                return true;
            }
            for &child in &generation {
                // Spare a nested step's guard process for a while: only that process can end the
                // nested step's containers.
                if !(is_working_guard(child) && self.started.elapsed() < GUARD_PATIENCE) {
                    process::signal_group(child, libc::SIGKILL);
                }
            }
            let mut dying = Vec::new();
            for child in generation {
                if let Ok(None) = process::reap_if_ended(child) {
                    dying.push(child);
                }
            }
            let Some(&dying) = dying.first() else { continue };
            if !self.has_warned && self.started.elapsed() >= SLOW_TO_DIE && !is_working_guard(dying)
            {
                self.has_warned = true;
                messages.say(Notice::warning(format!(
                    "process {dying} has outlived SIGKILL, and the step waits for it: it is another user's, or stuck in a driver"
                )));
            }
            return false;
        }
    }
}

/// Whether this process has an unreaped child that `id` selects.
pub fn has_child(id: Id<'_>) -> bool {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(id, peek) != Err(Errno::ECHILD)
}

/// Returns the children of this process, including those that have ended and are not yet reaped.
pub fn children() -> Vec<Pid> {
    if !has_child(Id::All) {
        return Vec::new();
    }
    // A kernel without `CONFIG_PROC_CHILDREN` has no list of children, so try every process there.
    let mut children =
        processes::children_of_thread().unwrap_or_else(|| processes::all_ids().collect());
    children.retain(|&pid| has_child(Id::Pid(pid)));
    children
}

/// Returns the given processes and all their descendants.
pub fn with_descendants(mut unvisited: Vec<Pid>) -> Vec<Pid> {
    let mut all = Vec::new();
    while let Some(pid) = unvisited.pop() {
        unvisited.extend(processes::children_of(pid));
        all.push(pid);
    }
    all
}

/// Returns the resident memory of all descendants of this process, except the child `left_out` and
/// its own descendants. A page that several processes share is counted for each.
pub fn resident_memory(left_out: Option<Pid>) -> Bytes {
    let mut counted = children();
    counted.retain(|&child| Some(child) != left_out);
    let sizes = with_descendants(counted).into_iter().filter_map(processes::resident_bytes);
    Bytes(sizes.map(|size| size.0).sum())
}
