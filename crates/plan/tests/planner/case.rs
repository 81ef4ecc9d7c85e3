//! Builds a test's input to the planner, with the step's flags written as on a command line.

use steprun_plan::invariants::assert_within_bounds;
use steprun_plan::message::Refusal;
use steprun_plan::node::Node;
use steprun_plan::policy::Policy;
use steprun_plan::request::Request;
use steprun_plan::{Allocation, Enforceable, Held, InheritedFlag, Inputs, NoPlan, Plan};

/// A node, a job on that node, the site's policy and one step's flags.
#[derive(Clone, Debug)]
pub struct Case {
    pub node: Node,
    pub allocation: Allocation,
    pub policy: Policy,
    /// The step's flags, separated by spaces. A flag's value must be attached, as in `-n2` or
    /// `--gres=gpu:1`.
    pub flags: String,
    /// The job's defaults for flags.
    pub inherited: Vec<InheritedFlag>,
}

impl Case {
    /// Returns a step with these flags, in a resource manager's job that has the whole node.
    pub fn new(node: Node, flags: &str) -> Self {
        Self {
            allocation: Allocation { manager: Some("file"), ..Allocation::whole(&node) },
            node,
            policy: Policy::default(),
            flags: flags.into(),
            inherited: Vec::new(),
        }
    }

    /// Returns a step on the node that the JSON text of a node file describes.
    pub fn described(node: &str, flags: &str) -> Self {
        Self::new(serde_json::from_str::<Node>(node).unwrap().checked().unwrap(), flags)
    }

    /// Returns a step on one of the nodes in the project's `examples` folder.
    pub fn example(name: &str, flags: &str) -> Self {
        let path = format!("{}/../../examples/{name}.json", env!("CARGO_MANIFEST_DIR"));
        Self::described(&std::fs::read_to_string(path).unwrap(), flags)
    }

    /// Returns a copy of this test case, with the same node and job, whose step has `flags`
    /// instead.
    pub fn with(&self, flags: &str) -> Self {
        Self { flags: flags.into(), ..self.clone() }
    }

    /// Gives the job these defaults, each as a flag's long name and a value.
    pub fn inheriting(mut self, defaults: &[(&'static str, &str)]) -> Self {
        self.inherited.clear();
        for &(flag, value) in defaults {
            self.inherited.push(InheritedFlag { flag, value: value.into(), source: flag.into() });
        }
        self
    }

    /// Returns the text of the step's refusal in an idle job, and panics if the step is not
    /// refused.
    #[track_caller]
    pub fn refusal(&self) -> String {
        let Err(NoPlan::Refused(refusal)) = self.plan(&Held::default()) else { panic!("{self:?}") };
        refusal.to_string()
    }

    /// Whether the step's flags contain this text.
    pub fn has(&self, flag: &str) -> bool {
        self.flags.contains(flag)
    }

    /// Plans the step on a host whose kernel can enforce every limit.
    pub fn plan(&self, held: &Held) -> Result<Plan, NoPlan> {
        self.plan_where(&Enforceable::EVERYTHING, held)
    }

    pub fn plan_where(&self, enforceable: &Enforceable, held: &Held) -> Result<Plan, NoPlan> {
        let request = &self.request().map_err(NoPlan::Refused)?;
        let Self { node, allocation, policy, .. } = self;
        steprun_plan::plan(Inputs { node, allocation, policy, request, enforceable }, held)
    }

    #[track_caller]
    pub fn when_idle(&self) -> Plan {
        self.plan(&Held::default()).unwrap()
    }

    /// Panics if `plan` uses anything that is outside the job or that other steps hold.
    pub fn check_bounds(&self, plan: &Plan, held: &Held) {
        assert_within_bounds(&self.node, &self.allocation, plan, held);
    }

    fn request(&self) -> Result<Request, Refusal> {
        let mut flags: Vec<_> = self.flags.split_whitespace().map(name_and_value).collect();
        let is_torch = flags.contains(&("mpi", Some("torch")));
        flags.retain(|&(name, _)| name != "mpi");
        let mut request = Request::new(&flags, &self.inherited)?;
        request.opens_gpu_by_rank = is_torch;
        Ok(request)
    }
}

/// Splits a word such as `-n2` or `--gres=gpu:1` into the flag's long name and its value.
fn name_and_value(word: &str) -> (&str, Option<&str>) {
    if let Some(long) = word.strip_prefix("--") {
        return match long.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (long, None),
        };
    }
    match word.split_at(2) {
        ("-n", value) => ("ntasks", Some(value)),
        ("-c", value) => ("cpus-per-task", Some(value)),
        ("-G", value) => ("gpus", Some(value)),
        ("-m", value) => ("distribution", Some(value)),
        ("-O", "") => ("overcommit", None),
        _ => panic!("the tests do not know the short flag {word}"),
    }
}

/// Returns the CPUs of each task, as in `0-1 / 2-3`.
pub fn task_cpus(plan: &Plan) -> String {
    let tasks: Vec<String> = plan.tasks.iter().map(|task| task.cpus.to_string()).collect();
    tasks.join(" / ")
}

/// Whether one of the plan's notices contains `phrase`.
pub fn says(plan: &Plan, phrase: &str) -> bool {
    plan.notices.iter().any(|notice| notice.text.contains(phrase))
}
