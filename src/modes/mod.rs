//! One step from its inputs to its exit status: the stages, in order.

pub mod detach;
pub mod per_rank;
pub mod starter;
pub mod sweep;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use steprun_discover::job::AllocationFile;
use steprun_helper::call::FromRoot;
use steprun_ledger::{Calls, HoldRequest, Predecessor, Ticket};
use steprun_plan::message::{Notice, Refusal, RefusalKind};
use steprun_plan::node::named_gpus;
use steprun_plan::{Enforceable, Plan, Planner};

use crate::exec::launch::targets::Targets;
use crate::exec::run::{self, Step};
use crate::exit;
use crate::modes::detach::Side;
use crate::modes::sweep::Reach;
use crate::modes::sweep::items::Items;
use crate::multinode::outer::{NodeBarrier, SrunHandoff};
use crate::multinode::parallel::Peers;
use crate::multinode::parallel::nodes::{NodeLayout, Spread};
use crate::render::status::StatusStream;
use crate::slurm;
use crate::slurm::copy::Start;
use crate::slurm::handover::{Caller, Handover};
use crate::slurm::this_node::{self, Outcome};
use crate::spec::{Item, Mpi, StepSpec};
use crate::step::admit::{admit, dry_run, hold_request, ledger, would_wait_beside_late_gpu};
use crate::step::confine::{Confiner, SlurmLimits};
use crate::step::facts::Facts;
use crate::step::user::User;

/// Returns the exit status. A step's keeper returns from this too, as a process of its own.
pub fn run(
    spec: &mut StepSpec,
    file: Option<AllocationFile>,
    user: Option<User>,
    from_root: Option<FromRoot>,
    start: &Start,
    status: &StatusStream,
) -> Result<u8> {
    let handoff = start.handoff();
    let sweep_from = handoff.and_then(|handoff| handoff.sweep_from.as_deref());
    let mut items = None;
    if spec.sweep.is_sweep() && handoff.is_none() {
        items = Some(Items::read(&spec.sweep).map_err(exit::refused(RefusalKind::BadFlag))?);
    } else if spec.sweep.is_sweep() && sweep_from.is_none() {
        // On the nodes that `srun` has taken an item to, the flags are still the whole sweep's.
        spec.take_item(Item::from_variables().context("srun has lost the item's variables")?);
    }
    ensure!(
        user.is_none() || !(spec.sweep.detach || spec.sweep.is_sweep()),
        Refusal::bad_flag("a manager's call is for one step, which it waits for")
    );
    if spec.sweep.detach && handoff.is_none() && !spec.is_dry_run() {
        match detach::start(spec.logger())? {
            Side::Caller(status) => return Ok(status),
            Side::Step(listener) => spec.listener = listener,
        }
    }
    // From here on, a refusal reaches the step's other nodes.
    let meets_others = matches!(start, Start::Spread(_)) && sweep_from.is_none();
    let barrier = if meets_others { NodeBarrier::join()? } else { None };
    let targets = &Targets::parse(&spec.task)?;
    let facts =
        &Facts::gather(spec, file, user, from_root.as_ref().map(|it| &it.configs), handoff)?;
    detach::prepare(spec, facts)?;
    if spec.parallel.per_rank {
        return per_rank::run(spec, facts);
    }
    let launch_item = |spec: &StepSpec, reach| {
        let read_again = facts.with_late_gpus_tried_again(spec, handoff);
        let facts = read_again.as_ref().unwrap_or(facts);
        launch_within(Launch { spec, targets, facts, status }, reach).unwrap_or_else(|error| {
            spec.logger().error(&error);
            exit::for_error(&error)
        })
    };
    if let Some(coordinators_node) = sweep_from {
        return sweep::serve(spec, facts, coordinators_node, &launch_item);
    }
    match (items, start) {
        (Some(items), _) if spec.is_dry_run() => {
            let reach = sweep::preview(spec, facts, &items)?;
            launch_within(Launch { spec, targets, facts, status }, reach)
        }
        (Some(items), _) => sweep::run(spec, facts, &items, &launch_item),
        (None, Start::HandedOver(handoff, caller)) => {
            take_over(Launch { spec, targets, facts, status }, handoff, caller)
        }
        (None, _) => {
            let mut read_again = None;
            if would_wait_beside_late_gpu(spec, facts) {
                let text = "the other GPUs are busy, so the slow one is asked again";
                spec.logger().say(&Notice::note(text));
                read_again = facts.with_late_gpus_awaited(spec, handoff);
            }
            let facts = read_again.as_ref().unwrap_or(facts);
            launch(Launch { spec, targets, facts, status }, handoff, barrier, from_root)
        }
    }
}

/// What every stage of one step needs.
#[derive(Clone, Copy)]
struct Launch<'a> {
    spec: &'a StepSpec,
    targets: &'a Targets,
    facts: &'a Facts,
    status: &'a StatusStream,
}

/// Decides which nodes the step has and who starts it, and starts it.
fn launch(
    launch: Launch<'_>,
    handoff: Option<&SrunHandoff>,
    barrier: Option<NodeBarrier>,
    from_root: Option<FromRoot>,
) -> Result<u8> {
    let Launch { spec, facts, .. } = launch;
    let mut layout = NodeLayout::settle(spec, facts, handoff.filter(|_| facts.node.live))?;
    if !facts.node.live {
        let nothing = Enforceable::nothing(Enforceable::NO_HOST);
        return dry_run::show(spec, facts, facts.inputs(&layout.request, &nothing));
    }
    let (channel, waiting) = from_root.map(|it| (it.channel, it.waiting)).unzip();
    let mut confiner = Confiner::find(&facts.config, &facts.node, channel)?;

    if let Some(spread) = &layout.spread {
        if !spread.may_stay || slurm::spread::is_sized(facts, spread) {
            return spread_by_srun(launch, confiner, &layout, spread);
        }
        layout = NodeLayout::this_node(facts);
    }
    spec.logger().say_all(&confiner.warning);
    let is_own_step = layout.outer.is_none() && spec.item.is_none();
    if is_own_step && slurm::starts_steps(spec, facts) {
        return start_here_by_srun(launch, confiner, &layout);
    }
    if let Some(handoff) = handoff {
        confiner.by_slurm = handoff.limits.in_force_for(&facts.allocation);
    }
    if spec.is_dry_run() {
        return show_plan(launch, &confiner, &layout);
    }
    let admitted = admit_step(launch, &confiner, &layout, &hold_request(spec))?;
    let peers = meet_peers(launch, &layout, &admitted.1, barrier)?;
    drop(waiting);
    run_tasks(launch, &confiner, &layout, admitted, peers)
}

/// Starts one item of a sweep, or shows the plan that it would have.
fn launch_within(item: Launch<'_>, reach: Reach) -> Result<u8> {
    if reach == Reach::AsAsked {
        return launch(item, None, None, None);
    }
    let Launch { spec, facts, .. } = item;
    let layout = NodeLayout::this_node(facts);
    let confiner = Confiner::find(&facts.config, &facts.node, None)?;
    spec.logger().say_all(&confiner.warning);
    if spec.is_dry_run() {
        return show_plan(item, &confiner, &layout);
    }
    let admitted = admit_step(item, &confiner, &layout, &hold_request(spec))?;
    let peers = meet_peers(item, &layout, &admitted.1, None)?;
    run_tasks(item, &confiner, &layout, admitted, peers)
}

/// Becomes the `srun` that takes the step to its nodes.
fn spread_by_srun(
    launch: Launch<'_>,
    mut confiner: Confiner,
    layout: &NodeLayout,
    spread: &Spread,
) -> Result<u8> {
    let Launch { spec, facts, .. } = launch;
    let call = slurm::spread::call(spec, facts, &confiner, spread)?;
    spec.logger().say(&call.description());
    if spec.is_dry_run() {
        spec.logger().say_all(&slurm::spread::describe(facts, &confiner, spread)?);
        confiner.by_slurm = call.handoff.limits;
        return show_plan(launch, &confiner, layout);
    }
    drop(confiner);
    slurm::spread::exec(spec, &call)
}

/// Admits the step, and has `srun` start a copy on this node that runs it.
fn start_here_by_srun(
    launch: Launch<'_>,
    mut confiner: Confiner,
    layout: &NodeLayout,
) -> Result<u8> {
    let Launch { spec, targets, facts, .. } = launch;
    confiner.by_slurm = this_node::limits(facts, &confiner);
    if spec.is_dry_run() {
        let status = show_plan(launch, &confiner, layout)?;
        let enforceable = confiner.enforceable();
        let plan = Planner::new(facts.inputs(&layout.request, &enforceable))?;
        spec.logger().say(&this_node::call(spec, facts, &confiner, plan.idle())?.description());
        return Ok(status);
    }

    let name = this_node::launch_name();
    let request = HoldRequest { launch: Some(name.clone()), ..hold_request(spec) };
    let arrived = Instant::now();
    let (ticket, plan) = admit_step(launch, &confiner, layout, &request)?;
    let predecessor = Predecessor { step_id: ticket.step_id.clone(), waited: arrived.elapsed() };
    let call = this_node::call(spec, facts, &confiner, &plan)?;
    spec.logger().say(&call.description());
    confiner.disconnect();
    let mut handover = Handover::new(plan, name, predecessor.clone());
    let mut ticket = Some(ticket);
    let second_call = call.with_every_gpu(facts);
    let mut outcome = this_node::run(spec, targets, call, &mut ticket, &mut handover)?;
    if let (Outcome::Declined, Some(call)) = (&outcome, second_call) {
        let text = "no task has started; asking Slurm for the job's GPUs in another way";
        spec.logger().say(&Notice::warning(text));
        outcome = this_node::run(spec, targets, call, &mut ticket, &mut handover)?;
    }
    match outcome {
        Outcome::Ended(status) => return Ok(status),
        Outcome::Declined => return Ok(exit::REFUSED),
        Outcome::NotStarted => drop(ticket),
    }

    // The plan counted on Slurm's limits, so the step is planned again. It keeps its id.
    spec.logger().say(&slurm::without_srun("srun did not start the step"));
    confiner.by_slurm = SlurmLimits::default();
    let request = HoldRequest { predecessor: Some(predecessor), ..hold_request(spec) };
    let admitted = admit_step(launch, &confiner, layout, &request)?;
    let peers = meet_peers(launch, layout, &admitted.1, None)?;
    run_tasks(launch, &confiner, layout, admitted, peers)
}

/// In the copy that `srun` has started on its caller's node: runs the step that the caller admitted.
fn take_over(launch: Launch<'_>, handoff: &SrunHandoff, caller: &Caller) -> Result<u8> {
    let Launch { spec, facts, .. } = launch;
    let Handover { plan, launch: name, predecessor, .. } = &caller.handover;
    ensure!(
        plan.gpus.iter().all(|gpu| facts.allocation.gpus.contains(gpu)),
        Refusal::bad_job(format!(
            "the step is to have {}, and Slurm gave it {}",
            named_gpus(&plan.gpus),
            named_gpus(&facts.allocation.gpus)
        ))
        .remedy("start it with --local, and compare gres.conf with `stepctl node`")
    );
    let mut confiner = Confiner::find(&facts.config, &facts.node, None)?;
    confiner.by_slurm = handoff.limits;

    let request = HoldRequest {
        launch: Some(name.clone()),
        predecessor: Some(predecessor.clone()),
        ..hold_request(spec)
    };
    let say = |notice: &Notice| spec.logger().say(notice);
    let admitted = ledger(facts)?.admit(&request, Calls::saying(&say), |_| Ok(plan.clone()))?;
    facts.finish_with_driver();
    admitted.0.mark_processes();
    caller.say_that_we_hold();

    let layout = NodeLayout::this_node(facts);
    let peers = meet_peers(launch, &layout, plan, None)?;
    run_tasks(launch, &confiner, &layout, admitted, peers)
}

fn show_plan(launch: Launch<'_>, confiner: &Confiner, layout: &NodeLayout) -> Result<u8> {
    let Launch { spec, facts, .. } = launch;
    dry_run::show(spec, facts, facts.inputs(&layout.request, &confiner.enforceable()))
}

fn admit_step(
    launch: Launch<'_>,
    confiner: &Confiner,
    layout: &NodeLayout,
    request: &HoldRequest,
) -> Result<(Ticket, Plan)> {
    let Launch { spec, targets, facts, status } = launch;
    let (ticket, plan) = admit(spec, facts, confiner, layout, targets, request)?;
    status.plan(&ticket.step_id, &facts.allocation, &plan);
    Ok((ticket, plan))
}

fn meet_peers(
    launch: Launch<'_>,
    layout: &NodeLayout,
    plan: &Plan,
    barrier: Option<NodeBarrier>,
) -> Result<Peers> {
    let Launch { spec, targets, facts, .. } = launch;
    let world = layout.world(plan);
    let mpi = spec.parallel.mpi.or(facts.config.mpi);
    // An item is a program of its own, even in a task of an MPI step.
    let is_alone = spec.item.is_some() && world.tasks == 1 && mpi == Mpi::Auto;
    let mpi = if is_alone { Mpi::None } else { mpi };
    let peers = Peers::gather(mpi, layout.outer, layout.nodes, plan.tasks.len(), barrier)?;
    peers.ensure_one_world(&world)?;
    peers.ensure_outputs_safe(spec, targets, layout.nodes)?;
    Ok(peers)
}

fn run_tasks(
    launch: Launch<'_>,
    confiner: &Confiner,
    layout: &NodeLayout,
    (ticket, plan): (Ticket, Plan),
    peers: Peers,
) -> Result<u8> {
    let Launch { spec, targets, facts, status } = launch;
    let world = layout.world(&plan);
    let tasks_by_node = layout.tasks_by_node(&plan);
    let step = Step { spec, targets, facts, plan, world, tasks_by_node, peers, status, ticket };
    run::run(step, confiner)
}
