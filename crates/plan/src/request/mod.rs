//! What the user asks for: srun's placement flags, parsed into typed values.

mod conflicts;
mod cpu_bind;
mod distribution;
mod gpu_bind;
mod gpu_counts;
mod gpu_part;
mod list;
mod mem_bind;
mod read;
mod words;

use std::fmt;

pub use self::conflicts::contradiction;
pub use self::cpu_bind::{CpuBind, Domain};
pub use self::distribution::{Distribution, Order, OverNodes};
pub use self::gpu_bind::{GpuBind, GresFlags, StepIndex};
pub use self::gpu_counts::{GpuCount, GpuCounts};
pub use self::gpu_part::GpuPart;
pub use self::list::{Entry, List, Notation};
pub use self::mem_bind::{MemBind, MemNodes};
use crate::InheritedFlag;
use crate::message::{Refusal, counted};
use crate::node::NodeIndex;
use crate::units::Bytes;

/// Each field is the flag of about that name, or the job's default for it.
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
    /// `--gpu-memory`, or a fraction in `--gres`.
    pub gpu_part: Option<Given<GpuPart>>,
    /// Ascending.
    pub gpu_list: Option<Given<Vec<NodeIndex>>>,
    pub gpu_bind: Option<Given<GpuBind>>,
    /// True for `closest`.
    pub nic_bind: Option<Given<bool>>,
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

/// `--mem`, `--mem-per-cpu` or `--mem-per-gpu`.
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
    /// `flags` are `srun`'s long names without dashes, each with its value if it takes one.
    pub fn new(
        flags: &[(&str, Option<&str>)],
        inherited: &[InheritedFlag],
    ) -> Result<Self, Refusal> {
        let mut request = Self::default();
        for InheritedFlag { flag, value, source } in inherited {
            // A default that a flag replaces is not read, so that a bad one can be got round.
            if !flags.iter().any(|(name, value)| name == flag && value.is_some()) {
                request.read(flag, &Given::text(source, value, false))?;
            }
        }
        for &(flag, value) in flags {
            let text = value.map(|value| Given::text(&format!("--{flag}"), value, true));
            request.read(flag, &text.unwrap_or_else(|| Given::switch(flag)))?;
        }
        conflicts::settle(&mut request, flags)?;
        Ok(request)
    }

    /// Returns each type of GPU that a flag, or the job's default for one, names.
    pub fn gpu_types(&self) -> impl Iterator<Item = &str> {
        let flags = [&self.gpus, &self.gpus_per_node, &self.gpus_per_socket, &self.gpus_per_task];
        let counts = flags.into_iter().flatten().flat_map(|flag| &flag.value.0);
        counts.filter_map(|count| count.kind.as_deref())
    }

    /// `-N`. The planner places one node's tasks and does not look at it.
    pub fn nodes(&self) -> Option<usize> {
        value(&self.nodes).copied()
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
                return Err(
                    Refusal::bad_flag(cause).remedy("use --gpus-per-node or --gpus-per-task")
                );
            }
            gpus.value.0.iter_mut().for_each(|of_type| of_type.count /= nodes);
        }
        Ok(())
    }
}

/// A value and where it came from. It prints as the user wrote it: `--ntasks=4`, `SLURM_NTASKS=4`.
#[derive(Clone, Debug, PartialEq)]
pub struct Given<T> {
    pub value: T,
    /// By a flag on the command line. Otherwise it is the job's default.
    pub asked: bool,
    spelling: String,
}

impl<T> Given<T> {
    /// Another value from the same source.
    pub fn with<U>(&self, value: U) -> Given<U> {
        Given { value, asked: self.asked, spelling: self.spelling.clone() }
    }
}

impl<'a> Given<&'a str> {
    /// A flag that takes no value.
    fn switch(flag: &str) -> Self {
        Self { value: "1", asked: true, spelling: format!("--{flag}") }
    }

    fn text(name: &str, value: &'a str, asked: bool) -> Self {
        const QUOTED_CHARS: usize = 256;
        let cut = if value.chars().nth(QUOTED_CHARS).is_some() { "..." } else { "" };
        // A key of a file is named in several words.
        let spelling = match name.contains(' ') {
            true => format!("{value:.QUOTED_CHARS$}{cut} ({name})"),
            false => format!("{name}={value:.QUOTED_CHARS$}{cut}"),
        };
        Self { value, asked, spelling }
    }
}

impl<T> fmt::Display for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelling)
    }
}

/// The value, if a flag gave it.
pub fn asked<T>(given: &Option<Given<T>>) -> Option<&Given<T>> {
    given.as_ref().filter(|given| given.asked)
}

/// The value, whoever gave it.
pub fn value<T>(given: &Option<Given<T>>) -> Option<&T> {
    given.as_ref().map(|given| &given.value)
}
