//! Decides which GPUs to ask `srun` for, and how to spell that request.

use std::collections::BTreeMap;

use steprun_discover::job::JobRecord;
use steprun_discover::slurm_conf;
use steprun_plan::Plan;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::{Gpu, NodeIndex};
use steprun_plan::policy::DeviceScope;
use steprun_plan::request::{GpuEntry, Request};

use crate::multinode::outer;
use crate::multinode::parallel::task_counts::job_layout;
use crate::render::logger::Logger;
use crate::step::facts::Facts;

/// The most GPUs that a node can have for `mask_gpu` to work. Slurm reads the mask into a C `int`,
/// and compares it with an `int` that has a bit for each of the node's GPUs.
const MAX_GPUS_FOR_MASK: usize = 30;

/// The GPUs that a Slurm step is to have, in a form that `srun` accepts.
#[derive(Clone, Debug, PartialEq)]
pub enum GpuRequest {
    /// `srun` gets no flag about GPUs, so Slurm repeats the job's own request, with any other
    /// generic resources.
    AsTheJob,
    /// `srun` gets `--gres=none`.
    None,
    /// `srun` gets `--gres` with this value, such as `gpu:a100:2`.
    OnEachNode(String),
    /// The step gets every GPU that the job has on each node, however many that is. Slurm does this
    /// for a step that has a count of GPUs for each socket, and ignores the count. steprun uses
    /// this request only as a last resort, because `sacct` can then show the step with each GPU
    /// twice.
    Every,
}

impl GpuRequest {
    /// Whether the step should ask for [`Self::None`]: its plan has no GPU, the job has some, and
    /// the site wants a step kept from the GPUs that are not its own.
    pub fn should_be_none(plan: &Plan, facts: &Facts) -> bool {
        plan.gpus.is_empty() && count_of_job(facts) > 0 && may_deny_gpus(facts)
    }

    /// Asks for all the GPUs that the job has on `nodes` of its nodes, whichever nodes Slurm picks.
    pub fn all(facts: &Facts, nodes: usize) -> Result<Self, Refusal> {
        if let Some(request) = Self::all_without_a_count(facts, nodes) {
            return Ok(request);
        }
        let here = count_of_job(facts);
        let is_even = is_even_by_variables(facts)?;
        if is_even == Some(false) {
            return Ok(Self::Every);
        }
        let needs_record = is_even.is_none() || slurm_conf::hands_out_other_devices();
        let record = if needs_record { read_record(facts).ok() } else { None };
        Ok(match record {
            Some(record) if record.has_on_every_node(here) => {
                Self::counted(here, &record.other_devices_on_every_node())
            }
            None if is_even == Some(true) => Self::counted(here, &[]),
            _ => Self::Every,
        })
    }

    /// Asks for all the GPUs that the job has on this node.
    pub fn all_here(facts: &Facts) -> Self {
        Self::all_without_a_count(facts, 1).unwrap_or_else(|| Self::counted_here(facts))
    }

    /// Asks for all the GPUs that the job has on this node, in a way that `--tres-bind` can refer
    /// to. Slurm applies a binding only to GPUs that the step itself has asked for.
    pub fn all_here_for_mask(facts: &Facts) -> Self {
        match Self::all_here(facts) {
            Self::AsTheJob => Self::counted_here(facts),
            request => request,
        }
    }

    /// Returns the GPUs to ask `srun` for on each of `hosts`, for a sweep that runs one Slurm step
    /// on each. A step gets all the job's GPUs on its host, or none if `plan`, the plan of the
    /// sweep's items, has none.
    pub fn for_each_host(
        plan: &Plan,
        facts: &Facts,
        hosts: &[String],
        logger: Logger,
    ) -> Result<Vec<Self>, Refusal> {
        if Self::should_be_none(plan, facts) {
            return Ok(vec![Self::None; hosts.len()]);
        }
        if facts.allocation.nodes <= 1 || !has_whole_gpus(facts) {
            return Ok(vec![Self::all_here(facts); hosts.len()]);
        }
        // Slurm does not refuse a step that asks for more GPUs than its node has, but lets the step
        // wait forever. So each node's number of GPUs is taken from Slurm's record of the job.
        let record = match read_record(facts) {
            Ok(record) => record,
            Err(error) => {
                logger.say(&Notice::warning(format!(
                    "{error:#}; the sweep takes every node to have as many GPUs as this one"
                )));
                return Ok(vec![Self::all(facts, 1)?; hosts.len()]);
            }
        };
        let mut requests = Vec::new();
        for host in hosts {
            requests.push(match record.gpu_count_on(host) {
                Some(0) => Self::None,
                Some(count) => Self::counted(count, &record.other_devices_on(host)),
                None => Self::Every,
            });
        }
        Ok(requests)
    }

    /// Returns the request for all the job's GPUs on `nodes` of its nodes, in the cases where
    /// giving `srun` a number of GPUs is not needed or would not work.
    fn all_without_a_count(facts: &Facts, nodes: usize) -> Option<Self> {
        if !has_whole_gpus(facts) {
            return Some(Self::AsTheJob);
        }
        let allocation = &facts.allocation;
        let has_far_gpu =
            of_job(facts).iter().any(|&gpu| !facts.node[gpu].cpus.intersects(&allocation.cpus));
        if has_far_gpu && count_can_fall_short(facts) {
            return Some(Self::Every);
        }
        // Letting the step inherit the job's request for GPUs gives too few GPUs if that request
        // was for each task, since steprun's Slurm step has one task on a node. It can also give
        // too few in an exclusive job, which has all the node's GPUs however few it asked for.
        if is_by_task(facts) || has_whole_node(facts) {
            return None;
        }
        let is_by_node = nodes == allocation.nodes && outer::variable("SLURM_GPUS").is_none();
        if allocation.nodes <= 1 || is_by_node { Some(Self::AsTheJob) } else { None }
    }

    /// Returns a request that asks `srun`, by a count, for as many GPUs as the job has on this
    /// node.
    fn counted_here(facts: &Facts) -> Self {
        let count = count_of_job(facts);
        if slurm_conf::hands_out_other_devices()
            && let Some(job) = &facts.allocation.slurm
            && let Ok(record) = read_record(facts)
        {
            return Self::counted(count, &record.other_devices_on(&job.node_name));
        }
        Self::counted(count, &[])
    }

    /// Asks for `count` GPUs on each node. A step that gives `--gres` gets only what it lists, so
    /// the job's `other_devices`, such as `nic:1`, are listed too.
    fn counted(count: usize, other_devices: &[&str]) -> Self {
        let gpus = format!("gpu:{count}");
        Self::OnEachNode([&[gpus.as_str()], other_devices].concat().join(","))
    }

    /// Asks for as many GPUs on each node as `plan` has, of the types that `request` names, and
    /// leaves the choice of GPUs to Slurm. Returns `None` if the step needs particular GPUs.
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
            return Some(Self::counted(plan.gpus.len(), &[]));
        }
        let mut by_type = BTreeMap::<&str, usize>::new();
        for gpu in &plan.gpus {
            *by_type.entry(allocation.gpu_types.get(gpu)?).or_default() += 1;
        }
        let entries = by_type.iter().map(|(name, count)| format!("gpu:{name}:{count}"));
        Some(Self::OnEachNode(entries.collect::<Vec<_>>().join(",")))
    }

    /// Returns the flag that makes this request of `srun`, if the request takes a flag.
    pub fn flag(&self) -> Option<String> {
        match self {
            Self::AsTheJob | Self::Every => None,
            Self::None => Some("--gres=none".into()),
            Self::OnEachNode(list) => Some(format!("--gres={list}")),
        }
    }
}

/// Whether the site's config lets steprun keep a step from the GPUs that are not the step's own.
pub fn may_deny_gpus(facts: &Facts) -> bool {
    facts.config.confine.devices != DeviceScope::None
}

fn read_record(facts: &Facts) -> anyhow::Result<JobRecord> {
    JobRecord::read(facts.allocation.job.as_deref().unwrap_or_default())
}

/// Whether the job has GPUs on this node that a step can ask for by a count. A GPU that the job has
/// as shards cannot be asked for whole.
fn has_whole_gpus(facts: &Facts) -> bool {
    count_of_job(facts) > 0 && outer::variable("SLURM_SHARDS_ON_NODE").is_none()
}

/// Whether the job asked for its GPUs in proportion to its tasks.
fn is_by_task(facts: &Facts) -> bool {
    let mut defaults = facts.allocation.inherited.iter();
    defaults.any(|default| matches!(default.flag, "gpus-per-task" | "ntasks-per-gpu"))
}

fn has_whole_node(facts: &Facts) -> bool {
    count_of_job(facts) == facts.node.gpus.len()
}

/// Whether the job has as many GPUs on every node as on this node. Returns `None` if the job's
/// variables leave that open, so that only Slurm's record of the job can tell.
fn is_even_by_variables(facts: &Facts) -> Result<Option<bool>, Refusal> {
    let nodes = facts.allocation.nodes;
    let here = count_of_job(facts);
    if nodes <= 1 {
        return Ok(Some(true));
    }
    if is_by_task(facts) {
        return Ok(Some(are_all_equal(&job_layout()?)));
    }
    let is_certain = if let Some(total) = outer::variable("SLURM_GPUS") {
        if GpuEntry::parse_unnamed(&total).count() != Ok(here * nodes) {
            return Ok(Some(false));
        }
        // This node has the job's average number of GPUs. Every other node must then have that
        // number, if the job has only two nodes, or if no node can have fewer GPUs than this node,
        // or none can have more.
        nodes == 2 || here == 1 || has_whole_node(facts)
    } else if has_whole_node(facts) {
        // The job may have been given whole nodes, as by `--exclusive`. Its nodes are assumed to
        // have equally many GPUs if the job has the same number of CPUs on each.
        are_all_equal(&outer::counts_by_node("SLURM_JOB_CPUS_PER_NODE")?)
    } else {
        true
    };
    Ok(if is_certain { Some(true) } else { None })
}

fn are_all_equal(counts: &[usize]) -> bool {
    counts.iter().all(|&count| count == counts[0])
}

/// Returns the GPUs that Slurm gave the job on this node. A variable such as `CUDA_VISIBLE_DEVICES`
/// may leave the step fewer.
pub fn of_job(facts: &Facts) -> Vec<NodeIndex> {
    let allocation = &facts.allocation;
    match &allocation.slurm {
        Some(job) if !job.gpu_ids.is_empty() => job.gpu_ids.iter().map(|&(gpu, _)| gpu).collect(),
        _ => allocation.gpus.clone(),
    }
}

pub fn count_of_job(facts: &Facts) -> usize {
    of_job(facts).len()
}

/// Whether an overlapping step that asks for the job's full count of GPUs can get fewer. In a job
/// of one node, Slurm up to 26.05 first gives a step the GPUs that are beside idle cores of the
/// job. If the step needs more, Slurm can give it the same GPUs a second time.
fn count_can_fall_short(facts: &Facts) -> bool {
    let gpus = of_job(facts);
    facts.allocation.nodes <= 1
        && gpus.iter().any(|&gpu| facts.node[gpu].cpus != facts.node[gpus[0]].cpus)
}

/// Whether a `mask_gpu` binding can select any subset of the job's GPUs on this node.
pub fn can_mask(facts: &Facts) -> bool {
    let Facts { node, allocation, .. } = facts;
    let numbered = allocation.slurm.as_ref().map_or(0, |job| job.gpu_ids.len());
    numbered == count_of_job(facts)
        && node.gpus.len() <= MAX_GPUS_FOR_MASK
        && !node.gpus.iter().any(Gpu::is_mig)
}

/// Some of the job's GPUs on this node, as `srun --tres-bind` names them.
pub struct Mask {
    /// Bit `i` is set if the step is to have the job's GPU `i`, counting the job's GPUs in the order
    /// of Slurm's numbers.
    pub bits: u32,
    /// Slurm's numbers for the chosen GPUs, as in `SLURM_STEP_GPUS`.
    pub ids: String,
}

impl Mask {
    /// Returns the mask that selects the GPUs of `plan`.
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
