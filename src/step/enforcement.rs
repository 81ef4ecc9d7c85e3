//! What the kernel will enforce. A step with nothing to be kept from is spared the asking.

use std::cell::OnceCell;

use super::Options;
use super::facts::Facts;
use crate::config::{Confine, DeviceScope, Origin};
use crate::confine::Host;
use crate::plan::{self, Confinement, Enforceable, Held, Inputs, NoPlan, Plan};
use crate::request::Request;

static EVERYTHING: Enforceable = Enforceable { cpus: Ok(()), devices: Ok(()), memory: Ok(()) };
const NOTHING: Confinement = Confinement { cpus: false, devices: DeviceScope::None, memory: None };

pub struct Enforcement<'a> {
    facts: &'a Facts,
    /// Probed before any plan that confines something is made.
    pub host: OnceCell<Host>,
}

impl<'a> Enforcement<'a> {
    pub fn new(options: &Options, facts: &'a Facts) -> Self {
        let Facts { config, node, .. } = facts;
        let must_answer = config.confine.required
            || config.confine.cgroup_parent.is_some()
            || matches!(config.origin("confine.devices"), Some(Origin::Flag(_)))
            || options.shows_plan();
        // A step that needed the node's layout has a part of it, as a rule.
        let host =
            if must_answer || !node.is_outline { probe(facts).into() } else { OnceCell::new() };
        Self { facts, host }
    }

    pub fn inputs(&self) -> Inputs<'_> {
        self.facts.inputs(self.host.get().map_or(&EVERYTHING, |host| &host.enforceable))
    }

    pub fn plan(&self, request: &Request, held: &Held) -> Result<Plan, NoPlan> {
        let attempt = || plan::plan(Inputs { request, ..self.inputs() }, held);
        let outcome = attempt();
        if self.host.get().is_some() || outcome.as_ref().is_ok_and(|it| it.confinement == NOTHING) {
            return outcome;
        }
        self.host.get_or_init(|| probe(self.facts));
        attempt()
    }
}

pub fn probe(Facts { config, node, allocation, .. }: &Facts) -> Host {
    let devices = if node.gpus.is_empty() { DeviceScope::None } else { config.confine.devices };
    let host = Host::probe(&Confine { devices, ..config.confine.clone() });
    match &allocation.user {
        Some(user) => host.closed_to(user.uid),
        None => host,
    }
}
