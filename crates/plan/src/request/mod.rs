//! Defines what the user asks for in a step: srun's placement flags, parsed into typed values.

mod conflicts;
mod cpu_bind;
mod distribution;
mod gpu_bind;
mod gpu_counts;
mod gpu_entry;
mod gpu_part;
mod list;
mod mem_bind;
mod read;
mod words;

use std::fmt;
use std::num::NonZeroUsize;

pub use self::conflicts::contradiction;
pub use self::cpu_bind::{CpuBind, Domain};
pub use self::distribution::{DealOrder, Distribution, OverNodes};
pub use self::gpu_bind::{GpuBind, GresFlags, StepIndex};
pub use self::gpu_counts::{AllGpus, GpuCount, GpuCounts};
pub use self::gpu_entry::{GpuEntry, strip_gpu_name};
pub use self::gpu_part::GpuPart;
pub use self::list::{List, ListEntry, Notation};
pub use self::mem_bind::{MemBind, MemNodes};
use crate::InheritedFlag;
use crate::message::{Refusal, counted};
use crate::node::NodeIndex;
use crate::units::Bytes;

/// The tasks, GPUs, CPUs and memory that a step asks for. Each field holds the srun flag of about
/// the same name or, if that flag was not given, the job's default for it.
#[derive(Clone, Debug, Default)]
pub struct Request {
    nodes: Option<Given<usize>>,
    pub tasks: Option<Given<usize>>,
    pub tasks_per_node: Option<Given<usize>>,
    pub tasks_per_socket: Option<Given<usize>>,
    pub tasks_per_core: Option<Given<usize>>,
    pub tasks_per_gpu: Option<Given<usize>>,

    /// `--gpus`: the number of GPUs on all the step's nodes together.
    pub gpus: Option<Given<GpuCounts>>,
    /// `--gpus-per-node`, or a number of GPUs in `--gres`.
    pub gpus_per_node: Option<Given<GpuCounts>>,
    /// `--gres=gpu:all`. If this is set, the request has no other count of GPUs for a node or a
    /// socket.
    pub all_gpus: Option<Given<AllGpus>>,
    pub gpus_per_socket: Option<Given<GpuCounts>>,
    pub gpus_per_task: Option<Given<GpuCounts>>,
    /// How much of each GPU's memory to reserve, from `--gpu-memory` or a fraction in `--gres`.
    pub gpu_part: Option<Given<GpuPart>>,
    /// The GPUs that `--gpu-list` lets the step choose from, in ascending order.
    pub gpu_list: Option<Given<Vec<NodeIndex>>>,
    pub gpu_bind: Option<Given<GpuBind>>,
    /// True for `--nic-bind=closest`, and false for `--nic-bind=none`.
    pub nic_bind: Option<Given<bool>>,
    pub gres_flags: Option<Given<GresFlags>>,

    pub cpus_per_task: Option<Given<usize>>,
    pub cpus_per_gpu: Option<Given<usize>>,
    /// `--threads-per-core`, or what `--hint` implies for it. `usize::MAX` means every thread.
    pub threads_per_core: Option<Given<usize>>,
    /// Whether `--hint=memory_bound` limits the step to one core of each socket.
    pub one_core_per_socket: bool,
    pub cpu_bind: Option<Given<CpuBind>>,
    pub distribution: Option<Given<Distribution>>,
    pub overcommit: bool,
    /// Whether `--omp` asks for OpenMP's variables to be set from each task's CPUs.
    pub omp: bool,

    pub memory: Option<Given<Memory>>,
    pub mem_bind: Option<Given<MemBind>>,

    /// Whether each task opens the GPU whose number is its local rank, as under `--mpi=torch`.
    pub opens_gpu_by_rank: bool,

    pub overlap: bool,
    pub exact: bool,
    pub verbose: Verbose,
}

/// The value of `--mem`, `--mem-per-cpu` or `--mem-per-gpu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Step(Bytes),
    PerCpu(Bytes),
    PerGpu(Bytes),
}

/// Which of `--cpu-bind`, `--gpu-bind` and `--mem-bind` have `verbose`, and so print each task's
/// binding before the tasks start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbose {
    pub cpus: bool,
    pub gpus: bool,
    pub memory: bool,
}

impl Request {
    /// Parses a step's flags on top of the job's defaults. Each of `flags` is one of srun's long
    /// flag names without its dashes, with the flag's value if it takes one.
    pub fn new(
        flags: &[(&str, Option<&str>)],
        inherited: &[InheritedFlag],
    ) -> Result<Self, Refusal> {
        let mut request = Self::default();
        for InheritedFlag { flag, value, source } in inherited {
            // A job's default that a flag replaces is not parsed, so the user can get round a
            // malformed default by giving the flag.
            if !flags.iter().any(|(name, value)| name == flag && value.is_some()) {
                request.read(flag, &Given::text(source, value, false))?;
            }
        }
        for &(flag, value) in flags {
            let text = match value {
                Some(value) => Given::text(&format!("--{flag}"), value, true),
                None => Given::switch(flag),
            };
            request.read(flag, &text)?;
        }
        conflicts::resolve(&mut request, flags)?;
        Ok(request)
    }

    /// Returns the request of a step with one task that holds `cpus` CPUs and `gpus` GPUs. With
    /// `None` the task inherits the allocation's CPUs or GPUs, and does not hold them.
    ///
    /// This is for code that has counts and no command line. Refusals call the counts "the job's
    /// request".
    pub fn one_task(cpus: Option<NonZeroUsize>, gpus: Option<usize>) -> Self {
        let source = Given { value: (), asked: true, spelling: "the job's request".into() };
        Self {
            tasks: Some(source.with(1)),
            cpus_per_task: cpus.map(|count| source.with(count.get())),
            gpus_per_node: gpus.map(|count| source.with(GpuCounts::any(count))),
            ..Self::default()
        }
    }

    /// Returns each type of GPU that a flag, or the job's default for one, names.
    pub fn gpu_types(&self) -> impl Iterator<Item = &str> {
        let flags = [&self.gpus, &self.gpus_per_node, &self.gpus_per_socket, &self.gpus_per_task];
        let counts = flags.into_iter().flatten().flat_map(|flag| &flag.value.0);
        let type_of_all = value(&self.all_gpus).and_then(|all| all.kind.as_deref());
        counts.filter_map(|count| count.kind.as_deref()).chain(type_of_all)
    }

    /// Returns the value of `--nodes`. The planner places one node's tasks, and does not use it.
    pub fn nodes(&self) -> Option<usize> {
        value(&self.nodes).copied()
    }

    /// Whether `--cpu-bind` dictates each task's CPUs, and so leaves the planner no choice.
    pub fn names_cpus(&self) -> bool {
        value(&self.cpu_bind).is_some_and(CpuBind::names_cpus)
    }

    /// Whether `--distribution` dictates the order in which CPUs are handed to tasks.
    pub fn deals_cpus(&self) -> bool {
        value(&self.distribution).is_some_and(|order| order.sockets.is_some())
    }

    /// Returns the `--gres-flags` flag if its value includes `enforce-binding`.
    pub fn enforced_binding(&self) -> Option<&Given<GresFlags>> {
        self.gres_flags.as_ref().filter(|flags| flags.value.enforce_binding)
    }

    /// Makes a step's number of tasks depend on flags alone, so that every node of the step arrives
    /// at the same number. The job's defaults, and the number of GPUs that the step gets without
    /// asking, can differ between nodes.
    pub fn count_tasks_by_flags(&mut self) {
        conflicts::drop_job_default(&mut self.tasks);
        conflicts::drop_job_default(&mut self.tasks_per_node);
        if self.opens_gpu_by_rank && self.tasks_per_gpu.is_none() && self.tasks.is_none() {
            self.tasks = Some(Given { value: 1, asked: false, spelling: "one task".into() });
        }
    }

    /// Turns the request of a step that spans `nodes` nodes into the request for one of those
    /// nodes, which runs `tasks` of the step's tasks.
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
            for of_type in &mut gpus.value.0 {
                of_type.count /= nodes;
            }
        }
        Ok(())
    }
}

/// A setting's value, and where the value came from. It is displayed as the user wrote it, such as
/// `--ntasks=4` or `SLURM_NTASKS=4`, so that messages can quote it.
#[derive(Clone, Debug, PartialEq)]
pub struct Given<T> {
    pub value: T,
    /// True if a flag on the command line gave the value, and false if it is the job's default.
    pub asked: bool,
    spelling: String,
}

impl<T> Given<T> {
    /// Returns a setting that has `value`, and that messages attribute to the flag or variable that
    /// gave `self`.
    pub fn with<U>(&self, value: U) -> Given<U> {
        Given { value, asked: self.asked, spelling: self.spelling.clone() }
    }
}

impl<'a> Given<&'a str> {
    /// Returns the unparsed setting for a flag that takes no value, such as `--overlap`. Its value
    /// is `1`.
    fn switch(flag: &str) -> Self {
        Self { value: "1", asked: true, spelling: format!("--{flag}") }
    }

    /// Returns the unparsed `value` of the flag, variable or file key called `name`, with the
    /// spelling by which messages quote it. Messages quote only the start of a long value.
    fn text(name: &str, value: &'a str, asked: bool) -> Self {
        const QUOTED_CHARS: usize = 256;
        let ellipsis = if value.chars().nth(QUOTED_CHARS).is_some() { "..." } else { "" };
        // If a setting's name has a space in it, the name describes a key in a file, such as
        // `"gpu_bind" in job.json`, and messages show it after the setting's value.
        let spelling = if name.contains(' ') {
            format!("{value:.QUOTED_CHARS$}{ellipsis} ({name})")
        } else {
            format!("{name}={value:.QUOTED_CHARS$}{ellipsis}")
        };
        Self { value, asked, spelling }
    }
}

impl<T> fmt::Display for Given<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.spelling)
    }
}

/// Returns a setting if a flag on the command line gave it, and `None` if it is the job's default.
pub fn asked<T>(given: &Option<Given<T>>) -> Option<&Given<T>> {
    given.as_ref().filter(|given| given.asked)
}

/// Returns a setting's value, whether it came from a flag or from the job.
pub fn value<T>(given: &Option<Given<T>>) -> Option<&T> {
    given.as_ref().map(|given| &given.value)
}
