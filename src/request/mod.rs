//! What the user asks for: srun's placement flags, parsed into values that cannot be malformed.
#![forbid(unsafe_code)]

use crate::allocation::InheritedFlag;
use crate::message::Refusal;

/// The flags that shape and place a step.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct PlacementFlags {}

#[derive(Clone, Debug, Default)]
pub struct Request {}

impl Request {
    pub fn new(_flags: &PlacementFlags, _inherited: &[InheritedFlag]) -> Result<Self, Refusal> {
        Err(Refusal::new("not built yet"))
    }
}
