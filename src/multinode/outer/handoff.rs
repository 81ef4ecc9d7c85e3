//! What the copies of steprun that `srun` starts are told, such as how many tasks each node runs.

use serde::{Deserialize, Serialize};
use steprun_discover::job::Job;
use steprun_plan::message::Refusal;

use super::{unusable, variable};
use crate::step::confine::SlurmLimits;
use crate::step::facts::JobDefaults;

const VERSION: u32 = 2;

/// What a steprun tells the copies of itself that it has `srun` start, one on each node.
#[derive(Clone, Deserialize, Serialize)]
pub struct SrunHandoff {
    version: u32,
    /// The number of tasks on each node.
    pub tasks: Vec<usize>,
    /// The job's defaults, which a task of `srun` cannot tell from that step's own shape.
    #[serde(flatten)]
    pub job_defaults: JobDefaults,
    /// Variables that `srun` must not see or would change, and the value that each is to have in
    /// the copy. `None` is unset.
    pub variables: Vec<(String, Option<String>)>,
    /// What Slurm has been asked to enforce.
    pub limits: SlurmLimits,
    /// For a step on the caller's own node, the name of the caller's abstract socket.
    pub caller: Option<String>,
    /// Makes the copy the runner of a sweep's items. It is the name of the sweep's own node.
    pub sweep_from: Option<String>,
}

impl SrunHandoff {
    pub const VARIABLE: &str = "STEPRUN_SPREAD";

    pub fn new(tasks: Vec<usize>, job: &Job) -> Self {
        Self {
            version: VERSION,
            tasks,
            job_defaults: JobDefaults::of(job),
            variables: Vec::new(),
            limits: SlurmLimits::default(),
            caller: None,
            sweep_from: None,
        }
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

    /// Gives this process the variables that the job's script had.
    ///
    /// # Safety
    /// The process must have one thread.
    #[expect(unsafe_code)]
    pub unsafe fn restore_variables(&self) {
        for (name, value) in &self.variables {
            // The library panics at a name or value that no environment can hold.
            let has_nul = value.as_ref().is_some_and(|value| value.contains('\0'));
            if name.is_empty() || name.contains(['=', '\0']) || has_nul {
                continue;
            }
            match value {
                // SAFETY: the caller vouches that no other thread reads the environment.
                Some(value) => unsafe { std::env::set_var(name, value) },
                // SAFETY: as above.
                None => unsafe { std::env::remove_var(name) },
            }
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
