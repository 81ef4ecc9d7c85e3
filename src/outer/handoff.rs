//! How many of a step's tasks each node runs, and how the copies that `srun` starts are told.

use serde::{Deserialize, Serialize};
use steprun_discover::job::Job;
use steprun_plan::InheritedFlag;
use steprun_plan::message::Refusal;

use super::{unusable, variable};

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct SrunHandoff {
    version: u32,
    /// By node.
    pub tasks: Vec<usize>,
    /// The job's defaults, which a task of `srun` cannot tell from that step's own shape.
    inherited: Vec<(String, String, String)>,
}

impl SrunHandoff {
    pub const VARIABLE: &str = "STEPRUN_SPREAD";

    pub fn new(tasks: Vec<usize>, inherited: &[InheritedFlag]) -> Self {
        let words = |it: &InheritedFlag| (it.flag.into(), it.value.clone(), it.source.clone());
        Self { version: VERSION, tasks, inherited: inherited.iter().map(words).collect() }
    }

    /// What the steprun that called `srun` left for this copy.
    pub fn received() -> Result<Option<Self>, Refusal> {
        let Some(text) = variable(Self::VARIABLE) else { return Ok(None) };
        let handoff = serde_json::from_str::<Self>(&text).ok().filter(|handoff| {
            let is_sane = |tasks: &usize| (1..=steprun_plan::limits::MAX_TASKS).contains(tasks);
            handoff.version == VERSION && handoff.tasks.iter().all(is_sane)
        });
        handoff
            .map(Some)
            .ok_or_else(|| unusable(Self::VARIABLE, &text, "from this version of steprun"))
    }

    /// Makes a copy's allocation give the defaults that the job's script had.
    pub fn restore_defaults(&self, allocation: &mut Job) {
        let restore = |(flag, value, source): (String, _, _)| InheritedFlag {
            flag: flag.leak(),
            value,
            source,
        };
        allocation.inherited = self.inherited.iter().cloned().map(restore).collect();
        if let Some(job) = &mut allocation.slurm {
            job.stated.extend(self.inherited.iter().map(|(.., source)| &*source.clone().leak()));
        }
    }
}

/// Deals `tasks` to the nodes in turn, passing over a node that is full until all are.
pub fn deal(tasks: usize, room: &[usize]) -> Vec<usize> {
    let mut dealt = vec![0; room.len()];
    let mut open: Vec<usize> = (0..room.len()).collect();
    let mut left = tasks;
    while left > 0 && !open.is_empty() {
        open.iter().take(left).for_each(|&node| dealt[node] += 1);
        left = left.saturating_sub(open.len());
        open.retain(|&node| dealt[node] < room[node]);
    }
    (0..room.len()).cycle().take(left).for_each(|node| dealt[node] += 1);
    dealt
}

#[cfg(test)]
mod tests {
    use super::deal;

    #[test]
    fn deals_evenly_within_each_nodes_room() {
        assert_eq!(deal(7, &[9, 9, 9]), [3, 2, 2]);
        assert_eq!(deal(16, &[4, 12]), [4, 12]);
        assert_eq!(deal(2, &[8, 0]), [1, 1]);
        assert_eq!(deal(7, &[1, 2]), [3, 4]);
    }
}
