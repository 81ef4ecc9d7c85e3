//! Slurm: a batch script, an interactive shell, or a task of `srun`.

mod defaults;
mod gpu_types;
mod lists;
mod mig;
mod place;

use anyhow::{Context as _, Result};
use steprun_plan::message::{Refusal, counted};
use steprun_plan::node::{Gpu, NodeIndex, named_gpus};
use steprun_plan::units::Bytes;

pub use self::defaults::ImpliedFlag;
pub use self::lists::{PerNode, gpu_binding_in_tres, gpus_in_tres};
use self::place::Place;
use crate::brackets::{self, without_domain};
use crate::job::Context;
use crate::job::grant::{Fact, Grant};
use crate::job::hosts::not_a_node_of_the_job;
use crate::job::variables::{Variables, number, numbers, positive};

pub const NAME: &str = "slurm";

const SHAPE: [&str; 4] =
    ["SLURM_NTASKS_PER_NODE", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK"];

/// What it takes to give tasks the variables that `srun` would.
#[derive(Clone, Debug, Default)]
pub struct SlurmJob {
    pub node_name: String,
    /// `SLURM_STEP_ID` already names the step that we run in.
    pub within_step: bool,
    /// Slurm's number for each of the job's GPUs.
    pub gpu_ids: Vec<(NodeIndex, usize)>,
    /// Those of `SHAPE` that are set, and would go stale in a task.
    pub stated: Vec<&'static str>,
    /// `SLURM_TRES_PER_TASK` has GPUs.
    pub tres_has_gpus: bool,
}

/// The task's process id tells a task of `srun` from the script that started it.
pub fn mark(variables: &Variables) -> Option<String> {
    let task = variables.get("SLURM_TASK_PID").unwrap_or_default();
    job(variables).map(|job| format!("{}:{task}", job.value))
}

fn job(variables: &Variables) -> Option<Fact<String>> {
    variables.text("SLURM_JOB_ID").or_else(|| variables.text("SLURM_JOBID"))
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let place = Place::find(variables);
    check_host(context, place)?;
    let step_nodes = (place == Place::Step).then_some("SLURM_STEP_NUM_NODES");
    let node_counts = step_nodes.into_iter().chain(["SLURM_JOB_NUM_NODES", "SLURM_NNODES"]);
    let mut grant = Grant {
        job: job(variables),
        nodes: variables.read_first(node_counts, positive)?,
        cpu_count: variables.read("SLURM_CPUS_ON_NODE", positive)?,
        within_task: place == Place::Step,
        ..Grant::default()
    };
    give_gpus(&mut grant, context, place)?;
    grant.memory = memory(&grant, variables)?;
    defaults::add(&mut grant, variables, place)?;
    Ok(grant)
}

fn node_name(Context { kernel, variables, .. }: Context) -> String {
    variables.get("SLURMD_NODENAME").unwrap_or_else(|| kernel.host.clone())
}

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

fn check_host(context: Context, place: Place) -> Result<()> {
    let variables = context.variables;
    let step_nodes = (place == Place::Step).then_some("SLURM_STEP_NODELIST");
    let mut lists = step_nodes.into_iter().chain(["SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
    let Some(list) = lists.find_map(|name| variables.text(name)) else { return Ok(()) };
    let name = node_name(context);
    let has = |name| brackets::contains(&list.value, name).context(list.source.clone());
    let refusal = if !(has(&name)? || has(without_domain(&name))?) {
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

/// A step inherits `SLURM_JOB_GPUS` even if it has none of them, and a job that a step submitted
/// inherits `SLURM_STEP_GPUS`.
fn gpu_variables(place: Place) -> &'static [&'static str] {
    match place {
        Place::Step => &["SLURM_STEP_GPUS"],
        Place::JobFromStep => &["SLURM_JOB_GPUS"],
        Place::Job => &["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"],
    }
}

fn give_gpus(grant: &mut Grant, context: Context, place: Place) -> Result<()> {
    let Context { kernel, variables, .. } = context;
    let names = gpu_variables(place);
    if let Some(ids) = variables.read_first(names.iter().copied(), numbers)? {
        return match context.node.gpus.iter().any(Gpu::is_mig) {
            true => mig::give_gpus(grant, context, ids),
            false => grant.give_numbered_gpus(context, ids),
        };
    }
    let count = variables.read("SLURM_GPUS_ON_NODE", number)?.map_or(0, |count| count.value);
    // A login that pam_slurm_adopt has put into the job has its id and its cgroups, and no more.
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

/// `--mem=0` is the whole node's, which is no limit.
fn memory(grant: &Grant, variables: &Variables) -> Result<Option<Fact<Bytes>>, Refusal> {
    let cpus = grant.cpu_count.as_ref().map_or(0, |count| count.value);
    let gpus = grant.gpus.as_ref().map_or(0, |gpus| gpus.value.len());
    for (name, times) in
        [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_GPU", gpus), ("SLURM_MEM_PER_CPU", cpus)]
    {
        if let Some(each) = variables.parse::<Bytes>(name)?.filter(|_| times > 0) {
            return Ok(Some(each.map(|each| each.times(times))).filter(|all| all.value.0 > 0));
        }
    }
    Ok(None)
}

impl SlurmJob {
    pub(in crate::job) fn around(context: Context, grant: &Grant) -> Self {
        let variables = context.variables;
        let place = if grant.parent_step.is_some() { Place::Step } else { Place::find(variables) };
        let ids = variables.read_first(gpu_variables(place).iter().copied(), numbers);
        let gpus = grant.gpus.as_ref().filter(|_| grant.manager == Some(NAME));
        let pairs =
            gpus.zip(ids.ok().flatten()).filter(|(gpus, ids)| gpus.value.len() == ids.value.len());
        let per_task = variables.get("SLURM_TRES_PER_TASK").unwrap_or_default();
        Self {
            node_name: node_name(context),
            within_step: place == Place::Step,
            gpu_ids: pairs
                .map(|(gpus, ids)| gpus.value.iter().copied().zip(ids.value).collect())
                .unwrap_or_default(),
            stated: SHAPE.into_iter().filter(|name| variables.has(name)).collect(),
            tres_has_gpus: lists::gpus_in_tres(&per_task).is_some(),
        }
    }
}
