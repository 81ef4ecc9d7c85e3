//! What a copy that `srun` has started does before anything else.

use std::ffi::OsString;

use anyhow::Result;

use super::call::ESCAPED_COLON;
use super::handover::Caller;
use crate::multinode::outer::{self, SrunHandoff};

/// How this steprun came to run.
pub enum Start {
    /// A user, a script or a manager ran it.
    ByUser,
    /// It is one of the copies of a step that has other nodes than its caller's, and plans for itself.
    Spread(SrunHandoff),
    /// It is the copy of a step on its caller's node, and has been handed the admitted step.
    HandedOver(SrunHandoff, Box<Caller>),
    /// It is the second task that Slurm wants before it applies a mask of GPUs, and has nothing to do.
    OnlyForMask,
}

impl Start {
    pub fn handoff(&self) -> Option<&SrunHandoff> {
        match self {
            Self::Spread(handoff) | Self::HandedOver(handoff, _) => Some(handoff),
            Self::ByUser | Self::OnlyForMask => None,
        }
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

/// Gives a copy its caller's variables and, on the caller's node, its descriptors.
///
/// # Safety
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
