//! The ledger: what the steps of a job hold and wait for, with no daemon.
#![forbid(unsafe_code)]

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::allocation::Allocation;
use crate::message::Voice;
use crate::node::Node;
use crate::plan::{Held, NoPlan, Plan};

pub struct Ledger {}

/// A step that wants to run.
pub struct Applicant {
    /// `-J`, or else the command's name.
    pub name: String,
    /// Whose step it is, which is not our uid when a manager calls us as root.
    pub uid: u32,
    /// How long it will wait; `None` is for ever.
    pub patience: Option<Duration>,
}

/// A step's place in the ledger. Its hold lasts while any fork of this value is alive, or until
/// one is dropped. A second drop, in another fork, is harmless.
pub struct Ticket {
    /// `3`, or `3.0` for a step started by a task of step 3.
    pub step_id: String,
}

impl Ledger {
    pub fn open(_state_dir: Option<&Path>, _allocation: &Allocation) -> Result<Self> {
        Ok(Self {}) // not built yet
    }

    /// What is held now, for a plan that will not be carried out. Creates nothing.
    pub fn peek(_state_dir: Option<&Path>, _allocation: &Allocation, _node: &Node) -> Result<Held> {
        Ok(Held::default()) // not built yet
    }

    /// Waits until `plan` fits beside the other steps, and takes what it holds.
    pub fn admit(
        self,
        _node: &Node,
        _applicant: &Applicant,
        _voice: Voice,
        plan: impl Fn(&Held) -> Result<Plan, NoPlan>,
    ) -> Result<(Ticket, Plan)> {
        match plan(&Held::default()) {
            Ok(plan) => Ok((Ticket { step_id: "0".into() }, plan)), // not built yet
            Err(NoPlan::Refused(refusal)) => Err(refusal.into()),
            Err(NoPlan::Busy(_)) => bail!("not built yet"),
        }
    }
}
