//! Takes a step from its flags to its plan, its reserved resources and its cgroups.
//!
//! `facts` reads what the step is planned from, `admit` plans it and waits for its turn, and
//! `confine` makes its cgroups. Each of the ways to start a step, in `modes`, calls these three.

pub mod admit;
pub mod confine;
pub mod facts;
pub mod gpu_state;
pub mod lookup;
pub mod observer;
pub mod user;

use steprun_ledger::{Predecessor, is_inside_gpu_holder};
use steprun_plan::Plan;

use self::facts::Facts;
use self::observer::Observer;
use crate::config::SiteTimeLimits;
use crate::render::logger::Logger;
use crate::spec::targets::Targets;
use crate::spec::{EndPolicy, ItemSpec, StepSpec};

/// The inputs for planning, admitting and running one step. The ways to start a step, such as alone
/// or as a sweep's item, differ only in what they put here.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub spec: &'a StepSpec,
    /// Where `-i`, `-o` and `-e` send the tasks' input and output.
    pub targets: &'a Targets,
    pub facts: &'a Facts,
    /// The item that this step runs, if the step belongs to a sweep.
    pub item: Option<&'a ItemSpec>,
    /// The id and waiting time that this step keeps from an earlier admission, as after a hand-over
    /// to `srun`.
    pub predecessor: Option<&'a Predecessor>,
    pub observer: &'a dyn Observer,
    pub logger: Logger,
}

impl<'a> Step<'a> {
    /// Returns a step that stands by itself: it is no sweep's item, and has no id yet.
    pub fn new(
        spec: &'a StepSpec,
        targets: &'a Targets,
        facts: &'a Facts,
        observer: &'a dyn Observer,
    ) -> Self {
        Self {
            spec,
            targets,
            facts,
            item: None,
            predecessor: None,
            observer,
            logger: spec.logger(),
        }
    }

    /// Returns the step that runs one item of this sweep.
    pub fn for_item(self, item: &'a ItemSpec, observer: &'a dyn Observer) -> Self {
        Self { spec: &item.spec, item: Some(item), predecessor: None, observer, ..self }
    }

    /// Returns the rules for ending the step's tasks. A step with no `--time` may get the site's limit.
    pub fn end_policy(&self, plan: &Plan) -> EndPolicy {
        let mut policy = self.spec.ending().policy();
        if self.spec.ending().time.is_none() {
            policy.time_limit = self.site_time_limits(plan).implied().map(|(limit, _)| limit);
        }
        policy
    }

    /// Returns the config's time limits if they apply: to a step that holds a GPU outside a resource
    /// manager's job. A manager's job has a time limit of its own.
    fn site_time_limits(&self, plan: &Plan) -> SiteTimeLimits {
        let Facts { config, node, allocation, .. } = self.facts;
        if allocation.job.is_some() || plan.hold.gpus.is_empty() {
            return SiteTimeLimits::default();
        }
        // A nested step gets no default time limit if the enclosing step holds the GPUs, since a
        // limit for those GPUs already applies to the enclosing step.
        if is_inside_gpu_holder(node, allocation) {
            return SiteTimeLimits { default: None, ..config.time };
        }
        config.time
    }

    /// Whether the step is an item of a sweep, other than the sweep's first.
    pub fn is_later_item(&self) -> bool {
        self.item.is_some_and(|item| !item.item.is_first)
    }
}
