//! The variables through which each vendor's runtime is told which GPUs to use.

use super::{Node, NodeIndex};
use crate::config::GpuIds;
use crate::message::Refusal;

/// A variable to set or, with no value, to remove.
pub type Variable = (&'static str, Option<String>);

/// What shows exactly `visible`, in that order, to a process that can open `openable`.
pub fn variables(
    _node: &Node,
    _openable: &[NodeIndex],
    _visible: &[NodeIndex],
    _ids: GpuIds,
) -> Result<Vec<Variable>, Refusal> {
    Err(Refusal::new("not built yet"))
}

/// The GPUs that inherited variables leave to a process that can open `openable`, with the
/// variable that says so. `None` when no variable narrows them.
pub fn inherited(
    _node: &Node,
    _openable: &[NodeIndex],
    _variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Option<(Vec<NodeIndex>, &'static str)>, Refusal> {
    Err(Refusal::new("not built yet"))
}
