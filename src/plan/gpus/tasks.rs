//! Each task's GPUs.
//!
//! A list fixes them. Under the other bindings the GPUs are first split into one lot for each
//! task, the CPUs are placed beside the lots, and ranks are then given in the order of the CPUs.

use super::choice::{Want, choose};
use super::{follow, map_and_mask};
use crate::message::{Notice, Refusal, counted};
use crate::node::NodeIndex;
use crate::plan::context::{Context, Findings};
use crate::plan::cpus::Placement;
use crate::plan::shape::{Binding, Shape};
use crate::plan::topology::NEAREST;
use crate::plan::words::named_gpus;
use crate::request::{GpuCounts, value};

type Lots = Vec<Vec<NodeIndex>>;

pub fn for_tasks(
    context: &Context,
    shape: &Shape,
    step: &[NodeIndex],
    findings: &mut Findings,
) -> Result<Lots, Refusal> {
    let tasks = shape.tasks;
    let Some(binding) = shape.binding.as_ref().filter(|_| !step.is_empty()) else {
        return Ok(vec![step.to_vec(); tasks]);
    };
    let lots = |each: &GpuCounts, count: usize| {
        lots_of(context, shape, step, each, count).ok_or_else(|| {
            let need =
                format!("{} for {}", counted(each.total() * count, "GPU"), counted(tasks, "task"));
            let of_type =
                if each.total() * count > step.len() { "" } else { ", too few of that type" };
            Refusal::new(format!(
                "{binding} needs {need}, and this step has {}{of_type}",
                named_gpus(step)
            ))
            .remedy("run fewer tasks, or let them share GPUs with --ntasks-per-gpu")
        })
    };
    match &binding.value {
        Binding::List(list) => {
            map_and_mask::apply(context, &binding.with(list), tasks, step, findings)
        }
        Binding::PerTask(each) => lots(each, tasks),
        Binding::Single(each) => {
            let used = lots(&GpuCounts::any(1), tasks.div_ceil(*each).min(step.len()))?;
            if tasks > each * step.len() {
                let gpus = counted(step.len(), "GPU");
                findings.say(Notice::note(format!(
                    "{binding} wraps around: {tasks} tasks share {gpus}"
                )));
            }
            Ok((0..tasks).map(|task| used[task / each % used.len()].clone()).collect())
        }
        Binding::Closest => {
            let mut gpus = step.to_vec();
            gpus.sort_by_cached_key(|&gpu| context.topology.position(context.reach(gpu).nearest()));
            let start = |task: usize| task * gpus.len() / tasks;
            let lot = |task| sorted(&gpus[start(task)..start(task + 1).max(start(task) + 1)]);
            Ok((0..tasks).map(lot).collect())
        }
    }
}

/// `count` disjoint lots of `each`, in the order of their CPUs.
fn lots_of(
    context: &Context,
    shape: &Shape,
    step: &[NodeIndex],
    each: &GpuCounts,
    count: usize,
) -> Option<Lots> {
    if each.total() * count > step.len() {
        return None;
    }
    let wants = Want::each_of(each, count, &[]);
    let gpus = choose(context, shape, None, step, &wants, each.total())?;
    let mut lots: Lots = gpus.chunks(each.total()).map(sorted).collect();
    lots.sort_by_cached_key(|lot| {
        (context.topology.position(context.reach_of_all(lot).nearest()), lot[0])
    });
    Some(lots)
}

fn sorted(gpus: &[NodeIndex]) -> Vec<NodeIndex> {
    let mut gpus = gpus.to_vec();
    gpus.sort_unstable();
    gpus
}

/// Settles which rank has which lot, now that the CPUs are known.
pub fn pair_with_cpus(
    context: &Context,
    shape: &Shape,
    step: &[NodeIndex],
    lots: &mut Lots,
    cpus: &mut Placement,
) {
    let Some(binding) = value(&shape.binding).filter(|_| !step.is_empty()) else { return };
    if cpus.follows_gpus && !matches!(binding, Binding::List(_)) {
        let mut pairs: Vec<_> = std::iter::zip(cpus.tasks.drain(..), lots.drain(..)).collect();
        pairs.sort_by_cached_key(|(cpus, _)| context.topology.position(cpus));
        (cpus.tasks, *lots) = pairs.into_iter().unzip();
    }
    let has_its_closest = |(cpus, lot): (_, &Vec<NodeIndex>)| {
        let distance = |gpu: &NodeIndex| context.reach(*gpu).distance_to(cpus);
        let worst = lot.iter().map(distance).max();
        worst == Some(NEAREST) || worst == step.iter().map(distance).min()
    };
    match binding {
        Binding::List(_) => {}
        Binding::Closest
            if cpus.follows_gpus && cpus.tasks.iter().zip(&*lots).all(has_its_closest) => {}
        Binding::Closest => *lots = follow::closest(context, step, &cpus.tasks),
        _ if cpus.follows_gpus => {}
        Binding::PerTask(each) => *lots = follow::counted(context, step, &cpus.tasks, each, 1),
        Binding::Single(each) => {
            let sharers = shape.tasks.div_ceil(step.len()).max(*each);
            *lots = follow::counted(context, step, &cpus.tasks, &GpuCounts::any(1), sharers);
        }
    }
}
