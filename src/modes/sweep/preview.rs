//! `--dry-run` of a sweep: the plan that an item would get, and the command of every item.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use serde_json::{Map, Value, json};
use steprun_plan::message::printable;

use super::items::Items;
use super::joblog::JobLog;
use super::nodes::SlurmSteps;
use crate::modes::dry_run;
use crate::modes::plain::{self, Surroundings};
use crate::render::shell_words;
use crate::spec::{ItemValues, StepSpec};
use crate::step::Step;
use crate::step::confine::Confiner;
use crate::step::observer::Observer;

/// For `--dry-run` of a sweep: prints the plan that an item would get, and lists the items that a
/// launch would run.
pub fn show(step: Step<'_>, mut items: Items, slurm_steps: Option<&SlurmSteps>) -> Result<u8> {
    let done = match &step.spec.sweep.joblog {
        Some(path) => JobLog::preview(path, step.spec, &mut items)?,
        None => vec![false; items.count()],
    };
    let list = ItemList { spec: step.spec, items: &items, done };
    let step = Step { observer: &list, ..step };
    let status = match slurm_steps {
        Some(steps) => {
            step.logger.say_all(&steps.describe());
            let confiner = Confiner::for_many_steps(&step.facts.config, &step.facts.node)?;
            step.logger.say_all(&confiner.warning);
            dry_run::show(step, &step.facts.request, &confiner.enforceable())?
        }
        None => plain::run(step, Surroundings::default())?,
    };
    if !step.spec.step.json && !step.spec.command.is_empty() {
        list.print()?;
    }
    Ok(status)
}

/// A sweep's items, and which of them the job log shows as done.
struct ItemList<'a> {
    spec: &'a StepSpec,
    items: &'a Items,
    done: Vec<bool>,
}

impl ItemList<'_> {
    fn left_to_run(&self) -> impl Iterator<Item = ItemValues> {
        let positions = (0..self.items.count()).filter(|&position| !self.done[position]);
        positions.map(|position| self.items.values(position))
    }

    fn command_of(&self, item: &ItemValues) -> Vec<std::ffi::OsString> {
        let placeholders = item.placeholders(self.spec.sweep.placeholder.as_deref());
        self.spec.command.iter().map(|word| placeholders.fill(word)).collect()
    }

    fn print(&self) -> io::Result<()> {
        let mut output = BufWriter::new(io::stdout().lock());
        for item in self.left_to_run() {
            let command = if self.spec.sweep.lines_are_commands {
                item.text().to_string_lossy().into_owned()
            } else {
                shell_words(&self.command_of(&item))
            };
            writeln!(output, "{}: {}", item.public_label(), printable(&command))?;
        }
        output.flush()
    }

    fn item_as_json(&self, item: &ItemValues) -> Value {
        let params: Map<String, Value> =
            item.parameters().iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        let words = self.command_of(item);
        let command: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        let text = item.text();
        json!({"index": item.index, "item": text.to_string_lossy(), "params": params, "command": command})
    }
}

impl Observer for ItemList<'_> {
    fn add_to_dry_run(&self, plan: &mut Value) {
        plan["items"] = self.left_to_run().map(|item| self.item_as_json(&item)).collect();
    }
}
