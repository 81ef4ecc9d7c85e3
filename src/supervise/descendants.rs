//! Makes sure that nothing a step started outlives it, however it daemonised.

use std::fs;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use super::messages::Messages;
use super::signals::Signals;
use crate::message::{Notice, Voice};
use crate::sys::process;

/// Orphans come to us with no signal, so we look for them this often while one is slow to die.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const SLOW_TO_DIE: Duration = Duration::from_secs(30);

/// While this lives, orphaned descendants become our children. Dropping it ends them all.
pub struct Descendants<'a> {
    signals: &'a Signals,
    voice: Voice,
    /// Children of the shell that became us by exec, such as the `tee` of `> >(tee log)`.
    strangers: Vec<Pid>,
}

impl<'a> Descendants<'a> {
    pub fn adopt(signals: &'a Signals, voice: Voice) -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        Ok(Self { signals, voice, strangers: children() })
    }

    pub fn has_strangers(&self) -> bool {
        !self.strangers.is_empty()
    }

    /// For when the step is known to have left nothing: what we have adopted is not its.
    pub fn spare_all(&mut self) {
        self.strangers = children();
    }
}

impl Drop for Descendants<'_> {
    /// Only ever signals children, whose ids cannot be reused before we reap them. Their own
    /// children are ours in the next round. It never waits for one in particular: a tracee, or a PID
    /// namespace's init, cannot be reaped before certain others are.
    fn drop(&mut self) {
        let mut warn_at = Some(Instant::now() + SLOW_TO_DIE);
        loop {
            let mut generation = children();
            generation.retain(|child| !self.strangers.contains(child));
            if generation.is_empty() {
                return;
            }
            generation.iter().for_each(|&child| process::signal_group(child, libc::SIGKILL));
            generation.retain(|&child| matches!(process::reap_if_ended(child), Ok(None)));
            let Some(dying) = generation.first() else { continue };
            if warn_at.take_if(|at| *at <= Instant::now()).is_some() {
                Messages::new(self.voice).say(Notice::warning(format!(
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

fn children() -> Vec<Pid> {
    if !is_ours(Id::All) {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|&pid| is_ours(Id::Pid(pid))).collect()
}
