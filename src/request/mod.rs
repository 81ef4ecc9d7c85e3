//! What the user asks for: srun's placement flags, parsed into typed values.
#![forbid(unsafe_code)]

mod conflicts;
mod cpu_bind;
mod distribution;
mod flags;
mod given;
mod gpu_bind;
mod gpu_counts;
mod list;
mod mem_bind;
mod read;
mod words;

pub use conflicts::contradiction;
pub use cpu_bind::{CpuBind, Domain};
pub use distribution::{Distribution, Order, OverNodes};
pub use flags::PlacementFlags;
pub use given::{Given, asked, value};
pub use gpu_bind::{GpuBind, GresFlags, StepIndex};
pub use gpu_counts::{GpuCount, GpuCounts};
pub use list::{Entry, List, Notation};
pub use mem_bind::{MemBind, MemNodes};

use crate::allocation::InheritedFlag;
use crate::message::{Refusal, counted};
use crate::units::Bytes;

#[derive(Clone, Debug, Default)]
pub struct Request {
    nodes: Option<Given<usize>>,
    pub tasks: Option<Given<usize>>,
    pub tasks_per_node: Option<Given<usize>>,
    pub tasks_per_socket: Option<Given<usize>>,
    pub tasks_per_core: Option<Given<usize>>,
    pub tasks_per_gpu: Option<Given<usize>>,

    /// On all the step's nodes together.
    pub gpus: Option<Given<GpuCounts>>,
    /// `--gres` too.
    pub gpus_per_node: Option<Given<GpuCounts>>,
    pub gpus_per_socket: Option<Given<GpuCounts>>,
    pub gpus_per_task: Option<Given<GpuCounts>>,
    pub gpu_bind: Option<Given<GpuBind>>,
    pub gres_flags: Option<Given<GresFlags>>,

    pub cpus_per_task: Option<Given<usize>>,
    pub cpus_per_gpu: Option<Given<usize>>,
    /// `--hint` too. `usize::MAX` is every thread.
    pub threads_per_core: Option<Given<usize>>,
    pub one_core_per_socket: bool,
    pub cpu_bind: Option<Given<CpuBind>>,
    pub distribution: Option<Given<Distribution>>,
    pub overcommit: bool,
    pub omp: bool,

    pub memory: Option<Given<Memory>>,
    pub mem_bind: Option<Given<MemBind>>,

    /// `--mpi=torch`: the program opens the GPU that its local rank numbers.
    pub opens_gpu_by_rank: bool,

    pub overlap: bool,
    pub exact: bool,
    pub verbose: Verbose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Step(Bytes),
    PerCpu(Bytes),
    PerGpu(Bytes),
}

/// Which bindings to report before the tasks start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbose {
    pub cpus: bool,
    pub gpus: bool,
    pub memory: bool,
}

impl Request {
    pub fn new(flags: &PlacementFlags, inherited: &[InheritedFlag]) -> Result<Self, Refusal> {
        let mut request = Self::default();
        for InheritedFlag { flag, value, source } in inherited {
            // A default that a flag replaces is not read, so that a bad one can be got round.
            if flags.given().all(|(name, _)| name != *flag) {
                request.read(flag, &Given::text(source, value, false))?;
            }
        }
        for (flag, value) in flags.given() {
            request.read(flag, &Given::text(&format!("--{flag}"), value, true))?;
        }
        for flag in flags.switches() {
            request.read(flag, &Given::switch(flag))?;
        }
        conflicts::settle(&mut request, flags)?;
        Ok(request)
    }

    /// `-N`. The planner places one node's tasks and does not look at it.
    pub fn nodes(&self) -> Option<usize> {
        value(&self.nodes).copied()
    }

    /// Whether it says nothing of CPUs or GPUs. Every field is named, so that a new one is judged.
    pub fn is_for_one_plain_task(&self) -> bool {
        let is_one = |count: &Option<Given<usize>>| value(count).is_none_or(|&count| count == 1);
        matches!(self, Self {
            nodes, tasks, tasks_per_node, tasks_per_socket: None, tasks_per_core: None,
            tasks_per_gpu: None, gpus: None, gpus_per_node: None, gpus_per_socket: None,
            gpus_per_task: None, gpu_bind: None, gres_flags: None, cpus_per_task: None,
            cpus_per_gpu: None, threads_per_core: None, one_core_per_socket: false, cpu_bind: None,
            distribution: None, overcommit: _, omp: false, memory: _, mem_bind: None, overlap: _,
            exact: false, opens_gpu_by_rank: false, verbose: _,
        } if [nodes, tasks, tasks_per_node].into_iter().all(is_one))
    }

    /// Whether `--cpu-bind` leaves no choice of CPUs.
    pub fn names_cpus(&self) -> bool {
        value(&self.cpu_bind).is_some_and(CpuBind::names_cpus)
    }

    /// Whether `--distribution` dictates the order of the CPUs.
    pub fn deals_cpus(&self) -> bool {
        value(&self.distribution).is_some_and(|order| order.sockets.is_some())
    }

    /// `--gres-flags`, if it has `enforce-binding`.
    pub fn enforced_binding(&self) -> Option<&Given<GresFlags>> {
        self.gres_flags.as_ref().filter(|flags| flags.value.enforce_binding)
    }

    /// Drops the job's counts of tasks, and the one that inherited GPUs imply: another node's copy
    /// may come to a different number.
    pub fn count_tasks_by_flags(&mut self) {
        self.tasks.take_if(|tasks| !tasks.asked);
        self.tasks_per_node.take_if(|tasks| !tasks.asked);
        if self.opens_gpu_by_rank && self.tasks_per_gpu.is_none() {
            self.tasks.get_or_insert(Given { value: 1, asked: false, spelling: "one task".into() });
        }
    }

    /// Makes this the request of one of `nodes` nodes, which runs `tasks` of the step's tasks.
    pub fn narrow_to_node(&mut self, tasks: usize, nodes: usize) -> Result<(), Refusal> {
        let spelling = format!("{} on this node", counted(tasks, "task"));
        self.tasks = Some(Given { value: tasks, asked: true, spelling });
        if let Some(gpus) = &mut self.gpus {
            if gpus.value.0.iter().any(|of_type| of_type.count % nodes != 0) {
                let cause = format!("{gpus} does not divide evenly among {nodes} nodes");
                return Err(Refusal::new(cause).remedy("use --gpus-per-node or --gpus-per-task"));
            }
            gpus.value.0.iter_mut().for_each(|of_type| of_type.count /= nodes);
        }
        Ok(())
    }
}
