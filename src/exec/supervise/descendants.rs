//! Makes sure that nothing a step started outlives it, however it daemonised.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, SysconfVar, sysconf};
use steprun_plan::message::Notice;
use steprun_plan::units::Bytes;
use steprun_sys::process;

use super::messages::Messages;
use super::signals::Signals;
use crate::containers::guard::is_working_guard;

/// Orphans come to us with no signal, so we look for them this often.
pub(super) const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const GUARD_PATIENCE: Duration = Duration::from_secs(120);
const SLOW_TO_DIE: Duration = Duration::from_secs(30);

/// While this lives, orphaned descendants become our children. Dropping it ends them all, but
/// for podman's pause process, which belongs to the user and not to the step.
pub struct Descendants<'a> {
    signals: &'a Signals,
    messages: Messages,
    /// Children of the shell that became us by exec, such as the `tee` of `> >(tee log)`.
    inherited: Vec<Pid>,
}

impl<'a> Descendants<'a> {
    pub fn adopt(signals: &'a Signals, messages: Messages) -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        Ok(Self { signals, messages, inherited: children() })
    }

    /// For when the step is known to have left nothing: what we have adopted is not its.
    pub fn spare_all(&mut self) {
        self.inherited = children();
    }
}

impl Drop for Descendants<'_> {
    /// Only ever signals children, whose ids cannot be reused before we reap them. Their own
    /// children are ours in the next round. It never waits for one in particular: a tracee, or a PID
    /// namespace's init, cannot be reaped before certain others are.
    fn drop(&mut self) {
        let mut warn_at = Some(Instant::now() + SLOW_TO_DIE);
        let guards_until = Instant::now() + GUARD_PATIENCE;
        loop {
            let mut generation = children();
            generation.retain(|&child| {
                !self.inherited.contains(&child) && !process::is_podman_pause(child)
            });
            if generation.is_empty() {
                return;
            }
            for &child in &generation {
                // An inner step's guard is ending that step's containers, which we could not do.
                if !(is_working_guard(child) && Instant::now() < guards_until) {
                    process::signal_group(child, libc::SIGKILL);
                }
            }
            generation.retain(|&child| matches!(process::reap_if_ended(child), Ok(None)));
            let Some(dying) = generation.first() else { continue };
            if !is_working_guard(*dying) && warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                self.messages.say(Notice::warning(format!(
                    "process {dying} has outlived SIGKILL, and the step waits for it: it is another user's, or stuck in a driver"
                )));
            }
            let _ = self.signals.wait(None, Some(Instant::now() + LOOK_INTERVAL));
        }
    }
}

/// Whether a child that we have not reaped is among `id`.
pub fn is_ours(id: Id<'_>) -> bool {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    waitid(id, peek) != Err(Errno::ECHILD)
}

/// Ours that we have not reaped.
pub fn children() -> Vec<Pid> {
    if !is_ours(Id::All) {
        return Vec::new();
    }
    // A kernel without CONFIG_PROC_CHILDREN has no such list.
    let candidates = listed_in("/proc/thread-self/children".as_ref()).unwrap_or_else(|| {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        ids.map(Pid::from_raw).collect()
    });
    candidates.into_iter().filter(|&pid| is_ours(Id::Pid(pid))).collect()
}

/// `processes` and all that are beneath them.
pub fn with_descendants(mut processes: Vec<Pid>) -> impl Iterator<Item = Pid> {
    std::iter::from_fn(move || {
        let pid = processes.pop()?;
        let lists = threads(pid).filter_map(|thread| listed_in(&thread.join("children")));
        processes.extend(lists.flatten());
        Some(pid)
    })
}

/// The directories of its threads in `/proc`.
pub fn threads(pid: Pid) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn listed_in(file: &Path) -> Option<Vec<Pid>> {
    let list = fs::read_to_string(file).ok()?;
    Some(list.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect())
}

/// The resident memory of our descendants, but for `left_out`. A page that several share counts for each.
pub fn resident_memory(left_out: Option<Pid>) -> Bytes {
    let ours = children().into_iter().filter(|&child| Some(child) != left_out).collect();
    let pages = with_descendants(ours).filter_map(|pid| {
        let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
        sizes.split(' ').nth(1)?.parse::<u64>().ok()
    });
    Bytes(pages.sum::<u64>() * sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(0) as u64)
}
