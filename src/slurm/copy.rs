//! Sets steprun up when `srun` has started it on behalf of another steprun.

use std::ffi::OsString;

use anyhow::Result;

use super::call::ESCAPED_COLON;
use super::handover::Caller;
use crate::multinode::outer::{self, SrunHandoff};

/// How this steprun came to run.
pub enum Start {
    /// A user, a script or a resource manager ran this steprun.
    ByUser,
    /// Another steprun had `srun` start this one, on one node of a step that is not limited to the
    /// other steprun's node. This steprun makes its own plan.
    Spread(SrunHandoff),
    /// Another steprun on this same node had `srun` start this one. The other has already planned
    /// and admitted the step, and has handed it over.
    HandedOver(SrunHandoff, Box<Caller>),
    /// This steprun is a second Slurm task, started only because Slurm ignores a GPU mask for a
    /// node's only task. It exits at once.
    OnlyForMask,
}

impl Start {
    pub fn handoff(&self) -> Option<&SrunHandoff> {
        match self {
            Self::Spread(handoff) | Self::HandedOver(handoff, _) => Some(handoff),
            Self::ByUser | Self::OnlyForMask => None,
        }
    }

    /// If `srun` has started this steprun to run a sweep's items, returns the name of the node on
    /// which the user started that sweep.
    pub fn sweep_from(&self) -> Option<&str> {
        self.handoff()?.sweep_from.as_deref()
    }

    /// The command line, as the user wrote it.
    pub fn words(&self) -> Vec<OsString> {
        let mut words: Vec<OsString> = std::env::args_os().collect();
        for word in &mut words {
            if self.handoff().is_some() && word == ESCAPED_COLON {
                *word = ":".into();
            }
        }
        words
    }

    pub fn caller(&self) -> Option<&Caller> {
        match self {
            Self::HandedOver(_, caller) => Some(caller),
            _ => None,
        }
    }
}

/// Finds out how this steprun was started. If another steprun had `srun` start it, it takes over
/// that steprun's variables and, on the same node, that steprun's descriptors.
///
/// # Safety
///
/// The process must have one thread, and no value in it may own a descriptor yet.
#[expect(unsafe_code)]
pub unsafe fn begin(handoff: Option<SrunHandoff>) -> Result<Start> {
    let Some(handoff) = handoff else { return Ok(Start::ByUser) };
    // SAFETY: the caller vouches that there is one thread.
    unsafe { handoff.restore_variables() };
    let Some(socket) = &handoff.caller else { return Ok(Start::Spread(handoff)) };
    if outer::number(&["SLURM_LOCALID"])? > Some(0) {
        return Ok(Start::OnlyForMask);
    }
    // SAFETY: the caller vouches that no descriptor is owned.
    let caller = unsafe { Caller::join(socket) }?;
    Ok(Start::HandedOver(handoff, caller.into()))
}
