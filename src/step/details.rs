//! The facts about GPUs that are slow to get, fetched only for a step whose plan turns on them.

use crate::allocation::Allocation;
use crate::config::{Config, GpuIds};
use crate::message::{Refusal, Voice};
use crate::node::Node;
use crate::plan::{self, Enforceable, Held, Inputs};
use crate::request::Request;

pub fn learn(
    node: &mut Node,
    allocation: &Allocation,
    config: &Config,
    request: &Request,
    voice: Voice,
) -> Result<(), Refusal> {
    if config.gres.ids == GpuIds::Uuid && !allocation.gpus.is_empty() {
        node.learn_uuids()?;
    }
    // Links choose among GPUs, so they matter to a step that takes several, but not all.
    let several = 2..allocation.gpus.len();
    if !several.is_empty() && node.may_learn_links() {
        let enforceable = &Enforceable::nothing("");
        let inputs = Inputs { node, allocation, config, request, enforceable };
        if plan::plan(inputs, &Held::default()).is_ok_and(|plan| several.contains(&plan.gpus.len()))
        {
            voice.say_all(&node.learn_links());
        }
    }
    Ok(())
}
