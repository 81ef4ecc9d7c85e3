//! Makes sure that nothing a step started outlives it, however it daemonised.

use std::fs;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::sys::process;

/// While this lives, orphaned descendants become our children. Dropping it ends them all.
pub struct Descendants {
    /// Children of the shell that became us by exec, such as the `tee` of `> >(tee log)`.
    strangers: Vec<Pid>,
}

impl Descendants {
    pub fn adopt() -> nix::Result<Self> {
        prctl::set_child_subreaper(true)?;
        Ok(Self { strangers: children() })
    }

    pub fn has_strangers(&self) -> bool {
        !self.strangers.is_empty()
    }

    /// For when the step is known to have left nothing: what we have adopted is not its.
    pub fn spare_all(&mut self) {
        self.strangers = children();
    }
}

impl Drop for Descendants {
    /// Only ever signals children, whose ids cannot be reused before we reap them. Their own
    /// children are ours in the next round.
    fn drop(&mut self) {
        loop {
            let mut generation = children();
            generation.retain(|child| !self.strangers.contains(child));
            if generation.is_empty() {
                return;
            }
            generation.iter().for_each(|&child| process::signal_group(child, libc::SIGKILL));
            generation.iter().for_each(|&child| drop(process::reap(child)));
        }
    }
}

fn children() -> Vec<Pid> {
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    let is_ours = |id| waitid(id, peek) != Err(Errno::ECHILD);
    if !is_ours(Id::All) {
        return Vec::new();
    }
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|&pid| is_ours(Id::Pid(pid))).collect()
}
