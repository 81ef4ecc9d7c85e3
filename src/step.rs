//! One step from its inputs to its exit status: the stages, in order.

use anyhow::{Result, ensure};
use steprun_discover::job::AllocationFile;
use steprun_helper::call::FromRoot;
use steprun_plan::Enforceable;
use steprun_plan::message::{Refusal, RefusalKind};

use crate::admit::{admit, dry_run};
use crate::confine::Confiner;
use crate::detach::{self, Side};
use crate::facts::Facts;
use crate::launch::targets::Targets;
use crate::options::{Item, Mpi, Options};
use crate::outer::{NodeBarrier, SrunHandoff};
use crate::parallel::Peers;
use crate::parallel::nodes::NodeLayout;
use crate::report::status::StatusStream;
use crate::run::{self, Step};
use crate::sweep::items::Items;
use crate::user::User;
use crate::{exit, per_rank, sweep};

/// Returns the exit status. A step's keeper returns from this too, as a process of its own.
pub fn run(
    options: &mut Options,
    file: Option<AllocationFile>,
    user: Option<User>,
    from_root: Option<FromRoot>,
    status: &StatusStream,
) -> Result<u8> {
    let handoff = SrunHandoff::received()?;
    // On the nodes that `srun` has taken an item to, the flags are still the whole sweep's.
    let item = Item::from_variables().filter(|_| handoff.is_some() && options.sweep.is_sweep());
    let items = (options.sweep.is_sweep() && item.is_none()).then(|| Items::read(&options.sweep));
    let items = items
        .transpose()
        .map_err(exit::refused(RefusalKind::BadFlag))?
        .filter(|_| !options.is_dry_run());
    item.into_iter().for_each(|item| options.take_item(item));
    ensure!(
        user.is_none() || !(options.sweep.detach || options.sweep.is_sweep()),
        Refusal::bad_flag("a manager's call is for one step, which it waits for")
    );
    if options.sweep.detach && handoff.is_none() && !options.is_dry_run() {
        match detach::start(options.logger())? {
            Side::Caller(status) => return Ok(status),
            Side::Step(listener) => options.listener = listener,
        }
    }
    // From here on, a refusal reaches the step's other nodes.
    let barrier = if handoff.is_some() { NodeBarrier::join()? } else { None };
    let targets = &Targets::parse(&options.task)?;
    let facts = &Facts::gather(
        options,
        file,
        user,
        from_root.as_ref().map(|it| &it.configs),
        handoff.as_ref(),
    )?;
    detach::prepare(options, facts)?;
    if options.parallel.per_rank {
        return per_rank::run(options, facts);
    }
    let Some(items) = items else {
        return launch(options, targets, facts, (handoff, barrier), from_root, status);
    };
    sweep::run(options, facts, &items, &|options| {
        let outcome = launch(options, targets, facts, (None, None), None, status);
        outcome
            .inspect_err(|it| options.logger().error(it))
            .unwrap_or_else(|it| exit::for_error(&it))
    })
}

fn launch(
    options: &Options,
    targets: &Targets,
    facts: &Facts,
    (handoff, barrier): (Option<SrunHandoff>, Option<NodeBarrier>),
    from_root: Option<FromRoot>,
    status: &StatusStream,
) -> Result<u8> {
    let layout = NodeLayout::settle(options, facts, handoff.filter(|_| facts.node.live))?;
    if !facts.node.live {
        let nothing = Enforceable::nothing(Enforceable::NO_HOST);
        return dry_run::show(options, facts, facts.inputs(&layout.request, &nothing));
    }
    let (channel, waiting) = from_root.map(|it| (it.channel, it.waiting)).unzip();
    let confiner = Confiner::find(&facts.config, &facts.node, channel)?;
    options.logger().say_all(&confiner.warning);
    if options.is_dry_run() {
        return dry_run::show(
            options,
            facts,
            facts.inputs(&layout.request, &confiner.enforceable()),
        );
    }

    let (ticket, plan) = admit(options, facts, &confiner, &layout, targets)?;
    status.plan(&ticket.step_id, &facts.allocation, &plan);
    let (world, mpi) = (layout.world(&plan), options.parallel.mpi.or(facts.config.mpi));
    // An item is a program of its own, even in a task of an MPI step.
    let is_alone = options.item.is_some() && world.tasks == 1 && mpi == Mpi::Auto;
    let mpi = if is_alone { Mpi::None } else { mpi };
    let peers = Peers::gather(mpi, layout.outer, layout.nodes, plan.tasks.len(), barrier)?;
    peers.ensure_one_world(&world)?;
    peers.ensure_outputs_safe(options, targets, layout.nodes)?;
    drop(waiting);
    let tasks_by_node = layout.tasks_by_node(&plan);
    let step = Step { options, targets, facts, plan, world, tasks_by_node, peers, status, ticket };
    run::run(step, &confiner)
}
