//! The step in numbers: how many tasks, GPUs and CPUs, and which of them it asks for or inherits.

mod binding;
mod gpu_count;

pub use self::binding::Binding;
pub use self::gpu_count::{GpuAsk, StepGpus};
use super::context::{Context, Findings};
use super::small_cards;
use crate::limits::MAX_TASKS;
use crate::message::{Notice, Refusal, counted};
use crate::request::{Given, GpuBind, asked, contradiction, value};
use crate::units::CpuSet;

pub struct Shape {
    pub tasks: usize,
    pub tasks_per_socket: Option<usize>,
    pub gpus: StepGpus,
    pub holds_gpus: bool,
    /// `None` gives each task all the step's GPUs.
    pub binding: Option<Given<Binding>>,
    /// `None` shares the CPUs out.
    pub cpus_per_task: Option<Given<usize>>,
    /// Whether the step is its tasks' CPUs alone, and not all the job's.
    pub asks_cpus: bool,
    pub holds_cpus: bool,
}

impl Shape {
    pub fn of(context: &Context, findings: &mut Findings) -> Result<Self, Refusal> {
        let request = context.request;
        let total = gpu_count::total(context)?;
        let by_flag = total.is_some()
            || asked(&request.gpus_per_task).is_some()
            || asked(&request.tasks_per_gpu).is_some();
        // --exact asks for what the job gives each task.
        let by_exact = request.exact
            && !by_flag
            && !context.allocation.gpus.is_empty()
            && (value(&request.gpus_per_task).is_some_and(|each| each.total() > 0)
                || request.tasks_per_gpu.is_some());
        let asks_gpus = by_flag || by_exact;
        let known = match total {
            Some(total) => Some(StepGpus::Asked(total)),
            None if asks_gpus => None,
            None => Some(StepGpus::Inherited(gpu_count::inherited(context, findings)?)),
        };
        let tasks = task_count(context, known.as_ref())?;
        let gpus = gpu_count::reconciled(context, known, tasks, by_exact)?;
        let cpus_per_task = cpus_per_task(context, tasks, gpus.count())?;
        let asks_cpus = request.exact || cpus_per_task.as_ref().is_some_and(|cpus| cpus.asked);
        Ok(Self {
            tasks,
            tasks_per_socket: socket_limit(context, tasks, &cpus_per_task, findings),
            holds_gpus: asks_gpus && !request.overlap,
            binding: binding::of(context, tasks, &gpus, by_exact)?,
            gpus,
            cpus_per_task,
            asks_cpus,
            holds_cpus: asks_cpus && !request.overlap,
        })
    }

    /// Whether `map_gpu` or `mask_gpu` gives the tasks their GPUs.
    pub fn has_gpu_list(&self) -> bool {
        matches!(value(&self.binding), Some(Binding::List(_)))
    }
}

fn task_count(context: &Context, gpus: Option<&StepGpus>) -> Result<usize, Refusal> {
    let request = context.request;
    if let (Some(tasks), Some(most)) = (asked(&request.tasks), asked(&request.tasks_per_node))
        && tasks.value > most.value
    {
        return Err(contradiction(tasks, most));
    }
    let gpu_count = gpus.map_or_else(|| small_cards::countable(context).len(), StepGpus::count);
    let on_each_gpu = request.tasks_per_gpu.as_ref().filter(|_| gpu_count > 0);
    let on_each_gpu = on_each_gpu.map(|each| each.with(each.value * gpu_count));
    let with_gpus_each = asked(&request.gpus_per_task)
        .filter(|each| each.value.total() > 0 && gpus.is_some())
        .map(|each| each.with((gpu_count / each.value.total()).max(1)));

    let (tasks, per_node) = (&request.tasks, &request.tasks_per_node);
    let by_flag = asked(tasks).or(asked(per_node)).or(asked(&on_each_gpu));
    let by_gpus = with_gpus_each.as_ref();
    let by_job = tasks.as_ref().or(per_node.as_ref()).or(on_each_gpu.as_ref());
    let by_job = by_job.filter(|_| !context.is_nested());
    let ranks = gpus.and_then(|gpus| one_rank_for_each(context, gpus));
    let by_ranks = match (gpus, ranks) {
        (Some(StepGpus::Asked(ask)), Some(ranks)) => on_each_gpu.clone().or(Some(ask.with(ranks))),
        _ => None,
    };
    match by_flag.or(by_gpus).or(by_ranks.as_ref()).or(by_job) {
        Some(tasks) if tasks.value > MAX_TASKS => {
            Err(Refusal::bad_flag(format!("{tasks} is past the limit of {MAX_TASKS} tasks")))
        }
        tasks => Ok(tasks.map(|tasks| tasks.value).or(ranks).unwrap_or(1)),
    }
}

/// How many ranks of a PyTorch program the GPUs are for, unless a binding counts otherwise.
fn one_rank_for_each(context: &Context, gpus: &StepGpus) -> Option<usize> {
    let request = context.request;
    let is_plain =
        matches!(value(&request.gpu_bind), None | Some(GpuBind::None | GpuBind::Closest));
    let count = match (gpus, context.other_users()) {
        (StepGpus::Inherited(all), Some(theirs)) => {
            all.iter().filter(|gpu| !theirs.gpus.contains(gpu)).count()
        }
        _ => gpus.count(),
    };
    let each = value(&request.gpus_per_task).map_or(1, |each| each.total().max(1));
    (request.opens_gpu_by_rank && is_plain && count > 0).then_some((count / each).max(1))
}

fn cpus_per_task(
    context: &Context,
    tasks: usize,
    gpus: usize,
) -> Result<Option<Given<usize>>, Refusal> {
    let request = context.request;
    let Some(each) = &request.cpus_per_gpu else { return Ok(request.cpus_per_task.clone()) };
    let total = each.value * gpus;
    if each.asked && gpus == 0 {
        return Err(Refusal::bad_flag(format!(
            "{each} counts CPUs by GPU, and this step has no GPUs"
        ))
        .remedy("ask for GPUs with --gres, or use --cpus-per-task"));
    }
    if each.asked && total < tasks && !request.overcommit {
        let cause = format!("{each} gives {} to {tasks} tasks", counted(total, "CPU"));
        return Err(Refusal::bad_flag(cause).remedy("raise it, or add --overcommit"));
    }
    Ok((gpus > 0).then(|| each.with((total / tasks).max(1))))
}

/// The job's own limit lapses where it cannot be kept: a manager may call a NUMA node a socket.
fn socket_limit(
    context: &Context,
    tasks: usize,
    cpus_per_task: &Option<Given<usize>>,
    findings: &mut Findings,
) -> Option<usize> {
    let limit = context.request.tasks_per_socket.as_ref()?;
    let each = value(cpus_per_task).copied().unwrap_or(1);
    let seats =
        |socket: &CpuSet| ((socket & &context.allocation.cpus).len() / each).min(limit.value);
    if !limit.asked && context.topology.sockets().iter().map(seats).sum::<usize>() < tasks {
        findings
            .say(Notice::note(format!("{limit} lapses: this step does not fit the sockets so")));
        return None;
    }
    Some(limit.value)
}
