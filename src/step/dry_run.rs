//! `--dry-run`: the plan that a launch would carry out.

use std::io::{self, Write};

use anyhow::{Result, bail};

use super::facts::Facts;
use super::nodes::Span;
use super::{Options, enforcement, idle_plan, memory_nodes, mpi};
use crate::hold::Ledger;
use crate::message::Notice;
use crate::outer::Spread;
use crate::plan::{self, Enforceable, Held, Inputs, NoPlan};
use crate::report;

pub fn run(options: &Options, facts: &Facts, spread: Option<Spread>) -> Result<u8> {
    let Facts { config, node, allocation, .. } = facts;
    let (enforceable, spread, held) = if options.inputs.topology.is_some() {
        (Enforceable::nothing(Enforceable::NO_HOST), None, Held::default())
    } else {
        let held = Ledger::peek(config.state_dir.as_deref(), allocation, node)?;
        (enforcement::probe(facts).enforceable, spread, held)
    };
    let inputs = facts.inputs(&enforceable);
    let span = Span::settle(options, inputs, spread)?;
    show(options, Inputs { request: &span.request, ..inputs }, &held)
}

pub fn show(options: &Options, inputs: Inputs<'_>, held: &Held) -> Result<u8> {
    let voice = options.voice();
    let plan = match plan::plan(inputs, held) {
        Ok(plan) => plan,
        Err(NoPlan::Refused(refusal)) => bail!(refusal),
        Err(NoPlan::Busy(_)) => {
            let plan = idle_plan(inputs)?;
            voice.say(&Notice::note(
                "this step would wait for others; this is its plan for an idle job",
            ));
            plan
        }
    };
    if inputs.node.live {
        voice.say_all(&memory_nodes::check(inputs.request, &plan)?);
    }
    let text = match options.step.json {
        true => serde_json::to_string_pretty(&report::plan::json(inputs.allocation, &plan))? + "\n",
        false => {
            let picture = report::picture::draw(inputs.node, Some((inputs.allocation, &plan)));
            format!("{picture}\n{}", report::plan::table(&plan))
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    voice.say_all(plan.notices.iter().chain(&mpi::devices_astray(options, inputs.config, &plan)));
    Ok(0)
}
