//! How to ask `srun` for GPUs.

use std::collections::BTreeMap;

use steprun_plan::Plan;
use steprun_plan::message::Refusal;
use steprun_plan::node::Gpu;
use steprun_plan::request::Request;

use crate::facts::Facts;
use crate::outer;
use crate::parallel::task_counts::job_layout;

/// Slurm reads a mask into a C `int`, and compares it with one that has a bit for each of the node's GPUs.
const MAX_GPUS_FOR_MASK: usize = 30;

#[derive(Debug, PartialEq)]
pub enum GpuRequest {
    /// No flag, so that Slurm repeats the job's own request, with any other generic resources.
    AsTheJob,
    None,
    /// The value of `--gres`, such as `gpu:a100:2`.
    OnEachNode(String),
    /// A count over all the step's nodes. Slurm spreads it over them only for a step that does
    /// not overlap others. It is `None` where the job's own request is such a count.
    InAll(Option<usize>),
}

impl GpuRequest {
    /// All the GPUs that the job has on `nodes` of its nodes.
    pub fn all(facts: &Facts, nodes: usize) -> Result<Self, Refusal> {
        let allocation = &facts.allocation;
        let here = count_of_job(facts);
        // A GPU that the job has as shards or through MPS cannot be asked for whole.
        let is_shared = outer::variable("SLURM_SHARDS_ON_NODE").is_some();
        if here == 0 || is_shared {
            return Ok(Self::AsTheJob);
        }
        let on_each_node = Self::OnEachNode(format!("gpu:{here}"));
        let has_whole_node = here == facts.node.gpus.len();
        let by_task = ["gpus-per-task", "ntasks-per-gpu"];
        let is_by_task = allocation.inherited.iter().any(|default| by_task.contains(&default.flag));

        if nodes < allocation.nodes {
            return Ok(on_each_node);
        }
        if nodes == 1 {
            // An exclusive job has all the node's GPUs, however few it asked for.
            return Ok(if is_by_task || has_whole_node { on_each_node } else { Self::AsTheJob });
        }
        if is_by_task {
            let layout = job_layout()?;
            let tasks_here = layout.get(outer::number(&["SLURM_NODEID"])?.unwrap_or(0));
            return Ok(match tasks_here {
                Some(tasks_here) if layout.iter().any(|tasks| tasks != tasks_here) => {
                    Self::InAll(Some(here * layout.iter().sum::<usize>() / tasks_here))
                }
                _ => on_each_node,
            });
        }
        let Some(total) = outer::variable("SLURM_GPUS") else { return Ok(Self::AsTheJob) };
        let is_average = total.rsplit(':').next() == Some(&(here * nodes).to_string());
        // No node has fewer than one, or more than a whole node's.
        let is_even = is_average && (nodes == 2 || here == 1 || has_whole_node);
        Ok(if is_even { on_each_node } else { Self::InAll(None) })
    }

    /// As many GPUs on each node as `plan` has, of the types that `request` names, for Slurm to
    /// choose. `None` if that would not do for the request.
    pub fn like(plan: &Plan, request: &Request, facts: &Facts) -> Option<Self> {
        let Facts { node, allocation, .. } = facts;
        if plan.gpus.is_empty() {
            return Some(Self::None);
        }
        if request.gpu_list.is_some()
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
            Self::AsTheJob | Self::InAll(None) => None,
            Self::None => Some("--gres=none".into()),
            Self::OnEachNode(list) => Some(format!("--gres={list}")),
            Self::InAll(Some(total)) => Some(format!("--gpus={total}")),
        }
    }
}

/// How many GPUs Slurm gave the job on this node. A variable may leave the step fewer.
pub fn count_of_job(facts: &Facts) -> usize {
    let by_slurm = facts.allocation.slurm.as_ref().map_or(0, |job| job.gpu_ids.len());
    by_slurm.max(facts.allocation.gpus.len())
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
