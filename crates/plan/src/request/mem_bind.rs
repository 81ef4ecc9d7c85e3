//! `--mem-bind`.

use super::list::{List, Notation};
use super::words::Binding;

/// `--mem-bind`.
#[derive(Clone, Debug, PartialEq)]
pub struct MemBind {
    pub nodes: MemNodes,
    /// Prefer the first of the nodes, and allow any.
    pub prefer: bool,
}

/// Which NUMA nodes: those of the task's CPUs, one by its rank, or those listed.
#[derive(Clone, Debug, PartialEq)]
pub enum MemNodes {
    Local,
    Rank,
    /// Its members are NUMA node ids.
    List(List),
}

/// The binding, if there is one, and whether to report it.
pub fn parse(text: &str) -> Result<(Option<MemBind>, bool), String> {
    let Binding { verbose, prefer, kind, argument } = Binding::split(text)?;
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
