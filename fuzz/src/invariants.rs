//! What holds of every plan, whichever target led to it.

use std::sync::LazyLock;

use steprun::spec::PlacementFlags;
use steprun::render::{self, picture};
use steprun_discover::machine::Machine;
use steprun_discover::machine::inherited::inherited;
use steprun_plan::node::{Gpu, Node};
use steprun_plan::policy::{DeviceScope, GpuIds, Policy, Visible};
use steprun_plan::request::{Request, asked, value};
use steprun_plan::units::CpuSet;
use steprun_plan::{Allocation, Enforceable, Held, InheritedFlag, Inputs, NoPlan, Plan, Task};

use crate::common::{ANYTHING, check_bounds, flags, whole_job};
use crate::support::assert_printable;

/// Plans for more tasks are checked, but not made twice or printed: that would only slow the search.
const MOST_TASKS_PRINTED: usize = 256;

pub struct Case<'a> {
    pub node: &'a Node,
    pub allocation: Allocation,
    pub inherited: Vec<InheritedFlag>,
    pub policy: Policy,
    pub enforceable: Enforceable,
}

impl<'a> Case<'a> {
    /// A manager's job that has the whole node, on a host that can enforce everything.
    pub fn whole(node: &'a Node) -> Self {
        let (inherited, policy) = Default::default();
        Self { node, allocation: whole_job(node), inherited, policy, enforceable: ANYTHING }
    }

    pub fn try_usual_steps(&self) {
        static USUAL: LazyLock<[PlacementFlags; 2]> =
            LazyLock::new(|| ["", "-n2 -c1 --gpus-per-task=1 --mem-bind=local"].map(flags));
        USUAL.iter().for_each(|flags| drop(self.check(flags, &Held::default())));
    }

    /// The plan, if there is one.
    pub fn check(&self, flags: &PlacementFlags, held: &Held) -> Option<Plan> {
        let Self { node, allocation, inherited, policy, enforceable } = self;
        let request = &flags.request(inherited).ok()?;
        let inputs = Inputs { node, allocation, policy, request, enforceable };
        let idle = Held { by_other_users: held.by_other_users.clone(), ..Held::default() };
        let plan = match steprun_plan::plan(inputs, held) {
            Ok(plan) => plan,
            Err(NoPlan::Refused(refusal)) => {
                assert_printable(&refusal.to_string());
                let fits = |held: &Held| steprun_plan::plan(inputs, held).is_ok();
                let could_wait = *held != idle && fits(&idle) && fits(&Held::default());
                assert!(!could_wait, "it fits an idle job");
                return None;
            }
            Err(NoPlan::Busy(wanted)) => {
                assert!(!wanted.is_empty() && *held != Held::default(), "it waits for nothing");
                let later = steprun_plan::plan(inputs, &Held::default());
                assert!(later.is_ok_and(|plan| !plan.hold.is_empty()), "it waits in vain");
                return None;
            }
        };
        check_bounds(node, allocation, &plan, held);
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

    /// Its variables, read as the runtimes read them behind the device filter, show just its GPUs.
    fn check_visibility(&self, plan: &Plan, task: &Task) {
        let gres = &self.policy.gres;
        // A description may give a GPU a UUID that no runtime would.
        let by_uuid = gres.ids == GpuIds::Uuid || self.node.gpus.iter().any(Gpu::is_mig);
        let own = if gres.visible == Visible::Step { &plan.gpus } else { &task.gpus };
        let open = match plan.confinement.devices {
            DeviceScope::Task => own,
            DeviceScope::Step => &plan.unfiltered_gpus(),
            DeviceScope::None => &self.allocation.openable_gpus,
        };
        let variable = |name: &str| task.env.iter().find(|it| it.0 == name)?.1.clone();
        if !by_uuid && !self.node.gpus.is_empty() {
            let machine = Machine { node: self.node.clone(), ..Machine::default() };
            let (shown, _) = inherited(&machine, open, &variable).unwrap().unwrap();
            assert_eq!(&shown, own, "{:?}", task.env);
        }
    }
}

fn check_request(request: &Request, plan: &Plan) {
    let tasks = &plan.tasks;
    assert!(!tasks.is_empty() && asked(&request.tasks).is_none_or(|it| it.value == tasks.len()));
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
    if let (Some(each), None) = (asked(&request.gpus_per_task), value(&request.gpu_bind)) {
        let each: usize = each.value.0.iter().map(|of_type| of_type.count).sum();
        let all: CpuSet = tasks.iter().flat_map(|task| &task.gpus).map(|gpu| gpu.0).collect();
        assert!(tasks.iter().all(|task| task.gpus.len() == each));
        assert_eq!(all.len(), each * tasks.len(), "GPUs are shared");
    }
}

#[track_caller]
pub fn check_picture(picture: &str) {
    assert_printable(picture);
    assert!(picture.lines().all(|line| line.chars().count() <= 100), "{picture}");
}
