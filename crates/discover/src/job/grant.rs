//! What an `--allocation` file or a resource manager says that the job has, before that is checked
//! against the CPUs and GPUs that the kernel allows.

use steprun_plan::InheritedFlag;
use steprun_plan::message::Notice;
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::units::{Bytes, CpuSet};

use crate::machine::Machine;

use crate::fact::Fact;

/// What a file or a resource manager says that the job has on this node. It has not yet been
/// checked against the kernel.
#[derive(Clone, Debug, Default)]
pub struct Grant {
    pub manager: Option<&'static str>,
    pub job: Option<Fact<String>>,
    pub nodes: Option<Fact<usize>>,
    /// The job's CPUs. `None` means every CPU that this process may use.
    pub cpus: Option<Fact<CpuSet>>,
    /// How many CPUs the job has, where the manager gives a count.
    pub cpu_count: Option<Fact<usize>>,
    /// The job's GPUs. `None` means every GPU that this process can open.
    pub gpus: Option<Fact<Vec<NodeIndex>>>,
    pub memory: Option<Fact<Bytes>>,
    /// Whether this process is one task of a step. A task normally has fewer CPUs and GPUs than the
    /// whole job was granted, so the difference is not worth a warning.
    pub within_task: bool,
    /// The visibility variables, such as `CUDA_VISIBLE_DEVICES`, that must not take any GPU away
    /// from the job, because they only repeat the resource manager's list of GPUs or would be
    /// misread.
    pub ignored_variables: Vec<&'static str>,
    pub inherited: Vec<InheritedFlag>,
    /// The id of the steprun step whose task started this process.
    pub parent_step: Option<String>,
    pub notices: Vec<Notice>,
}

/// Checks that the node has a GPU with this index. The error lists the GPUs that the node has.
pub fn gpu_at(node: &Machine, index: usize) -> Result<NodeIndex, String> {
    if index < node.gpus.len() {
        return Ok(NodeIndex(index));
    }
    let all: Vec<_> = node.gpu_indices().collect();
    Err(format!("there is no GPU {index}: this node has {}", named_gpus(&all)))
}

/// Writes a set of CPUs for a message, as in `CPU 3` or `CPUs 0-7`.
pub fn spell_cpus(cpus: &CpuSet) -> String {
    format!("CPU{} {cpus}", if cpus.len() == 1 { "" } else { "s" })
}
