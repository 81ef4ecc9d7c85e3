//! Which of its job's nodes a step may use: `-w`, `-x` and `--jobid`.

use anyhow::{Context, Result, bail, ensure};
use steprun_discover::brackets::{expand, without_domain};
use steprun_plan::limits::MAX_TASKS;
use steprun_plan::message::Refusal;

use crate::multinode::outer::variable;
use crate::spec::{ParallelFlags, StepSpec};
use crate::step::facts::Facts;

pub struct Hosts {
    pub count: usize,
    /// Slurm's names for them, where `-w` or `-x` chose them.
    chosen: Option<Vec<String>>,
    /// This node is one of them.
    pub has_ours: bool,
    /// The flags that keep `srun` to them, unless they are all the job's.
    pub for_srun: Vec<String>,
}

impl Hosts {
    pub fn chosen(
        spec: &StepSpec,
        Facts { allocation, node, request, .. }: &Facts,
    ) -> Result<Self> {
        let ParallelFlags { nodelist, exclude, jobid, .. } = &spec.parallel;
        if let Some(id) = jobid.as_ref().filter(|&id| Some(id) != allocation.job.as_ref()) {
            let ours = allocation.job.as_ref().map_or("no job".into(), |job| format!("job {job}"));
            let refusal = Refusal::bad_flag(format!("--jobid={id}, and steprun runs in {ours}"));
            return Err(refusal
                .remedy(format!("enter that job: srun --jobid={id} --overlap steprun ..."))
                .into());
        } else if nodelist.is_none() && exclude.is_none() {
            return Ok(Self {
                count: allocation.nodes.max(1),
                chosen: None,
                has_ours: true,
                for_srun: Vec::new(),
            });
        }
        let names = |flag: &str, list: Option<&str>| {
            let list = list.unwrap_or_default();
            let refusal =
                Refusal::bad_flag(format!("{flag}={list:.80}: steprun reads no file of nodes"));
            ensure!(!list.contains('/'), refusal.remedy("write their names, with commas between"));
            let names = if list.is_empty() { Ok(Vec::new()) } else { expand(list, MAX_TASKS) };
            names.with_context(|| format!("{flag}={list:.80}"))
        };
        let slurm = allocation.slurm.as_ref();
        let ours =
            slurm.map(|job| &job.node_name).or(node.name.as_ref()).map_or("localhost", |it| it);
        let of_job =
            variable("SLURM_JOB_NODELIST").filter(|_| slurm.is_some() && allocation.nodes > 1);
        let reach = of_job.as_deref().unwrap_or(ours);
        let all = names("SLURM_JOB_NODELIST", Some(reach))?;
        let wanted = names("--nodelist", nodelist.as_deref())?;
        let unwanted = names("--exclude", exclude.as_deref())?;
        // Either may lack the domain.
        let is_same = |a: &str, b: &str| a == b || without_domain(a) == b || a == without_domain(b);
        let has = |list: &[String], name: &str| list.iter().any(|it| is_same(it, name));
        if let Some(stray) = wanted.iter().find(|name| !has(&all, name)) {
            let cause =
                format!("--nodelist names {stray}, and from here a step can have only {reach}");
            bail!(Refusal::bad_flag(cause).remedy("name nodes of this job"));
        } else if let Some(both) = wanted.iter().find(|name| has(&unwanted, name)) {
            bail!(Refusal::bad_flag(format!("--nodelist and --exclude both name {both}")));
        }
        // As for `srun`, a larger `-N` adds nodes to the list.
        let needs_others = wanted.is_empty() || request.nodes() > Some(wanted.len());
        let is_kept = |name: &&str| (needs_others || has(&wanted, name)) && !has(&unwanted, name);
        let (kept, left_out): (Vec<&str>, Vec<_>) =
            all.iter().map(String::as_str).partition(is_kept);
        ensure!(!kept.is_empty(), Refusal::bad_flag("--exclude leaves the step no node"));
        let required =
            nodelist.as_ref().filter(|_| needs_others).map(|list| format!("--nodelist={list}"));
        let excluded = (!left_out.is_empty()).then(|| format!("--exclude={}", left_out.join(",")));
        let for_srun = required.into_iter().chain(excluded).collect();
        Ok(Self {
            count: kept.len(),
            chosen: Some(kept.iter().map(ToString::to_string).collect()),
            has_ours: kept.iter().any(|it| is_same(it, ours)),
            for_srun,
        })
    }

    /// Slurm's names for the nodes, in a Slurm job.
    pub fn names(&self) -> Result<Vec<String>> {
        if let Some(names) = &self.chosen {
            return Ok(names.clone());
        }
        let list = variable("SLURM_JOB_NODELIST").context("SLURM_JOB_NODELIST is not set")?;
        expand(&list, MAX_TASKS).with_context(|| format!("SLURM_JOB_NODELIST={list:.80}"))
    }
}
