//! The facts that are slow to get, fetched only for a step whose plan turns on them.

use anyhow::Result;

use super::Options;
use super::facts::Facts;
use crate::config::GpuIds;
use crate::message::{Refusal, Voice};
use crate::plan::{self, Enforceable};

pub fn learn_layout(facts: &mut Facts, options: &Options, may_have_more_tasks: bool) -> Result<()> {
    let Facts { config, node, allocation, request } = facts;
    let wanted = match plan::layout_needed(node, allocation, config, request) {
        _ if options.shows_plan() => node.cpus(),
        Some(needed) => needed,
        None if may_have_more_tasks => node.cpus(),
        None => return Ok(()),
    };
    node.learn_layout(&wanted)
}

pub fn learn_of_gpus(facts: &mut Facts, voice: Voice) -> Result<(), Refusal> {
    if facts.config.gres.ids == GpuIds::Uuid && !facts.allocation.gpus.is_empty() {
        facts.node.learn_uuids()?;
    }
    // Links choose among GPUs, so they matter to a step that takes several, but not all.
    let several = 2..facts.allocation.gpus.len();
    if !several.is_empty() && facts.node.may_learn_links() {
        let count = plan::gpu_count(facts.inputs(&Enforceable::nothing("")));
        if count.is_ok_and(|count| several.contains(&count)) {
            voice.say_all(&facts.node.learn_links());
        }
    }
    Ok(())
}
