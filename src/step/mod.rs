//! One step from its inputs to its exit status: the stages, in order.
#![forbid(unsafe_code)]

mod account;
mod commands;
mod details;
mod mpi;
mod nodes;
mod options;
mod per_rank;
mod processes;
mod rehearsal;
mod srun;
mod start;
mod tasks;
mod waves;

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::unistd::getuid;

use self::mpi::{Mpi, Peers};
use self::nodes::Span;
use crate::allocation::{Allocation, AllocationFile, Truth, User};
use crate::config::{Config, Confine, DeviceScope, Visible};
use crate::confine::Host;
use crate::environment::World;
use crate::hold::{Applicant, Ledger, Ticket};
use crate::launch::targets::Targets;
use crate::message::{Notice, Refusal, Voice};
use crate::node::Node;
use crate::outer::{self, Meeting, Spread};
use crate::plan::{self, Enforceable, Held, Inputs, NoPlan, Plan};
use crate::report::{self, status::StatusStream};
use crate::request::Request;
pub use options::{InputFlags, Options, StepFlags};

/// A step that has its plan, and holds what it needs.
struct Step<'a> {
    options: &'a Options,
    targets: Targets,
    config: &'a Config,
    node: &'a Node,
    allocation: &'a Allocation,
    plan: Plan,
    world: World,
    peers: Peers,
    status: &'a StatusStream,
    voice: Voice,
    ticket: Ticket,
}

/// Returns the exit status. A step's keeper returns from this too, as a process of its own.
pub fn run(options: &Options, file: Option<AllocationFile>, status: &StatusStream) -> Result<u8> {
    let voice = options.voice();
    let spread = Spread::received()?;
    // From here on, a refusal reaches the step's other nodes.
    let meeting = if spread.is_some() { Meeting::join()? } else { None };
    let targets = Targets::parse(&options.task)?;
    let config = load_config(options, file.as_ref().and_then(|file| file.user.as_ref()))?;
    let (mut node, truth) = match &options.inputs.topology {
        Some(path) => (Node::load(path)?, Truth::Described),
        None if options.parallel.per_rank => {
            (Node::discover(config.gpus.as_deref())?, outer::truth())
        }
        None => (Node::discover(config.gpus.as_deref())?, Truth::Process),
    };
    if truth == Truth::Described && config.gpus.as_ref().is_some_and(|gpus| !gpus.is_empty()) {
        voice.say(&Notice::note("the config's [[gpu]] entries do not apply to a described node"));
    }
    let mut allocation = Allocation::find(&node, file, truth)?;
    spread.iter().for_each(|spread| spread.restore_defaults(&mut allocation));
    if !options.parallel.per_rank {
        voice.say_all(node.notices.iter().chain(&allocation.notices));
    }
    let request = Request::new(&options.placement, &allocation.inherited)?;
    details::learn(&mut node, &allocation, &config, &request, voice)?;
    if options.parallel.per_rank {
        return per_rank::run(options, &config, &node, &allocation, request);
    }

    let inputs = |enforceable| Inputs {
        node: &node,
        allocation: &allocation,
        config: &config,
        request: &request,
        enforceable,
    };
    let nothing;
    if truth == Truth::Described {
        nothing = Enforceable::nothing("the node is only described");
        let span = Span::settle(options, inputs(&nothing), None)?;
        return show(
            options,
            Inputs { request: &span.request, ..inputs(&nothing) },
            &Held::default(),
        );
    }
    let host = probe(&config, &node, &allocation);
    let span = Span::settle(options, inputs(&host.enforceable), spread)?;
    let inputs = Inputs { request: &span.request, ..inputs(&host.enforceable) };
    let state_dir = config.state_dir.as_deref();
    if options.is_dry_run() {
        return show(options, inputs, &Ledger::peek(state_dir, &allocation, &node)?);
    }

    ensure_can_launch(options, &allocation)?;
    let applicant = Applicant {
        name: options.step_name(),
        uid: allocation.user.as_ref().map_or(getuid().as_raw(), |user| user.uid),
        patience: options.step.immediate.map(|seconds| Duration::from_secs(seconds.into())),
    };
    let ledger = Ledger::open(state_dir, &allocation)?;
    let before_waiting = || match allocation.user {
        Some(_) => Ok(()),
        None => {
            let plan = idle_plan(inputs)?;
            rehearsal::rehearse(options, &targets, &plan, &span.world(&plan))
        }
    };
    let planner = |held: &Held| plan::plan(inputs, held);
    let (ticket, plan) = ledger.admit(&node, &applicant, voice, planner, &before_waiting)?;
    let astray = mpi::devices_astray(options, &config, &plan);
    voice.say_all(plan.notices.iter().chain(&span.sharing(&plan)).chain(&astray));
    if options.step.verbose > 0 {
        report::plan::table(&plan).lines().for_each(|line| voice.say(&Notice::detail(line)));
    }
    status.plan(&ticket.step_id, &allocation, &plan);

    let world = span.world(&plan);
    let peers =
        Peers::gather(options.parallel.mpi, span.outer, span.nodes, plan.tasks.len(), meeting)?;
    peers.ensure_outputs_safe(options, &targets, span.nodes)?;
    let (config, node, allocation) = (&config, &node, &allocation);
    processes::run(
        Step {
            options,
            targets,
            config,
            node,
            allocation,
            plan,
            world,
            peers,
            status,
            voice,
            ticket,
        },
        &host,
    )
}

fn load_config(options: &Options, user: Option<&User>) -> Result<Config> {
    let file = options.inputs.config.as_deref();
    let mut config = match user {
        _ if options.inputs.topology.is_some() => Config::load_alone(file)?,
        Some(_) if getuid().is_root() => Config::load_as_root(file)?,
        _ => Config::load(file)?,
    };
    if let Some(user) = user {
        config.apply_variables(|name| user.env.get(name).map(Into::into))?;
    }
    if options.parallel.mpi == Mpi::Torch && options.policy.gpu_visible.is_none() {
        config.apply_flag("gres.visible", "--mpi=torch", Some(Visible::Step))?;
    }
    config.apply_flags(&options.policy)?;
    config.confine.required &= options.inputs.topology.is_none();
    Ok(config)
}

fn probe(config: &Config, node: &Node, allocation: &Allocation) -> Host {
    let devices = if node.gpus.is_empty() { DeviceScope::None } else { config.confine.devices };
    let host = Host::probe(&Confine { devices, ..config.confine.clone() });
    match &allocation.user {
        Some(user) => host.closed_to(user.uid),
        None => host,
    }
}

fn ensure_can_launch(options: &Options, allocation: &Allocation) -> Result<()> {
    ensure!(
        !options.step.json,
        Refusal::new("--json prints the plan of a dry run")
            .remedy("add --dry-run, or use --status-fd")
    );
    ensure!(
        !options.command.is_empty(),
        Refusal::new("there is no command to run")
            .remedy("name one, or see the plan with --dry-run")
    );
    ensure!(
        allocation.user.is_none() || getuid().is_root(),
        Refusal::new("the allocation names a user, and only root can run as another")
            .remedy("leave \"user\" out")
    );
    Ok(())
}

/// The plan for a job in which no step holds anything.
fn idle_plan(inputs: Inputs<'_>) -> Result<Plan, Refusal> {
    plan::plan(inputs, &Held::default()).map_err(|no_plan| match no_plan {
        NoPlan::Refused(refusal) => refusal,
        NoPlan::Busy(_) => Refusal::new("the step does not fit even an idle job"),
    })
}

/// `--dry-run`.
fn show(options: &Options, inputs: Inputs<'_>, held: &Held) -> Result<u8> {
    let voice = options.voice();
    let plan = match plan::plan(inputs, held) {
        Ok(plan) => plan,
        Err(NoPlan::Refused(refusal)) => bail!(refusal),
        Err(NoPlan::Busy(_)) => {
            let plan = idle_plan(inputs)?;
            voice.say(&Notice::note(
                "this step would wait for others; this is its plan for an idle job",
            ));
            plan
        }
    };
    let text = match options.step.json {
        true => serde_json::to_string_pretty(&report::plan::json(inputs.allocation, &plan))? + "\n",
        false => {
            let picture = report::picture::draw(inputs.node, Some((inputs.allocation, &plan)));
            format!("{picture}\n{}", report::plan::table(&plan))
        }
    };
    io::stdout().write_all(text.as_bytes())?;
    voice.say_all(plan.notices.iter().chain(&mpi::devices_astray(options, inputs.config, &plan)));
    Ok(0)
}
