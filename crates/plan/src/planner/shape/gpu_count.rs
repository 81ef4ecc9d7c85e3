//! Works out how many GPUs a step asks for, from all the flags that count GPUs, or else which GPUs
//! the step inherits.

use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::small_cards;
use crate::policy::{Inherit, Origin};
use crate::request::{AllGpus, Given, GpuCount, GpuCounts, contradiction, value};
use crate::units::CpuSet;

/// How a step comes by its GPUs.
pub enum StepGpus {
    /// No flag asks for GPUs, so the step gets these GPUs from its job without reserving them.
    Inherited(Vec<NodeIndex>),
    /// A flag asks for a number of GPUs, which the planner has yet to choose.
    Asked(Given<GpuDemand>),
}

/// The GPUs that a step asks for: `counts` repeated `times` times, which is once for the step, once
/// for each task, or once for each socket.
#[derive(Clone)]
pub struct GpuDemand {
    pub counts: GpuCounts,
    pub times: usize,
    /// For `--gpus-per-socket`, the CPUs of each socket that must supply that many GPUs. Without
    /// that flag, the list is empty.
    pub sockets: Vec<CpuSet>,
}

impl GpuDemand {
    fn count(&self) -> usize {
        self.counts.total() * self.times
    }
}

impl StepGpus {
    pub fn count(&self) -> usize {
        match self {
            Self::Inherited(gpus) => gpus.len(),
            Self::Asked(demand) => demand.value.count(),
        }
    }
}

/// Returns the GPUs that a flag such as `--gres` or `--gpus` asks for, whatever the number of
/// tasks. Returns `None` if no flag gives such a total.
pub fn total(context: &Context) -> Result<Option<Given<GpuDemand>>, Refusal> {
    let request = context.request;
    if let Some(all) = &request.gpus
        && let Some(here) = &request.gpus_per_node
        && all.value.total() != here.value.total()
    {
        return Err(contradiction(all, here));
    }
    if let Some(all) = &request.all_gpus {
        return Ok(Some(all.with(repeated(count_all(context, &all.value), 1))));
    }
    if let Some(each) = &request.gpus_per_socket {
        let mut sockets = context.topology.sockets();
        sockets.retain(|socket| socket.intersects(&context.allocation.cpus));
        let demand = GpuDemand { counts: each.value.clone(), times: sockets.len(), sockets };
        return Ok(Some(each.with(demand)));
    }
    // If both --gres and --gpus are given, they are known by now to ask for the same number of
    // GPUs, so whichever of them names a type of GPU is used.
    let totals = [&request.gpus_per_node, &request.gpus].into_iter().flatten();
    let total = totals.max_by_key(|total| is_typed(&total.value));
    Ok(total.map(|total| total.with(repeated(total.value.clone(), 1))))
}

/// Returns the number of GPUs that `--gres=gpu:all` comes to on this node.
fn count_all(context: &Context, all: &AllGpus) -> GpuCounts {
    let mut gpus = match value(&context.request.gpu_list) {
        Some(listed) => listed.clone(),
        None => small_cards::countable(context),
    };
    // A GPU in --gpu-list that the job lacks still counts towards --gres=gpu:all, so that the step
    // later gets a refusal that names that GPU.
    gpus.retain(|&gpu| {
        !context.allocation.gpus.contains(&gpu) || context.is_of_type(gpu, all.kind.as_deref())
    });
    // If the job has no GPU that --gres=gpu:all matches, the count is 1 and not 0, so that the step
    // gets a refusal that lists the job's GPUs.
    GpuCounts(vec![GpuCount { kind: all.kind.clone(), count: gpus.len().max(1) }])
}

fn repeated(counts: GpuCounts, times: usize) -> GpuDemand {
    GpuDemand { counts, times, sockets: Vec::new() }
}

fn is_typed(counts: &GpuCounts) -> bool {
    counts.0.iter().any(|of_type| of_type.kind.is_some())
}

/// Returns the GPUs of a step that asks for none, as the `gres.inherit` setting decides.
pub fn inherited(context: &Context, findings: &mut Findings) -> Result<Vec<NodeIndex>, Refusal> {
    if context.allocation.gpus.is_empty() {
        return Ok(Vec::new());
    }
    let origin = context.policy.origin("gres.inherit");
    let is_users_choice = matches!(origin, Some(Origin::Flag(_) | Origin::Variable(_)));
    // A step that a task of another step started gets all the GPUs of that parent, because the
    // config's `gres.inherit` was already applied to the parent step.
    let mode = if context.is_nested() && !is_users_choice {
        Inherit::All
    } else {
        context.policy.gres.inherit
    };
    match mode {
        Inherit::All => Ok(small_cards::inheritable(context, findings)),
        Inherit::None => {
            if !is_users_choice {
                findings.add(Notice::inherits_no_gpu(&how_to_ask_for_gpus(context)));
            }
            Ok(Vec::new())
        }
        Inherit::Require => Err(Refusal::must_state_gpus(&how_to_ask_for_gpus(context))),
    }
}

fn how_to_ask_for_gpus(context: &Context) -> String {
    let gpus = small_cards::countable(context);
    format!("--gres=gpu:{} takes {}", gpus.len(), named_gpus(&gpus))
}

/// Combines `known`, the GPUs that a flag such as `--gres` asks for or that the step gets without
/// asking, with `--gpus-per-task` or `--ntasks-per-gpu`, and refuses flags that disagree. With
/// `by_exact` (for `--exact`), the job's defaults for those two are treated as flags.
pub fn with_counts_by_task(
    context: &Context,
    known: Option<StepGpus>,
    tasks: usize,
    by_exact: bool,
) -> Result<StepGpus, Refusal> {
    let request = context.request;
    let Some(by_task) = counted_by_task(context, tasks, by_exact)? else {
        return Ok(known.unwrap_or(StepGpus::Inherited(Vec::new())));
    };
    let Some(StepGpus::Asked(total)) = known else { return Ok(StepGpus::Asked(by_task)) };
    let needed = by_task.value.count();
    let had = total.value.count();
    // As in srun, --gres may give a step more GPUs than --gpus-per-task hands to its tasks.
    let must_match = request.gpus.is_some() || request.tasks_per_gpu.is_some() || needed == 0;
    if needed > had || (needed < had && must_match) {
        let need = format!("{} would have {}", counted(tasks, "task"), counted(needed, "GPU"));
        return Err(contradiction(total, by_task).detail(format!("{need}, not {had}")));
    }
    let total_adds_nothing =
        needed == had && total.value.sockets.is_empty() && !is_typed(&total.value.counts);
    Ok(StepGpus::Asked(if total_adds_nothing { by_task } else { total }))
}

/// Returns the GPUs that `--gpus-per-task` or `--ntasks-per-gpu` asks for in a step of `tasks`
/// tasks.
fn counted_by_task(
    context: &Context,
    tasks: usize,
    by_exact: bool,
) -> Result<Option<Given<GpuDemand>>, Refusal> {
    let request = context.request;
    if let Some(each) = &request.gpus_per_task
        && (each.asked || by_exact)
    {
        return Ok(Some(each.with(repeated(each.value.clone(), tasks))));
    }
    if let Some(each) = &request.tasks_per_gpu
        && (each.asked || by_exact)
    {
        if each.asked && !tasks.is_multiple_of(each.value) && !context.allocation.gpus.is_empty() {
            let cause = format!("{each} does not divide {}", counted(tasks, "task"));
            let remedy = format!("make --ntasks a multiple of {}", each.value);
            return Err(Refusal::bad_flag(cause).remedy(remedy));
        }
        return Ok(Some(each.with(repeated(GpuCounts::any(tasks.div_ceil(each.value)), 1))));
    }
    Ok(None)
}
