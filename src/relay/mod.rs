//! Carrying bytes between the user and the tasks, where they cannot share a descriptor.
//!
//! Each direction is a process of its own, so a slow reader or writer never stalls supervision.
#![forbid(unsafe_code)]

pub mod input;
pub mod output;
mod sink;
mod source;
pub mod terminal;

use std::os::fd::RawFd;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpid, getppid};

use crate::exit;
use crate::message::Voice;
use crate::sys::{descriptor, process};

/// Runs `body` in a child that has only `descriptors`, and dies with us. It keeps our signal mask,
/// so no other signal ends it.
pub fn spawn(
    voice: Voice,
    descriptors: Vec<RawFd>,
    body: impl FnOnce() -> anyhow::Result<()>,
) -> nix::Result<Pid> {
    let parent = getpid();
    if let Some(child) = process::fork()? {
        return Ok(child);
    }
    if prctl::set_pdeathsig(Signal::SIGKILL).is_err() || getppid() != parent {
        process::exit_now(exit::REFUSED);
    }
    descriptor::run_with_only(descriptors, || {
        body().inspect_err(|error| voice.error(error)).map_or(exit::REFUSED, |()| 0)
    })
}
