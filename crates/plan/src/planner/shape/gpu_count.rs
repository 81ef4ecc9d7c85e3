//! How many GPUs the step asks for, by all the flags that count them, or else which it inherits.

use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::small_cards;
use crate::policy::{Inherit, Origin};
use crate::request::{Given, GpuCount, GpuCounts, contradiction, value};
use crate::units::CpuSet;

pub enum StepGpus {
    Inherited(Vec<NodeIndex>),
    Asked(Given<GpuAsk>),
}

/// So many GPUs, so many times: once, for each task, or on each of some sockets.
#[derive(Clone)]
pub struct GpuAsk {
    pub counts: GpuCounts,
    pub times: usize,
    /// One for each time, or none.
    pub sockets: Vec<CpuSet>,
}

impl GpuAsk {
    fn count(&self) -> usize {
        self.counts.total() * self.times
    }
}

impl StepGpus {
    pub fn count(&self) -> usize {
        match self {
            Self::Inherited(gpus) => gpus.len(),
            Self::Asked(ask) => ask.value.count(),
        }
    }
}

/// The step's GPUs, where a flag gives their number whatever the number of tasks.
pub fn total(context: &Context) -> Result<Option<Given<GpuAsk>>, Refusal> {
    let request = context.request;
    if let (Some(all), Some(here)) = (&request.gpus, &request.gpus_per_node)
        && all.value.total() != here.value.total()
    {
        return Err(contradiction(all, here));
    }
    if let Some(all) = &request.all_gpus {
        let kind = all.value.kind.clone();
        let mut gpus = match value(&request.gpu_list) {
            Some(listed) => listed.clone(),
            None => small_cards::countable(context),
        };
        // A listed GPU that the allocation lacks stays in the count, and is refused by name later.
        gpus.retain(|&gpu| {
            !context.allocation.gpus.contains(&gpu) || context.is_of_type(gpu, kind.as_deref())
        });
        // With no such GPU, asking for one gets the step a refusal that lists the GPUs there are.
        let counts = GpuCounts(vec![GpuCount { kind, count: gpus.len().max(1) }]);
        return Ok(Some(all.with(repeated(counts, 1))));
    }
    if let Some(each) = &request.gpus_per_socket {
        let mut sockets = context.topology.sockets();
        sockets.retain(|socket| socket.intersects(&context.allocation.cpus));
        let ask = GpuAsk { counts: each.value.clone(), times: sockets.len(), sockets };
        return Ok(Some(each.with(ask)));
    }
    let totals = [&request.gpus_per_node, &request.gpus].into_iter().flatten();
    let total = totals.max_by_key(|total| is_typed(&total.value));
    Ok(total.map(|total| total.with(repeated(total.value.clone(), 1))))
}

fn repeated(counts: GpuCounts, times: usize) -> GpuAsk {
    GpuAsk { counts, times, sockets: Vec::new() }
}

fn is_typed(counts: &GpuCounts) -> bool {
    counts.0.iter().any(|of_type| of_type.kind.is_some())
}

/// What a step that asks for no GPUs gets.
pub fn inherited(context: &Context, findings: &mut Findings) -> Result<Vec<NodeIndex>, Refusal> {
    let job = &context.allocation.gpus;
    let origin = context.policy.origin("gres.inherit");
    let chosen = matches!(origin, Some(Origin::Flag(_) | Origin::Variable(_)));
    let mode =
        if context.is_nested() && !chosen { Inherit::All } else { context.policy.gres.inherit };
    let how = || {
        let gpus = small_cards::countable(context);
        format!("--gres=gpu:{} takes {}'s {}", gpus.len(), context.owner(), named_gpus(&gpus))
    };
    match mode {
        _ if job.is_empty() => Ok(Vec::new()),
        Inherit::All => Ok(small_cards::inheritable(context, findings)),
        Inherit::None => {
            if !chosen {
                findings.say(Notice::inherits_no_gpu(&how()));
            }
            Ok(Vec::new())
        }
        Inherit::Require => Err(Refusal::must_state_gpus(&how())),
    }
}

/// The step's GPUs, once the flags that count them by task have had their say. With
/// `by_exact`, the job's counts by task stand for flags.
pub fn reconciled(
    context: &Context,
    known: Option<StepGpus>,
    tasks: usize,
    by_exact: bool,
) -> Result<StepGpus, Refusal> {
    let request = context.request;
    let per_task = request.gpus_per_task.as_ref().filter(|each| each.asked || by_exact);
    let per_gpu = request.tasks_per_gpu.as_ref().filter(|each| each.asked || by_exact);
    let by_task = match (per_task, per_gpu) {
        (Some(each), _) => each.with(repeated(each.value.clone(), tasks)),
        (None, Some(each))
            if each.asked
                && !tasks.is_multiple_of(each.value)
                && !context.allocation.gpus.is_empty() =>
        {
            return Err(Refusal::bad_flag(format!(
                "{each} does not divide {}",
                counted(tasks, "task")
            ))
            .remedy(format!("make --ntasks a multiple of {}", each.value)));
        }
        (None, Some(each)) => each.with(repeated(GpuCounts::any(tasks.div_ceil(each.value)), 1)),
        (None, None) => return Ok(known.unwrap_or(StepGpus::Inherited(Vec::new()))),
    };
    let Some(StepGpus::Asked(total)) = known else { return Ok(StepGpus::Asked(by_task)) };
    let [needed, had] = [&by_task, &total].map(|ask| ask.value.count());
    let must_match = request.gpus.is_some() || request.tasks_per_gpu.is_some() || needed == 0;
    if needed > had || (needed < had && must_match) {
        let need = format!("{} would have {}", counted(tasks, "task"), counted(needed, "GPU"));
        return Err(contradiction(total, by_task).detail(format!("{need}, not {had}")));
    }
    let says_more =
        needed == had && total.value.sockets.is_empty() && !is_typed(&total.value.counts);
    Ok(StepGpus::Asked(if says_more { by_task } else { total }))
}
