//! How many CPUs each task gets. It is decided for the idle job, so that a step has the same size
//! whenever it runs.

use super::pool::Pool;
use super::slots::{self, Size};
use crate::message::{Notice, Refusal, counted};
use crate::planner::context::{Context, Findings};
use crate::planner::shape::Shape;
use crate::policy::CpuUnit;
use crate::request::{CpuBind, Domain, value};
use crate::units::CpuSet;

pub struct CpuShare {
    pub size: Size,
    /// How many tasks have disjoint CPUs: all of them, unless the step is overcommitted.
    pub seats: usize,
}

impl CpuShare {
    pub fn of(
        context: &Context,
        shape: &Shape,
        pool: &Pool,
        findings: &mut Findings,
    ) -> Result<Self, Refusal> {
        let (request, tasks) = (context.request, shape.tasks);
        let budget = context.cpu_budget();
        let threads = pool.usable.len().min(budget);
        let each = counted_cpus(context, shape);
        if threads < tasks * each.unwrap_or(1) {
            if threads == 0 || !request.overcommit {
                return Err(too_few(context, shape, pool, threads));
            }
            let each = each.unwrap_or(1).min(threads);
            return Ok(Self { size: Size::Threads(each), seats: threads / each });
        }

        let in_threads = each
            .unwrap_or_else(|| even_share(context, shape, &pool.usable).clamp(1, budget / tasks));
        let widths = context.topology.cores.iter().map(|core| core.among(&pool.usable).count());
        let widest = widths.max().unwrap_or(1);
        let fits = |size| slots::cut(&context.topology, &pool.usable, size, tasks).map(|_| size);
        // Equal cores suit a limit on each socket, where equal threads may straddle them.
        let may_round_up = each.is_some() || shape.tasks_per_socket.is_none();
        let is_in_budget = in_threads.next_multiple_of(widest) * tasks <= budget;
        let rounded_up =
            || fits(Size::CoresFor(in_threads)).filter(|_| may_round_up && is_in_budget);
        let rounded_down = || {
            let cores = context.topology.first_threads(&pool.usable, 1);
            let cores = even_share(context, shape, &cores).min(budget / tasks / widest);
            fits(Size::Cores(cores)).filter(|_| each.is_none())
        };
        let size = wants_cores(context, each.is_some())
            .then(|| rounded_up().or_else(rounded_down))
            .flatten();

        if let (None, Some(limit)) = (size, &request.tasks_per_core)
            && limit.value == 1
            && !request.overcommit
        {
            let cause = format!(
                "{limit}: {} has too few cores for {}",
                context.owner(),
                counted(tasks, "task")
            );
            return Err(pool.explain(Refusal::no_fit(cause)).remedy("run fewer tasks, or drop it"));
        }
        if let (Some(_), Some(each), None) = (size, each, &request.cpu_bind)
            && !each.is_multiple_of(widest)
        {
            findings.say(Notice::detail(format!(
                "{} for each task is rounded up to whole cores; --cpu-unit=thread gives exactly {each}",
                counted(each, "CPU")
            )));
        }
        Ok(Self { size: size.unwrap_or(Size::Threads(in_threads)), seats: tasks })
    }
}

/// The shares below `share`, the largest first, if no count fixes it.
pub fn smaller(context: &Context, shape: &Shape, share: &CpuShare) -> Vec<CpuShare> {
    let widest = context
        .topology
        .cores
        .iter()
        .filter(|core| core.among(&context.allocation.cpus).next().is_some())
        .map(|core| core.threads.len())
        .max();
    let parts_of_a_core =
        if context.request.tasks_per_core.is_some() { 0 } else { widest.unwrap_or(0) };
    let below = |count: usize, size: fn(usize) -> Size| (1..count).rev().map(size);
    let sizes: Vec<Size> = match share.size {
        _ if counted_cpus(context, shape).is_some() => Vec::new(),
        Size::Threads(count) => below(count, Size::Threads).collect(),
        Size::Cores(count) => {
            below(count, Size::Cores).chain(below(parts_of_a_core, Size::Threads)).collect()
        }
        Size::CoresFor(count) => {
            below(count, Size::CoresFor).chain(below(parts_of_a_core, Size::Threads)).collect()
        }
    };
    sizes.into_iter().map(|size| CpuShare { size, ..*share }).collect()
}

/// The threads for each task, where they are not an even share. As under srun, it is one by default
/// wherever tasks are bound to a kind of domain.
fn counted_cpus(context: &Context, shape: &Shape) -> Option<usize> {
    let request = context.request;
    let is_bound = match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Step)) => false,
        // A count in place of a set leaves no CPUs to widen to but those that the tasks are given.
        Some(CpuBind::To(Domain::Socket | Domain::Ldom)) => context.allocation.cpu_count.is_none(),
        binding => binding.is_some(),
    };
    let shares_cores = value(&request.tasks_per_core).is_some_and(|&most| most > 1);
    value(&shape.cpus_per_task)
        .copied()
        .or((shape.asks_cpus || is_bound || shares_cores).then_some(1))
}

fn wants_cores(context: &Context, is_counted: bool) -> bool {
    let request = context.request;
    match (value(&request.tasks_per_core), value(&request.cpu_bind)) {
        (Some(1), _) => true,
        (Some(_), _) | (_, Some(CpuBind::To(Domain::Thread))) => false,
        (_, Some(CpuBind::To(Domain::Core))) => true,
        _ => context.policy.cpu.unit == CpuUnit::Core && !(request.deals_cpus() && is_counted),
    }
}

/// How many of `units` each task can have, with all equal.
fn even_share(context: &Context, shape: &Shape, units: &CpuSet) -> usize {
    let share = units.len() / shape.tasks;
    let Some(most) = shape.tasks_per_socket else { return share };
    let sockets = context.topology.cores_by_socket();
    let sizes: Vec<usize> =
        sockets.map(|cores| cores.iter().flat_map(|core| core.among(units)).count()).collect();
    let seats = |share: usize| sizes.iter().map(|size| (size / share).min(most)).sum::<usize>();
    (1..=share).rev().find(|&share| seats(share) >= shape.tasks).unwrap_or(0)
}

fn too_few(context: &Context, shape: &Shape, pool: &Pool, threads: usize) -> Refusal {
    let tasks = counted(shape.tasks, "task");
    let need = match &shape.cpus_per_task {
        Some(each) => format!("{} ({tasks} with {each})", counted(each.value * shape.tasks, "CPU")),
        None => format!("{} for {tasks}", counted(shape.tasks, "CPU")),
    };
    let job = context.allocation.cpus.len();
    if pool.of_other_users > 0 {
        let cause =
            format!("the step needs {need}, and other users hold {} of {job}", pool.of_other_users);
        return pool
            .explain(Refusal::no_fit(cause))
            .remedy("ask for CPUs with -c, and the step waits for them");
    }
    let has = if threads == job {
        format!("has {job}")
    } else {
        format!("has {threads} for it, of {job}")
    };
    pool.explain(Refusal::no_fit(format!("the step needs {need}, and {} {has}", context.owner())))
        .remedy("ask for fewer, or let tasks share CPUs with --overcommit")
}
