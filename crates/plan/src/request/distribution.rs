//! Parses `--distribution`, whose value is `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`.

use std::str::FromStr;

use super::words::count;
use crate::limits::MAX_TASKS;

/// The value of `--distribution`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Distribution {
    pub over_nodes: OverNodes,
    /// Whether to fill each node with tasks before using the next node.
    pub pack: bool,
    /// The order in which CPUs are taken from sockets. `None` leaves the choice to the planner.
    pub sockets: Option<DealOrder>,
    /// The order in which CPUs are taken from cores. `None` means the same order as for sockets.
    pub cores: Option<DealOrder>,
}

/// How ranks are dealt to nodes. The planner places only one node's tasks, so the code that spreads
/// a step over nodes applies this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverNodes {
    Block,
    Cyclic,
    Plane(usize),
}

/// When `--distribution` moves on to the next socket or core as it hands out CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DealOrder {
    /// `block`: take CPUs from the next socket or core only when the current one is full.
    Block,
    /// `cyclic`: take each task's CPUs from the next socket or core in turn.
    Cyclic,
    /// `fcyclic`: take each single CPU from the next socket or core in turn.
    FullCyclic,
}

impl FromStr for Distribution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let (levels, pack) = match text.rsplit_once(',').unwrap_or(("*", &text)) {
            (levels, "pack") => (levels, true),
            (levels, "nopack") => (levels, false),
            _ => (text.as_str(), false),
        };
        let levels: Vec<&str> = levels.split(':').collect();
        let over_nodes = match (levels[0], levels[0].strip_prefix("plane="), levels.len()) {
            ("*" | "block", _, ..=3) => OverNodes::Block,
            ("cyclic", _, ..=3) => OverNodes::Cyclic,
            (_, Some(size), 1) => OverNodes::Plane(count(size, "tasks", MAX_TASKS)?),
            ("arbitrary", ..) => {
                return Err("steprun reads no host file; use block, cyclic or plane=N".into());
            }
            _ => return Err(malformed()),
        };
        let mut sockets = parse_order(levels.get(1).copied())?;
        if levels.len() > 1 && sockets.is_none() {
            // In --distribution, a `*` for the order over sockets stands for srun's default,
            // cyclic.
            sockets = Some(DealOrder::Cyclic);
        }
        let cores = parse_order(levels.get(2).copied())?;
        Ok(Self { over_nodes, pack, sockets, cores })
    }
}

/// Parses the order over sockets or cores. Returns `None` if the order is missing or is `*`.
fn parse_order(word: Option<&str>) -> Result<Option<DealOrder>, String> {
    match word {
        None | Some("*") => Ok(None),
        Some("block") => Ok(Some(DealOrder::Block)),
        Some("cyclic") => Ok(Some(DealOrder::Cyclic)),
        Some("fcyclic") => Ok(Some(DealOrder::FullCyclic)),
        Some(_) => Err(malformed()),
    }
}

fn malformed() -> String {
    "a distribution is plane=N or NODES[:SOCKETS[:CORES]], where NODES is block, cyclic or *, \
     and the others may also be fcyclic"
        .into()
}
