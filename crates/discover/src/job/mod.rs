//! What the job was given on this node, and by whom.

mod cgroup_limits;
mod enclosing_step;
mod file;
mod gpu_ids;
mod grant;
mod hosts;
mod kernel;
mod managers;
pub mod node_daemon;
mod reconcile;
#[cfg(test)]
mod tests;
mod variables;

use std::ops::{Deref, DerefMut};

use anyhow::Result;
use steprun_plan::message::{Notice, RefusalKind};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, InheritedFlag};

use self::enclosing_step::EnclosingStep;
pub use self::file::AllocationFile;
pub use self::gpu_ids::numbered_gpus;
use self::grant::Grant;
use self::kernel::Kernel;
pub use self::kernel::{affinity, cpuset};
pub use self::managers::grid_engine::GPU_RESOURCES as GRID_ENGINE_GPUS;
pub use self::managers::slurm::{
    ImpliedFlag, PerNode, SlurmJob, gpu_binding_in_tres, gpus_in_tres, is_outside_its_slurm_job,
};
use self::variables::Variables;
use crate::machine::Machine;
use crate::refusal::OrRefuse;

/// An [`Allocation`], whose fields it lends, and what else is known of the job.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub allocation: Allocation,
    /// The variable, such as `CUDA_VISIBLE_DEVICES`, that leaves the step only some of the job's GPUs.
    pub narrowed_by: Option<&'static str>,
    /// Defaults for flags.
    pub inherited: Vec<InheritedFlag>,
    /// How many nodes the job has; 0 and 1 both mean this one alone.
    pub nodes: usize,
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

impl Deref for Job {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.allocation
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Allocation {
        &mut self.allocation
    }
}

/// How much of the real machine bears on the allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuSource {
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
    node: &'a Machine,
    kernel: &'a Kernel,
    variables: &'a Variables,
}

impl Job {
    /// From the first of: the file, the task that started us, the innermost manager, and all that
    /// this process may use.
    pub fn find(
        node: &Machine,
        file: Option<AllocationFile>,
        cpu_source: CpuSource,
    ) -> Result<Self> {
        let variables = &match cpu_source {
            CpuSource::Described => Variables::Given(Vec::new()),
            CpuSource::Process | CpuSource::Cpuset => Variables::Ours,
        };
        let kernel = &Kernel::ask(node, cpu_source).or_refuse(RefusalKind::BadJob)?;
        let job = Self::find_in(Context { node, kernel, variables }, file, cpu_source);
        Ok(job.or_refuse(RefusalKind::BadJob)?)
    }

    /// As [`Self::find`], for a made-up process on a described node.
    #[cfg(fuzzing)]
    pub fn supposing(
        node: &Machine,
        host: &str,
        affinity: &CpuSet,
        openable: &[steprun_plan::node::NodeIndex],
        variables: Vec<(String, String)>,
    ) -> Result<Self> {
        let (host, cpus, gpus) = (host.into(), affinity.clone(), openable.into());
        let kernel = &Kernel { host, cpus, gpus, ..Kernel::ask(node, CpuSource::Described)? };
        let variables = &Variables::Given(variables);
        Self::find_in(Context { node, kernel, variables }, None, CpuSource::Process)
    }

    fn find_in(
        context: Context,
        file: Option<AllocationFile>,
        cpu_source: CpuSource,
    ) -> Result<Self> {
        let Context { node, kernel, variables } = context;
        let jobs = managers::jobs_around(variables);
        let surroundings = enclosing_step::surroundings_of(kernel, &jobs);
        let is_for_a_user = file.as_ref().is_some_and(|file| file.user.is_some());
        // A manager that calls us for a user starts a job of its own, wherever it runs itself.
        let enclosing =
            if is_for_a_user { None } else { EnclosingStep::find(context, &surroundings)? };
        let manager = managers::innermost(&jobs);
        let grant = match (file, enclosing, manager) {
            (Some(file), Some(step), _) => step.narrow(file.grant(node)?)?,
            (Some(file), None, _) => file.grant(node)?,
            (None, Some(step), _) => step.grant(manager.map(|manager| manager.name)),
            (None, None, Some(manager)) => {
                let mut grant = manager.grant(context)?;
                if cpu_source == CpuSource::Cpuset && grant.cpus.is_none() {
                    let is_narrower =
                        |cpus: &CpuSet| cpus.is_subset(&kernel.cpus) && *cpus != kernel.cpus;
                    grant.cpus = manager.bound_cpus(&grant).filter(|it| is_narrower(&it.value));
                }
                grant
            }
            (None, None, None) if cpu_source == CpuSource::Described => Grant::default(),
            (None, None, None) => managers::container::read(context)?,
        };
        let in_slurm = !is_for_a_user && manager.is_some_and(|it| it.name == managers::slurm::NAME);
        let slurm = in_slurm.then(|| SlurmJob::around(context, &grant));
        Ok(Self { surroundings, slurm, ..reconcile::with_kernel(grant, context)? })
    }
}
