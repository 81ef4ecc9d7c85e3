//! Reads a Slurm job, from its batch script, its interactive shell or a task of `srun`.

mod defaults;
mod gpu_types;
mod lists;
mod mig;
mod part;
mod record;

use anyhow::{Context as _, Result};
use steprun_plan::message::{Refusal, counted};
use steprun_plan::node::{Gpu, NodeIndex, named_gpus};
use steprun_plan::units::Bytes;

pub use self::defaults::ImpliedFlag;
pub use self::lists::{PerNode, gpu_binding_in_tres, gpus_in_tres};
use self::part::JobPart;
pub use self::record::JobRecord;
use crate::fact::Fact;
use crate::host_list;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::hosts::not_a_node_of_the_job;
use crate::job::variables::{Variables, number, numbers, positive};

pub const NAME: &str = "slurm";

/// The Slurm job's variables that describe its tasks. They become wrong in a step that has other
/// task settings than the job.
const TASK_VARIABLES: [&str; 4] =
    ["SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK"];

/// The facts about a Slurm job that are needed to give tasks the variables that `srun` would.
#[derive(Clone, Debug, Default)]
pub struct SlurmJob {
    pub node_name: String,
    /// Whether this process is already in a Slurm step, so that `SLURM_STEP_ID` names that step.
    pub within_step: bool,
    /// Slurm's number for each of the job's GPUs.
    pub gpu_ids: Vec<(NodeIndex, usize)>,
    /// The names of the variables that are set in the Slurm job and describe its tasks, such as
    /// `SLURM_CPUS_PER_TASK`. A step has to update these for its own tasks.
    pub stated: Vec<&'static str>,
    /// Whether `SLURM_TRES_PER_TASK` includes GPUs.
    pub tres_has_gpus: bool,
}

/// Returns the job's id with `SLURM_TASK_PID`. The process id tells a task of `srun` apart from the
/// batch script that ran `srun`.
pub fn job_key(variables: &Variables) -> Option<String> {
    let task = variables.get("SLURM_TASK_PID").unwrap_or_default();
    job(variables).map(|job| format!("{}:{task}", job.value))
}

fn job(variables: &Variables) -> Option<Fact<String>> {
    variables.text("SLURM_JOB_ID").or_else(|| variables.text("SLURM_JOBID"))
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let job_part = JobPart::find(variables);
    check_host(context, job_part)?;
    let mut node_counts = vec!["SLURM_JOB_NUM_NODES", "SLURM_NNODES"];
    if job_part == JobPart::Step {
        node_counts.insert(0, "SLURM_STEP_NUM_NODES");
    }
    let mut grant = Grant {
        job: job(variables),
        nodes: variables.read_first(node_counts, positive)?,
        cpu_count: variables.read("SLURM_CPUS_ON_NODE", positive)?,
        within_task: job_part == JobPart::Step,
        ..Grant::default()
    };
    give_gpus(&mut grant, context, job_part)?;
    grant.memory = memory(&grant, variables)?;
    defaults::add(&mut grant, variables, job_part)?;
    Ok(grant)
}

fn node_name(Context { kernel, variables, .. }: Context) -> String {
    variables.get("SLURMD_NODENAME").unwrap_or_else(|| kernel.host.clone())
}

/// Whether the environment has any of the variables that Slurm sets only on a job's own nodes.
fn is_started_by_slurm(variables: &Variables) -> bool {
    ["SLURMD_NODENAME", "SLURM_CPUS_ON_NODE", "SLURM_JOB_GPUS"]
        .iter()
        .any(|name| variables.has(name))
}

/// Whether this process has a job's variables and is not inside that job, as in `salloc`'s shell.
pub fn is_outside_its_slurm_job() -> bool {
    let variables = &Variables::Ours;
    job(variables).is_some()
        && variables.has("SLURM_JOB_NODELIST")
        && !is_started_by_slurm(variables)
}

/// Refuses a process that has a job's variables but is not running inside that job on one of the
/// job's nodes.
fn check_host(context: Context, job_part: JobPart) -> Result<()> {
    let variables = context.variables;
    let mut lists = vec!["SLURM_JOB_NODELIST", "SLURM_NODELIST"];
    if job_part == JobPart::Step {
        lists.insert(0, "SLURM_STEP_NODELIST");
    }
    let Some(list) = lists.into_iter().find_map(|name| variables.text(name)) else { return Ok(()) };
    let name = node_name(context);
    let is_listed = host_list::contains_host(&list.value, &name).context(list.source.clone())?;
    let refusal = if !is_listed {
        not_a_node_of_the_job(&name, &list.source, &list.value)
    } else if !is_started_by_slurm(variables) {
        Refusal::bad_job(
            "this shell is outside its Slurm job, so the job's CPUs and GPUs are unknown",
        )
        .detail("it has the job's id but no SLURM_CPUS_ON_NODE, as after `salloc`")
    } else {
        return Ok(());
    };
    Err(refusal
        .remedy("go into the job first, with `srun --pty bash`, or run `srun steprun ...`")
        .into())
}

/// Returns the variables that can be trusted to list this process's GPUs, the best first. A step
/// inherits `SLURM_JOB_GPUS` even if the step has no GPU, and a job that was submitted from a step
/// inherits a stale `SLURM_STEP_GPUS`.
fn gpu_variables(job_part: JobPart) -> &'static [&'static str] {
    match job_part {
        JobPart::Step => &["SLURM_STEP_GPUS"],
        JobPart::JobFromStep => &["SLURM_JOB_GPUS"],
        JobPart::Job => &["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"],
    }
}

fn give_gpus(grant: &mut Grant, context: Context, job_part: JobPart) -> Result<()> {
    let Context { kernel, variables, .. } = context;
    let names = gpu_variables(job_part);
    if let Some(ids) = variables.read_first(names.iter().copied(), numbers)? {
        if context.node.gpus.iter().any(Gpu::is_mig) {
            return mig::give_gpus(grant, context, ids);
        }
        return grant.give_numbered_gpus(context, ids);
    }
    let count = variables.read("SLURM_GPUS_ON_NODE", number)?.map_or(0, |count| count.value);
    // A login that pam_slurm_adopt has put into the job has the job's id and cgroups, but none of
    // the job's other variables.
    let is_adopted =
        !variables.has("SLURM_CPUS_ON_NODE") && kernel.gpus.len() < context.node.gpus.len();
    if count == 0 && !is_adopted {
        grant.give_no_gpus(format!("{} is not set", names[names.len() - 1]));
    } else if !grant.give_visible_gpus(context)? {
        if count > 0 && count != kernel.gpus.len() {
            return Err(Refusal::bad_job(format!(
                "SLURM_GPUS_ON_NODE gives {}, but nothing says which of {}",
                counted(count, "GPU"),
                named_gpus(&kernel.gpus)
            ))
            .remedy("give each GPU a File= in gres.conf, and keep SLURM_JOB_GPUS set")
            .into());
        }
        grant.gpus = Some(Fact::new(kernel.gpus.clone(), kernel.gpus_source));
    }
    Ok(())
}

/// Returns the job's memory on this node. `--mem=0` asks for the whole node's memory, and gives
/// `None`.
fn memory(grant: &Grant, variables: &Variables) -> Result<Option<Fact<Bytes>>, Refusal> {
    let cpus = grant.cpu_count.as_ref().map_or(0, |count| count.value);
    let gpus = grant.gpus.as_ref().map_or(0, |gpus| gpus.value.len());
    for (name, times) in
        [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_GPU", gpus), ("SLURM_MEM_PER_CPU", cpus)]
    {
        if let Some(each) = variables.parse::<Bytes>(name)?
            && times > 0
        {
            let total = each.map(|bytes| bytes.times(times));
            return Ok(if total.value == Bytes(0) { None } else { Some(total) });
        }
    }
    Ok(None)
}

impl SlurmJob {
    /// Reads the facts about the Slurm job that this process is in.
    pub(in crate::job) fn around(context: Context, grant: &Grant) -> Self {
        let variables = context.variables;
        let job_part =
            if grant.parent_step.is_some() { JobPart::Step } else { JobPart::find(variables) };
        let ids = variables.read_first(gpu_variables(job_part).iter().copied(), numbers);
        let mut gpu_ids = Vec::new();
        if grant.manager == Some(NAME)
            && let Some(gpus) = &grant.gpus
            && let Ok(Some(ids)) = ids
            && gpus.value.len() == ids.value.len()
        {
            gpu_ids = gpus.value.iter().copied().zip(ids.value).collect();
        }
        let per_task = variables.get("SLURM_TRES_PER_TASK").unwrap_or_default();
        Self {
            node_name: node_name(context),
            within_step: job_part == JobPart::Step,
            gpu_ids,
            stated: TASK_VARIABLES.into_iter().filter(|name| variables.has(name)).collect(),
            tres_has_gpus: lists::gpus_in_tres(&per_task).is_some(),
        }
    }
}
