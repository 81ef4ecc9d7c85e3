//! `--dry-run`: the plan that a launch would carry out.

use std::io::{self, Write};

use anyhow::{Result, bail};
use steprun_plan::message::Notice;
use steprun_plan::{Held, Inputs, NoPlan};

use super::{CheckedPlanner, preflight};
use crate::facts::Facts;
use crate::options::Options;
use crate::{parallel, report};

pub fn show(options: &Options, facts: &Facts, inputs: Inputs<'_>) -> Result<u8> {
    let (logger, is_live) = (options.logger(), facts.node.live);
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
    let text = match options.step.json {
        true => serde_json::to_string_pretty(&report::plan::json(inputs.allocation, &plan))? + "\n",
        false => {
            let picture = report::picture::draw(inputs.node, Some((inputs.allocation, &plan)));
            format!("{picture}\n{}", report::plan::table(&plan))
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    logger.say_all(plan.notices.iter().chain(&parallel::local_rank_warning(
        options,
        &facts.config,
        &plan,
    )));
    Ok(0)
}
