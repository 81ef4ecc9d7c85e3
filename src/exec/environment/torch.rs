//! The variables that `torchrun` gives its workers. steprun sets them for `--mpi=torch`.

use steprun_plan::node::visibility::Variable;

use super::{StepVariables, set};

impl StepVariables<'_> {
    /// Returns `torchrun`'s variables for the task of this local rank. Rank 0 will listen at
    /// `address` and `port`.
    pub fn torch_variables(&self, rank: usize, address: &str, port: u16) -> Vec<Variable> {
        let world = self.world;
        vec![
            set("RANK", world.global_rank(rank)),
            set("WORLD_SIZE", world.tasks),
            // Programs use `LOCAL_RANK` as the index of their GPU, so ranks that share a GPU get
            // the same number.
            set("LOCAL_RANK", self.plan.tasks[rank].device.unwrap_or(rank)),
            set("LOCAL_WORLD_SIZE", self.plan.tasks.len()),
            set("GROUP_RANK", world.node_rank),
            set("GROUP_WORLD_SIZE", world.nodes),
            set("ROLE_NAME", "default"),
            set("ROLE_RANK", world.global_rank(rank)),
            set("ROLE_WORLD_SIZE", world.tasks),
            set("MASTER_ADDR", address),
            set("MASTER_PORT", port),
            // Lightning and other frameworks take `TORCHELASTIC_RUN_ID` to mean that the workers
            // are already started.
            set("TORCHELASTIC_RUN_ID", format!("steprun-{port}")),
            set("TORCHELASTIC_RESTART_COUNT", 0),
            set("TORCHELASTIC_MAX_RESTARTS", 0),
            set("TORCHELASTIC_USE_AGENT_STORE", "False"),
        ]
    }

    /// Returns the variables that are set for PyTorch only if the user has not set them.
    pub fn torch_defaults(&self, rank: usize) -> impl Iterator<Item = Variable> {
        let task = &self.plan.tasks[rank];
        // `torchrun` sets one OpenMP thread because its workers share all CPUs. Here each task gets
        // a thread for each CPU of its own.
        let sharing = self.plan.tasks.iter().filter(|other| other.cpus == task.cpus).count();
        let defaults = [
            set("OMP_NUM_THREADS", (task.cpus.len() / sharing).max(1)),
            set("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        ];
        defaults.into_iter().filter(|(name, _)| task.env.iter().all(|(planned, _)| planned != name))
    }
}
