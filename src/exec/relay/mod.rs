//! Copies input and output between the user and the tasks, where the tasks cannot simply share the
//! user's descriptors: with `--label`, `--unbuffered` or `--pty`, or when several tasks read one
//! input.
//!
//! Each direction has a relay process of its own, so a slow reader or writer never stalls the
//! supervision of the tasks.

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

/// Forks a relay process that runs `body` and keeps only `descriptors` open. The child is killed
/// when its parent dies. It inherits the parent's blocked signals, so no other signal ends it.
///
/// # Safety
/// `body` must not use any descriptor that is not in `descriptors`.
#[expect(unsafe_code)]
pub unsafe fn spawn(
    logger: Logger,
    descriptors: Vec<RawFd>,
    body: impl FnOnce() -> anyhow::Result<()>,
) -> nix::Result<Pid> {
    let parent = getpid();
    // SAFETY: this process has one thread, and the caller vouches for the descriptors.
    unsafe { fork::spawn(descriptors, || run_child(parent, logger, body)) }
}

/// Runs in the relay process, and returns its exit status.
fn run_child(parent: Pid, logger: Logger, body: impl FnOnce() -> anyhow::Result<()>) -> u8 {
    // The parent may have died before `PR_SET_PDEATHSIG` was set.
    if prctl::set_pdeathsig(Signal::SIGKILL).is_err() || getppid() != parent {
        return exit::REFUSED;
    }
    match body() {
        Ok(()) => 0,
        Err(error) => {
            logger.error(&error);
            exit::REFUSED
        }
    }
}
