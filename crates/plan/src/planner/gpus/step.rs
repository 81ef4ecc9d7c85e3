//! Decides a step's GPUs: either the GPUs that it inherits, or as many free GPUs as it asks for.

use std::collections::BTreeMap;
use std::iter::once;

use super::choice::{WantedGpu, choose};
use super::every_choice::EveryChoice;
use super::ranking::{SetDrawbacks, shortlists};
use super::{part, sorted};
use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::cpus;
use crate::planner::shape::{Binding, GpuDemand, Shape, StepGpus};
use crate::planner::small_cards;
use crate::request::{Given, asked, value};
use crate::units::CpuSet;

/// Sets of GPUs that a step could have, produced only as the search asks for them.
type Choices<'a> = Box<dyn Iterator<Item = Vec<NodeIndex>> + 'a>;

/// Returns the sets of GPUs that the step could have, the most promising first. There is at least
/// one set, and each is in ascending order.
pub fn for_step<'a>(
    context: &'a Context,
    shape: &'a Shape,
    findings: &mut Findings,
) -> Result<Choices<'a>, Refusal> {
    match &shape.gpus {
        StepGpus::Inherited(gpus) => Ok(Box::new(once(inherited(context, shape, gpus, findings)?))),
        StepGpus::Asked(demand) => choices(context, shape, demand, findings),
    }
}

/// Returns the GPUs that a step with no GPU flag gets: those of `gpus` that no other user has
/// reserved. Adds a note if GPUs are left out, or if another step has reserved one that this step
/// gets.
fn inherited(
    context: &Context,
    shape: &Shape,
    gpus: &[NodeIndex],
    findings: &mut Findings,
) -> Result<Vec<NodeIndex>, Refusal> {
    let (of_other_users, available) = split_off_other_users(context, gpus);
    if available.is_empty()
        && let Some(binding) = asked(&shape.binding)
    {
        return Err(Refusal::no_fit(format!(
            "{binding} binds GPUs, and other users hold them all"
        ))
        .remedy("ask for GPUs with --gres, and the step waits for them"));
    }
    if !of_other_users.is_empty() {
        let note = format!("leaving out {}, held by other users", named_gpus(&of_other_users));
        findings.add(Notice::note(note));
    }
    let held: Vec<NodeIndex> =
        available.iter().copied().filter(|gpu| context.held.all.gpus.contains(gpu)).collect();
    if !held.is_empty() && !context.request.overlap {
        findings.add(Notice::note(format!(
            "this step inherits {}, held by another step; --gres=gpu:N waits for free ones",
            named_gpus(&held)
        )));
    }
    Ok(available)
}

/// Splits `gpus` into the GPUs that other users' steps hold, and the rest.
fn split_off_other_users(
    context: &Context,
    gpus: &[NodeIndex],
) -> (Vec<NodeIndex>, Vec<NodeIndex>) {
    gpus.iter().partition(|gpu| context.other_users().is_some_and(|held| held.gpus.contains(gpu)))
}

/// Returns the sets of free GPUs that meet `demand`. If no set is free now, records in `findings`
/// the GPUs that the step must wait for, and returns the sets that would do in an idle job.
fn choices<'a>(
    context: &'a Context,
    shape: &'a Shape,
    demand: &'a Given<GpuDemand>,
    findings: &mut Findings,
) -> Result<Choices<'a>, Refusal> {
    let count = shape.gpus.count();
    if count > context.allocation.gpus.len() && context.request.gpu_list.is_none() {
        return Err(too_few(context, demand, count));
    }
    let eligible = eligible(context, demand, count)?;
    let has_choice = (1..eligible.len()).contains(&count);
    let chooser = Chooser {
        context,
        shape,
        wanted: WantedGpu::list(&demand.value.counts, demand.value.times, &demand.value.sockets),
        group_size: group_size(context, shape),
        dictated_cpus: if has_choice { cpus::dictated_by_flags(context, shape) } else { None },
    };

    let free = free_now(context, shape, &eligible);
    if let Some(choices) = chooser.among(&free) {
        if context.request.gpu_part.is_some()
            && let Some(packed) =
                part::fullest_first(context, &free).iter().find_map(|gpus| chooser.among(gpus))
        {
            return Ok(Box::new(packed.chain(choices)));
        }
        return Ok(choices);
    }
    let when_idle = chooser.among(&eligible).ok_or_else(|| too_few(context, demand, count))?;
    if !shape.holds_gpus {
        let (of_other_users, _) = split_off_other_users(context, &eligible);
        let held = named_gpus(&of_other_users);
        let cause = format!("{demand} does not fit beside {held}, held by other users");
        return Err(Refusal::no_fit(cause).remedy("drop --overlap, and the step waits for them"));
    }
    let mut awaited = eligible;
    awaited.retain(|&gpu| chooser.wanted.iter().any(|wanted| wanted.is_met_by(context, gpu)));
    findings.shortage.gpus = awaited;
    Ok(when_idle)
}

/// Returns how many of the step's GPUs will be used from the same CPUs, and so should be near each
/// other.
fn group_size(context: &Context, shape: &Shape) -> usize {
    let count = shape.gpus.count();
    let keeps_to_sockets = context.request.enforced_binding().is_some();
    match value(&shape.binding) {
        Some(Binding::PerTask(each)) => each.total(),
        Some(_) => count.div_ceil(shape.tasks),
        None if count == shape.tasks => 1,
        // Under --gres-flags=enforce-binding, the GPUs are picked in a group for each task, because
        // each task's CPUs must be found on the sockets of the step's GPUs.
        None if shape.cpus_per_task.is_some() && keeps_to_sockets => count.div_ceil(shape.tasks),
        None => count,
    }
}

/// Returns the `eligible` GPUs that the step can have now, given what other steps hold and wait
/// for.
fn free_now(context: &Context, shape: &Shape, eligible: &[NodeIndex]) -> Vec<NodeIndex> {
    let held = context.held;
    let is_part = context.request.gpu_part.is_some();
    // A step that reserves only some of a GPU's memory may share that GPU with another user's step.
    let mut free =
        if is_part { eligible.to_vec() } else { split_off_other_users(context, eligible).1 };
    if shape.holds_gpus {
        free.retain(|gpu| !held.awaited.gpus.contains(gpu));
        if is_part {
            free.retain(|&gpu| part::room_left(context, gpu).is_some());
        } else {
            free.retain(|gpu| !held.all.gpus.contains(gpu));
        }
    }
    free
}

/// What a step needs of its GPUs, ready to be matched against one set of candidates after another.
struct Chooser<'a> {
    context: &'a Context<'a>,
    shape: &'a Shape,
    wanted: Vec<WantedGpu<'a>>,
    /// The step's GPUs are picked in groups of this size. The GPUs of one group will be used from
    /// the same CPUs, usually by one task, and so should be near each other.
    group_size: usize,
    /// The step's CPUs, if flags fix them whichever GPUs the step gets.
    dictated_cpus: Option<CpuSet>,
}

impl<'a> Chooser<'a> {
    /// Returns the ways to pick the step's GPUs from `candidates`, the best first, or `None` if
    /// there is no way.
    fn among(&self, candidates: &[NodeIndex]) -> Option<Choices<'a>> {
        let Self { context, shape, group_size, .. } = *self;
        let wanted = &self.wanted;
        let cpus = self.dictated_cpus.as_ref();
        let mut first_choices = Vec::new();
        for shortlist in &shortlists(context, shape, candidates, wanted.len()) {
            if let Some(gpus) = choose(context, shape, cpus, shortlist, wanted, group_size) {
                first_choices.push(sorted(&gpus));
            }
        }
        first_choices.sort_by_cached_key(|gpus| SetDrawbacks::of(context, shape, gpus));
        first_choices.dedup();

        let all = EveryChoice::new(context, candidates.to_vec(), wanted.clone(), wanted.len());
        let tried = first_choices.clone();
        let others = all.map(|gpus| sorted(&gpus)).filter(move |gpus| !tried.contains(gpus));
        let mut choices = first_choices.into_iter().chain(others).peekable();
        choices.peek()?;
        Some(Box::new(choices))
    }
}

/// Returns the job's GPUs that the step may choose from, leaving out GPUs that `--gpu-list` omits,
/// cards much smaller than the rest that the step does not name, and GPUs with less memory than the
/// step asks for on each. Refuses the step if fewer than `count` are left.
fn eligible(
    context: &Context,
    demand: &Given<GpuDemand>,
    count: usize,
) -> Result<Vec<NodeIndex>, Refusal> {
    let job = &context.allocation.gpus;
    let request = context.request;
    if let Some(list) = &request.gpu_list
        && let Some(stray) = list.value.iter().find(|gpu| !job.contains(gpu))
    {
        let cause =
            format!("{list} names GPU {stray}, and {} has {}", context.owner(), named_gpus(job));
        let is_hidden =
            is_narrowed_by_shell(context) && context.allocation.openable_gpus.contains(stray);
        let remedy = if is_hidden { UNSET_THE_VARIABLE } else { "`stepctl gpus` lists the GPUs" };
        return Err(Refusal::no_fit(cause).remedy(remedy));
    }
    small_cards::ensure_enough_others(context, demand, count)?;
    let listed = value(&request.gpu_list).cloned();
    let gpus = listed.unwrap_or_else(|| small_cards::countable(context));
    let gpus = part::large_enough(context, gpus)?;
    if count > gpus.len() {
        let cause = format!(
            "{demand} needs {}, and only {} would do",
            counted(count, "GPU"),
            named_gpus(&gpus)
        );
        return Err(Refusal::no_fit(cause)
            .remedy("ask for fewer GPUs, for other GPUs, or for less memory on each"));
    }
    Ok(gpus)
}

/// The remedy for a step that lacks GPUs because the user's shell exports a variable such as
/// `CUDA_VISIBLE_DEVICES`.
const UNSET_THE_VARIABLE: &str =
    "unset CUDA_VISIBLE_DEVICES, or the variable like it that hides GPUs; `stepctl gpus` names it";

/// Whether, with no resource manager, an exported variable such as `CUDA_VISIBLE_DEVICES` keeps the
/// step from some of the machine's GPUs.
fn is_narrowed_by_shell(context: &Context) -> bool {
    let allocation = &context.allocation;
    allocation.manager.is_none()
        && !context.is_nested()
        && allocation.names_gpus
        && allocation.gpus.len() < allocation.openable_gpus.len()
}

/// Returns the refusal of a step whose job lacks `count` GPUs of the right types or on the right
/// sockets. The refusal lists the job's GPUs by type.
fn too_few(context: &Context, demand: &Given<GpuDemand>, count: usize) -> Refusal {
    let job = &context.allocation.gpus;
    let owner = context.owner();
    let needs = format!("{demand} needs {}", counted(count, "GPU"));
    if job.is_empty() {
        let remedy = if context.node.gpus.is_empty() {
            "this node has no GPUs; `stepctl node` shows what was found".to_owned()
        } else if is_narrowed_by_shell(context) {
            UNSET_THE_VARIABLE.to_owned()
        } else if context.allocation.manager.is_none() && !context.is_nested() {
            "`stepctl gpus` shows the machine's GPUs, and which this shell may use".to_owned()
        } else {
            format!("give {owner} GPUs; `stepctl job` shows what it has")
        };
        return Refusal::no_fit(format!("{needs}, and {owner} has no GPUs")).remedy(remedy);
    }
    let sockets = demand.value.sockets.len();
    let cause = if count > job.len() {
        format!("{needs}, and {owner} has {}", job.len())
    } else if sockets == 0 {
        format!("{needs}, and {owner} has too few of that type")
    } else {
        format!("{needs} on {}, and one socket has too few", counted(sockets, "socket"))
    };
    let mut by_type: BTreeMap<String, Vec<NodeIndex>> = BTreeMap::new();
    for &gpu in job {
        by_type.entry(type_names(context, gpu)).or_default().push(gpu);
    }
    let remedy = if is_narrowed_by_shell(context) {
        UNSET_THE_VARIABLE
    } else if count <= job.len() && sockets == 0 {
        "ask for what is listed here, or leave out the type"
    } else {
        "ask for no more than that"
    };
    let mut refusal = Refusal::no_fit(cause).remedy(remedy);
    if count > job.len() && by_type.keys().all(|kind| kind == UNTYPED) {
        return refusal.detail(format!("it has {}", named_gpus(job)));
    }
    for (kind, gpus) in by_type {
        refusal = refusal.detail(format!("it has {} {kind}: {}", gpus.len(), named_gpus(&gpus)));
    }
    refusal
}

/// What messages call a GPU whose type is not known.
const UNTYPED: &str = "untyped";

/// Returns the name of a GPU's type for a message. If the resource manager's name for the type
/// differs from steprun's, both are given.
fn type_names(context: &Context, gpu: NodeIndex) -> String {
    match (&context.node[gpu].kind, context.allocation.gpu_types.get(&gpu)) {
        (Some(own), Some(managers)) if !own.eq_ignore_ascii_case(managers) => {
            format!("{managers} (or {own})")
        }
        (Some(name), _) | (None, Some(name)) => name.clone(),
        (None, None) => UNTYPED.into(),
    }
}
