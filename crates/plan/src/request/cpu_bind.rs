//! Parses `--cpu-bind` and `--hint`.

use super::list::{List, Notation};
use super::words::BindingWords;

/// The value of `--cpu-bind`.
#[derive(Clone, Debug, PartialEq)]
pub enum CpuBind {
    /// Each task may run on the whole of every core, socket or NUMA node in which it has a CPU.
    To(Domain),
    /// `rank_ldom`: tasks take the NUMA nodes in turn, in the order of their ranks.
    RankLdom,
    /// `map_cpu` or `mask_cpu`, whose list has the kernel's CPU numbers.
    Cpus(List),
    /// `map_ldom` or `mask_ldom`, whose list has NUMA node ids.
    Ldoms(List),
}

/// The unit of hardware that `--cpu-bind` binds each task to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    Thread,
    Core,
    /// A locality domain, which is srun's name for a NUMA node.
    Ldom,
    Socket,
    /// All the CPUs of the step, for `--cpu-bind=none`.
    Step,
}

impl CpuBind {
    /// Whether the binding dictates each task's CPUs, and so leaves the planner no choice.
    pub fn names_cpus(&self) -> bool {
        !matches!(self, Self::To(_))
    }
}

/// Parses the value of `--cpu-bind`. Returns the binding, if any, and whether it has `verbose`.
pub fn parse(text: &str) -> Result<(Option<CpuBind>, bool), String> {
    let BindingWords { verbose, prefer, kind, argument } = BindingWords::split(text)?;
    let binding = match (kind.as_str(), argument, prefer) {
        ("", None, false) => return Ok((None, verbose)),
        ("no" | "none", None, false) => CpuBind::To(Domain::Step),
        ("thread" | "threads", None, false) => CpuBind::To(Domain::Thread),
        ("core" | "cores", None, false) => CpuBind::To(Domain::Core),
        ("ldom" | "ldoms", None, false) => CpuBind::To(Domain::Ldom),
        ("socket" | "sockets", None, false) => CpuBind::To(Domain::Socket),
        ("rank_ldom" | "rankldom", None, false) => CpuBind::RankLdom,
        ("map_cpu" | "mapcpu", Some(list), false) => {
            CpuBind::Cpus(List::parse(list, Notation::Map)?)
        }
        ("mask_cpu" | "maskcpu", Some(list), false) => {
            CpuBind::Cpus(List::parse(list, Notation::Mask)?)
        }
        ("map_ldom" | "mapldom", Some(list), false) => {
            CpuBind::Ldoms(List::parse(list, Notation::Map)?)
        }
        ("mask_ldom" | "maskldom", Some(list), false) => {
            CpuBind::Ldoms(List::parse(list, Notation::Mask)?)
        }
        _ => {
            return Err("a CPU binding is [verbose,] and one of none, threads, cores, sockets, \
                        ldoms, rank_ldom, map_cpu:LIST, mask_cpu:LIST, map_ldom:LIST and \
                        mask_ldom:LIST"
                .into());
        }
    };
    Ok((Some(binding), verbose))
}

/// What the value of `--hint` means for the choice of CPUs.
pub struct Hint {
    /// The most hardware threads to use in each core. `usize::MAX` means every thread.
    pub threads_per_core: usize,
    pub one_core_per_socket: bool,
}

/// Parses the value of `--hint`.
pub fn parse_hint(text: &str) -> Result<Hint, String> {
    let (threads_per_core, one_core_per_socket) = match text.to_ascii_lowercase().as_str() {
        "nomultithread" | "compute_bound" => (1, false),
        "memory_bound" => (1, true),
        "multithread" => (usize::MAX, false),
        _ => {
            return Err(
                "a hint is one of nomultithread, multithread, compute_bound and memory_bound"
                    .into(),
            );
        }
    };
    Ok(Hint { threads_per_core, one_core_per_socket })
}
