//! One item of a sweep, and the flags that it runs with.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use steprun_plan::node::NodeIndex;

use super::StepSpec;
use super::placeholder::Placeholder;
use super::targets::{ITEM_INDEX_VARIABLE, SWEEP_VARIABLE};

/// One try of one item of a sweep, as the sweep hands it out.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Item {
    pub index: u32,
    /// The text that replaces `{}`: the item's index, or its line of `--each-line`.
    pub text: OsString,
    /// The number of this try, counted from 1.
    pub attempt: u32,
    /// The sweep's id in this node's ledger. It is `None` for an item that spans several nodes,
    /// once `srun` has started the item there.
    pub sweep: Option<String>,
    /// The id of the Slurm step that all the sweep's items on this node run in, if there is one.
    pub slurm_step: Option<String>,
    /// The text that `%A` stands for in the names of output files.
    pub array_id: String,
    /// The GPUs of this node on which earlier tries of the item failed.
    pub failed_gpus: Vec<NodeIndex>,
    /// Whether this is the sweep's first item, the only one that prints notes about its plan.
    pub is_first: bool,
}

impl Item {
    const TEXT: &str = "STEPRUN_ITEM";
    const ATTEMPT: &str = "STEPRUN_ITEM_ATTEMPT";

    /// Returns the environment variables that tell the item's tasks which item they run.
    pub fn variables(&self) -> [(&'static str, OsString); 4] {
        [
            (Self::TEXT, self.text.clone()),
            (ITEM_INDEX_VARIABLE, self.index.to_string().into()),
            (Self::ATTEMPT, self.attempt.to_string().into()),
            (SWEEP_VARIABLE, self.array_id.clone().into()),
        ]
    }

    /// Reads the item back from the environment, in a steprun that `srun` has started to run it.
    pub fn from_variables() -> Option<Self> {
        Some(Self {
            index: std::env::var(ITEM_INDEX_VARIABLE).ok()?.parse().ok()?,
            text: std::env::var_os(Self::TEXT)?,
            attempt: std::env::var(Self::ATTEMPT).ok()?.parse().ok()?,
            array_id: std::env::var(SWEEP_VARIABLE).ok()?,
            ..Self::default()
        })
    }
}

/// A sweep's item, with the sweep's flags filled in for it.
pub struct ItemSpec {
    pub item: Item,
    /// The sweep's flags, with the item's text in place of `{}` in the command, `-J` and `-D`.
    pub spec: StepSpec,
    pub files: ItemFiles,
    /// Whether the item's text chooses the program, the directory or an output file. If so, a
    /// missing program or directory says nothing about the sweep's other items.
    pub has_own_paths: bool,
}

/// What a sweep's item needs in order to name and open its input and output files.
#[derive(Clone, Debug)]
pub struct ItemFiles {
    pub placeholder: Placeholder,
    /// The item's text, which replaces the placeholder in file names.
    pub text: OsString,
    /// The Slurm step that the items on this node share. Each node numbers its own steps, so `%s`
    /// includes the Slurm step to keep the nodes' files apart.
    pub slurm_step: Option<String>,
    /// Whether `-J` has the placeholder, so that `%x` differs from item to item.
    pub has_own_name: bool,
    /// Whether `-D` has the placeholder, so that a relative file name differs from item to item.
    pub has_own_directory: bool,
    /// Whether the item's output file may hold the output of an earlier try, which must be kept.
    pub keeps_earlier_output: bool,
}

impl ItemSpec {
    /// Fills `item` into the flags of its `sweep`.
    pub fn new(sweep: &StepSpec, item: Item) -> Self {
        // Each job of a Slurm job array runs the same items, and the items' file names may not
        // tell the jobs apart.
        let is_in_job_array =
            std::env::var_os("SLURM_ARRAY_TASK_ID").is_some_and(|id| !id.is_empty());
        let files = ItemFiles {
            keeps_earlier_output: item.attempt > 1 || sweep.sweep.resume || is_in_job_array,
            slurm_step: item.slurm_step.clone(),
            ..ItemFiles::new(sweep, item.text.clone())
        };
        let placeholder = &files.placeholder;
        let paths = [sweep.command.first(), sweep.task.output.as_ref(), sweep.task.error.as_ref()];
        let has_own_paths = files.has_own_directory
            || paths.into_iter().flatten().any(|path| placeholder.is_in(path));

        let mut spec = sweep.clone();
        if let Some(name) = &mut spec.step.job_name {
            *name = placeholder.fill(&name, &item.text).to_string_lossy().into_owned();
        }
        for word in &mut spec.command {
            *word = placeholder.fill(&word, &item.text);
        }
        if let Some(directory) = &mut spec.task.chdir {
            *directory = placeholder.fill(&directory, &item.text).into();
        }
        Self { item, spec, files, has_own_paths }
    }
}

impl ItemFiles {
    /// Describes the files of the first try of `sweep`'s item with this `text`.
    pub fn new(sweep: &StepSpec, text: OsString) -> Self {
        let placeholder = sweep.sweep.placeholder();
        Self {
            has_own_name: sweep.step.job_name.as_ref().is_some_and(|name| placeholder.is_in(name)),
            has_own_directory: sweep
                .task
                .chdir
                .as_ref()
                .is_some_and(|path| placeholder.is_in(path)),
            keeps_earlier_output: false,
            slurm_step: None,
            placeholder,
            text,
        }
    }
}
