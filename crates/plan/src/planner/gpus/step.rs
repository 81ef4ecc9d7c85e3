//! The step's GPUs: those that it inherits, or as many free ones as it asks for.

use std::collections::BTreeMap;
use std::iter::once;

use super::choice::{Want, choose};
use super::every_choice::every_choice;
use super::ranking::{Rank, shortlists};
use super::{part, sorted};
use crate::message::{Notice, Refusal, counted};
use crate::node::{NodeIndex, named_gpus};
use crate::planner::context::{Context, Findings};
use crate::planner::cpus;
use crate::planner::shape::{Binding, GpuAsk, Shape, StepGpus};
use crate::planner::small_cards;
use crate::request::{Given, asked, value};
use crate::units::CpuSet;

type Choices<'a> = Box<dyn Iterator<Item = Vec<NodeIndex>> + 'a>;

/// The sets of GPUs that the step could have, each ascending, the likeliest first. There is one
/// at least.
pub fn for_step<'a>(
    context: &'a Context,
    shape: &'a Shape,
    findings: &mut Findings,
) -> Result<Choices<'a>, Refusal> {
    match &shape.gpus {
        StepGpus::Inherited(gpus) => Ok(Box::new(once(inherited(context, shape, gpus, findings)?))),
        StepGpus::Asked(ask) => chosen(context, shape, ask, findings),
    }
}

fn inherited(
    context: &Context,
    shape: &Shape,
    gpus: &[NodeIndex],
    findings: &mut Findings,
) -> Result<Vec<NodeIndex>, Refusal> {
    let (theirs, ours) = split_off_other_users(context, gpus);
    if let (true, Some(binding)) = (ours.is_empty(), asked(&shape.binding)) {
        return Err(Refusal::no_fit(format!(
            "{binding} binds GPUs, and other users hold them all"
        ))
        .remedy("ask for GPUs with --gres, and the step waits for them"));
    }
    if !theirs.is_empty() {
        let note = format!("leaving out {}, held by other users", named_gpus(&theirs));
        findings.say(Notice::note(note));
    }
    let held: Vec<NodeIndex> =
        ours.iter().copied().filter(|gpu| context.held.all.gpus.contains(gpu)).collect();
    if !held.is_empty() && !context.request.overlap {
        findings.say(Notice::note(format!(
            "this step inherits {}, held by another step; --gres=gpu:N waits for free ones",
            named_gpus(&held)
        )));
    }
    Ok(ours)
}

fn split_off_other_users(
    context: &Context,
    gpus: &[NodeIndex],
) -> (Vec<NodeIndex>, Vec<NodeIndex>) {
    gpus.iter().partition(|gpu| context.other_users().is_some_and(|held| held.gpus.contains(gpu)))
}

fn chosen<'a>(
    context: &'a Context,
    shape: &'a Shape,
    ask: &'a Given<GpuAsk>,
    findings: &mut Findings,
) -> Result<Choices<'a>, Refusal> {
    let count = shape.gpus.count();
    if count > context.allocation.gpus.len() && context.request.gpu_list.is_none() {
        return Err(too_few(context, ask, count));
    }
    let job = &eligible(context, ask, count)?;
    let wants = Want::each_of(&ask.value.counts, ask.value.times, &ask.value.sockets);
    let keeps_to_sockets = context.request.enforced_binding().is_some();
    let together = match value(&shape.binding) {
        Some(Binding::PerTask(each)) => each.total(),
        Some(_) => count.div_ceil(shape.tasks),
        None if count == shape.tasks => 1,
        // The step will have no CPUs but those beside its GPUs.
        None if shape.cpus_per_task.is_some() && keeps_to_sockets => count.div_ceil(shape.tasks),
        None => count,
    };
    let has_choice = (1..job.len()).contains(&count);
    let fixed_cpus = has_choice.then(|| cpus::fixed(context, shape)).flatten();
    let among = |candidates: &[NodeIndex]| -> Option<Choices<'a>> {
        choices_among(context, shape, fixed_cpus.as_ref(), candidates, &wants, together)
    };

    let (held, is_part) = (context.held, context.request.gpu_part.is_some());
    let mut free = if is_part { job.clone() } else { split_off_other_users(context, job).1 };
    if shape.holds_gpus {
        let has_room = |gpu: NodeIndex| match is_part {
            true => part::room_left(context, gpu).is_some(),
            false => !held.all.gpus.contains(&gpu),
        };
        free.retain(|&gpu| has_room(gpu) && !held.awaited.gpus.contains(&gpu));
    }
    let packed =
        is_part.then(|| part::fullest_first(context, &free).iter().find_map(|it| among(it)));
    if let Some(gpus) = among(&free) {
        return Ok(Box::new(packed.flatten().into_iter().flatten().chain(gpus)));
    }
    let when_idle = among(job).ok_or_else(|| too_few(context, ask, count))?;
    if !shape.holds_gpus {
        let theirs = named_gpus(&split_off_other_users(context, job).0);
        return Err(Refusal::no_fit(format!(
            "{ask} does not fit beside {theirs}, held by other users"
        ))
        .remedy("drop --overlap, and the step waits for them"));
    }
    let of_use = |gpu: &NodeIndex| wants.iter().any(|want| want.is_met_by(context, *gpu));
    findings.short.gpus = job.iter().copied().filter(of_use).collect();
    Ok(when_idle)
}

/// The ways to meet `wants` from `candidates`, the best first. `None` if there is no way.
fn choices_among<'a>(
    context: &'a Context,
    shape: &Shape,
    fixed_cpus: Option<&CpuSet>,
    candidates: &[NodeIndex],
    wants: &[Want<'a>],
    together: usize,
) -> Option<Choices<'a>> {
    let mut first_choices = Vec::new();
    for shortlist in &shortlists(context, shape, candidates, wants.len()) {
        let picked = choose(context, shape, fixed_cpus, shortlist, wants, together);
        first_choices.extend(picked.as_deref().map(sorted));
    }
    first_choices.sort_by_cached_key(|gpus| Rank::of(context, shape, gpus));
    first_choices.dedup();

    let all = every_choice(context, candidates.to_vec(), wants.to_vec(), wants.len());
    let tried = first_choices.clone();
    let others = all.map(|gpus| sorted(&gpus)).filter(move |gpus| !tried.contains(gpus));
    let mut choices = first_choices.into_iter().chain(others).peekable();
    choices.peek()?;
    Some(Box::new(choices))
}

/// The job's GPUs that `--gpu-list` and the size of a part leave to choose from.
fn eligible(
    context: &Context,
    ask: &Given<GpuAsk>,
    count: usize,
) -> Result<Vec<NodeIndex>, Refusal> {
    let (job, request) = (&context.allocation.gpus, context.request);
    if let Some(list) = &request.gpu_list
        && let Some(stray) = list.value.iter().find(|gpu| !job.contains(gpu))
    {
        let cause =
            format!("{list} names GPU {stray}, and {} has {}", context.owner(), named_gpus(job));
        return Err(Refusal::no_fit(cause).remedy("`stepctl gpus` shows them"));
    }
    small_cards::ensure_enough_others(context, ask, count)?;
    let listed = value(&request.gpu_list).cloned();
    let gpus = listed.unwrap_or_else(|| small_cards::countable(context));
    let gpus = part::large_enough(context, gpus)?;
    if count > gpus.len() {
        let cause = format!(
            "{ask} needs {}, and only {} would do",
            counted(count, "GPU"),
            named_gpus(&gpus)
        );
        return Err(Refusal::no_fit(cause).remedy("ask for fewer, for others, or for less of each"));
    }
    Ok(gpus)
}

fn too_few(context: &Context, ask: &Given<GpuAsk>, count: usize) -> Refusal {
    let (job, owner) = (&context.allocation.gpus, context.owner());
    let needs = format!("{ask} needs {}", counted(count, "GPU"));
    if job.is_empty() {
        let remedy = match context.node.gpus.len() {
            0 => "this node has no GPUs; `stepctl node` shows what was found".to_owned(),
            _ => format!("give {owner} GPUs; `stepctl job` shows what it has"),
        };
        return Refusal::no_fit(format!("{needs}, and {owner} has no GPUs")).remedy(remedy);
    }
    let mut by_kind: BTreeMap<String, Vec<NodeIndex>> = BTreeMap::new();
    for &gpu in job {
        by_kind.entry(type_names(context, gpu)).or_default().push(gpu);
    }
    let cause = match ask.value.sockets.len() {
        _ if count > job.len() => format!("{needs}, and {owner} has {}", job.len()),
        0 => format!("{needs}, and {owner} has too few of that type"),
        sockets => format!("{needs} on {}, and one has too few", counted(sockets, "socket")),
    };
    let line = |(kind, gpus): (String, Vec<NodeIndex>)| {
        format!("it has {} {kind}: {}", gpus.len(), named_gpus(&gpus))
    };
    let refusal = by_kind.into_iter().map(line).fold(Refusal::no_fit(cause), Refusal::detail);
    refusal.remedy("ask for no more than that")
}

/// Our name for the type of `gpu`, and the manager's if that differs, for a message.
fn type_names(context: &Context, gpu: NodeIndex) -> String {
    match (&context.node[gpu].kind, context.allocation.gpu_types.get(&gpu)) {
        (Some(ours), Some(theirs)) if !ours.eq_ignore_ascii_case(theirs) => {
            format!("{theirs} (or {ours})")
        }
        (Some(name), _) | (None, Some(name)) => name.clone(),
        (None, None) => "untyped".into(),
    }
}
