//! Works out which of its job's nodes a step may use, from `--nodelist`, `--exclude` and `--jobid`.

use anyhow::{Context, Result};
use steprun_discover::host_list::{expand, is_same_host};
use steprun_discover::job::Job;
use steprun_discover::refusal::OrRefuse;
use steprun_plan::limits::MAX_TASKS;
use steprun_plan::message::{Refusal, RefusalKind};

use crate::multinode::outer::variable;
use crate::spec::{ParallelFlags, StepSpec};
use crate::step::facts::Facts;

const JOB_NODES: &str = "SLURM_JOB_NODELIST";

/// The nodes of its job that a step may run on.
pub struct Hosts {
    pub count: usize,
    /// Slurm's names for the nodes, if `--nodelist` or `--exclude` chose them. `None` means all the
    /// job's nodes.
    chosen: Option<Vec<String>>,
    /// Whether the step may run on this node.
    pub has_ours: bool,
    /// The flags that keep `srun` to these nodes. There are none if the step may use all the job's
    /// nodes.
    pub for_srun: Vec<String>,
}

impl Hosts {
    /// Applies the step's flags to the job's nodes. Refuses flags that name a node outside the job,
    /// or that leave no node.
    pub fn chosen(spec: &StepSpec, facts: &Facts) -> Result<Self, Refusal> {
        let Facts { allocation, node, request, .. } = facts;
        let ParallelFlags { nodelist, exclude, jobid, .. } = &spec.parallel;
        if let Some(id) = jobid {
            ensure_in_job(id, allocation)?;
        }
        if nodelist.is_none() && exclude.is_none() {
            return Ok(Self {
                count: allocation.nodes.max(1),
                chosen: None,
                has_ours: true,
                for_srun: Vec::new(),
            });
        }

        let slurm = allocation.slurm.as_ref();
        let this_node = slurm
            .map(|job| &job.node_name)
            .or(node.name.as_ref())
            .map_or("localhost", String::as_str);
        // Only in a Slurm job can steprun start tasks on other nodes.
        let of_job =
            if slurm.is_some() && allocation.nodes > 1 { variable(JOB_NODES) } else { None };
        let reachable = of_job.as_deref().unwrap_or(this_node);
        let all = names_in(JOB_NODES, reachable, RefusalKind::BadJob)?;
        let wanted = names_in_flag("--nodelist", nodelist.as_deref())?;
        let unwanted = names_in_flag("--exclude", exclude.as_deref())?;
        if let Some(stray) = wanted.iter().find(|name| !has_host(&all, name)) {
            let cause =
                format!("--nodelist names {stray}, and from here a step can have only {reachable}");
            return Err(Refusal::bad_flag(cause).remedy("name only those, or drop --nodelist"));
        }
        if let Some(both) = wanted.iter().find(|name| has_host(&unwanted, name)) {
            return Err(Refusal::bad_flag(format!("--nodelist and --exclude both name {both}")));
        }

        // As with `srun`, a `-N` that is larger than `--nodelist` adds other nodes to those listed.
        let needs_others = wanted.is_empty() || request.nodes() > Some(wanted.len());
        let (kept, left_out): (Vec<String>, Vec<String>) = all.into_iter().partition(|name| {
            (needs_others || has_host(&wanted, name)) && !has_host(&unwanted, name)
        });
        if kept.is_empty() {
            return Err(Refusal::bad_flag("--exclude leaves the step no node"));
        }
        let mut for_srun = Vec::new();
        if needs_others && let Some(list) = nodelist {
            for_srun.push(format!("--nodelist={list}"));
        }
        if !left_out.is_empty() {
            for_srun.push(format!("--exclude={}", left_out.join(",")));
        }
        Ok(Self {
            count: kept.len(),
            has_ours: has_host(&kept, this_node),
            chosen: Some(kept),
            for_srun,
        })
    }

    /// Returns Slurm's names for the nodes. This works only in a Slurm job.
    pub fn names(&self) -> Result<Vec<String>> {
        if let Some(names) = &self.chosen {
            return Ok(names.clone());
        }
        let list = variable(JOB_NODES)
            .ok_or_else(|| Refusal::bad_job(format!("{JOB_NODES} is not set")))?;
        Ok(names_in(JOB_NODES, &list, RefusalKind::BadJob)?)
    }
}

/// Refuses a `--jobid` that names another job than the one that steprun runs in.
fn ensure_in_job(id: &str, allocation: &Job) -> Result<(), Refusal> {
    let ours = match &allocation.job {
        Some(job) if job == id => return Ok(()),
        Some(job) => format!("job {job}"),
        None => "no job".into(),
    };
    Err(Refusal::bad_flag(format!("--jobid={id}, and steprun runs in {ours}"))
        .remedy(format!("enter that job: srun --jobid={id} --overlap steprun ...")))
}

fn names_in_flag(flag: &str, list: Option<&str>) -> Result<Vec<String>, Refusal> {
    let list = list.unwrap_or_default();
    // `srun` takes a value with a slash to be the path of a file of names.
    if list.contains('/') {
        return Err(Refusal::bad_flag(format!(
            "{flag}={list:.80}: steprun reads no file of nodes"
        ))
        .remedy("write their names, with commas between"));
    }
    names_in(flag, list, RefusalKind::BadFlag)
}

/// Expands the host list that a flag or variable called `source` gave.
fn names_in(source: &str, list: &str, kind: RefusalKind) -> Result<Vec<String>, Refusal> {
    expand(list, MAX_TASKS).with_context(|| format!("{source}={list:.80}")).or_refuse(kind)
}

fn has_host(names: &[String], host: &str) -> bool {
    names.iter().any(|name| is_same_host(name, host))
}
