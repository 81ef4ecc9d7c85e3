//! What a file or a manager says that the job has, before the kernel is asked.

use steprun_plan::InheritedFlag;
use steprun_plan::message::Notice;
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::units::{Bytes, CpuSet};

use crate::machine::Machine;

/// A value, and the variable, key or file that gave it.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact<T> {
    pub value: T,
    pub source: String,
}

impl<T> Fact<T> {
    pub fn new(value: T, source: impl Into<String>) -> Self {
        Self { value, source: source.into() }
    }

    pub fn as_default(&self, flag: &'static str) -> InheritedFlag
    where
        T: ToString,
    {
        InheritedFlag { flag, value: self.value.to_string(), source: self.source.clone() }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Fact<U> {
        Fact { value: change(self.value), source: self.source }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub manager: Option<&'static str>,
    pub job: Option<Fact<String>>,
    pub nodes: Option<Fact<usize>>,
    /// `None` is all that the process may use.
    pub cpus: Option<Fact<CpuSet>>,
    pub cpu_count: Option<Fact<usize>>,
    /// `None` is all that the process may use.
    pub gpus: Option<Fact<Vec<NodeIndex>>>,
    pub memory: Option<Fact<Bytes>>,
    /// This process is one task of a step, so it is no surprise if it has less than the whole.
    pub within_task: bool,
    /// Visibility variables that say nothing more than `gpus`, or that would be misread.
    pub spent_variables: Vec<&'static str>,
    pub inherited: Vec<InheritedFlag>,
    pub parent_step: Option<String>,
    pub notices: Vec<Notice>,
}

/// The GPU at this place in the node's list.
pub fn gpu_at(node: &Machine, index: usize) -> Result<NodeIndex, String> {
    if index < node.gpus.len() {
        return Ok(NodeIndex(index));
    }
    let all: Vec<_> = node.gpu_indices().collect();
    Err(format!("there is no GPU {index}: this node has {}", named_gpus(&all)))
}

pub fn spell_cpus(cpus: &CpuSet) -> String {
    format!("CPU{} {cpus}", if cpus.len() == 1 { "" } else { "s" })
}
