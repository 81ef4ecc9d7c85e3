//! `--per-rank`: every rank on a node makes the same plan, takes its own part, and execs.

pub mod keeper;

use std::ffi::CString;

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::signal::SigSet;
use steprun_discover::job::Job;
use steprun_discover::machine::driver;
use steprun_ledger::{HoldRequest, stable_hash};
use steprun_plan::message::{Level, Notice, Refusal, counted};
use steprun_plan::request::{Request, asked};
use steprun_plan::{Enforceable, Held, NoPlan, Plan};
use steprun_sys::process;

use crate::containers::guard::Guard;
use crate::containers::variables::{needs_copies, of_task};
use crate::exec::commands;
use crate::exec::environment::{self, World};
use crate::exec::launch::child;
use crate::exec::launch::export::Environment;
use crate::exec::launch::program::Program;
use crate::multinode::outer::{self, Outer, SRUN};
use crate::multinode::parallel::Peers;
use crate::render::logger::Logger;
use crate::spec::{Mpi, StepSpec};
use crate::step::admit::dry_run::show;
use crate::step::admit::{
    CheckedPlanner, announce, ensure_can_launch, hold_request, ledger, preflight,
};
use crate::step::facts::Facts;

/// Returns only from a dry run, or with an error.
pub fn run(spec: &StepSpec, facts: &Facts) -> Result<u8> {
    let (Facts { node, allocation, .. }, mut request) = (facts, facts.request.clone());
    ensure_needs_no_supervisor(spec, facts)?;
    let outer = if spec.inputs.topology.is_some() { None } else { Outer::find(allocation)? };
    let local_rank = outer.and_then(|outer| outer.local_rank);
    let mut may_be_split = None;
    if let Some(outer) = outer.as_ref().filter(|_| local_rank.is_some()) {
        request.narrow_to_node(ranks_here(outer, &request)?, 1)?;
        may_be_split = outer.ensure_node_is_whole(allocation)?;
    }
    let enforceable = &Enforceable::nothing("--per-rank makes no cgroup");
    let inputs = facts.inputs(&request, enforceable);
    let speaks = local_rank.unwrap_or(0) == 0;
    if speaks {
        spec.logger().say_all(node.notices.iter().chain(&allocation.notices));
    }
    if spec.is_dry_run() {
        return if speaks { show(spec, facts, inputs) } else { Ok(0) };
    }

    let Some((outer, rank)) = outer.zip(local_rank) else {
        bail!(
            Refusal::bad_launcher(
                "--per-rank needs a local rank from the launcher that started steprun"
            )
            .remedy(
                "run it under mpirun, mpiexec, srun or flux run; or drop --per-rank, and use -n"
            )
        );
    };
    ensure_can_launch(spec)?;
    outer.ensure_daemon_is_not_confined(&request, outer.copies_here())?;
    let planner =
        CheckedPlanner::new(facts, inputs).map_err(|it| outer.with_advice(it, node, allocation))?;
    let plan = planner.idle();
    if let Some(refusal) = may_be_split
        && plan.tasks.iter().any(|task| task.gpus != plan.gpus)
    {
        bail!(refusal);
    }
    let (plan, lineage) = plan_beside_others(spec, facts, &planner, &outer, speaks)?;
    if speaks {
        announce(spec, facts, &request, &plan, lost_default(&outer, allocation, &request))?;
    }
    preflight::check_memory_nodes(&request, &plan)?;
    become_task(spec, facts, &plan, &lineage, outer, rank)
}

/// Takes the hold that the plan for an idle job has, if any. Also returns the ledger's lineage.
fn plan_beside_others(
    spec: &StepSpec,
    facts: &Facts,
    planner: &CheckedPlanner,
    outer: &Outer,
    speaks: bool,
) -> Result<(Plan, String)> {
    let ledger = ledger(facts)?;
    let request = HoldRequest { launch: Some(launch_name(outer)), ..hold_request(spec) };
    if planner.idle().hold.is_empty() {
        driver::release();
        // With no record to share, the ranks must plan from as little as can change between them.
        let by_other_users = ledger.held_now(facts.uid()).unwrap_or_default().by_other_users;
        return match planner.beside(&Held { by_other_users, ..Held::default() }) {
            Ok(plan) => Ok((plan, ledger.lineage())),
            Err(NoPlan::Refused(refusal)) => bail!(refusal),
            Err(NoPlan::Busy(_)) => bail!(Refusal::busy("other users hold what this rank needs")),
        };
    }
    let level = if speaks { spec.logger().level } else { Level::Warning };
    let logger = Logger { level, ..spec.logger() };
    let (ticket, plan) = planner.hold(&request, logger, &|_| Ok(()))?;
    let lineage = ticket.lineage();
    keeper::start(ticket)?;
    Ok((plan, lineage))
}

/// The same for all the ranks of this launch on this node, and for no other's.
fn launch_name(outer: &Outer) -> String {
    let identity = outer.identity();
    let daemon = outer.launcher.daemon().map(|daemon| daemon.id);
    let process = daemon.or(identity.is_none().then(std::os::unix::process::parent_id));
    let namespace = process.and_then(|_| std::fs::read_link("/proc/self/ns/pid").ok());
    format!("{:016x}", stable_hash(&format!("{identity:?} {process:?} {namespace:?}")))
}

fn become_task(
    spec: &StepSpec,
    facts: &Facts,
    plan: &Plan,
    lineage: &str,
    outer: Outer,
    rank: usize,
) -> Result<u8> {
    let mut inherited = commands::enter_surroundings(spec, None)?;
    let mut program = Program::find(&spec.command, inherited.get("PATH"))?;
    if let Some(list) = &spec.task.export {
        inherited.export(list, &plan.tasks[rank].env)?;
    }
    if let Some(lost) = outer.contact_variables().find(|name| inherited.get(name).is_none()) {
        let cause =
            format!("--export drops {lost}, so each rank would run as a program of its own");
        bail!(Refusal::bad_launcher(cause).remedy("with --per-rank, begin the list with ALL"));
    }
    let here = plan.tasks.len();
    let size = outer.size.or(facts.request.nodes().map(|nodes| nodes * here));
    let is_torch = spec.parallel.mpi == Mpi::Torch;
    ensure!(
        size.is_some() || !is_torch,
        Refusal::bad_launcher(format!(
            "{} does not say how many ranks there are, for WORLD_SIZE",
            outer.launcher.name
        ))
        .remedy("give the number of nodes with -N")
    );
    let tasks = size.unwrap_or(here);
    // Met first, so that a refusal from here on reaches the other ranks.
    let peers = Peers::gather_as_rank(spec.parallel.mpi, outer, tasks)?;
    let (node_rank, nodes) = if is_torch {
        let stated = facts.request.nodes();
        outer.node_among_nodes(&facts.allocation, stated, (here, tasks), peers.meets_others())?
    } else {
        (outer.node_rank.unwrap_or(0), outer.nodes.unwrap_or(1))
    };
    let world = World { nodes, node_rank, first_rank: outer.rank.wrapping_sub(rank), tasks };
    peers.ensure_one_world(&world)?;
    let step_id = outer::number(&["SLURM_STEP_ID"])?.filter(|_| outer.launcher.name == SRUN);
    let step_id = &step_id.unwrap_or(0).to_string();
    // Slurm's variables stay the launcher's, whose MPI library reads them.
    let node = &facts.node;
    let allocation = &Job { slurm: None, ..facts.allocation.clone() };
    let step =
        environment::StepVariables { node, allocation, plan, world: &world, step_id, lineage };
    let variables = [step.variables(rank), peers.variables(&step, rank, &inherited)];
    let mut changes = Environment::from_pairs(variables.concat())?;
    let task = &plan.tasks[rank];
    let with_copies = needs_copies(&spec.command, node, &allocation.openable_gpus, plan, task);
    changes.extend(of_task(node, task, with_copies))?;
    if let Some(containers) = crate::step::admit::containers::prepare(spec, facts, plan, step_id)? {
        program = program.with_words(&containers.commands[rank])?;
        containers.guard.map(Guard::leave_to_program).transpose()?;
    }
    if size.is_none() {
        changes.set("STEPRUN_NTASKS".as_ref(), None)?;
    }

    child::place(&plan.tasks[rank]).map_err(|(stage, errno)| {
        anyhow!("rank {} cannot {}: {errno}", outer.rank, stage.action())
    })?;
    peers.together(None, || Ok(()))?;
    child::restore_signals(&SigSet::thread_get_mask()?);
    let arguments = program.arguments.iter().map(CString::as_c_str).collect();
    let errno = process::exec(&program.path, &arguments, &inherited.with(&changes).collect());
    Err(program.rejected(errno).into())
}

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
    if let Some(gpus) = request.gpus.as_ref().filter(|_| outer.size != outer.local_size) {
        let cause = format!("{gpus} counts over all nodes, and --per-rank plans each by itself");
        bail!(Refusal::bad_launcher(cause).remedy("use --gpus-per-node or --gpus-per-task"));
    }
    Ok(ranks)
}

/// In a Slurm job, mpirun's daemons are tasks of `srun`, and so inherit none of the job's shape.
fn lost_default(outer: &Outer, allocation: &Job, request: &Request) -> Option<Notice> {
    let in_step = allocation.slurm.as_ref().is_some_and(|job| job.within_step);
    let by_task = outer::variable("SLURM_GPUS_PER_TASK").is_some()
        || outer::variable("SLURM_TRES_PER_TASK").is_some_and(|list| list.contains("gpu"));
    let binds = request.gpus_per_task.is_some()
        || request.tasks_per_gpu.is_some()
        || request.gpu_bind.is_some();
    (in_step && by_task && !binds && outer.copies_here() > 1).then(|| {
        Notice::warning(format!(
            "Slurm applied the job's --gpus-per-task to {}'s daemon, so this node's ranks all have \
             {}; ask for the job with --gpus-per-node, and give --gpus-per-task to steprun",
            outer.launcher.name,
            counted(allocation.gpus.len(), "GPU")
        ))
    })
}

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
