//! What the picture says of each CPU and GPU.

use steprun_plan::message::ranges;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Plan};

use super::boxes::{WIDTH, clipped, width};

const SHARED: &str = "*";
const IDLE: &str = "·";
const OUTSIDE: &str = "x";
/// Borders, gaps and the longest label.
const MOST_BESIDE_CELLS_AND_GPUS: usize = 27;

pub struct Marks<'a> {
    node: &'a Node,
    step: Option<(&'a Allocation, &'a Plan)>,
    /// By CPU number, and by node index.
    cpus: Vec<String>,
    gpus: Vec<String>,
    pub cell_width: usize,
}

impl<'a> Marks<'a> {
    pub fn new(node: &'a Node, step: Option<(&'a Allocation, &'a Plan)>) -> Self {
        let mut marks = Self { node, step, cpus: Vec::new(), gpus: Vec::new(), cell_width: 1 };
        marks.cpus = marks.of_cpus();
        marks.gpus = marks.of_gpus();
        marks.cell_width = marks.cpus.iter().map(|mark| width(mark)).max().unwrap_or(1);
        marks
    }

    fn of_cpus(&self) -> Vec<String> {
        let all = self.node.cpus();
        let mut marks = vec![String::new(); all.iter().last().map_or(0, |last| last + 1)];
        let mut mark = |cpus: &CpuSet, text: &dyn Fn(usize) -> String| {
            (cpus & &all).iter().for_each(|cpu| marks[cpu] = text(cpu));
        };
        let Some((job, plan)) = self.step else {
            mark(&all, &|cpu| cpu.to_string());
            return marks;
        };
        mark(&all, &|cpu| if job.cpus.contains(cpu) { IDLE } else { OUTSIDE }.into());
        let (mut taken, mut shared) = (CpuSet::new(), CpuSet::new());
        for (rank, task) in plan.tasks.iter().enumerate() {
            mark(&(&task.cpus - &taken), &|_| rank.to_string());
            shared |= &(&task.cpus & &taken);
            taken |= &task.cpus;
        }
        mark(&shared, &|_| SHARED.into());
        marks
    }

    fn of_gpus(&self) -> Vec<String> {
        let mut ranks = vec![Vec::new(); self.node.gpus.len()];
        for (rank, task) in self.step.iter().flat_map(|(_, plan)| plan.tasks.iter().enumerate()) {
            task.gpus.iter().for_each(|gpu| ranks[gpu.0].push(rank));
        }
        let shows_types = common_type(self.node).is_none();
        let kind = |gpu: NodeIndex| {
            let kind = self.node[gpu].kind.as_ref().filter(|_| shows_types);
            kind.map(|kind| format!(" {}", clipped(kind, 12))).unwrap_or_default()
        };
        let digits = self.node.gpus.len().saturating_sub(1).to_string().len();
        let names: Vec<_> =
            self.node.gpu_indices().map(|it| format!("GPU {it:>digits$}{}", kind(it))).collect();
        let Some((job, _)) = self.step else { return names };
        let widest = names.iter().map(|name| width(name)).max().unwrap_or(0);
        let mark = |gpu: NodeIndex| {
            let tasks = match &ranks[gpu.0][..] {
                [] if job.gpus.contains(&gpu) => "idle".into(),
                [] => "not the job's".into(),
                [rank] => format!("task {rank}"),
                ranks => clipped(&format!("tasks {}", ranges(ranks.iter().copied())), 20),
            };
            format!("{:widest$}  {tasks}", names[gpu.0])
        };
        self.node.gpu_indices().map(mark).collect()
    }

    pub fn cpu(&self, cpu: usize) -> String {
        self.cpus[cpu].clone()
    }

    pub fn gpu(&self, gpu: NodeIndex) -> String {
        self.gpus[gpu.0].clone()
    }

    pub fn shows_tasks(&self) -> bool {
        self.step.is_some()
    }

    /// How many columns the cells of a row can have.
    pub fn room(&self) -> usize {
        WIDTH - MOST_BESIDE_CELLS_AND_GPUS - self.gpus.iter().map(|it| width(it)).max().unwrap_or(0)
    }

    /// Only what appears in the picture.
    pub fn legend(&self) -> Vec<&'static str> {
        if !self.shows_tasks() {
            return vec!["columns are cores, numbers are CPUs"];
        }
        let keys = [(SHARED, "* shared"), (IDLE, "· idle"), (OUTSIDE, "x not the job's")];
        let used = keys.into_iter().filter(|(mark, _)| self.cpus.iter().any(|it| it == mark));
        ["columns are cores, numbers are tasks"].into_iter().chain(used.map(|it| it.1)).collect()
    }
}

/// The type of the node's GPUs, if they all have the same.
pub fn common_type(node: &Node) -> Option<&str> {
    let first = node.gpus.first()?.kind.as_deref();
    first.filter(|_| node.gpus.iter().all(|gpu| gpu.kind.as_deref() == first))
}
