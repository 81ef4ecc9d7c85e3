//! Checks what a manager granted against the kernel and the inherited visibility variables. The
//! checks can only take CPUs, GPUs and memory away from the job.

use anyhow::Result;
use steprun_plan::message::{Notice, Refusal, counted};
use steprun_plan::node::{NodeIndex, named_gpus};
use steprun_plan::units::CpuSet;

use super::grant::{Grant, spell_cpus};
use super::{Context, Job};
use crate::fact::Fact;
use crate::machine::forbidden_file;
use crate::machine::inherited::inherited_in_order;

const MAX_JOB_ID_BYTES: usize = 200;

/// Returns a job with those CPUs, GPUs and memory in `grant` that this process can really use.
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
    if let Some(job) = grant.job {
        allocation.job = Some(job.value);
        allocation.sources.job = Some(job.source);
    }
    allocation.nodes = grant.nodes.as_ref().map_or(1, |nodes| nodes.value);
    allocation.sources.nodes = grant.nodes.map(|nodes| nodes.source);
    allocation.manager = grant.manager;
    allocation.inherited = grant.inherited;
    allocation.parent_step = grant.parent_step;
    allocation.notices.extend(grant.notices);
    Ok(allocation)
}

/// Refuses a job id that would not be safe in a file name or a report.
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

/// Gives the job those of its granted CPUs that the kernel allows this process.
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
    let online = node.cpus();
    if granted.is_empty() {
        return Err(Refusal::bad_job(format!("{source} gives the job no CPU")));
    }
    if !granted.is_subset(&online) {
        return Err(Refusal::bad_job(cpu_mismatch(source, granted, "this node", &online))
            .remedy("use the kernel's CPU numbers, which `stepctl node` shows"));
    }
    allocation.cpus = granted & &kernel.cpus;
    allocation.sources.cpus = source.clone();
    if allocation.cpus.is_empty() {
        return Err(Refusal::bad_job(cpu_mismatch(
            source,
            granted,
            kernel.cpus_source,
            &kernel.cpus,
        ))
        .remedy("start steprun on the job's CPUs: it never widens what it was given"));
    }
    if allocation.cpus != *granted {
        allocation.sources.cpus = format!("{source}, narrowed by {}", kernel.cpus_source);
        if !grant.within_task {
            let both = cpu_mismatch(source, granted, kernel.cpus_source, &kernel.cpus);
            let left = spell_cpus(&allocation.cpus);
            allocation.notices.push(Notice::warning(format!("{both}; using {left}")));
        }
    }
    Ok(())
}

/// Returns a message which says that `source` and `other` disagree about the job's CPUs.
fn cpu_mismatch(source: &str, granted: &CpuSet, other: &str, other_cpus: &CpuSet) -> String {
    format!("{source} gives {}, but {other} has {}", spell_cpus(granted), spell_cpus(other_cpus))
}

/// Limits the job to a number of CPUs, if the manager granted fewer than this process may use.
fn settle_cpu_count(
    allocation: &mut Job,
    grant: &Grant,
    Context { node, .. }: Context,
) -> Result<()> {
    let Some(Fact { value: count, source }) = &grant.cpu_count else { return Ok(()) };
    let cpus = &allocation.cpus.clone();
    let gives = format!("{source} gives {}", counted(*count, "CPU"));
    if *count > cpus.len() && !grant.within_task {
        let other = &allocation.sources.cpus;
        let left = spell_cpus(cpus);
        allocation.notices.push(Notice::warning(format!("{gives}, but {other} has only {left}")));
    }
    // Sites often count a core as one CPU, and bind the job to all the hardware threads of each
    // core.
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

/// Gives the job its granted GPUs, and refuses if this process cannot open one of them.
fn settle_gpus(
    allocation: &mut Job,
    grant: &Grant,
    Context { node, kernel, .. }: Context,
) -> Result<(), Refusal> {
    // A device filter or a container hides GPUs on purpose. A device file whose mode keeps the user
    // out is more often a mistake, so a job that can open no GPU for that reason gets a warning.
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
    let Fact { value: mut gpus, source } =
        grant.gpus.clone().unwrap_or_else(|| Fact::new(kernel.gpus.clone(), kernel.gpus_source));
    gpus.sort_unstable();
    gpus.dedup();
    // A granted GPU that cannot be opened is not just left out, since the indices in a --gpu-bind
    // list would then mean other GPUs. A GPU with a known fault is kept here, and a step that needs
    // that GPU is refused later.
    if gpus.iter().any(|&gpu| !kernel.gpus.contains(&gpu) && node[gpu].fault.is_none()) {
        let granted = named_gpus(&gpus);
        let open = named_gpus(&kernel.gpus);
        return Err(Refusal::bad_job(format!(
            "{source} gives {granted}, but this process can open {open}"
        ))
        .remedy("compare the manager's numbers with `stepctl node`, and check the device files"));
    }
    allocation.gpus = gpus;
    allocation.sources.gpus = source;
    Ok(())
}

/// Takes from the job the GPUs that an inherited variable such as `CUDA_VISIBLE_DEVICES` hides.
fn narrow_to_visible(allocation: &mut Job, grant: &Grant, context: Context) -> Result<(), Refusal> {
    let Context { node, kernel, variables } = context;
    if allocation.gpus.is_empty() {
        return Ok(());
    }
    if grant.gpus.is_some()
        && let Some(order) = context.shown_order_of(&allocation.gpus)
    {
        allocation.gpu_order = order;
        return Ok(());
    }
    let lookup = |name: &str| {
        if grant.ignored_variables.contains(&name) { None } else { variables.raw(name) }
    };
    let Some((visible, variable)) = inherited_in_order(node, &kernel.gpus, &lookup)? else {
        return Ok(());
    };
    let granted = &allocation.gpus.clone();
    let source = &allocation.sources.gpus;
    let left: Vec<NodeIndex> =
        granted.iter().copied().filter(|gpu| visible.contains(gpu)).collect();
    if visible.iter().any(|gpu| !granted.contains(gpu)) {
        let shown = named_gpus(&visible);
        let given = named_gpus(granted);
        let both = format!("{variable} names {shown}, but {source} gives {given}");
        if left.is_empty() {
            return Err(Refusal::bad_job(both).remedy(format!(
                "do not set {variable}: steprun sets it for each task, from the step's GPUs"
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
    allocation.names_gpus = true;
    allocation.gpu_order = visible;
    Ok(())
}

/// Gives the job its granted memory, up to what the node has installed.
fn settle_memory(allocation: &mut Job, grant: &Grant, Context { node, .. }: Context) {
    let Some(Fact { value: granted, source }) = &grant.memory else { return };
    allocation.memory = Some(*granted);
    allocation.sources.memory = Some(source.clone());
    if let Some(installed) = node.memory.filter(|installed| installed < granted) {
        let more = granted.rounded();
        let less = installed.rounded();
        let both = format!("{source} gives {more} of memory, but this node has {less}");
        allocation.notices.push(Notice::warning(both));
        allocation.memory = Some(installed);
        allocation.sources.memory = Some(format!("{source}, narrowed to the node's"));
    }
}
