//! How to ask `srun` for GPUs.

use std::collections::BTreeMap;

use steprun_plan::Plan;
use steprun_plan::message::Refusal;
use steprun_plan::node::{Gpu, NodeIndex};
use steprun_plan::request::Request;

use crate::multinode::outer;
use crate::multinode::parallel::task_counts::job_layout;
use crate::step::facts::Facts;

/// Slurm reads a mask into a C `int`, and compares it with one that has a bit for each of the node's GPUs.
const MAX_GPUS_FOR_MASK: usize = 30;

#[derive(Clone, Debug, PartialEq)]
pub enum GpuRequest {
    /// No flag, so that Slurm repeats the job's own request, with any other generic resources.
    AsTheJob,
    None,
    /// The value of `--gres`, such as `gpu:a100:2`.
    OnEachNode(String),
    /// Every GPU that the job has on each node, however many that is. Slurm gives them to a step
    /// that has a count for each socket, which it ignores. It is the last choice, because `sacct`
    /// can then show the step with each GPU twice.
    Every,
}

impl GpuRequest {
    /// All the GPUs that the job has on `nodes` of its nodes.
    pub fn all(facts: &Facts, nodes: usize) -> Result<Self, Refusal> {
        let allocation = &facts.allocation;
        let here = count_of_job(facts);
        // A GPU that the job has as shards cannot be asked for whole.
        let is_shared = outer::variable("SLURM_SHARDS_ON_NODE").is_some();
        if here == 0 || is_shared {
            return Ok(Self::AsTheJob);
        }
        let is_far = |gpu: &NodeIndex| !facts.node[*gpu].cpus.intersects(&allocation.cpus);
        if count_can_fall_short(facts) && of_job(facts).iter().any(is_far) {
            return Ok(Self::Every);
        }
        let on_each_node = Self::OnEachNode(format!("gpu:{here}"));
        let has_whole_node = here == facts.node.gpus.len();
        let by_task = ["gpus-per-task", "ntasks-per-gpu"];
        let is_by_task = allocation.inherited.iter().any(|default| by_task.contains(&default.flag));
        if allocation.nodes <= 1 {
            // An exclusive job has all the node's GPUs, however few it asked for.
            return Ok(if is_by_task || has_whole_node { on_each_node } else { Self::AsTheJob });
        }

        let is_even = if is_by_task {
            let layout = job_layout()?;
            layout.iter().all(|&tasks| tasks == layout[0])
        } else if let Some(total) = outer::variable("SLURM_GPUS") {
            let average = (here * allocation.nodes).to_string();
            // If this node has the average, so have the others: where there is only one other, or
            // where no node can have fewer GPUs than this one, or more.
            total.rsplit(':').next() == Some(&average)
                && (allocation.nodes == 2 || here == 1 || has_whole_node)
        } else if has_whole_node {
            // The job may be exclusive, and then nodes of another kind have another number of GPUs.
            let cpus = outer::counts_by_node("SLURM_JOB_CPUS_PER_NODE")?;
            cpus.iter().all(|&count| count == cpus[0])
        } else if nodes == allocation.nodes {
            return Ok(Self::AsTheJob);
        } else {
            true
        };
        Ok(if is_even { on_each_node } else { Self::Every })
    }

    /// As [`Self::all`], for this node alone, whose count is known.
    pub fn all_here(facts: &Facts) -> Result<Self, Refusal> {
        Ok(match Self::all(facts, 1)? {
            Self::Every if facts.allocation.nodes > 1 => {
                Self::OnEachNode(format!("gpu:{}", count_of_job(facts)))
            }
            request => request,
        })
    }

    /// As many GPUs on each node as `plan` has, of the types that `request` names, for Slurm to
    /// choose. `None` if the step may not have just any of the job's GPUs.
    pub fn like(plan: &Plan, request: &Request, facts: &Facts) -> Option<Self> {
        let Facts { node, allocation, .. } = facts;
        if plan.gpus.is_empty() {
            return Some(Self::None);
        }
        if allocation.gpus.len() < count_of_job(facts)
            || request.all_gpus.is_some()
            || request.gpu_list.is_some()
            || request.gpu_part.is_some()
            || request.gpus_per_socket.is_some()
        {
            return None;
        }
        let first_kind = &node[plan.gpus[0]].kind;
        let is_one_kind = allocation.gpus.iter().all(|&gpu| node[gpu].kind == *first_kind);
        let counts = [&request.gpus, &request.gpus_per_node, &request.gpus_per_task];
        let mut counts = counts.into_iter().flatten().flat_map(|given| &given.value.0);
        if is_one_kind || counts.all(|count| count.kind.is_none()) {
            return Some(Self::OnEachNode(format!("gpu:{}", plan.gpus.len())));
        }
        let mut by_type = BTreeMap::<&str, usize>::new();
        for gpu in &plan.gpus {
            *by_type.entry(allocation.gpu_types.get(gpu)?).or_default() += 1;
        }
        let entries = by_type.iter().map(|(name, count)| format!("gpu:{name}:{count}"));
        Some(Self::OnEachNode(entries.collect::<Vec<_>>().join(",")))
    }

    pub fn flag(&self) -> Option<String> {
        match self {
            Self::AsTheJob | Self::Every => None,
            Self::None => Some("--gres=none".into()),
            Self::OnEachNode(list) => Some(format!("--gres={list}")),
        }
    }
}

/// The GPUs that Slurm gave the job on this node. A variable may leave the step fewer.
fn of_job(facts: &Facts) -> Vec<NodeIndex> {
    let allocation = &facts.allocation;
    match &allocation.slurm {
        Some(job) if !job.gpu_ids.is_empty() => job.gpu_ids.iter().map(|&(gpu, _)| gpu).collect(),
        _ => allocation.gpus.clone(),
    }
}

pub fn count_of_job(facts: &Facts) -> usize {
    of_job(facts).len()
}

/// Whether an overlapping step that counts all the job's GPUs can get fewer. In a job of one node,
/// Slurm up to 26.05 first gives a step the GPUs that are beside idle cores of the job. If it needs
/// more, it can then give the same ones again.
fn count_can_fall_short(facts: &Facts) -> bool {
    let gpus = of_job(facts);
    let is_elsewhere = |gpu: &NodeIndex| facts.node[*gpu].cpus != facts.node[gpus[0]].cpus;
    facts.allocation.nodes <= 1 && gpus.iter().any(is_elsewhere)
}

/// Whether [`Mask::of`] can name any of the job's GPUs on this node.
pub fn can_mask(facts: &Facts) -> bool {
    let Facts { node, allocation, .. } = facts;
    let numbered = allocation.slurm.as_ref().map_or(0, |job| job.gpu_ids.len());
    numbered == count_of_job(facts)
        && node.gpus.len() <= MAX_GPUS_FOR_MASK
        && !node.gpus.iter().any(Gpu::is_mig)
}

/// Some of the job's GPUs on this node, as `srun --tres-bind` names them.
pub struct Mask {
    /// A bit for each of the job's GPUs, in the order of Slurm's numbers.
    pub bits: u32,
    /// Slurm's numbers for the chosen GPUs, as in `SLURM_STEP_GPUS`.
    pub ids: String,
}

impl Mask {
    pub fn of(plan: &Plan, facts: &Facts) -> Self {
        let mut of_job = facts.allocation.slurm.clone().unwrap_or_default().gpu_ids;
        of_job.sort_by_key(|&(_, id)| id);
        let mut bits = 0;
        let mut ids = Vec::new();
        for (place, (gpu, id)) in of_job.iter().enumerate() {
            if plan.gpus.contains(gpu) {
                bits |= 1 << place;
                ids.push(id.to_string());
            }
        }
        Self { bits, ids: ids.join(",") }
    }
}
