//! What the job was given on this node, and by whom.
#![forbid(unsafe_code)]

mod cgroup_limits;
mod enclosing_step;
mod file;
mod gpu_ids;
mod grant;
mod hosts;
mod kernel;
mod managers;
pub mod node_daemon;
pub mod processes;
mod reconcile;
#[cfg(test)]
mod tests;
mod user;
mod variables;

use anyhow::Result;

use self::enclosing_step::EnclosingStep;
pub use self::file::AllocationFile;
use self::grant::{Fact, Grant};
use self::kernel::Kernel;
pub use self::managers::slurm::{ImpliedFlag, PerNode, SlurmJob};
pub use self::user::User;
use self::variables::Variables;
use crate::message::Notice;
use crate::node::{Node, NodeIndex};
use crate::units::{Bytes, CpuSet};

#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// `None` when there is no manager, and the whole node is the job.
    pub job: Option<String>,
    /// Who gave the job: `slurm`, `pbs`, ..., or `file`.
    pub manager: Option<&'static str>,
    pub cpus: CpuSet,
    /// Where the manager gives a count and no set: how many of `cpus` the job may use at once.
    pub cpu_count: Option<usize>,
    /// Ascending.
    pub gpus: Vec<NodeIndex>,
    /// A file, a manager or a variable names the GPUs, which are not just all that can be opened.
    pub names_gpus: bool,
    /// The order in which an inherited visibility variable lists them, if one does.
    pub gpu_order: Vec<NodeIndex>,
    /// Every GPU that this process can open, the job's or not. Visibility indices count in it.
    pub openable_gpus: Vec<NodeIndex>,
    pub memory: Option<Bytes>,
    /// Defaults for flags.
    pub inherited: Vec<InheritedFlag>,
    /// How many nodes the job has; 0 and 1 both mean this one alone.
    pub nodes: usize,
    /// The id of the step whose task we are, if any.
    pub parent_step: Option<String>,
    /// Whom to run as, when a manager calls steprun as root.
    pub user: Option<User>,
    pub notices: Vec<Notice>,
    pub sources: Sources,
    /// This host and the managers' jobs around us, for a nested step to compare with its own.
    pub surroundings: String,
    /// Set inside a Slurm job, whatever gave the allocation.
    pub slurm: Option<SlurmJob>,
}

/// Where each fact came from, in words.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Sources {
    pub job: Option<String>,
    pub nodes: Option<String>,
    pub cpus: String,
    pub cpu_count: Option<String>,
    pub gpus: String,
    pub memory: Option<String>,
}

/// A default that the job gives for a flag, still in the flag's own words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InheritedFlag {
    /// The long flag, without dashes: `cpus-per-task`. `ntasks` counts this node's only.
    pub flag: &'static str,
    pub value: String,
    /// The variable or key that it came from, for messages.
    pub source: String,
}

impl InheritedFlag {
    fn new(flag: &'static str, fact: Fact<impl ToString>) -> Self {
        Self { flag, value: fact.value.to_string(), source: fact.source }
    }
}

/// How much of the real machine bears on the allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Truth {
    /// The environment, and this process's affinity and device access.
    Process,
    /// The same, but the cpuset in place of an affinity that an outer launcher set.
    Cpuset,
    /// Nothing: the node is a description.
    Described,
}

/// All that a manager's reader may look at.
#[derive(Clone, Copy)]
struct Context<'a> {
    node: &'a Node,
    kernel: &'a Kernel,
    variables: &'a Variables,
}

impl Allocation {
    /// From the first of: the file, the task that started us, the innermost manager, and all that
    /// this process may use.
    pub fn find(node: &Node, file: Option<AllocationFile>, truth: Truth) -> Result<Self> {
        let variables = &match truth {
            Truth::Described => Variables::Given(Vec::new()),
            Truth::Process | Truth::Cpuset => Variables::Ours,
        };
        Self::find_in(Context { node, kernel: &Kernel::ask(node, truth)?, variables }, file, truth)
    }

    /// `gpus` in [`Self::gpu_order`]. Without one, they stay as they are.
    pub fn in_listed_order(&self, gpus: &[NodeIndex]) -> Vec<NodeIndex> {
        let mut gpus = gpus.to_vec();
        gpus.sort_by_cached_key(|gpu| self.gpu_order.iter().position(|listed| listed == gpu));
        gpus
    }

    /// As [`Self::find`], for a made-up process on a described node.
    #[cfg(fuzzing)]
    pub fn supposing(
        node: &Node,
        host: &str,
        affinity: &CpuSet,
        openable: &[NodeIndex],
        variables: Vec<(String, String)>,
    ) -> Result<Self> {
        let (host, cpus, gpus) = (host.into(), affinity.clone(), openable.into());
        let kernel = &Kernel { host, cpus, gpus, ..Kernel::ask(node, Truth::Described)? };
        let variables = &Variables::Given(variables);
        Self::find_in(Context { node, kernel, variables }, None, Truth::Process)
    }

    fn find_in(context: Context, mut file: Option<AllocationFile>, truth: Truth) -> Result<Self> {
        let Context { node, kernel, variables } = context;
        let jobs = managers::jobs_around(variables);
        let surroundings = enclosing_step::surroundings_of(kernel, &jobs);
        let user = file.as_mut().and_then(|file| file.user.take());
        // A manager that calls us for a user starts a job of its own, wherever it runs itself.
        let enclosing = match user {
            Some(_) => None,
            None => EnclosingStep::find(context, &surroundings)?,
        };
        let manager = managers::innermost(&jobs);
        let grant = match (file, enclosing, manager) {
            (Some(file), Some(step), _) => step.narrow(file.grant(node)?)?,
            (Some(file), None, _) => file.grant(node)?,
            (None, Some(step), _) => step.grant(manager.map(|manager| manager.name)),
            (None, None, Some(manager)) => {
                let mut grant = manager.grant(context)?;
                if truth == Truth::Cpuset && grant.cpus.is_none() {
                    let is_narrower =
                        |cpus: &CpuSet| cpus.is_subset(&kernel.cpus) && *cpus != kernel.cpus;
                    grant.cpus = manager.bound_cpus(&grant).filter(|it| is_narrower(&it.value));
                }
                grant
            }
            (None, None, None) if truth == Truth::Described => Grant::default(),
            (None, None, None) => managers::container::read(context)?,
        };
        let in_slurm = user.is_none() && manager.is_some_and(|it| it.name == managers::slurm::NAME);
        let slurm = in_slurm.then(|| SlurmJob::around(context, &grant));
        Ok(Self { user, surroundings, slurm, ..reconcile::with_kernel(grant, context)? })
    }
}
