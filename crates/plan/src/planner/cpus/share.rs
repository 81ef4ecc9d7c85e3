//! Decides how many CPUs each task gets. The number is decided as if the job were idle, so that a
//! step has the same size whenever it runs.

use super::pool::CpuPool;
use super::slots::{self, TaskSize};
use crate::message::{Notice, Refusal, counted};
use crate::planner::context::{Context, Findings};
use crate::planner::shape::Shape;
use crate::policy::CpuUnit;
use crate::request::{CpuBind, Domain, value};
use crate::units::CpuSet;

/// How many CPUs each task of a step gets.
pub struct CpuShare {
    pub size: TaskSize,
    /// How many tasks can have CPUs of their own. That is all the tasks, unless the step is
    /// overcommitted.
    pub disjoint_tasks: usize,
}

impl CpuShare {
    /// Returns how many of the CPUs in `pool` each task gets, or refuses a step for which the pool
    /// is too small.
    pub fn of(
        context: &Context,
        shape: &Shape,
        pool: &CpuPool,
        findings: &mut Findings,
    ) -> Result<Self, Refusal> {
        let request = context.request;
        let tasks = shape.tasks;
        let budget = context.cpu_budget();
        let available = pool.usable.len().min(budget);
        let fixed = fixed_cpus_per_task(context, shape);
        if available < tasks * fixed.unwrap_or(1) {
            if available == 0 || !request.overcommit {
                return Err(too_few(context, shape, pool, available));
            }
            let each = fixed.unwrap_or(1).min(available);
            return Ok(Self { size: TaskSize::Threads(each), disjoint_tasks: available / each });
        }

        let threads = match fixed {
            Some(each) => each,
            None => even_share(context, shape, &pool.usable).clamp(1, budget / tasks),
        };
        if wants_cores(context, fixed.is_some())
            && let Some(size) = in_whole_cores(context, shape, pool, threads, fixed.is_some())
        {
            if fixed.is_some()
                && request.cpu_bind.is_none()
                && !threads.is_multiple_of(widest_core(context, pool))
            {
                findings.add(Notice::detail(format!(
                    "{} for each task is rounded up to whole cores; --cpu-unit=thread gives exactly {threads}",
                    counted(threads, "CPU")
                )));
            }
            return Ok(Self { size, disjoint_tasks: tasks });
        }
        if let Some(limit) = &request.tasks_per_core
            && limit.value == 1
            && !request.overcommit
        {
            let owner = context.owner();
            let cause =
                format!("{limit}: {owner} has too few cores for {}", counted(tasks, "task"));
            let remedy = "run fewer tasks, or drop --ntasks-per-core";
            return Err(pool.explain(Refusal::no_fit(cause)).remedy(remedy));
        }
        Ok(Self { size: TaskSize::Threads(threads), disjoint_tasks: tasks })
    }
}

/// Rounds each task's `threads` hardware threads to whole cores: up if the tasks then fit, and
/// otherwise down. A number that a flag fixed (`is_fixed`) is never rounded down. Returns `None` if
/// the tasks do not fit either way.
fn in_whole_cores(
    context: &Context,
    shape: &Shape,
    pool: &CpuPool,
    threads: usize,
    is_fixed: bool,
) -> Option<TaskSize> {
    let topology = &context.topology;
    let tasks = shape.tasks;
    let budget = context.cpu_budget();
    let widest = widest_core(context, pool);
    // Under --ntasks-per-socket a number of CPUs per task that no flag fixed is not rounded up to
    // whole cores, since the larger tasks might no longer fit within their sockets.
    let may_round_up = is_fixed || shape.tasks_per_socket.is_none();
    let rounded_up = TaskSize::CoresFor(threads);
    if may_round_up
        && threads.next_multiple_of(widest) * tasks <= budget
        && slots::cut(topology, &pool.usable, rounded_up, tasks).is_some()
    {
        return Some(rounded_up);
    }
    if is_fixed {
        return None;
    }
    let one_thread_of_each_core = topology.first_threads(&pool.usable, 1);
    let cores = even_share(context, shape, &one_thread_of_each_core).min(budget / tasks / widest);
    let rounded_down = TaskSize::Cores(cores);
    slots::cut(topology, &pool.usable, rounded_down, tasks)?;
    Some(rounded_down)
}

/// Returns the most hardware threads that the step can use in any one core.
fn widest_core(context: &Context, pool: &CpuPool) -> usize {
    let cores = context.topology.cores.iter();
    cores.map(|core| core.threads_in(&pool.usable).count()).max().unwrap_or(1)
}

/// Returns the possible numbers of CPUs for each task that are smaller than `share`, the largest
/// first. There are none if a flag fixes the number of CPUs for each task.
pub fn smaller(context: &Context, shape: &Shape, share: &CpuShare) -> Vec<CpuShare> {
    if fixed_cpus_per_task(context, shape).is_some() {
        return Vec::new();
    }
    let mut sizes: Vec<TaskSize> = match share.size {
        TaskSize::Threads(count) => (1..count).rev().map(TaskSize::Threads).collect(),
        TaskSize::Cores(count) => (1..count).rev().map(TaskSize::Cores).collect(),
        TaskSize::CoresFor(count) => (1..count).rev().map(TaskSize::CoresFor).collect(),
    };
    // After one whole core for each task, the next smaller sizes are some of a core's hardware
    // threads, unless --ntasks-per-core forbids sharing a core.
    if !matches!(share.size, TaskSize::Threads(_)) && context.request.tasks_per_core.is_none() {
        let job_cpus = &context.allocation.cpus;
        let cores = context.topology.cores.iter();
        let job_cores = cores.filter(|core| core.threads_in(job_cpus).next().is_some());
        let widest = job_cores.map(|core| core.threads.len()).max().unwrap_or(0);
        sizes.extend((1..widest).rev().map(TaskSize::Threads));
    }
    sizes.into_iter().map(|size| CpuShare { size, ..*share }).collect()
}

/// Returns the number of hardware threads for each task if flags fix that number, or `None` if
/// tasks share the CPUs evenly. As in srun, the number defaults to 1 when `--cpu-bind` is given.
fn fixed_cpus_per_task(context: &Context, shape: &Shape) -> Option<usize> {
    let request = context.request;
    let is_bound = match value(&request.cpu_bind) {
        Some(CpuBind::To(Domain::Step)) => false,
        // Binding to sockets or NUMA nodes normally gives a task one CPU and then widens it to the
        // step's other CPUs there. A job with only a count of CPUs, and no set of them, has no such
        // other CPUs, so its tasks split the count evenly instead.
        Some(CpuBind::To(Domain::Socket | Domain::Ldom)) => context.allocation.cpu_count.is_none(),
        binding => binding.is_some(),
    };
    let shares_cores = value(&request.tasks_per_core).is_some_and(|&most| most > 1);
    match value(&shape.cpus_per_task) {
        Some(&each) => Some(each),
        None if shape.asks_cpus || is_bound || shares_cores => Some(1),
        None => None,
    }
}

/// Whether each task should get whole cores, and not single hardware threads. `is_fixed` says that
/// flags fix the number of CPUs for each task.
fn wants_cores(context: &Context, is_fixed: bool) -> bool {
    let request = context.request;
    match (value(&request.tasks_per_core), value(&request.cpu_bind)) {
        (Some(1), _) => true,
        (Some(_), _) | (_, Some(CpuBind::To(Domain::Thread))) => false,
        (_, Some(CpuBind::To(Domain::Core))) => true,
        _ => context.policy.cpu.unit == CpuUnit::Core && !(request.deals_cpus() && is_fixed),
    }
}

/// Returns how many of `units` (threads, or one thread for each core) every task can have, if all
/// tasks get the same number and keep to `--ntasks-per-socket`.
fn even_share(context: &Context, shape: &Shape, units: &CpuSet) -> usize {
    let share = units.len() / shape.tasks;
    let Some(most) = shape.tasks_per_socket else { return share };
    let sockets = context.topology.cores_by_socket();
    let sizes: Vec<usize> =
        sockets.map(|cores| cores.iter().flat_map(|core| core.threads_in(units)).count()).collect();
    for share in (1..=share).rev() {
        let tasks_that_fit: usize = sizes.iter().map(|size| (size / share).min(most)).sum();
        if tasks_that_fit >= shape.tasks {
            return share;
        }
    }
    0
}

/// Returns the refusal of a step that needs more CPUs than the `threads` that it can have.
fn too_few(context: &Context, shape: &Shape, pool: &CpuPool, threads: usize) -> Refusal {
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
        format!("has {threads} for the step, of {job}")
    };
    pool.explain(Refusal::no_fit(format!("the step needs {need}, and {} {has}", context.owner())))
        .remedy("ask for fewer, or let tasks share CPUs with --overcommit")
}
