//! One input to the planner.

use std::cell::RefCell;

use clap::{Args, Command, FromArgMatches};
use steprun::allocation::Allocation;
use steprun::config::Config;
use steprun::node::Node;
use steprun::plan::{self, Enforceable, Held, Inputs, NoPlan, Plan};
use steprun::request::{PlacementFlags, Request};

#[derive(Clone, Debug)]
pub struct Case {
    pub node: Node,
    pub allocation: Allocation,
    pub config: Config,
    pub flags: String,
}

fn parse(flags: &str) -> PlacementFlags {
    thread_local! {
        static PARSER: RefCell<Command> = RefCell::new(PlacementFlags::augment_args(Command::new("steprun")));
    }
    let words = ["steprun"].into_iter().chain(flags.split_whitespace());
    let matches = PARSER.with_borrow_mut(|parser| parser.try_get_matches_from_mut(words));
    PlacementFlags::from_arg_matches(&matches.unwrap()).unwrap()
}

impl Case {
    /// A manager's job that has the whole node.
    pub fn new(node: Node, flags: &str) -> Self {
        let allocation = Allocation {
            manager: Some("file"),
            cpus: node.cpus(),
            gpus: node.gpu_indices().collect(),
            openable_gpus: node.gpu_indices().collect(),
            ..Allocation::default()
        };
        Self { node, allocation, config: Config::default(), flags: flags.into() }
    }

    pub fn example(name: &str, flags: &str) -> Self {
        let path = format!("{}/examples/{name}.json", env!("CARGO_MANIFEST_DIR"));
        Self::new(Node::load(path.as_ref()).unwrap(), flags)
    }

    pub fn with(&self, flags: &str) -> Self {
        Self { flags: flags.into(), ..self.clone() }
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.contains(flag)
    }

    /// On a host that can enforce everything.
    pub fn plan(&self, held: &Held) -> Result<Plan, NoPlan> {
        self.plan_where(&Enforceable { cpus: Ok(()), devices: Ok(()), memory: Ok(()) }, held)
    }

    pub fn request(&self) -> Result<Request, NoPlan> {
        Request::new(&parse(&self.flags), &self.allocation.inherited).map_err(NoPlan::Refused)
    }

    pub fn plan_where(&self, enforceable: &Enforceable, held: &Held) -> Result<Plan, NoPlan> {
        let request = &self.request()?;
        let Self { node, allocation, config, .. } = self;
        plan::plan(Inputs { node, allocation, config, request, enforceable }, held)
    }

    #[track_caller]
    pub fn when_idle(&self) -> Plan {
        self.plan(&Held::default()).unwrap()
    }
}

/// Adds what `plan` holds.
pub fn take(held: &mut Held, plan: &Plan) {
    held.all.cpus |= &plan.hold.cpus;
    held.all.gpus.extend(&plan.hold.gpus);
    held.all.gpus.sort_unstable();
    held.all.memory.0 += plan.hold.memory.0;
}
