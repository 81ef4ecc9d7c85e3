//! `--distribution`: `NODES[:SOCKETS[:CORES]][,Pack|NoPack]`.

use std::str::FromStr;

use super::words::count;
use crate::limits::MAX_TASKS;

/// `--distribution`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Distribution {
    pub over_nodes: OverNodes,
    /// Fill each node before the next.
    pub pack: bool,
    /// `None` leaves the choice of CPUs to the planner.
    pub sockets: Option<Order>,
    /// `None` is the same as for sockets.
    pub cores: Option<Order>,
}

/// How ranks are dealt to nodes, which is for the caller to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverNodes {
    Block,
    Cyclic,
    Plane(usize),
}

/// When to move on to the next socket or core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// When this one is full.
    Block,
    /// After each task.
    Cyclic,
    /// After each CPU.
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
        let order = |level: usize| match levels.get(level) {
            None | Some(&"*") => Ok(None),
            Some(&"block") => Ok(Some(Order::Block)),
            Some(&"cyclic") => Ok(Some(Order::Cyclic)),
            Some(&"fcyclic") => Ok(Some(Order::FullCyclic)),
            Some(_) => Err(malformed()),
        };
        let sockets = order(1)?.or((levels.len() > 1).then_some(Order::Cyclic));
        Ok(Self { over_nodes, pack, sockets, cores: order(2)? })
    }
}

fn malformed() -> String {
    "a distribution is plane=N or NODES[:SOCKETS[:CORES]], where NODES is block, cyclic or *, \
     and the others may also be fcyclic"
        .into()
}
