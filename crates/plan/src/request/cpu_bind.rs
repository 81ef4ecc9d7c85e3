//! `--cpu-bind` and `--hint`.

use super::list::{List, Notation};
use super::words::Binding;

/// `--cpu-bind`.
#[derive(Clone, Debug, PartialEq)]
pub enum CpuBind {
    /// Each task may run on the whole of every such domain that it has a CPU in.
    To(Domain),
    RankLdom,
    /// Its members are the kernel's CPU numbers.
    Cpus(List),
    /// Its members are NUMA node ids.
    Ldoms(List),
}

/// What a task is widened to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    Thread,
    Core,
    Ldom,
    Socket,
    /// `none`: the whole step.
    Step,
}

impl CpuBind {
    /// Whether it leaves no choice of CPUs.
    pub fn names_cpus(&self) -> bool {
        !matches!(self, Self::To(_))
    }
}

/// The binding, if one is named, and whether to report it.
pub fn parse(text: &str) -> Result<(Option<CpuBind>, bool), String> {
    let Binding { verbose, prefer, kind, argument } = Binding::split(text)?;
    let (map, mask) =
        (|list| List::parse(list, Notation::Map), |list| List::parse(list, Notation::Mask));
    let binding = match (kind.as_str(), argument, prefer) {
        ("", None, false) => return Ok((None, verbose)),
        ("no" | "none", None, false) => CpuBind::To(Domain::Step),
        ("thread" | "threads", None, false) => CpuBind::To(Domain::Thread),
        ("core" | "cores", None, false) => CpuBind::To(Domain::Core),
        ("ldom" | "ldoms", None, false) => CpuBind::To(Domain::Ldom),
        ("socket" | "sockets", None, false) => CpuBind::To(Domain::Socket),
        ("rank_ldom" | "rankldom", None, false) => CpuBind::RankLdom,
        ("map_cpu" | "mapcpu", Some(list), false) => CpuBind::Cpus(map(list)?),
        ("mask_cpu" | "maskcpu", Some(list), false) => CpuBind::Cpus(mask(list)?),
        ("map_ldom" | "mapldom", Some(list), false) => CpuBind::Ldoms(map(list)?),
        ("mask_ldom" | "maskldom", Some(list), false) => CpuBind::Ldoms(mask(list)?),
        _ => {
            return Err("a CPU binding is [verbose,] and one of none, threads, cores, sockets, \
                        ldoms, rank_ldom, map_cpu:LIST, mask_cpu:LIST, map_ldom:LIST and \
                        mask_ldom:LIST"
                .into());
        }
    };
    Ok((Some(binding), verbose))
}

pub struct Hint {
    pub threads_per_core: usize,
    pub one_core_per_socket: bool,
}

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
