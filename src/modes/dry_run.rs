//! `--dry-run`: shows the plan that a launch would carry out.

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Result, bail};
use steprun_plan::message::{Notice, printable};
use steprun_plan::request::Request;
use steprun_plan::{Enforceable, NoPlan, Plan};

use crate::exec::container_tasks;
use crate::render;
use crate::step::Step;
use crate::step::admit::{Admission, notices};

/// Prints the plan that the step would get now, or its plan for an idle node if it would have to wait.
pub fn show(step: Step<'_>, request: &Request, enforceable: &Enforceable) -> Result<u8> {
    let logger = step.logger;
    let admission = Admission::new(step, request, enforceable)?;
    let plan = match admission.preview()? {
        Ok(plan) => plan,
        Err(NoPlan::Refused(refusal)) => bail!(refusal),
        Err(NoPlan::Busy(_)) => {
            let text = "this step would wait for others; this is its plan for when nothing is held";
            logger.say(&Notice::note(text));
            admission.idle_plan().clone()
        }
    };
    if step.facts.node.live {
        logger.say_all(&notices::check_memory_nodes(request, &plan)?);
    }
    let commands = container_tasks::planned_commands(step, &plan)?.unwrap_or_default();
    let text = if step.spec.step.json {
        as_json(step, &plan, &commands)?
    } else {
        as_picture(step, &plan, &commands)
    };
    io::stdout().write_all(text.as_bytes())?;
    logger.say_all(&plan.notices);
    logger.say_all(&notices::local_rank_warning(step, &plan));
    Ok(0)
}

/// Formats a step's plan for `--dry-run --json`. `commands` has each task's command line if steprun
/// rewrites it, as it does for `docker run`.
fn as_json(step: Step<'_>, plan: &Plan, commands: &[Vec<OsString>]) -> Result<String> {
    let mut json = serde_json::to_value(render::plan::json(&step.facts.allocation, plan))?;
    for (rank, words) in commands.iter().enumerate() {
        json["tasks"][rank]["command"] = words.iter().map(|word| word.to_string_lossy()).collect();
    }
    step.observer.add_to_dry_run(&mut json);
    Ok(serde_json::to_string_pretty(&json)? + "\n")
}

fn as_picture(step: Step<'_>, plan: &Plan, commands: &[Vec<OsString>]) -> String {
    let picture = render::picture::draw(&step.facts.node, Some((&step.facts.allocation, plan)));
    let mut text = format!("{picture}\n{}", render::plan::table(plan));
    for (rank, words) in commands.iter().enumerate() {
        text += &format!("task {rank} runs: {}\n", printable(&render::shell_words(words)));
    }
    text
}
