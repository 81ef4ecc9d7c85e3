//! Fuzzes how steprun reads the environment variables that `srun`, `mpirun` and similar programs
//! set when they start it.

use steprun::multinode::outer::{self, Master, NodeRank, Outer, SrunHandoff};
use steprun_discover::job::Job;
use steprun_plan::limits::MAX_TASKS;

use crate::support::{NODES, variables_in, with_environment};

/// Reads the rank and the number of ranks that `srun` or `mpirun` would give steprun, from an input
/// that has lines of `NAME=value`.
pub fn launchers(input: &[u8]) {
    let variables = variables_in(input);
    // The fuzz target reads its job from Slurm's and steprun's variables only, because a variable
    // such as CUDA_VISIBLE_DEVICES could make steprun run a real Flux command.
    let mut of_job = variables.clone();
    of_job.retain(|(name, _)| name.starts_with("SLURM") || name.starts_with("STEPRUN"));
    let node = &NODES[0];
    let gpus: Vec<_> = node.gpu_indices().collect();
    let job = Job::supposing(node, "n1", &node.cpus(), &gpus, of_job).unwrap_or_default();
    with_environment(&variables, || {
        if let Ok(Some(spread)) = SrunHandoff::received() {
            assert!(spread.tasks.iter().all(|tasks| (1..=MAX_TASKS).contains(tasks)));
        }
        if let Ok(room) = outer::counts_by_node("SLURM_JOB_CPUS_PER_NODE")
            && !room.is_empty()
        {
            assert_eq!(outer::deal(1000, &room).iter().sum::<usize>(), 1000);
        }
        if let Ok(Some(outer)) = Outer::find(&job) {
            check(&outer, &job);
        }
    });
}

fn check(outer: &Outer, job: &Job) {
    assert!(outer.size.is_none_or(|size| outer.rank < size));
    assert!(outer.local_rank.is_none_or(|local| local < outer.copies_here()));
    let _ = outer.ensure_node_is_whole(job);
    let here = outer.copies_here();
    let nodes = outer.size.unwrap_or(0) / here;
    if nodes > 0
        && here <= MAX_TASKS
        && let NodeRank::Known(node) | NodeRank::Likely(node) = outer.infer_node_rank(nodes, here)
    {
        assert!(node < nodes && outer.rank < nodes * here);
    }
    // Rank 0 is skipped, because working out PyTorch's `MASTER_ADDR` and `MASTER_PORT` for it would
    // make the fuzzer bind a real port.
    if outer.rank > 0
        && let Ok(master) = Master::derived(outer)
    {
        assert!(master.port > 0 && !master.address.is_empty());
    }
}
