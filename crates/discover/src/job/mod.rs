//! Works out what the job was given on this node, and by which resource manager.
//!
//! A source (an `--allocation` file, an enclosing step, or a manager's variables) first yields a
//! [`Grant`]: what the source says that the job has. `reconcile` then narrows the grant to what the
//! kernel lets this process use, which gives the [`Job`].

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
use steprun_plan::message::{Notice, Refusal, RefusalKind};
use steprun_plan::{Allocation, InheritedFlag};

use self::enclosing_step::EnclosingStep;
pub use self::file::AllocationFile;
pub use self::gpu_ids::numbered_gpus;
use self::grant::Grant;
use self::kernel::Kernel;
pub use self::kernel::{affinity, cpuset};
pub use self::managers::grid_engine::GPU_RESOURCES as GRID_ENGINE_GPUS;
pub use self::managers::slurm::{
    ImpliedFlag, JobRecord, PerNode, SlurmJob, gpu_binding_in_tres, gpus_in_tres,
    is_outside_its_slurm_job,
};
use self::variables::Variables;
use crate::machine::Machine;
use crate::refusal::OrRefuse;

/// The job that a step runs in: the planner's [`Allocation`], to which it dereferences, and the
/// facts that are needed only to launch the step.
#[derive(Clone, Debug, Default)]
pub struct Job {
    pub allocation: Allocation,
    /// The variable, such as `CUDA_VISIBLE_DEVICES`, that leaves the step only some of the job's GPUs.
    pub narrowed_by: Option<&'static str>,
    /// The default values that the job gives to steprun's flags, as `SLURM_NTASKS` does to
    /// `--ntasks`.
    pub inherited: Vec<InheritedFlag>,
    /// How many nodes the job has. Both 0 and 1 mean that the job has only this node.
    pub nodes: usize,
    pub notices: Vec<Notice>,
    pub sources: Sources,
    /// The value for `STEPRUN_CONTEXT`, which names this host and the resource managers' jobs that
    /// this process is in. A steprun that a task runs compares the inherited value with its own, to
    /// learn whether it is still inside that task's step.
    pub surroundings: String,
    /// Slurm's own facts about the job. This is set in any Slurm job, even if the allocation came
    /// from a file or an enclosing step.
    pub slurm: Option<SlurmJob>,
}

/// For each fact about a job, the variable, file or kernel interface that it came from, in words
/// for the user.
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

/// Where the CPUs that this process may use are read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuSource {
    /// The CPUs that this process may use are read from its CPU affinity.
    Process,
    /// The cpuset of this process. An outer launcher such as `mpirun` has narrowed the affinity, so
    /// the affinity no longer shows the job's CPUs.
    Cpuset,
    /// The CPUs come from the node's description (`--topology`). The environment and the kernel are
    /// not consulted at all.
    Described,
}

/// The inputs from which a job's allocation is worked out.
#[derive(Clone, Copy)]
struct Context<'a> {
    node: &'a Machine,
    kernel: &'a Kernel,
    variables: &'a Variables,
}

impl Job {
    /// Finds the job's allocation on `node`. The first of these that exists is used: the
    /// `--allocation` file, the task of an enclosing step, the job of the innermost resource
    /// manager, and everything that this process may use.
    pub fn find(
        node: &Machine,
        file: Option<AllocationFile>,
        cpu_source: CpuSource,
    ) -> Result<Self, Refusal> {
        let variables = &match cpu_source {
            CpuSource::Described => Variables::Given(Vec::new()),
            CpuSource::Process | CpuSource::Cpuset => Variables::Ours,
        };
        let kernel = &Kernel::ask(node, cpu_source).or_refuse(RefusalKind::BadJob)?;
        let job = Self::find_in(Context { node, kernel, variables }, file, cpu_source);
        job.or_refuse(RefusalKind::BadJob)
    }

    /// Lets the fuzzer find the job of a made-up process, on a node whose CPUs and GPUs come from a
    /// topology description and not from this machine.
    #[cfg(fuzzing)]
    pub fn supposing(
        node: &Machine,
        host: &str,
        affinity: &steprun_plan::units::CpuSet,
        openable: &[steprun_plan::node::NodeIndex],
        variables: Vec<(String, String)>,
    ) -> Result<Self> {
        let kernel = &Kernel {
            host: host.into(),
            cpus: affinity.clone(),
            gpus: openable.into(),
            ..Kernel::ask(node, CpuSource::Described)?
        };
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
        // An `--allocation` file that names a user comes from a resource manager that is starting a
        // new job. That job is not nested in any step that the manager itself runs in.
        let enclosing =
            if is_for_a_user { None } else { EnclosingStep::find(context, &surroundings)? };
        let manager = managers::innermost(&jobs);
        let grant = match (file, enclosing, manager) {
            (Some(file), Some(step), _) => step.narrow(file.grant(node)?)?,
            (Some(file), None, _) => file.grant(node)?,
            (None, Some(step), _) => step.grant(manager.map(|manager| manager.name)),
            (None, None, Some(manager)) => {
                let mut grant = manager.grant(context)?;
                if cpu_source == CpuSource::Cpuset
                    && grant.cpus.is_none()
                    && let Some(bound) = manager.bound_cpus(&grant)
                    && bound.value.is_subset(&kernel.cpus)
                    && bound.value != kernel.cpus
                {
                    grant.cpus = Some(bound);
                }
                grant
            }
            (None, None, None) if cpu_source == CpuSource::Described => Grant::default(),
            (None, None, None) => managers::container::read(context)?,
        };
        let in_slurm = !is_for_a_user && manager.is_some_and(|it| it.name == managers::slurm::NAME);
        let slurm = if in_slurm { Some(SlurmJob::around(context, &grant)) } else { None };
        Ok(Self { surroundings, slurm, ..reconcile::with_kernel(grant, context)? })
    }
}
