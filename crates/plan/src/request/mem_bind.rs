//! Parses `--mem-bind`.

use super::list::{List, Notation};
use super::words::BindingWords;

/// The value of `--mem-bind`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemBind {
    pub nodes: MemNodes,
    /// Whether the task only prefers the first of its NUMA nodes, and may take memory from any.
    pub prefer: bool,
}

/// Which NUMA nodes `--mem-bind` takes each task's memory from.
#[derive(Clone, Debug, PartialEq)]
pub enum MemNodes {
    /// `local`: the NUMA nodes of the task's CPUs.
    Local,
    /// `rank`: tasks take the NUMA nodes in turn, in the order of their ranks.
    Rank,
    /// `map_mem` or `mask_mem`, whose list has NUMA node ids.
    List(List),
}

/// Parses the value of `--mem-bind`. Returns the binding, if any, and whether it has `verbose`.
pub fn parse(text: &str) -> Result<(Option<MemBind>, bool), String> {
    let BindingWords { verbose, prefer, kind, argument } = BindingWords::split(text)?;
    let nodes = match (kind.as_str(), argument) {
        ("" | "no" | "none", None) if !prefer => return Ok((None, verbose)),
        ("" | "local", None) => MemNodes::Local,
        ("rank", None) => MemNodes::Rank,
        ("map_mem" | "mapmem", Some(list)) => MemNodes::List(List::parse(list, Notation::Map)?),
        ("mask_mem" | "maskmem", Some(list)) => MemNodes::List(List::parse(list, Notation::Mask)?),
        _ => {
            return Err(
                "a memory binding is none, or [verbose,][prefer,] and one of local, rank, \
                        map_mem:LIST and mask_mem:LIST"
                    .into(),
            );
        }
    };
    Ok((Some(MemBind { nodes, prefer }), verbose))
}
