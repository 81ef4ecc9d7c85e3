//! Flux. It binds a job to its cores, and names its GPUs in `CUDA_VISIBLE_DEVICES`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use steprun_plan::message::{Notice, Refusal};

use crate::flux_command;
use crate::job::Context;
use crate::job::cgroup_limits::Cgroups;
use crate::job::grant::{Fact, Grant};
use crate::job::variables::{Variables, positive};

pub const NAME: &str = "flux";

/// How long a step waits for the local broker to tell its instance's size.
const PATIENCE: Duration = Duration::from_secs(10);

/// The system's own instance, which is no one's job.
const SYSTEM_INSTANCE: &str = "local:///run/flux/local";

/// Ids count up in each instance, so only the two together tell jobs apart.
pub fn mark(variables: &Variables) -> Option<String> {
    let job = job(variables)?.value;
    Some(format!("{job}@{}", variables.get("FLUX_URI").unwrap_or_default()))
}

/// A batch script is the first program of an instance of its own, and has no `FLUX_JOB_ID`.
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
    if let Some(remote) = variables.get("FLUX_PROXY_REMOTE").filter(|_| !is_task) {
        let cause = format!("this is a `flux proxy` shell, and the job's nodes are at {remote}");
        return Err(Refusal::bad_job(cause).remedy("start it there: flux run steprun ...").into());
    }
    let mut grant = Grant {
        job: job(variables),
        nodes: variables.read("FLUX_JOB_NNODES", positive)?,
        memory: Cgroups::ours().memory(),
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
    // An instance that `flux start` made by hand, in no one's job, has all that its process has.
    if is_task || variables.has("FLUX_ENCLOSING_ID") || super::is_in_job_other_than(NAME, variables)
    {
        grant.give_visible_gpus_or_say(context, "Flux")?;
    }
    Ok(grant)
}

/// The instance of a batch job has one broker on each of the job's nodes.
fn nodes_of_instance() -> Result<Fact<usize>> {
    let answer = flux_command::ask(&["getattr", "size"], PATIENCE)?;
    let nodes = positive(&answer).map_err(|fault| anyhow!("`flux getattr size`: {fault}"))?;
    Ok(Fact::new(nodes, "flux getattr size"))
}
