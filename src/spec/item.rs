//! One item of a sweep, and the flags that it runs with.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;

use super::placeholder::ITEM_VARIABLE;
use super::targets::{ITEM_INDEX_VARIABLE, SWEEP_VARIABLE};
use super::{ItemContent, ItemValues, Placeholders, StepSpec, SweepFlags, parameter_variable};

/// The variable that tells an item's tasks which try of the item they are, from 1.
const ATTEMPT_VARIABLE: &str = "STEPRUN_ITEM_ATTEMPT";
/// The variable that lists a grid's parameters, with commas, for a steprun that `srun` starts.
const PARAMETER_NAMES_VARIABLE: &str = "STEPRUN_ITEM_PARAMS";

/// One try of one item of a sweep, as the sweep hands it out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Item {
    pub values: ItemValues,
    /// Which try of the sweep's item this is, counted from 1.
    pub attempt: u32,
    /// The id under which `stepctl` lists the item's sweep on this node. It is `None` in a steprun
    /// that `srun` has started for an item that spans several nodes.
    pub sweep: Option<String>,
    /// The id of the Slurm step that all the sweep's items on this node run in, if there is one.
    pub slurm_step: Option<String>,
    /// The text that `%A` stands for in the names of output files.
    pub array_id: String,
    /// The GPUs of this node on which earlier tries of the item failed.
    pub failed_gpus: Vec<NodeIndex>,
    /// Whether this is the sweep's first item. Only the first item prints notes about the placement
    /// of its tasks.
    pub is_first: bool,
}

impl Item {
    /// Returns the environment variables that tell the tasks of a sweep's item which item they run.
    pub fn variables(&self) -> Vec<(String, OsString)> {
        let mut variables = vec![
            (ITEM_VARIABLE.into(), self.values.text()),
            (ITEM_INDEX_VARIABLE.into(), self.values.index.to_string().into()),
            (ATTEMPT_VARIABLE.into(), self.attempt.to_string().into()),
            (SWEEP_VARIABLE.into(), self.array_id.clone().into()),
        ];
        for (name, value) in self.values.parameters() {
            variables.push((parameter_variable(name), value.into()));
        }
        variables
    }

    /// Returns the variables from which [`Self::from_variables`] reads the item on another node.
    pub fn variables_for_srun(&self) -> Vec<(String, OsString)> {
        let names: Vec<&str> = self.values.parameters().iter().map(|(name, _)| &**name).collect();
        let mut variables = self.variables();
        variables.push((PARAMETER_NAMES_VARIABLE.into(), names.join(",").into()));
        variables
    }

    /// Reads a sweep's item from the environment, in a steprun that `srun` has started to run that
    /// item.
    pub fn from_variables(sweep: &SweepFlags) -> Option<Self> {
        let content = if sweep.is_grid() {
            let mut parameters = Vec::new();
            for name in std::env::var(PARAMETER_NAMES_VARIABLE).ok()?.split(',') {
                parameters.push((name.into(), std::env::var(parameter_variable(name)).ok()?));
            }
            ItemContent::Parameters(parameters)
        } else if sweep.each_line.is_some() {
            ItemContent::Line(std::env::var_os(ITEM_VARIABLE)?)
        } else {
            ItemContent::Number
        };
        let index = std::env::var(ITEM_INDEX_VARIABLE).ok()?.parse().ok()?;
        Some(Self {
            values: ItemValues { index, content },
            attempt: std::env::var(ATTEMPT_VARIABLE).ok()?.parse().ok()?,
            sweep: None,
            slurm_step: None,
            array_id: std::env::var(SWEEP_VARIABLE).ok()?,
            failed_gpus: Vec::new(),
            is_first: false,
        })
    }
}

/// A sweep's item, with the sweep's flags filled in for it.
pub struct ItemSpec {
    pub item: Item,
    /// The sweep's flags, with the item's values in place of the placeholders in the command, `-J`
    /// and `-D`.
    pub spec: StepSpec,
    pub files: ItemFiles,
    /// Whether the values of a sweep's item choose the program, the directory or an output file. If
    /// so, a missing program or directory says nothing about the sweep's other items.
    pub has_own_paths: bool,
}

/// What a sweep's item needs in order to name, open and label its input and output files.
#[derive(Clone, Debug)]
pub struct ItemFiles {
    pub placeholders: Placeholders,
    /// The text that `--label` puts before the task's rank in each line of output.
    pub output_prefix: String,
    /// The Slurm step that a sweep's items on this node share. Each node numbers its own steps, so
    /// `%s` in a file name includes the Slurm step to keep the nodes' files apart.
    pub slurm_step: Option<String>,
    /// Whether `-J` has a placeholder, so that `%x` differs between a sweep's items.
    pub has_own_name: bool,
    /// Whether `-D` has a placeholder, so that a relative file name differs between a sweep's
    /// items.
    pub has_own_directory: bool,
    /// Whether the output file of a sweep's item may have an earlier try's output, which must be
    /// kept.
    pub keeps_earlier_output: bool,
}

impl ItemSpec {
    /// Fills `item` into the flags of its `sweep`.
    pub fn new(sweep: &StepSpec, item: Item) -> Self {
        // Each job of a Slurm job array runs the same items, and two jobs may give an item the same
        // output file, whose contents must then be kept.
        let is_in_job_array =
            std::env::var_os("SLURM_ARRAY_TASK_ID").is_some_and(|id| !id.is_empty());
        let files = ItemFiles {
            output_prefix: item.values.output_prefix(),
            keeps_earlier_output: item.attempt > 1 || sweep.sweep.resume || is_in_job_array,
            slurm_step: item.slurm_step.clone(),
            ..ItemFiles::new(sweep, item.values.placeholders(sweep.sweep.placeholder.as_deref()))
        };
        let placeholders = &files.placeholders;
        let paths = [sweep.command.first(), sweep.task.output.as_ref(), sweep.task.error.as_ref()];
        let has_own_paths = files.has_own_directory
            || paths.into_iter().flatten().any(|path| placeholders.occur_in(path));

        let mut spec = sweep.clone();
        if let Some(name) = &mut spec.step.job_name {
            *name = placeholders.fill(&name).to_string_lossy().into_owned();
        }
        for word in &mut spec.command {
            *word = placeholders.fill(&word);
        }
        if let Some(directory) = &mut spec.task.chdir {
            *directory = placeholders.fill(&directory).into();
        }
        // The items of a detached sweep share one log, in which only labels tell their lines apart.
        if spec.sweep.detach && spec.task.output.is_none() && spec.task.error.is_none() {
            spec.task.label = true;
        }
        Self { item, spec, files, has_own_paths }
    }
}

impl ItemFiles {
    /// Returns what is needed to name the input and output files of a sweep's item on its first
    /// try. `placeholders` has the item's values.
    pub fn new(sweep: &StepSpec, placeholders: Placeholders) -> Self {
        let name = sweep.step.job_name.as_ref();
        let directory = sweep.task.chdir.as_ref();
        Self {
            has_own_name: name.is_some_and(|name| placeholders.occur_in(name)),
            has_own_directory: directory.is_some_and(|path| placeholders.occur_in(path)),
            output_prefix: String::new(),
            keeps_earlier_output: false,
            slurm_step: None,
            placeholders,
        }
    }
}
