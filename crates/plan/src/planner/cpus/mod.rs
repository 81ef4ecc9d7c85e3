//! Decides which CPUs each task gets: first how many ([`share`]), and then which ([`arrange`]).

mod arrange;
mod deal;
mod map_and_mask;
mod near;
mod pool;
mod share;
mod slots;

use std::collections::BTreeMap;

pub use self::arrange::have_closest_gpus;
use self::arrange::{Layout, crowded_sockets, first_task_off_socket};
use self::pool::CpuPool;
pub use self::pool::reserves;
use self::share::CpuShare;
use super::context::{Context, Findings};
use super::shape::Shape;
use super::topology::widened;
use crate::message::{Notice, Refusal, named};
use crate::node::{NodeIndex, named_gpus};
use crate::request::{CpuBind, Domain, value};
use crate::units::CpuSet;

/// The CPUs that a step and each of its tasks get.
pub struct CpuPlacement {
    /// The CPUs of each task, in the order of the tasks' ranks.
    pub tasks: Vec<CpuSet>,
    /// The CPUs of the whole step, which become its cpuset.
    pub step: CpuSet,
    /// The step's CPUs, less the hardware threads that `--threads-per-core` or `--hint` leaves
    /// idle.
    pub usable: CpuSet,
    /// All the CPUs that the step's tasks could have been given, used to advise on a better layout.
    pub eligible: CpuSet,
    /// The CPUs that the step reserves, so that no other step can reserve them.
    pub hold: CpuSet,
    /// Whether each task was placed beside its GPUs. If not, flags dictated the CPUs, and the GPUs
    /// may still be reassigned to suit them.
    pub follows_gpus: bool,
    /// Whether tasks share CPUs, because `--overcommit` allows more tasks than fit.
    pub is_overcommitted: bool,
}

/// Chooses CPUs for a step whose tasks have `task_gpus`. If too few CPUs are free, the CPUs that
/// the step must wait for are recorded in `findings`, and the CPUs are chosen as if no other step
/// ran in the job.
pub fn place(
    context: &Context,
    shape: &Shape,
    step_gpus: &[NodeIndex],
    task_gpus: &[Vec<NodeIndex>],
    findings: &mut Findings,
) -> Result<CpuPlacement, Refusal> {
    let pool = CpuPool::of(context, shape, step_gpus, findings);
    let share = CpuShare::of(context, shape, &pool, findings)?;
    let free = pool.free(context, shape);
    let usable_now = &pool.usable & &free;
    let Layout { tasks, follows_gpus } = match &context.request.cpu_bind {
        Some(binding) if binding.value.names_cpus() => {
            let tasks = map_and_mask::apply(context, binding, shape.tasks, &pool, findings)?;
            Layout { tasks, follows_gpus: false }
        }
        _ => {
            let mut layout = arrange::lay_out_near_gpus(
                context,
                shape,
                &share,
                step_gpus,
                task_gpus,
                &usable_now,
            );
            if layout.is_none() && free != pool.allowed {
                let when_idle = &pool.usable;
                layout = arrange::lay_out_near_gpus(
                    context, shape, &share, step_gpus, task_gpus, when_idle,
                );
            }
            layout.ok_or_else(|| crowded_sockets(context, shape))?
        }
    };

    let used: CpuSet = tasks.iter().collect();
    let hold = if shape.holds_cpus { pool.footprint(context, &used) } else { CpuSet::new() };
    let budget = context.cpu_budget();
    let held_by_others = (&context.held.all.cpus & &context.allocation.cpus).len();
    if used.len() > budget {
        return Err(pool.explain(Refusal::no_fit(format!("the binding names {} CPUs", used.len()))));
    }
    if !hold.is_empty() && (!hold.is_subset(&free) || held_by_others + hold.len() > budget) {
        // A step with a CPU map or mask waits for just the CPUs that the map or mask names. Any
        // other step waits for enough of all the CPUs that it is allowed.
        let is_fixed = context.request.names_cpus();
        findings.shortage.cpus = if is_fixed { hold.clone() } else { pool.allowed.clone() };
    }
    let (step, usable) = if shape.asks_cpus || context.allocation.cpu_count.is_some() {
        (used.clone(), used)
    } else {
        (pool.allowed, pool.usable)
    };
    let eligible = if shape.holds_cpus { usable_now } else { usable.clone() };
    Ok(CpuPlacement {
        tasks,
        step,
        usable,
        eligible,
        hold,
        follows_gpus,
        is_overcommitted: share.disjoint_tasks < shape.tasks,
    })
}

/// Returns the CPUs that flags dictate for the step whichever GPUs it gets, so that GPUs can be
/// chosen near those CPUs. Returns `None` if the CPUs will follow the GPUs instead.
pub fn dictated_by_flags(context: &Context, shape: &Shape) -> Option<CpuSet> {
    let request = context.request;
    if request.cpu_bind.is_none() && !request.deals_cpus() && shape.tasks_per_socket.is_none() {
        return None;
    }
    let job_gpus = &context.allocation.gpus;
    let no_task_gpus = vec![Vec::new(); shape.tasks];
    let trial = place(context, shape, job_gpus, &no_task_gpus, &mut Findings::default()).ok()?;
    if trial.follows_gpus { None } else { Some(trial.tasks.iter().collect()) }
}

/// Under `--gres-flags=enforce-binding`, refuses a placement in which a task has a CPU off the
/// sockets of its GPUs.
pub fn check_enforced_binding(
    context: &Context,
    placement: &CpuPlacement,
    task_gpus: &[Vec<NodeIndex>],
) -> Result<(), Refusal> {
    let Some(flags) = context.request.enforced_binding() else { return Ok(()) };
    let Some((rank, cpus)) = first_task_off_socket(context, &placement.tasks, task_gpus) else {
        return Ok(());
    };
    let cpus = named("CPU", cpus.iter());
    let gpus = named_gpus(&task_gpus[rank]);
    Err(Refusal::no_fit(format!("{flags} cannot be met"))
        .detail(format!("task {rank} would have {cpus}, off the socket of {gpus}"))
        .remedy("give each task fewer CPUs, or use --gres-flags=disable-binding"))
}

/// Widens each task's CPUs to the whole cores, sockets or NUMA nodes that `--cpu-bind` names, as
/// far as the step has those CPUs.
pub fn widen(context: &Context, placement: &mut CpuPlacement, findings: &mut Findings) {
    let request = context.request;
    let topology = &context.topology;
    let may_share_cores =
        request.overcommit || value(&request.tasks_per_core).is_some_and(|&most| most > 1);
    let domains = match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Core)) if !may_share_cores => {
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
    // Many tasks can have the same CPUs, so each distinct set of CPUs is widened once.
    let mut done: BTreeMap<Vec<u64>, CpuSet> = BTreeMap::new();
    for cpus in &mut placement.tasks {
        let wide = done
            .entry(cpus.words().to_vec())
            .or_insert_with(|| &widened(&topology.whole_cores(cpus), &domains) & &placement.usable);
        cpus.clone_from(wide);
    }
}

/// Widens each task to whole cores for `--cpu-bind=cores`, without giving a task a hardware thread
/// that another task has. If cores are too few, some tasks get only part of a core.
fn widen_to_own_cores(context: &Context, placement: &mut CpuPlacement, findings: &mut Findings) {
    let mut unclaimed = &placement.usable - &placement.tasks.iter().collect();
    let mut is_whole = true;
    for cpus in &mut placement.tasks {
        let cores = &context.topology.whole_cores(cpus) & &placement.usable;
        *cpus |= &(&cores & &unclaimed);
        unclaimed -= &cores;
        is_whole &= *cpus == cores;
    }
    if !is_whole {
        findings.add(Notice::note(
            "there are too few cores for each task to have whole ones, so some share a core",
        ));
    }
}
