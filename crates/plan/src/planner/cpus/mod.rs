//! Which CPUs each task gets: first how many, then which.

mod arrange;
mod deal;
mod map_and_mask;
mod near;
mod pool;
mod share;
mod slots;

use std::collections::BTreeMap;

pub use self::arrange::are_closest;
use self::arrange::{crowded_sockets, off_socket};
use self::pool::Pool;
pub use self::pool::reserves;
use self::share::CpuShare;
use super::context::{Context, Findings};
use super::shape::Shape;
use super::topology::widened;
use crate::message::{Notice, Refusal, named};
use crate::node::{NodeIndex, named_gpus};
use crate::request::{CpuBind, Domain, value};
use crate::units::CpuSet;

pub struct Placement {
    pub tasks: Vec<CpuSet>,
    pub step: CpuSet,
    /// The step's CPUs, less the threads that it leaves idle.
    pub usable: CpuSet,
    /// The threads that its tasks could have been given instead.
    pub eligible: CpuSet,
    pub hold: CpuSet,
    /// Whether each task was placed beside its GPUs. If not, its GPUs may yet follow it.
    pub follows_gpus: bool,
    pub is_overcommitted: bool,
}

pub fn place(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
    task_gpus: &[Vec<NodeIndex>],
    findings: &mut Findings,
) -> Result<Placement, Refusal> {
    let pool = Pool::of(context, shape, step_gpus, findings);
    let share = CpuShare::of(context, shape, &pool, findings)?;
    let free = pool.free(context, shape);
    let usable_now = &pool.usable & &free;
    let (tasks, follows_gpus) = match &context.request.cpu_bind {
        Some(binding) if binding.value.names_cpus() => {
            (map_and_mask::apply(context, binding, shape.tasks, &pool, findings)?, false)
        }
        _ => {
            let among = |cpus: &CpuSet| {
                arrange::lay_out_beside(context, shape, &share, step_gpus, task_gpus, cpus)
            };
            let when_idle = || (free != pool.allowed).then(|| among(&pool.usable))?;
            let layout = among(&usable_now).or_else(when_idle);
            layout.ok_or_else(|| crowded_sockets(context, shape))?
        }
    };

    let used: CpuSet = tasks.iter().collect();
    let hold = if shape.holds_cpus { pool.footprint(context, &used) } else { CpuSet::new() };
    let budget = context.cpu_budget();
    let others = (&context.held.all.cpus & &context.allocation.cpus).len();
    if used.len() > budget {
        return Err(pool.explain(Refusal::no_fit(format!("the binding names {} CPUs", used.len()))));
    }
    if !hold.is_empty() && (!hold.is_subset(&free) || others + hold.len() > budget) {
        let is_fixed = context.request.names_cpus();
        findings.short.cpus = if is_fixed { hold.clone() } else { pool.allowed.clone() };
    }
    let (step, usable) = if shape.asks_cpus || context.allocation.cpu_count.is_some() {
        (used.clone(), used)
    } else {
        (pool.allowed, pool.usable)
    };
    let eligible = if shape.holds_cpus { usable_now } else { usable.clone() };
    Ok(Placement {
        tasks,
        step,
        usable,
        eligible,
        hold,
        follows_gpus,
        is_overcommitted: share.seats < shape.tasks,
    })
}

/// The CPUs that flags dictate whichever GPUs the step gets, so that those can be picked beside them.
pub fn fixed(context: &Context, shape: &Shape) -> Option<CpuSet> {
    let request = context.request;
    if request.cpu_bind.is_none() && !request.deals_cpus() && shape.tasks_per_socket.is_none() {
        return None;
    }
    let (job_gpus, no_gpus) = (&context.allocation.gpus, vec![Vec::new(); shape.tasks]);
    let trial = place(context, shape, job_gpus, &no_gpus, &mut Findings::default()).ok()?;
    (!trial.follows_gpus).then(|| trial.tasks.iter().collect())
}

/// `--gres-flags=enforce-binding`: no task has a CPU off the sockets of its GPUs.
pub fn check_enforced_binding(
    context: &Context,
    placement: &Placement,
    task_gpus: &[Vec<NodeIndex>],
) -> Result<(), Refusal> {
    let off = off_socket(context, &placement.tasks, task_gpus);
    let Some((flags, (rank, cpus))) = context.request.enforced_binding().zip(off) else {
        return Ok(());
    };
    let (cpus, gpus) = (named("CPU", cpus.iter()), named_gpus(&task_gpus[rank]));
    Err(Refusal::no_fit(format!("{flags} cannot be met"))
        .detail(format!("task {rank} would have {cpus}, off the socket of {gpus}"))
        .remedy("give each task fewer CPUs, or use --gres-flags=disable-binding"))
}

/// Widens each task to the domains that `--cpu-bind` names, within the step.
pub fn widen(context: &Context, placement: &mut Placement, findings: &mut Findings) {
    let (request, topology) = (context.request, &context.topology);
    let may_share =
        request.overcommit || value(&request.tasks_per_core).is_some_and(|&most| most > 1);
    let domains = match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Core)) if !may_share => {
            return widen_to_own_cores(context, placement, findings);
        }
        Some(CpuBind::To(Domain::Core)) => Vec::new(),
        Some(CpuBind::To(Domain::Ldom)) => {
            topology.ldoms().into_iter().map(|(_, cpus)| cpus).collect()
        }
        Some(CpuBind::To(Domain::Socket)) => topology.sockets(),
        Some(CpuBind::To(Domain::Step)) => vec![placement.usable.clone()],
        _ => return,
    };
    let mut done: BTreeMap<Vec<u64>, CpuSet> = BTreeMap::new();
    for cpus in &mut placement.tasks {
        let wide = done
            .entry(cpus.words().to_vec())
            .or_insert_with(|| &widened(&topology.whole_cores(cpus), &domains) & &placement.usable);
        cpus.clone_from(wide);
    }
}

/// Where cores are too few for each task to have whole ones, a task gets no thread of another's.
fn widen_to_own_cores(context: &Context, placement: &mut Placement, findings: &mut Findings) {
    let mut unclaimed = &placement.usable - &placement.tasks.iter().collect();
    let mut is_whole = true;
    for cpus in &mut placement.tasks {
        let cores = &context.topology.whole_cores(cpus) & &placement.usable;
        *cpus |= &(&cores & &unclaimed);
        unclaimed -= &cores;
        is_whole &= *cpus == cores;
    }
    if !is_whole {
        findings.say(Notice::note(
            "there are too few cores for each task to have whole ones, so some have part of one",
        ));
    }
}
