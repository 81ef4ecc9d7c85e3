//! Reads a Flux job. Flux binds the job to its cores, and names the job's GPUs in
//! `CUDA_VISIBLE_DEVICES`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use steprun_plan::message::{Notice, Refusal};

use crate::cgroups::Cgroups;
use crate::fact::Fact;
use crate::flux_command;
use crate::job::Context;
use crate::job::grant::Grant;
use crate::job::variables::{Variables, positive};

pub const NAME: &str = "flux";

/// How long a step waits for the local Flux broker to say how many nodes its Flux instance has.
const PATIENCE: Duration = Duration::from_secs(10);

/// The address of the cluster's system instance of Flux. Having this address in `FLUX_URI` does not
/// mean being in a job.
const SYSTEM_INSTANCE: &str = "local:///run/flux/local";

/// Returns the job's id with its Flux instance's address. Each instance numbers its jobs
/// separately, so the id alone does not identify a job.
pub fn job_key(variables: &Variables) -> Option<String> {
    let job = job(variables)?.value;
    Some(format!("{job}@{}", variables.get("FLUX_URI").unwrap_or_default()))
}

/// Returns the id of the Flux job. A batch script has no `FLUX_JOB_ID`, since it is the first
/// program of a Flux instance of its own. That instance's id is used instead.
fn job(variables: &Variables) -> Option<Fact<String>> {
    let Some(id) = variables.text("FLUX_JOB_ID") else {
        let uri = variables.get("FLUX_URI").filter(|uri| uri != SYSTEM_INSTANCE)?;
        let directory = uri.strip_prefix("local://")?.rsplit('/').nth(1)?;
        return variables
            .text("FLUX_ENCLOSING_ID")
            .or(Some(Fact::new(directory.into(), "FLUX_URI")));
    };
    Some(match variables.get("FLUX_ENCLOSING_ID") {
        Some(outer) => {
            Fact::new(format!("{outer}.{}", id.value), "FLUX_ENCLOSING_ID and FLUX_JOB_ID")
        }
        None => id,
    })
}

pub fn read(context: Context) -> Result<Grant> {
    let variables = context.variables;
    let is_task = variables.has("FLUX_JOB_ID");
    if let Some(remote) = variables.get("FLUX_PROXY_REMOTE")
        && !is_task
    {
        let cause = format!("this is a `flux proxy` shell, and the job's nodes are at {remote}");
        return Err(Refusal::bad_job(cause).remedy("start it there: flux run steprun ...").into());
    }
    let mut grant = Grant {
        job: job(variables),
        nodes: variables.read("FLUX_JOB_NNODES", positive)?,
        memory: Cgroups::of_this_process().memory_limit(),
        within_task: is_task,
        ..Grant::default()
    };
    if !is_task {
        match nodes_of_instance() {
            Ok(nodes) => grant.nodes = Some(nodes),
            Err(error) => grant.notices.push(Notice::note(format!(
                "this job is taken to have one node, since Flux did not say: {error:#}"
            ))),
        }
    }
    // Under a Flux instance that was started by hand with `flux start`, outside any job, steps may
    // use every GPU that this process can open.
    if is_task || variables.has("FLUX_ENCLOSING_ID") || super::is_in_job_other_than(NAME, variables)
    {
        grant.give_visible_gpus_or_say(context, "Flux")?;
    }
    Ok(grant)
}

/// Asks Flux how many nodes a batch job has. The job's instance has one broker on each node.
fn nodes_of_instance() -> Result<Fact<usize>> {
    let answer = flux_command::ask(&["getattr", "size"], PATIENCE)?;
    let nodes = positive(&answer).map_err(|fault| anyhow!("`flux getattr size`: {fault}"))?;
    Ok(Fact::new(nodes, "flux getattr size"))
}
