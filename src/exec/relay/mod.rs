//! Carrying bytes between the user and the tasks, where they cannot share a descriptor.
//!
//! Each direction is a process of its own, so a slow reader or writer never stalls supervision.

pub mod input;
pub mod output;
mod sink;
mod source;
pub mod terminal;

use std::os::fd::RawFd;

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, getpid, getppid};
use steprun_sys::fork;

use crate::exit;
use crate::render::logger::Logger;

/// Runs `body` in a child that has only `descriptors`, and dies with us. It keeps our signal mask,
/// so no other signal ends it.
///
/// # Safety
/// `body` may use no other descriptor.
#[expect(unsafe_code)]
pub unsafe fn spawn(
    logger: Logger,
    descriptors: Vec<RawFd>,
    body: impl FnOnce() -> anyhow::Result<()>,
) -> nix::Result<Pid> {
    let parent = getpid();
    let run = || {
        if prctl::set_pdeathsig(Signal::SIGKILL).is_err() || getppid() != parent {
            return exit::REFUSED;
        }
        body().inspect_err(|error| logger.error(error)).map_or(exit::REFUSED, |()| 0)
    };
    // SAFETY: the keeper has one thread, and the caller vouches for the descriptors.
    unsafe { fork::spawn(descriptors, run) }
}
