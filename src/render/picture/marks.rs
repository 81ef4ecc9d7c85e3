//! The short texts, or marks, that stand for each CPU and each GPU in the node's picture.

use steprun_plan::message::ranges;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Plan};

use super::boxes::{clipped, width};

/// What the node's picture shows for a CPU that several tasks share.
const SHARED: &str = "*";
/// What the node's picture shows for a CPU that the step could have had, and that no task runs on.
const IDLE: &str = "·";
/// What the node's picture shows for a CPU that is outside the step's allocation.
const OUTSIDE: &str = "x";

/// The most characters of a GPU's type that the node's picture shows.
const WIDEST_GPU_TYPE: usize = 12;
/// The most characters of the list of a GPU's tasks that the node's picture shows.
const WIDEST_TASK_LIST: usize = 20;

/// The short texts that stand for the CPUs and GPUs in a node's picture, and a legend for them.
pub struct Marks {
    /// The text that stands for each CPU in the picture, indexed by the CPU's number.
    cpus: Vec<String>,
    /// The text that stands for each GPU in the picture, indexed by the GPU's index on the node.
    gpus: Vec<String>,
    /// Whether the picture shows each CPU as the rank of its task, and not as the CPU's own number.
    pub shows_tasks: bool,
    /// The phrases of the picture's legend. Only symbols that appear in the picture are explained.
    pub legend: Vec<String>,
}

impl Marks {
    /// The texts for a picture of the node with no step, in which each CPU shows its number.
    pub fn of_node(node: &Node) -> Self {
        let mut cpus = blank_cpu_marks(node);
        for cpu in node.cpus().iter() {
            cpus[cpu] = cpu.to_string();
        }
        let legend = vec!["columns are cores, numbers are CPUs".into()];
        Self { cpus, gpus: gpu_names(node), shows_tasks: false, legend }
    }

    /// The texts for a picture of a step's plan, in which each CPU and GPU shows the task that has
    /// it.
    pub fn of_plan(node: &Node, allocation: &Allocation, plan: &Plan) -> Self {
        let cpus = task_marks_of_cpus(node, allocation, plan);
        let mut legend = vec!["columns are cores, numbers are tasks".into()];
        for (mark, meaning) in [(SHARED, "shared"), (IDLE, "idle"), (OUTSIDE, outside(allocation))]
        {
            if cpus.iter().any(|shown| shown == mark) {
                legend.push(format!("{mark} {meaning}"));
            }
        }
        Self { cpus, gpus: task_marks_of_gpus(node, allocation, plan), shows_tasks: true, legend }
    }

    pub fn cpu(&self, cpu: usize) -> &str {
        &self.cpus[cpu]
    }

    pub fn gpu(&self, gpu: NodeIndex) -> &str {
        &self.gpus[gpu.0]
    }

    pub fn widest_cpu_mark(&self) -> usize {
        widest(&self.cpus).max(1)
    }

    pub fn widest_gpu_mark(&self) -> usize {
        widest(&self.gpus)
    }
}

fn widest(texts: &[String]) -> usize {
    texts.iter().map(|text| width(text)).max().unwrap_or(0)
}

/// The legend's words for a CPU or GPU that is outside the allocation. With no job, the cause is
/// this process's affinity, its devices or a variable such as `CUDA_VISIBLE_DEVICES`.
fn outside(allocation: &Allocation) -> &'static str {
    let is_in_a_job = allocation.job.is_some() || allocation.manager.is_some();
    if is_in_a_job { "not the job's" } else { "not available" }
}

/// Returns an empty text for the picture for every CPU number up to the node's highest.
fn blank_cpu_marks(node: &Node) -> Vec<String> {
    let count = node.cpus().iter().last().map_or(0, |highest| highest + 1);
    vec![String::new(); count]
}

fn task_marks_of_cpus(node: &Node, allocation: &Allocation, plan: &Plan) -> Vec<String> {
    let node_cpus = node.cpus();
    let mut marks = blank_cpu_marks(node);
    for cpu in node_cpus.iter() {
        marks[cpu] = if allocation.cpus.contains(cpu) { IDLE } else { OUTSIDE }.into();
    }
    let mut taken = CpuSet::new();
    let mut shared = CpuSet::new();
    for (rank, task) in plan.tasks.iter().enumerate() {
        let cpus = &task.cpus & &node_cpus;
        for cpu in (&cpus - &taken).iter() {
            marks[cpu] = rank.to_string();
        }
        shared |= &(&cpus & &taken);
        taken |= &cpus;
    }
    for cpu in shared.iter() {
        marks[cpu] = SHARED.into();
    }
    marks
}

fn task_marks_of_gpus(node: &Node, allocation: &Allocation, plan: &Plan) -> Vec<String> {
    let mut ranks_by_gpu = vec![Vec::new(); node.gpus.len()];
    for (rank, task) in plan.tasks.iter().enumerate() {
        for gpu in &task.gpus {
            ranks_by_gpu[gpu.0].push(rank);
        }
    }
    let names = gpu_names(node);
    let name_width = widest(&names);
    let mut marks = Vec::new();
    for gpu in node.gpu_indices() {
        let tasks = match &ranks_by_gpu[gpu.0][..] {
            [] if allocation.gpus.contains(&gpu) => "idle".into(),
            [] => outside(allocation).into(),
            [rank] => format!("task {rank}"),
            ranks => clipped(&format!("tasks {}", ranges(ranks.iter().copied())), WIDEST_TASK_LIST),
        };
        marks.push(format!("{:name_width$}  {tasks}", names[gpu.0]));
    }
    marks
}

/// Returns a name such as `GPU 2` for each GPU. On a node with several types of GPU, the name ends
/// with the GPU's type.
fn gpu_names(node: &Node) -> Vec<String> {
    let has_several_types = common_type(node).is_none();
    let digits = node.gpus.len().saturating_sub(1).to_string().len();
    let mut names = Vec::new();
    for gpu in node.gpu_indices() {
        let mut name = format!("GPU {gpu:>digits$}");
        if has_several_types && let Some(kind) = &node[gpu].kind {
            name += &format!(" {}", clipped(kind, WIDEST_GPU_TYPE));
        }
        names.push(name);
    }
    names
}

/// The type of the node's GPUs, if all the GPUs have the same type.
pub fn common_type(node: &Node) -> Option<&str> {
    let first = node.gpus.first()?.kind.as_deref();
    if node.gpus.iter().all(|gpu| gpu.kind.as_deref() == first) { first } else { None }
}
