//! The text of `--report`, for this node or for all the step's nodes.

use steprun_discover::host_list::without_domain;
use steprun_ledger::Usage;
use steprun_plan::message::Notice;
use steprun_pmi as pmi;

use super::all_nodes;
use crate::exec::AdmittedStep;
use crate::exec::supervise::messages::Messages;
use crate::multinode::outer::variable;
use crate::render::step_report::{self, NodeUsage, OfJob};

/// Returns the text of `--report`, or an empty string if another of the step's nodes prints it.
///
/// `launcher` is this node's PMI connection to `srun`. `ends_all` says that `srun` will kill the other
/// nodes' tasks when this node's steprun exits, so that their reports cannot be waited for.
pub fn text(
    admitted: &AdmittedStep<'_>,
    usage: Usage,
    launcher: Option<&mut pmi::Client>,
    ends_all: bool,
    messages: &mut Messages,
) -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let ours = NodeUsage {
        host: without_domain(&host.to_string_lossy()).into(),
        // The text of `--report` does not show the command, so the command is not sent to other
        // nodes.
        usage: Usage { command: None, ..usage },
        of_job: of_job(admitted),
    };
    let nodes = admitted.world.nodes;
    if let Some(srun) = launcher
        && nodes > 1
        && admitted.peers.is_under_srun()
    {
        match all_nodes::collect(srun, admitted.world.node_rank, nodes, &ours, ends_all) {
            Ok(all) => {
                // Each node numbers its own steps, so the report names the step by Slurm's id.
                let id = format!("srun{}", variable("SLURM_STEP_ID").unwrap_or_default());
                return step_report::text(&id, &all, nodes);
            }
            Err(error) => messages.say(Notice::warning(format!(
                "cannot join this node's report to the others' through srun: {error:#}"
            ))),
        }
    }
    step_report::text(&admitted.ticket.step_id, &[ours], nodes)
}

/// Returns which of the step's resources are simply all that the job has. For those, the advice in
/// `--report` is about the job's request, not the step's.
fn of_job(admitted: &AdmittedStep<'_>) -> OfJob {
    let plan = &admitted.plan;
    let facts = admitted.step.facts;
    let job = &facts.allocation;
    if job.job.is_none() || is_one_of_several(admitted) {
        return OfJob::default();
    }
    OfJob {
        is_slurm: job.manager == Some("slurm"),
        cpus: plan.hold.cpus.is_empty() && plan.cpus.len() >= job_cpus(admitted),
        gpus: plan.hold.gpus.is_empty() && plan.gpus.len() == job.gpus.len(),
        memory_bytes: if plan.memory.is_some() { None } else { job.memory.map(|memory| memory.0) },
    }
}

/// Whether other steps probably run beside this step. If so, this step's usage says little about
/// what the whole job needs.
fn is_one_of_several(admitted: &AdmittedStep<'_>) -> bool {
    let plan = &admitted.plan;
    let facts = admitted.step.facts;
    facts.allocation.parent_step.is_some()
        || admitted.step.item.is_some()
        || facts.request.exact
        || (1..job_cpus(admitted)).contains(&plan.hold.cpus.len())
        || (1..facts.allocation.gpus.len()).contains(&plan.hold.gpus.len())
        || !plan.hold.parts.is_empty()
}

fn job_cpus(admitted: &AdmittedStep<'_>) -> usize {
    let job = &admitted.step.facts.allocation;
    job.cpu_count.unwrap_or(job.cpus.len())
}
