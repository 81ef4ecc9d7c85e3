//! Checks the properties that every plan must have, whichever fuzz target led to the plan.

use std::sync::LazyLock;

use steprun::render::{self, picture};
use steprun::spec::PlacementFlags;
use steprun_discover::machine::Machine;
use steprun_discover::machine::inherited::inherited;
use steprun_plan::invariants::assert_within_bounds;
use steprun_plan::node::{Gpu, Node};
use steprun_plan::policy::{DeviceScope, GpuIds, Policy, Visible};
use steprun_plan::request::{Request, asked};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Enforceable, Held, InheritedFlag, Inputs, NoPlan, Plan, Task};

use crate::support::{assert_printable, placement_flags};

/// A plan with more tasks than this is checked, but its step is not planned a second time and the
/// plan is not printed, which would only slow the fuzzer down.
const MOST_TASKS_PRINTED: usize = 256;

/// Everything that steps are planned from, except their flags and the resources that other steps
/// have reserved.
pub struct Case<'a> {
    pub node: &'a Node,
    pub allocation: Allocation,
    pub inherited: Vec<InheritedFlag>,
    pub policy: Policy,
    pub enforceable: Enforceable,
}

impl<'a> Case<'a> {
    /// Returns a resource manager's job that has the whole node, on a host that can enforce every
    /// limit.
    pub fn whole(node: &'a Node) -> Self {
        Self {
            node,
            allocation: Allocation { manager: Some("file"), ..Allocation::whole(node) },
            inherited: Vec::new(),
            policy: Policy::default(),
            enforceable: Enforceable::EVERYTHING,
        }
    }

    /// Plans and checks two ordinary steps: one with no flags, and one with a GPU and a CPU for
    /// each of two tasks.
    pub fn try_usual_steps(&self) {
        static USUAL: LazyLock<[PlacementFlags; 2]> = LazyLock::new(|| {
            ["", "-n2 -c1 --gpus-per-task=1 --mem-bind=local"].map(placement_flags)
        });
        for flags in USUAL.iter() {
            self.check(flags, &Held::default());
        }
    }

    /// Plans a step and checks the result. Returns the plan, or `None` if the step is refused or
    /// has to wait.
    pub fn check(&self, flags: &PlacementFlags, held: &Held) -> Option<Plan> {
        let Self { node, allocation, inherited, policy, enforceable } = self;
        let request = &flags.request(inherited).ok()?;
        let inputs = Inputs { node, allocation, policy, request, enforceable };
        let idle = Held { by_other_users: held.by_other_users.clone(), ..Held::default() };
        let plan = match steprun_plan::plan(inputs, held) {
            Ok(plan) => plan,
            Err(NoPlan::Refused(refusal)) => {
                assert_printable(&refusal.to_string());
                let could_wait = *held != idle
                    && steprun_plan::plan(inputs, &idle).is_ok()
                    && steprun_plan::plan(inputs, &Held::default()).is_ok();
                assert!(!could_wait, "the step is refused, but it fits an idle job");
                return None;
            }
            Err(NoPlan::Busy(wanted)) => {
                assert!(
                    !wanted.is_empty() && *held != Held::default(),
                    "the step waits for nothing"
                );
                let later = steprun_plan::plan(inputs, &Held::default());
                assert!(later.is_ok_and(|plan| !plan.hold.is_empty()), "the step waits in vain");
                return None;
            }
        };
        assert_within_bounds(node, allocation, &plan, held);
        check_request(request, &plan);
        if plan.tasks.len() <= MOST_TASKS_PRINTED {
            assert_eq!(steprun_plan::plan(inputs, held).as_ref(), Ok(&plan));
            for task in [&plan.tasks[0], &plan.tasks[plan.tasks.len() - 1]] {
                self.check_visibility(&plan, task);
            }
        }
        if plan.tasks.len() <= MOST_TASKS_PRINTED && *held == Held::default() {
            check_picture(&picture::draw(node, Some((allocation, &plan))));
            assert_printable(&render::plan::table(&plan));
            assert_eq!(
                render::plan::json(allocation, &plan)["step"]["cpus"],
                plan.cpus.to_string()
            );
        }
        Some(plan)
    }

    /// Checks that a task's variables show exactly its GPUs, when they are read as the GPU runtimes
    /// read them behind the device filter.
    fn check_visibility(&self, plan: &Plan, task: &Task) {
        let gres = &self.policy.gres;
        // A task whose GPUs are named by UUID is not checked, because a fuzzed node file may give a
        // GPU a UUID that no GPU runtime would accept.
        let by_uuid = gres.ids == GpuIds::Uuid || self.node.gpus.iter().any(Gpu::is_mig);
        let own = if gres.visible == Visible::Step { &plan.gpus } else { &task.gpus };
        let open = match plan.confinement.devices {
            DeviceScope::Task => own,
            DeviceScope::Step => &plan.unfiltered_gpus(),
            DeviceScope::None => &self.allocation.openable_gpus,
        };
        if !by_uuid && !self.node.gpus.is_empty() {
            let machine = Machine { node: self.node.clone(), ..Machine::default() };
            let in_task = inherited(&machine, open, &|name| {
                task.env.iter().find(|(other, _)| *other == name)?.1.clone()
            });
            let (shown, _) = in_task.unwrap().unwrap();
            assert_eq!(&shown, own, "{:?}", task.env);
        }
    }
}

/// Checks that a plan gives the numbers of tasks, CPUs and GPUs that the request's flags ask for.
fn check_request(request: &Request, plan: &Plan) {
    let tasks = &plan.tasks;
    assert!(
        !tasks.is_empty() && asked(&request.tasks).is_none_or(|count| count.value == tasks.len())
    );
    assert!(!request.overlap || plan.hold.is_empty());
    if !request.overcommit && request.cpu_bind.is_none() {
        let all: CpuSet = tasks.iter().map(|task| &task.cpus).collect();
        assert_eq!(
            all.len(),
            tasks.iter().map(|task| task.cpus.len()).sum::<usize>(),
            "CPUs are shared"
        );
        let least = asked(&request.cpus_per_task).map_or(1, |each| each.value);
        assert!(tasks.iter().all(|task| task.cpus.len() >= least));
    }
    if let Some(each) = asked(&request.gpus_per_task)
        && request.gpu_bind.is_none()
    {
        let each = each.value.total();
        let all: CpuSet = tasks.iter().flat_map(|task| &task.gpus).map(|gpu| gpu.0).collect();
        assert!(tasks.iter().all(|task| task.gpus.len() == each));
        assert_eq!(all.len(), each * tasks.len(), "GPUs are shared");
    }
}

/// Asserts that the drawing of a node is printable, and at most 100 columns wide.
#[track_caller]
pub fn check_picture(picture: &str) {
    assert_printable(picture);
    assert!(picture.lines().all(|line| line.chars().count() <= 100), "{picture}");
}
