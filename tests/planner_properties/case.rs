//! One input to the planner.

use std::panic::catch_unwind;

use steprun_discover::machine::Machine;
use steprun_plan::node::Node;
use steprun_plan::policy::Policy;
use steprun_plan::request::Request;
use steprun_plan::{Allocation, Enforceable, Held, InheritedFlag, Inputs, NoPlan, Plan};

use crate::common::{self, ANYTHING, flags, whole_job};

#[derive(Clone, Debug)]
pub struct Case {
    pub node: Node,
    pub allocation: Allocation,
    pub policy: Policy,
    pub flags: String,
    pub inherited: Vec<InheritedFlag>,
}

impl Case {
    /// A manager's job that has the whole node.
    pub fn new(node: Node, flags: &str) -> Self {
        Self {
            allocation: whole_job(&node),
            node,
            policy: Policy::default(),
            flags: flags.into(),
            inherited: Vec::new(),
        }
    }

    pub fn example(name: &str, flags: &str) -> Self {
        let path = format!("{}/examples/{name}.json", env!("CARGO_MANIFEST_DIR"));
        Self::new(Machine::load(path.as_ref()).unwrap().node, flags)
    }

    pub fn with(&self, flags: &str) -> Self {
        Self { flags: flags.into(), ..self.clone() }
    }

    /// With these defaults of the job's, as flags and values.
    pub fn inheriting(mut self, defaults: &[(&'static str, &str)]) -> Self {
        let default = |&(flag, value): &(&'static str, &str)| InheritedFlag {
            flag,
            value: value.into(),
            source: flag.into(),
        };
        self.inherited = defaults.iter().map(default).collect();
        self
    }

    #[track_caller]
    pub fn refusal(&self) -> String {
        let Err(NoPlan::Refused(refusal)) = self.plan(&Held::default()) else { panic!("{self:?}") };
        refusal.to_string()
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.contains(flag)
    }

    /// On a host that can enforce everything.
    pub fn plan(&self, held: &Held) -> Result<Plan, NoPlan> {
        self.plan_where(&ANYTHING, held)
    }

    pub fn request(&self) -> Result<Request, NoPlan> {
        flags(&self.flags).request(&self.inherited).map_err(NoPlan::Refused)
    }

    pub fn plan_where(&self, enforceable: &Enforceable, held: &Held) -> Result<Plan, NoPlan> {
        let request = &self.request()?;
        let Self { node, allocation, policy, .. } = self;
        steprun_plan::plan(Inputs { node, allocation, policy, request, enforceable }, held)
    }

    /// Nothing is outside the job, or another step's.
    pub fn check_bounds(&self, plan: &Plan, held: &Held) {
        let check = || common::check_bounds(&self.node, &self.allocation, plan, held);
        assert!(catch_unwind(check).is_ok(), "{self:?} {held:?}");
    }

    #[track_caller]
    pub fn when_idle(&self) -> Plan {
        self.plan(&Held::default()).unwrap()
    }
}

pub fn says(plan: &Plan, phrase: &str) -> bool {
    plan.notices.iter().any(|notice| notice.text.contains(phrase))
}
