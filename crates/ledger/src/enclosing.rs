//! Finds the step that the calling process runs in, when `env -i` has removed the task's variables.

use std::path::Path;

use steprun_plan::Resources;
use steprun_plan::node::Node;

use crate::mark::Mark;
use crate::name::{self, Kind};
use crate::nesting::Lineage;
use crate::record::{OpenedRecord, gpu_identities};
use crate::state::State;

/// The innermost running step that holds resources and that the calling process descends from.
pub struct EnclosingHolder {
    pub step_id: String,
    pub job: Option<String>,
    /// The CPUs, GPUs and memory that the step runs on, held or not.
    pub uses: Resources,
    /// The words for the variable `STEPRUN_CONTEXT` of the step's tasks. A step that one of those
    /// tasks starts learns from them which running steps it is inside.
    pub lineage: String,
}

impl EnclosingHolder {
    /// Looks for the record of the step that the calling process belongs to, by the number that the
    /// step's processes inherit in `RLIMIT_LOCKS`.
    pub fn find(state_dir: Option<&Path>, node: &Node) -> Option<Self> {
        let own_mark = Mark::of_this_process()?;
        for path in State::find(state_dir).ok()?.records().ok()? {
            if path.name.kind == Kind::Holds
                && let Ok(Some(opened)) = OpenedRecord::open(&path)
                && let Some(record) = opened.contents
                && record.mark == Some(own_mark)
            {
                let mut holders = record.ancestors.clone();
                holders.push(own_mark);
                let holds_gpus = !record.claim.gpus.is_empty();
                return Some(Self {
                    job: name::job_of_key(&path.name.job),
                    step_id: path.name.step,
                    uses: record.uses.resolve(&gpu_identities(node)),
                    lineage: Lineage::of_holders(holders, holds_gpus).to_string(),
                });
            }
        }
        None
    }
}
