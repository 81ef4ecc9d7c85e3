//! Checks with the GPU driver before a step is given GPUs. A GPU is free only if the ledger and the
//! driver both say so. This crate never calls a driver: the calling program passes in a
//! [`GpuCheck`].

use nix::unistd::Pid;
use steprun_plan::message::Refusal;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;
use steprun_plan::{Held, NoPlan, Plan, Resources, TakeLast};

use crate::mark::{self, Mark};
use crate::nesting::OtherSteps;
use crate::resources::{Planner, total};
use crate::survey::OtherStep;

/// Asks the GPU driver about the GPUs that a step could take. In each method, `held_around` lists the
/// GPUs that are held by the steps which the calling step runs inside.
pub trait GpuCheck {
    /// Whether the GPU driver has to be asked whether the GPUs are free before `plan` is carried
    /// out.
    fn is_needed(&self, plan: &Plan, held_around: &[NodeIndex]) -> bool;

    /// Takes one snapshot of what the GPU driver reports about all the GPUs that the step could be
    /// given.
    fn look(&self, holds: &[GpuHold], held_around: &[NodeIndex]) -> GpuFindings;

    /// Announces that the step is going to sleep, so the child process that queries the GPU driver
    /// may end.
    fn rest(&self);
}

/// One GPU, or an amount of its memory, that one step holds.
#[derive(Clone)]
pub struct GpuHold {
    pub gpu: NodeIndex,
    /// How much of the GPU's memory the step holds. `None` if the step holds the whole GPU.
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

    /// Whether process `pid` belongs to the step that holds this GPU.
    pub fn has_process(&self, pid: u32) -> bool {
        let found = mark::marked_process(Pid::from_raw(pid as i32)).ok().flatten();
        found.is_some_and(|process| process.mark == self.mark)
    }
}

/// Something that only the GPU driver knows of, and that keeps steps off a GPU or off a part of a GPU.
pub struct GpuObstacle {
    pub gpu: NodeIndex,
    /// How much of the GPU's memory is unavailable to steps. `None` if the whole GPU is.
    pub memory: Option<Bytes>,
    pub kind: ObstacleKind,
    /// A clause for messages, such as `GPU 0 is used outside steprun by ada's python, process 4242`.
    pub text: String,
}

/// Why, according to the GPU driver, a step cannot have a GPU.
#[derive(Clone, Copy, PartialEq)]
pub enum ObstacleKind {
    /// A program is using the GPU without belonging to a step that holds the GPU.
    Outsider,
    /// A process that started the calling step is using the GPU, and is probably waiting for the step.
    Ancestor,
    /// The GPU's compute mode allows one process at a time, and another step holds some of the
    /// GPU's memory.
    ExclusiveMode,
    /// The GPU driver did not say in time whether this GPU is free.
    Unchecked,
    /// The GPU driver says that the GPU cannot be used.
    Fault,
}

impl GpuObstacle {
    /// Returns the GPU, or the amount of its memory, that the obstacle makes unavailable, as if a
    /// step held it.
    fn claim(&self) -> Resources {
        let mut claim = Resources { gpus: vec![self.gpu], ..Resources::default() };
        if let Some(memory) = self.memory {
            claim.parts.insert(self.gpu, memory);
        }
        claim
    }
}

/// What one snapshot of the GPU driver shows that the ledger does not.
#[derive(Default)]
pub struct GpuFindings {
    pub obstacles: Vec<GpuObstacle>,
    /// The free GPUs that have a little memory in use.
    pub barely_used: Vec<NodeIndex>,
}

impl GpuFindings {
    /// Returns `held` with each GPU that the driver showed to be unavailable added, as if a step
    /// held it.
    pub(crate) fn added_to(&self, held: &Held) -> Held {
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

    /// Returns the GPUs, and the parts of GPUs, that would stay unavailable if every step ended.
    pub(crate) fn occupied(&self) -> Resources {
        use ObstacleKind::{Ancestor, Fault, Outsider, Unchecked};
        self.total_of(&[Outsider, Ancestor, Unchecked, Fault])
    }

    fn of_kinds(&self, kinds: &[ObstacleKind]) -> impl Iterator<Item = &GpuObstacle> {
        self.obstacles.iter().filter(|obstacle| kinds.contains(&obstacle.kind))
    }

    fn total_of(&self, kinds: &[ObstacleKind]) -> Resources {
        let claims: Vec<Resources> = self.of_kinds(kinds).map(GpuObstacle::claim).collect();
        total(&claims)
    }

    /// Refuses a step that would wait for ever: for a faulty GPU, or for a GPU that is used by a process
    /// which started the step.
    pub(crate) fn ensure_wait_can_end(&self, planner: Planner) -> Result<(), Refusal> {
        const LASTING: [ObstacleKind; 2] = [ObstacleKind::Fault, ObstacleKind::Ancestor];
        let all = self.total_of(&LASTING);
        if all.is_empty() {
            return Ok(());
        }
        let Err(NoPlan::Busy(wanted)) = planner(&Held { all, ..Held::default() }) else {
            return Ok(());
        };
        let mut in_the_way =
            self.of_kinds(&LASTING).filter(|obstacle| wanted.gpus.contains(&obstacle.gpu));
        let Some(first) = in_the_way.next() else { return Ok(()) };
        let mut refusal = match first.kind {
            ObstacleKind::Ancestor => Refusal::busy(&first.text)
                .detail("that process started this step, so a wait for it might never end")
                .remedy("free its GPU memory first, or share the GPU: --gpu-memory or --overlap"),
            _ => Refusal::bad_node(&first.text)
                .remedy("put that right, or ask for other GPUs; `stepctl gpus` shows them"),
        };
        for obstacle in in_the_way {
            refusal = refusal.detail(&obstacle.text);
        }
        Err(refusal)
    }
}

impl OtherSteps<'_> {
    /// Asks the GPU driver which GPUs are in use or faulty. `check` is told which GPUs the job's
    /// other steps hold.
    pub(crate) fn look_at_gpus(&self, check: &dyn GpuCheck) -> GpuFindings {
        check.look(&GpuHold::all_of(self.holders.iter().copied()), &self.held_around())
    }
}
