//! Checks a grant against the kernel and the inherited visibility variables. It only narrows.

use anyhow::Result;
use steprun_plan::message::{Notice, Refusal, counted};
use steprun_plan::node::{NodeIndex, named_gpus};

use super::grant::{Fact, Grant, spell_cpus};
use super::{Context, Job};
use crate::machine::forbidden_file;
use crate::machine::inherited::inherited_in_order;

const MAX_JOB_ID_BYTES: usize = 200;

pub fn with_kernel(grant: Grant, context: Context) -> Result<Job> {
    let mut allocation = Job::default();
    if let Some(job) = &grant.job {
        check_job_id(job)?;
    }
    settle_cpus(&mut allocation, &grant, context)?;
    settle_cpu_count(&mut allocation, &grant, context)?;
    settle_gpus(&mut allocation, &grant, context)?;
    narrow_to_visible(&mut allocation, &grant, context)?;
    settle_memory(&mut allocation, &grant, context);
    (allocation.job, allocation.sources.job) = grant.job.map(|job| (job.value, job.source)).unzip();
    allocation.nodes = grant.nodes.as_ref().map_or(1, |nodes| nodes.value);
    allocation.sources.nodes = grant.nodes.map(|nodes| nodes.source);
    allocation.manager = grant.manager;
    allocation.inherited = grant.inherited;
    allocation.parent_step = grant.parent_step;
    allocation.notices.extend(grant.notices);
    Ok(allocation)
}

/// Job ids end up in file names and reports.
fn check_job_id(Fact { value: id, source }: &Fact<String>) -> Result<(), Refusal> {
    let is_a_name = !matches!(id.as_str(), "" | "." | "..")
        && id.len() <= MAX_JOB_ID_BYTES
        && !id.contains(|c: char| c == '/' || c.is_control());
    if is_a_name {
        return Ok(());
    }
    Err(Refusal::bad_job(format!("{source} gives \"{id}\", which cannot be a job's id")).remedy(
        format!("an id is a name of 1 to {MAX_JOB_ID_BYTES} bytes, with no / or control character"),
    ))
}

fn settle_cpus(
    allocation: &mut Job,
    grant: &Grant,
    Context { node, kernel, .. }: Context,
) -> Result<(), Refusal> {
    let Some(Fact { value: granted, source }) = &grant.cpus else {
        allocation.cpus = kernel.cpus.clone();
        allocation.sources.cpus = kernel.cpus_source.into();
        return Ok(());
    };
    let against = |other: &str, cpus| {
        format!("{source} gives {}, but {other} has {}", spell_cpus(granted), spell_cpus(cpus))
    };
    let online = node.cpus();
    if granted.is_empty() {
        return Err(Refusal::bad_job(format!("{source} gives the job no CPU")));
    }
    if !granted.is_subset(&online) {
        return Err(Refusal::bad_job(against("this node", &online))
            .remedy("use the kernel's CPU numbers, which `stepctl node` shows"));
    }
    allocation.cpus = granted & &kernel.cpus;
    allocation.sources.cpus = source.clone();
    if allocation.cpus.is_empty() {
        return Err(Refusal::bad_job(against(kernel.cpus_source, &kernel.cpus))
            .remedy("start steprun on the job's CPUs: it never widens what it was given"));
    }
    if allocation.cpus != *granted {
        allocation.sources.cpus = format!("{source}, narrowed by {}", kernel.cpus_source);
        if !grant.within_task {
            let both = against(kernel.cpus_source, &kernel.cpus);
            let left = spell_cpus(&allocation.cpus);
            allocation.notices.push(Notice::warning(format!("{both}; using {left}")));
        }
    }
    Ok(())
}

fn settle_cpu_count(
    allocation: &mut Job,
    grant: &Grant,
    Context { node, .. }: Context,
) -> Result<()> {
    let Some(Fact { value: count, source }) = &grant.cpu_count else { return Ok(()) };
    let cpus = &allocation.cpus.clone();
    let gives = format!("{source} gives {}", counted(*count, "CPU"));
    if *count > cpus.len() && !grant.within_task {
        let (other, left) = (&allocation.sources.cpus, spell_cpus(cpus));
        allocation.notices.push(Notice::warning(format!("{gives}, but {other} has only {left}")));
    }
    // Sites often count a core as one CPU, and bind the job to all of its threads.
    let is_bound = grant.cpus.is_some() || *cpus != node.cpus();
    if *count >= cpus.len()
        || is_bound && *count >= node.cores.iter().filter(|core| core.intersects(cpus)).count()
    {
        return Ok(());
    }
    allocation.notices.push(Notice::note(format!(
        "{gives} but no set: keeping to {count} of {}, which are not this job's alone",
        spell_cpus(cpus)
    )));
    allocation.cpu_count = Some(*count);
    allocation.sources.cpu_count = Some(source.clone());
    Ok(())
}

fn settle_gpus(
    allocation: &mut Job,
    grant: &Grant,
    Context { node, kernel, .. }: Context,
) -> Result<(), Refusal> {
    // Unlike a filter or a container, a file's mode is seldom anyone's way to hand GPUs out.
    if grant.gpus.is_none()
        && kernel.gpus.is_empty()
        && let Some(file) = node.gpus.iter().find_map(forbidden_file)
    {
        allocation.notices.push(Notice::warning(format!(
            "this user can open none of the node's GPUs; join the group that owns {}",
            file.display()
        )));
    }
    allocation.openable_gpus = kernel.gpus.clone();
    allocation.names_gpus = grant.gpus.is_some();
    let all = || Fact::new(kernel.gpus.clone(), kernel.gpus_source);
    let Fact { value: mut gpus, source } = grant.gpus.clone().unwrap_or_else(all);
    gpus.sort_unstable();
    gpus.dedup();
    // Dropping one would shift the indices of a --gpu-bind list on to other GPUs. One that has
    // a fault is refused later, and only to the steps that need it.
    if gpus.iter().any(|&gpu| !kernel.gpus.contains(&gpu) && node[gpu].fault.is_none()) {
        let (granted, open) = (named_gpus(&gpus), named_gpus(&kernel.gpus));
        return Err(Refusal::bad_job(format!(
            "{source} gives {granted}, but this process can open {open}"
        ))
        .remedy("compare the manager's numbers with `stepctl node`, and check the device files"));
    }
    (allocation.gpus, allocation.sources.gpus) = (gpus, source);
    Ok(())
}

fn narrow_to_visible(allocation: &mut Job, grant: &Grant, context: Context) -> Result<(), Refusal> {
    let Context { node, kernel, variables } = context;
    if allocation.gpus.is_empty() {
        return Ok(());
    }
    if let Some(order) = grant.gpus.as_ref().and_then(|_| context.shown_order_of(&allocation.gpus))
    {
        allocation.gpu_order = order;
        return Ok(());
    }
    let unspent =
        |name: &str| variables.raw(name).filter(|_| !grant.spent_variables.contains(&name));
    let Some((visible, variable)) = inherited_in_order(node, &kernel.gpus, &unspent)? else {
        return Ok(());
    };
    let (granted, source) = (&allocation.gpus.clone(), &allocation.sources.gpus);
    let left: Vec<NodeIndex> =
        granted.iter().copied().filter(|gpu| visible.contains(gpu)).collect();
    if visible.iter().any(|gpu| !granted.contains(gpu)) {
        let (shown, given) = (named_gpus(&visible), named_gpus(granted));
        let both = format!("{variable} names {shown}, but {source} gives {given}");
        if left.is_empty() {
            return Err(Refusal::bad_job(both).remedy(format!(
                "do not set {variable}: steprun sets it for each task, from the job's GPUs"
            )));
        }
        if !grant.within_task {
            allocation
                .notices
                .push(Notice::warning(format!("{both}; using {}", named_gpus(&left))));
        }
    }
    if left != *granted {
        allocation.notices.extend(context.lost_entries(variable, &visible));
        allocation.sources.gpus = format!("{source}, narrowed by {variable}");
        allocation.narrowed_by = Some(variable);
        allocation.gpus = left;
    }
    (allocation.names_gpus, allocation.gpu_order) = (true, visible);
    Ok(())
}

fn settle_memory(allocation: &mut Job, grant: &Grant, Context { node, .. }: Context) {
    let Some(Fact { value: granted, source }) = &grant.memory else { return };
    allocation.memory = Some(*granted);
    allocation.sources.memory = Some(source.clone());
    if let Some(installed) = node.memory.filter(|installed| installed < granted) {
        let (more, less) = (granted.rounded(), installed.rounded());
        let both = format!("{source} gives {more} of memory, but this node has {less}");
        allocation.notices.push(Notice::warning(both));
        allocation.memory = Some(installed);
        allocation.sources.memory = Some(format!("{source}, narrowed to the node's"));
    }
}
