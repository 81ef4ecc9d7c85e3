//! Turns a request into numbers: how many tasks, GPUs and CPUs the step has, and which of these the
//! step asks for or merely inherits.

mod binding;
mod gpu_count;

pub use self::binding::Binding;
pub use self::gpu_count::{GpuDemand, StepGpus};
use super::context::{Context, Findings};
use super::small_cards;
use crate::limits::MAX_TASKS;
use crate::message::{Notice, Refusal, counted};
use crate::request::{Given, GpuBind, asked, contradiction, value};

/// A step's size and bindings, worked out from its flags and the job's defaults, before any
/// particular CPU or GPU is chosen.
pub struct Shape {
    pub tasks: usize,
    pub tasks_per_socket: Option<usize>,
    pub gpus: StepGpus,
    /// Whether the step keeps other steps off its GPUs, and waits for free GPUs.
    pub holds_gpus: bool,
    /// How the step's GPUs are shared out. `None` gives every task all the step's GPUs.
    pub binding: Option<Given<Binding>>,
    /// The number of CPUs for each task. `None` shares the job's CPUs out evenly among the tasks.
    pub cpus_per_task: Option<Given<usize>>,
    /// Whether a flag asks for CPUs. If so, the step has only its tasks' CPUs, and not all the
    /// job's.
    pub asks_cpus: bool,
    /// Whether the step keeps other steps off its CPUs, and waits for free CPUs.
    pub holds_cpus: bool,
}

impl Shape {
    pub fn of(context: &Context, findings: &mut Findings) -> Result<Self, Refusal> {
        let request = context.request;
        let total = gpu_count::total(context)?;
        let by_flag = total.is_some()
            || asked(&request.gpus_per_task).is_some()
            || asked(&request.tasks_per_gpu).is_some();
        // If no flag counts GPUs, --exact makes the step ask for the job's default number of GPUs
        // for each task.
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
        let gpus = gpu_count::with_counts_by_task(context, known, tasks, by_exact)?;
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

/// Returns the number of tasks on this node. The first of these that applies decides: a flag that
/// counts tasks, the step's GPUs divided by `--gpus-per-task`, a PyTorch rank for each GPU that was
/// asked for, the job's default, a PyTorch rank for each inherited GPU, and 1.
fn task_count(context: &Context, gpus: Option<&StepGpus>) -> Result<usize, Refusal> {
    let request = context.request;
    if let Some(tasks) = asked(&request.tasks)
        && let Some(most) = asked(&request.tasks_per_node)
        && tasks.value > most.value
    {
        return Err(contradiction(tasks, most));
    }
    let gpu_count = match gpus {
        Some(gpus) => gpus.count(),
        None => small_cards::countable(context).len(),
    };
    let by_tasks_per_gpu = match &request.tasks_per_gpu {
        Some(each) if gpu_count > 0 => Some(each.with(each.value * gpu_count)),
        _ => None,
    };
    let by_gpus_per_task = match asked(&request.gpus_per_task) {
        Some(each) if each.value.total() > 0 && gpus.is_some() => {
            Some(each.with((gpu_count / each.value.total()).max(1)))
        }
        _ => None,
    };
    let torch_ranks = gpus.and_then(|gpus| torch_rank_count(context, gpus));
    let by_torch = match (gpus, torch_ranks) {
        (Some(StepGpus::Asked(demand)), Some(ranks)) => {
            by_tasks_per_gpu.clone().or(Some(demand.with(ranks)))
        }
        _ => None,
    };

    let counts = [&request.tasks, &request.tasks_per_node, &by_tasks_per_gpu];
    let by_flag = counts.into_iter().find_map(asked);
    // A step that is started from inside a task of another step ignores the job's default number of
    // tasks, which was meant for the outer step.
    let by_job = if context.is_nested() { None } else { counts.into_iter().flatten().next() };
    match by_flag.or(by_gpus_per_task.as_ref()).or(by_torch.as_ref()).or(by_job) {
        Some(tasks) if tasks.value > MAX_TASKS => {
            Err(Refusal::bad_flag(format!("{tasks} is past the limit of {MAX_TASKS} tasks")))
        }
        Some(tasks) => Ok(tasks.value),
        None => Ok(torch_ranks.unwrap_or(1)),
    }
}

/// Under `--mpi=torch`, returns how many ranks the step's GPUs are enough for. Returns `None`
/// without that flag, with no GPUs, or if `--gpu-bind` counts or lists GPUs itself.
fn torch_rank_count(context: &Context, gpus: &StepGpus) -> Option<usize> {
    let request = context.request;
    let is_plain =
        matches!(value(&request.gpu_bind), None | Some(GpuBind::None | GpuBind::Closest));
    let count = match (gpus, context.other_users()) {
        (StepGpus::Inherited(all), Some(other_users)) => {
            all.iter().filter(|gpu| !other_users.gpus.contains(gpu)).count()
        }
        _ => gpus.count(),
    };
    if !request.opens_gpu_by_rank || !is_plain || count == 0 {
        return None;
    }
    let each = value(&request.gpus_per_task).map_or(1, |each| each.total().max(1));
    Some((count / each).max(1))
}

/// Returns the number of CPUs for each task, from `--cpus-per-task` or `--cpus-per-gpu`, or `None`
/// if neither applies.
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
        return Err(Refusal::bad_flag(cause).remedy("raise --cpus-per-gpu, or add --overcommit"));
    }
    if gpus == 0 {
        return Ok(None);
    }
    Ok(Some(each.with((total / tasks).max(1))))
}

/// Returns the most tasks that a socket may have. If the limit is only the job's default and the
/// step cannot keep to it, the limit lapses with a note, because a resource manager may mean NUMA
/// nodes when it says sockets.
fn socket_limit(
    context: &Context,
    tasks: usize,
    cpus_per_task: &Option<Given<usize>>,
    findings: &mut Findings,
) -> Option<usize> {
    let limit = context.request.tasks_per_socket.as_ref()?;
    if limit.asked {
        return Some(limit.value);
    }
    let each = value(cpus_per_task).copied().unwrap_or(1);
    let mut tasks_that_fit = 0;
    for socket in context.topology.sockets() {
        let cpus = (&socket & &context.allocation.cpus).len();
        tasks_that_fit += (cpus / each).min(limit.value);
    }
    if tasks_that_fit < tasks {
        let note = format!("{limit} lapses: this step's tasks do not fit the sockets under it");
        findings.add(Notice::note(note));
        return None;
    }
    Some(limit.value)
}
