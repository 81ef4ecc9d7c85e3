//! `--dry-run`: the plan that a launch would carry out.

use std::io::{self, Write};

use anyhow::{Result, bail};
use steprun_plan::message::{Notice, printable};
use steprun_plan::{Held, Inputs, NoPlan};

use super::{CheckedPlanner, containers, preflight};
use crate::multinode::parallel;
use crate::render;
use crate::spec::StepSpec;
use crate::step::facts::Facts;

pub fn show(spec: &StepSpec, facts: &Facts, inputs: Inputs<'_>) -> Result<u8> {
    let (logger, is_live) = (spec.logger(), facts.node.live);
    let planner = CheckedPlanner::new(facts, inputs)?;
    let outcome = if is_live { planner.plan_now()? } else { planner.beside(&Held::default()) };
    let plan = match outcome {
        Ok(plan) => plan,
        Err(NoPlan::Refused(refusal)) => bail!(refusal),
        Err(NoPlan::Busy(_)) => {
            logger.say(&Notice::note(
                "this step would wait for others; this is its plan for an idle job",
            ));
            planner.idle().clone()
        }
    };
    if is_live {
        logger.say_all(&preflight::check_memory_nodes(inputs.request, &plan)?);
    }
    let commands = containers::planned_commands(spec, facts, &plan)?.unwrap_or_default();
    let text = if spec.step.json {
        let mut json = serde_json::to_value(render::plan::json(inputs.allocation, &plan))?;
        for (rank, words) in commands.iter().enumerate() {
            json["tasks"][rank]["command"] = words.iter().map(|it| it.to_string_lossy()).collect();
        }
        serde_json::to_string_pretty(&json)? + "\n"
    } else {
        let picture = render::picture::draw(inputs.node, Some((inputs.allocation, &plan)));
        let mut text = format!("{picture}\n{}", render::plan::table(&plan));
        for (rank, words) in commands.iter().enumerate() {
            text += &format!("task {rank} runs: {}\n", printable(&render::shell_words(words)));
        }
        text
    };
    io::stdout().write_all(text.as_bytes())?;
    logger.say_all(plan.notices.iter().chain(&parallel::local_rank_warning(
        spec,
        &facts.config,
        &plan,
    )));
    Ok(0)
}
