//! The driver's view of the GPUs, as admission uses it. A GPU is free only if the ledger and the
//! driver both say so. The ledger does not ask drivers itself: its caller gives it a [`GpuCheck`].

use nix::unistd::Pid;
use steprun_plan::message::Refusal;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use crate::mark::{self, Mark};
use crate::nesting::OtherSteps;
use crate::obstacles::total;
pub use crate::obstacles::{GpuObstacle, ObstacleKind};
use crate::survey::OtherStep;

/// In both of its questions, `held_around` has the GPUs that the steps around this one hold.
pub trait GpuCheck {
    /// Whether the driver has to be asked before this plan is carried out.
    fn is_needed(&self, plan: &Plan, held_around: &[NodeIndex]) -> bool;

    /// Takes one snapshot of all the GPUs that the step could have.
    fn look(&self, holds: &[GpuHold], held_around: &[NodeIndex]) -> GpuFindings;

    /// Says that the step is going to sleep, and will not look again soon.
    fn rest(&self);
}

/// One step's hold on one GPU.
#[derive(Clone)]
pub struct GpuHold {
    pub gpu: NodeIndex,
    /// `None` if the step holds the whole GPU.
    pub part: Option<Bytes>,
    mark: Mark,
}

impl GpuHold {
    pub(crate) fn all_of<'s>(holders: impl IntoIterator<Item = &'s OtherStep>) -> Vec<Self> {
        let mut holds = Vec::new();
        for holder in holders {
            for &gpu in &holder.claim.gpus {
                let part = holder.claim.parts.get(&gpu).copied();
                holds.push(Self { gpu, part, mark: holder.mark });
            }
        }
        holds
    }

    /// Whether the process carries the mark of the step that has this hold.
    pub fn has_process(&self, pid: u32) -> bool {
        let found = mark::marked_process(Pid::from_raw(pid as i32)).ok().flatten();
        found.is_some_and(|process| process.mark == self.mark)
    }
}

/// What one snapshot adds to the ledger.
#[derive(Default)]
pub struct GpuFindings {
    pub obstacles: Vec<GpuObstacle>,
    /// The free GPUs that have a little memory in use.
    pub barely_used: Vec<NodeIndex>,
}

impl GpuFindings {
    /// Returns `held` with each obstacle added as if it were a hold.
    pub(crate) fn beside(&self, held: &Held) -> Held {
        let claims: Vec<Resources> = self.obstacles.iter().map(GpuObstacle::claim).collect();
        let mut held = Held { all: total(claims.iter().chain([&held.all])), ..held.clone() };
        held.take_last.extend(self.barely_used.iter().map(|&gpu| (gpu, TakeLast::BarelyUsed)));
        held
    }

    pub(crate) fn has_outsiders(&self) -> bool {
        self.of_kinds(&[ObstacleKind::Outsider]).next().is_some()
    }

    pub(crate) fn has_faults(&self) -> bool {
        self.of_kinds(&[ObstacleKind::Fault, ObstacleKind::Unchecked]).next().is_some()
    }

    fn of_kinds(&self, kinds: &[ObstacleKind]) -> impl Iterator<Item = &GpuObstacle> {
        self.obstacles.iter().filter(|obstacle| kinds.contains(&obstacle.kind))
    }

    /// Refuses a step that is kept out by obstacles which no wait would remove.
    pub(crate) fn ensure_wait_can_end(
        &self,
        planner: &dyn Fn(&Held) -> Result<Plan, NoPlan>,
    ) -> Result<(), Refusal> {
        let lasting: Vec<&GpuObstacle> =
            self.of_kinds(&[ObstacleKind::Fault, ObstacleKind::Ancestor]).collect();
        let claims: Vec<Resources> = lasting.iter().map(|obstacle| obstacle.claim()).collect();
        let held = Held { all: total(&claims), ..Held::default() };
        let Err(NoPlan::Busy(wanted)) = planner(&held) else { return Ok(()) };
        let mut in_the_way = lasting.into_iter().filter(|it| wanted.gpus.contains(&it.gpu));
        let Some(first) = in_the_way.next() else { return Ok(()) };
        let refusal = match first.kind {
            ObstacleKind::Ancestor => Refusal::busy(&first.text)
                .detail("that process started this step, so a wait for it might never end")
                .remedy("free its GPU memory first, or share the GPU: --gpu-memory or --overlap"),
            _ => Refusal::bad_node(&first.text)
                .remedy("put that right, or ask for other GPUs; `stepctl gpus` shows them"),
        };
        Err(in_the_way.fold(refusal, |refusal, obstacle| refusal.detail(&obstacle.text)))
    }
}

impl OtherSteps<'_> {
    pub(crate) fn look_at_gpus(&self, check: &dyn GpuCheck) -> GpuFindings {
        check.look(&GpuHold::all_of(self.holders.iter().copied()), &self.held_around())
    }
}
