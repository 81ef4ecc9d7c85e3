//! The message that a steprun passes, in an environment variable, to the stepruns that it has
//! `srun` start.

use serde::{Deserialize, Serialize};
use steprun_discover::job::Job;
use steprun_plan::limits::MAX_TASKS;
use steprun_plan::message::Refusal;

use super::{unusable, variable};
use crate::step::confine::SlurmLimits;
use crate::step::facts::JobDefaults;

/// The version of the format of the hand-off, the message to the stepruns that `srun` starts. A
/// node with another release of steprun refuses a hand-off of another version.
const VERSION: u32 = 2;

/// What a steprun tells the copies of itself that it has `srun` start, one on each node.
#[derive(Clone, Deserialize, Serialize)]
pub struct SrunHandoff {
    version: u32,
    /// The number of tasks on each node.
    pub tasks: Vec<usize>,
    /// The job's default flags and memory. The steprun that `srun` starts cannot read these itself,
    /// since `srun` replaces the job's variables with those of its own step.
    #[serde(flatten)]
    pub job_defaults: JobDefaults,
    /// Variables that are hidden from `srun` or that `srun` would change, each with the value that
    /// it must have in the steprun that `srun` starts. `None` means that the variable is to be
    /// unset there.
    pub variables: Vec<(String, Option<String>)>,
    /// The limits that Slurm has been asked to enforce on the step.
    pub limits: SlurmLimits,
    /// The name of the abstract socket on which the steprun that called `srun` listens. It is set
    /// only for a step on that steprun's own node.
    pub caller: Option<String>,
    /// If set, the steprun that `srun` starts runs items of a sweep. The value is the name of the
    /// node on which the sweep itself runs.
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

    /// Returns the message that the steprun which called `srun` has left in this process's
    /// environment, if there is one.
    pub fn received() -> Result<Option<Self>, Refusal> {
        let Some(text) = variable(Self::VARIABLE) else { return Ok(None) };
        match serde_json::from_str::<Self>(&text) {
            Ok(handoff) if handoff.is_valid() => Ok(Some(handoff)),
            _ => Err(unusable(Self::VARIABLE, &text, "from this version of steprun")),
        }
    }

    fn is_valid(&self) -> bool {
        self.version == VERSION && self.tasks.iter().all(|tasks| (1..=MAX_TASKS).contains(tasks))
    }

    /// Gives this process the variables that the job's script had.
    ///
    /// # Safety
    /// The process must have one thread.
    #[expect(unsafe_code)]
    pub unsafe fn restore_variables(&self) {
        for (name, value) in &self.variables {
            // `set_var` and `remove_var` panic on a name or value that no environment can hold.
            let has_nul = value.as_ref().is_some_and(|value| value.contains('\0'));
            if name.is_empty() || name.contains(['=', '\0']) || has_nul {
                continue;
            }
            match value {
                // SAFETY: the caller vouches that no other thread reads the environment.
                Some(value) => unsafe { std::env::set_var(name, value) },
                // SAFETY: the caller vouches that no other thread reads the environment.
                None => unsafe { std::env::remove_var(name) },
            }
        }
    }
}

/// Deals `tasks` to the nodes one at a time, and returns each node's count. After the first round,
/// a node that has reached its `room` is skipped. Once all nodes are full, the remaining tasks are
/// dealt to all of them again.
pub fn deal(tasks: usize, room: &[usize]) -> Vec<usize> {
    let mut dealt = vec![0; room.len()];
    let mut open: Vec<usize> = (0..room.len()).collect();
    let mut left = tasks;
    while left > 0 && !open.is_empty() {
        for &node in open.iter().take(left) {
            dealt[node] += 1;
        }
        left = left.saturating_sub(open.len());
        open.retain(|&node| dealt[node] < room[node]);
    }
    for node in (0..room.len()).cycle().take(left) {
        dealt[node] += 1;
    }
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
