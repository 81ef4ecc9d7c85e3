//! Finds the step that this process is in by its mark, for when the task's variables are gone.

use std::path::Path;

use nix::unistd::getpid;
use steprun_plan::Resources;
use steprun_plan::node::Node;

use crate::mark;
use crate::name::{self, Kind};
use crate::record::Found;
use crate::state::State;

/// The innermost running step that holds something and that this process descends from.
pub struct EnclosingHolder {
    pub step_id: String,
    pub job: Option<String>,
    /// What the step runs on, held or not.
    pub uses: Resources,
    /// The ledger's words of its tasks' `STEPRUN_CONTEXT`.
    pub lineage: String,
}

impl EnclosingHolder {
    pub fn find(state_dir: Option<&Path>, node: &Node) -> Option<Self> {
        if !mark::is_marked() {
            return None;
        }
        let ours = mark::marked_process(getpid()).ok()??.mark;
        for entry in State::find(state_dir).ok()?.entries().ok()? {
            if entry.name.kind != Kind::Holds {
                continue;
            }
            let Ok(Some(Found { record: Some(record), .. })) = Found::open(&entry) else {
                continue;
            };
            if record.mark != Some(ours) {
                continue;
            }
            let identities: Vec<String> =
                node.gpu_indices().map(|gpu| node.gpu_identity(gpu)).collect();
            let holders = record.ancestors.iter().chain([&ours]);
            return Some(Self {
                job: name::job_of_key(&entry.name.job),
                step_id: entry.name.step,
                uses: record.uses.resolve(&identities),
                lineage: holders.map(|mark| format!(" holder={}", mark.0)).collect(),
            });
        }
        None
    }
}
