//! `--per-rank`: each rank that mpirun or srun starts on a node works out the same placement, binds
//! itself to its own CPUs and GPUs, and execs its program.

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::SigSet;
use steprun_discover::job::{Job, gpus_in_tres};
use steprun_ledger::stable_hash;
use steprun_plan::message::{Level, Notice, Refusal, counted};
use steprun_plan::request::{Request, asked};
use steprun_plan::{Enforceable, Plan};

use super::dry_run;
use crate::containers::variables::{needs_copies, of_task};
use crate::exec::environment::StepVariables;
use crate::exec::launch::child::Image;
use crate::exec::launch::export::Environment;
use crate::exec::launch::program::Program;
use crate::exec::{commands, container_tasks, in_place};
use crate::multinode::World;
use crate::multinode::outer::{self, Outer, SRUN};
use crate::multinode::parallel::Peers;
use crate::spec::{Mpi, StepSpec};
use crate::step::Step;
use crate::step::admit::{Admission, AdmittedInPlace, notices};
use crate::step::facts::Facts;

/// Becomes the program of this process's rank. Returns only from a dry run, or with an error.
pub fn run(mut step: Step<'_>) -> Result<u8> {
    let Step { spec, facts, .. } = step;
    let Facts { node, allocation, .. } = facts;
    ensure_needs_no_supervisor(spec, facts)?;
    let outer = if spec.inputs.topology.is_some() { None } else { Outer::find(allocation)? };
    let local_rank = outer.and_then(|outer| outer.local_rank);

    // Every rank plans for all the ranks on its node, so that they agree without talking.
    let mut request = facts.request.clone();
    let mut refusal_if_tasks_differ = None;
    if let (Some(outer), Some(_)) = (&outer, local_rank) {
        request.narrow_to_node(ranks_here(outer, &request)?, 1)?;
        refusal_if_tasks_differ = outer.ensure_node_is_whole(allocation)?;
    }
    let enforceable = Enforceable::nothing("--per-rank makes no cgroup");
    let is_first_rank = local_rank.unwrap_or(0) == 0;
    if is_first_rank {
        step.logger.say_all(facts.notices());
    } else {
        step.logger.level = Level::Warning;
    }
    if spec.is_dry_run() {
        return if is_first_rank { dry_run::show(step, &request, &enforceable) } else { Ok(0) };
    }

    let (Some(outer), Some(local_rank)) = (outer, local_rank) else {
        let cause = "--per-rank needs a local rank from the launcher that started steprun";
        let remedy =
            "run it under mpirun, mpiexec, srun or flux run; or drop --per-rank, and use -n";
        bail!(Refusal::bad_launcher(cause).remedy(remedy));
    };
    spec.ensure_can_launch()?;
    outer.ensure_daemon_is_not_confined(&request, outer.copies_here())?;
    let admission = Admission::new(step, &request, &enforceable)
        .map_err(|refusal| outer.with_advice(refusal, node, allocation))?;
    let idle_plan = admission.idle_plan();
    if let Some(refusal) = refusal_if_tasks_differ
        && idle_plan.tasks.iter().any(|task| task.gpus != idle_plan.gpus)
    {
        bail!(refusal);
    }

    let AdmittedInPlace { plan, ticket, lineage } =
        admission.admit_in_place(launch_name(&outer))?;
    if let Some(ticket) = ticket {
        in_place::leave_hold_with_keeper(ticket)?;
    }
    if is_first_rank {
        notices::announce(
            step,
            &request,
            &plan,
            warning_of_lost_default(&outer, allocation, &request),
        )?;
    } else {
        notices::check_memory_nodes(&request, &plan)?;
    }
    become_task(step, &plan, &lineage, outer, local_rank)
}

/// Returns a name that all the ranks of one mpirun or srun on this node work out alike, and that no
/// other launch has. The ranks reserve their GPUs and CPUs together under that name.
fn launch_name(outer: &Outer) -> String {
    let identity = outer.identity();
    let common_ancestor = match outer.launcher.daemon() {
        Some(daemon) => Some(daemon.id),
        None if identity.is_none() => Some(std::os::unix::process::parent_id()),
        None => None,
    };
    // The name that the ranks share includes their PID namespace, because the process id in that
    // name is unique only within the namespace.
    let namespace = match common_ancestor {
        Some(_) => std::fs::read_link("/proc/self/ns/pid").ok(),
        None => None,
    };
    format!("{:016x}", stable_hash(&format!("{identity:?} {common_ancestor:?} {namespace:?}")))
}

/// Gives this process the CPUs and variables of its task in `plan`, and execs the task's program.
fn become_task(
    step: Step<'_>,
    plan: &Plan,
    lineage: &str,
    outer: Outer,
    local_rank: usize,
) -> Result<u8> {
    let Step { spec, facts, .. } = step;
    let task = &plan.tasks[local_rank];
    let mut inherited = commands::enter_surroundings(spec, None)?;
    let mut program = Program::find(&spec.command, inherited.get("PATH"))?;
    if let Some(list) = &spec.task.export {
        inherited.export(list, &task.env)?;
    }
    if let Some(lost) = outer.contact_variables().find(|name| inherited.get(name).is_none()) {
        let cause =
            format!("--export drops {lost}, so each rank would run as a program of its own");
        bail!(Refusal::bad_launcher(cause).remedy("with --per-rank, begin the list with ALL"));
    }

    let ranks_here = plan.tasks.len();
    let all_ranks = outer.size.or(facts.request.nodes().map(|nodes| nodes * ranks_here));
    let is_torch = spec.parallel.mpi == Mpi::Torch;
    ensure!(
        all_ranks.is_some() || !is_torch,
        Refusal::bad_launcher(format!(
            "{} does not say how many ranks there are, for WORLD_SIZE",
            outer.launcher.name
        ))
        .remedy("give the number of nodes with -N")
    );
    let tasks = all_ranks.unwrap_or(ranks_here);
    // The ranks connect to each other first, so that a refusal in one rank from here on reaches the
    // others.
    let peers = Peers::gather_as_rank(spec.parallel.mpi, outer, tasks)?;
    let (node_rank, nodes) = if is_torch {
        let stated = facts.request.nodes();
        outer.node_among_nodes(
            &facts.allocation,
            stated,
            (ranks_here, tasks),
            peers.meets_others(),
        )?
    } else {
        (outer.node_rank.unwrap_or(0), outer.nodes.unwrap_or(1))
    };
    let world = World { nodes, node_rank, first_rank: outer.rank.wrapping_sub(local_rank), tasks };
    peers.ensure_one_world(&world)?;

    let step_id = match outer::number(&["SLURM_STEP_ID"])? {
        Some(id) if outer.launcher.name == SRUN => id.to_string(),
        _ => "0".into(),
    };
    // The MPI library of ranks that mpirun or srun has started reads Slurm's variables, so steprun
    // must not rewrite them.
    let allocation = &Job { slurm: None, ..facts.allocation.clone() };
    let node = &facts.node;
    let of_step =
        StepVariables { node, allocation, plan, world: &world, step_id: &step_id, lineage };
    let mut changes = Environment::from_pairs(of_step.with_peers(local_rank, &peers, &inherited))?;
    let with_copies = needs_copies(&spec.command, node, &allocation.openable_gpus, plan, task);
    changes.extend(of_task(node, task, with_copies))?;
    if all_ranks.is_none() {
        changes.set("STEPRUN_NTASKS".as_ref(), None)?;
    }
    if let Some(containers) = container_tasks::prepare(step, plan, &step_id)? {
        program = program.with_words(&containers.commands[local_rank])?;
        if let Some(guard) = containers.guard {
            guard.leave_to_program()?;
        }
    }

    in_place::pin(task).with_context(|| format!("rank {}", outer.rank))?;
    peers.together(None, || Ok(()))?;
    let errno = Image::new(&program, inherited.with(changes)).exec(&SigSet::thread_get_mask()?);
    Err(program.rejected(errno).into())
}

/// Returns how many ranks mpirun, srun or their like has started on this node.
fn ranks_here(outer: &Outer, request: &Request) -> Result<usize> {
    let name = outer.launcher.name;
    let stated = asked(&request.tasks_per_node).map(|tasks| tasks.value);
    let remedy =
        format!("give steprun --ntasks-per-node, as the most ranks that {name} puts on a node");
    let Some(ranks) = stated.or(outer.local_size) else {
        let cause = format!("{name} did not say how many ranks it started on this node");
        bail!(Refusal::bad_launcher(cause).remedy(remedy));
    };
    let needed = outer.local_rank.unwrap_or(0) + 1;
    ensure!(
        (needed..=steprun_plan::limits::MAX_TASKS).contains(&ranks),
        Refusal::bad_launcher(format!(
            "this is local rank {}, on a node taken to have {}",
            needed - 1,
            counted(ranks, "rank")
        ))
        .remedy(remedy)
    );
    if let Some(tasks) =
        asked(&request.tasks).filter(|it| it.value != ranks && Some(it.value) != outer.size)
    {
        let cause = format!("{tasks}, but {name} started {} on this node", counted(ranks, "rank"));
        bail!(
            Refusal::bad_launcher(cause)
                .remedy(format!("with --per-rank, give -n to {name} alone"))
        );
    }
    if let Some(gpus) = &request.gpus
        && outer.size != outer.local_size
    {
        let cause = format!("{gpus} counts over all nodes, and --per-rank plans each by itself");
        bail!(Refusal::bad_launcher(cause).remedy("use --gpus-per-node or --gpus-per-task"));
    }
    Ok(ranks)
}

/// In a Slurm job, mpirun's daemon on each node is a task of `srun`, so the job's `--gpus-per-task`
/// applies to the daemon and not to each rank. Returns a warning if the ranks lose a binding that way.
fn warning_of_lost_default(outer: &Outer, allocation: &Job, request: &Request) -> Option<Notice> {
    let in_step = allocation.slurm.as_ref().is_some_and(|job| job.within_step);
    let by_task = outer::variable("SLURM_GPUS_PER_TASK").is_some()
        || outer::variable("SLURM_TRES_PER_TASK").is_some_and(|list| gpus_in_tres(&list).is_some());
    let binds = request.gpus_per_task.is_some()
        || request.tasks_per_gpu.is_some()
        || request.gpu_bind.is_some();
    if !in_step || !by_task || binds || outer.copies_here() == 1 {
        return None;
    }
    Some(Notice::warning(format!(
        "Slurm applied the job's --gpus-per-task to {}'s daemon, so this node's ranks all have \
             {}; ask for the job with --gpus-per-node, and give --gpus-per-task to steprun",
        outer.launcher.name,
        counted(allocation.gpus.len(), "GPU")
    )))
}

/// Refuses the flags that need a steprun to stay running beside the task, since with `--per-rank`
/// steprun execs the task's program.
fn ensure_needs_no_supervisor(spec: &StepSpec, facts: &Facts) -> Result<(), Refusal> {
    let StepSpec { task, ending, step, inputs, parallel, .. } = spec;
    let flags = [
        ("--label", task.label),
        ("--output", task.output.is_some()),
        ("--error", task.error.is_some()),
        ("--input", task.input.is_some()),
        ("--open-mode", task.open_mode.is_some()),
        ("--unbuffered", task.unbuffered),
        ("--pty", task.pty),
        ("--multi-prog", task.multi_prog),
        ("--task-prolog", task.task_prolog.is_some()),
        ("--task-epilog", task.task_epilog.is_some()),
        ("--time", ending.time.is_some()),
        ("--kill-on-bad-exit", ending.kill_on_bad_exit.is_some()),
        ("--wait", ending.wait.is_some()),
        ("--grace", ending.grace.is_some()),
        ("--signal", ending.signal.is_some()),
        ("--report", step.report),
        ("a part of a GPU", facts.request.gpu_part.is_some()),
        ("--status-fd", inputs.status_fd.is_some()),
        ("--mpi=pmi2", parallel.mpi == Mpi::Pmi2),
        ("--mpi=pmix", parallel.mpi == Mpi::Pmix),
        ("the allocation's user", facts.user.is_some()),
    ];
    let given: Vec<&str> =
        flags.iter().filter(|(_, given)| *given).map(|(flag, _)| *flag).collect();
    if given.is_empty() {
        return Ok(());
    }
    let cause = format!("--per-rank leaves no steprun running to see to {}", given.join(", "));
    Err(Refusal::bad_launcher(cause).remedy("leave that to the outer launcher, or drop --per-rank"))
}
