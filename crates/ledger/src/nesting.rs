//! Which of the job's other steps are in a step's way. It queues with all of them, but shares out
//! what the steps that it runs inside hold, and so cannot wait for those.

use std::fmt;

use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::Bytes;
use steprun_plan::{Allocation, Held, Resources};

use crate::Ledger;
use crate::mark::Mark;
use crate::obstacles::{once_per_launch, total, touch};
use crate::survey::{Condition, OtherStep};

/// What a step tells those that its tasks start, as words of `STEPRUN_CONTEXT`.
#[derive(Clone, Default)]
pub struct Lineage {
    /// The holders that they run inside, outermost first.
    pub holders: Vec<Mark>,
    job_memory: Option<Bytes>,
}

impl Lineage {
    pub fn of(node: &Node, allocation: &Allocation) -> Self {
        let context =
            allocation.parent_step.as_ref().and_then(|_| std::env::var("STEPRUN_CONTEXT").ok());
        let context = context.unwrap_or_default();
        let numbers =
            |key| context.split(' ').filter_map(move |word| word.strip_prefix(key)?.parse().ok());
        Self {
            holders: numbers("holder=").map(Mark).collect(),
            job_memory: numbers("memory=").next().map(Bytes).or(allocation.memory).or(node.memory),
        }
    }
}

impl fmt::Display for Lineage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.holders.iter().try_for_each(|mark| write!(f, " holder={}", mark.0))?;
        self.job_memory.iter().try_for_each(|memory| write!(f, " memory={}", memory.0))
    }
}

/// The job's holders, as one step sees them.
pub struct OtherSteps<'a> {
    ledger: &'a Ledger<'a>,
    user: u32,
    /// Outermost first.
    ancestors: Vec<&'a OtherStep>,
    pub holders: Vec<&'a OtherStep>,
}

impl<'a> Ledger<'a> {
    pub(super) fn others(
        &'a self,
        holders: impl IntoIterator<Item = &'a OtherStep>,
        user: u32,
    ) -> OtherSteps<'a> {
        let path = self.scope.parent.as_ref().map(|id| format!("{id}."));
        let is_ancestor = |step: &&OtherStep| {
            // Ids begin again when the directory is emptied, so they serve only without a mark.
            let has_no_mark = step.entry.is_some() && step.record.mark.is_none();
            let begins_our_id =
                path.as_ref().is_some_and(|it| it.starts_with(&format!("{}.", step.id)));
            self.lineage.holders.contains(&step.mark)
                || has_no_mark && step.record.uid == user && begins_our_id
        };
        let (mut ancestors, mut holders): (Vec<_>, Vec<_>) =
            holders.into_iter().partition(is_ancestor);
        // The other ranks of a launch that we are inside have the same hold.
        let launches: Vec<_> = ancestors.iter().filter_map(|step| step.launch()).collect();
        ancestors.extend(
            holders.extract_if(.., |it| it.launch().is_some_and(|it| launches.contains(&it))),
        );
        ancestors.sort_by_key(|step| self.lineage.holders.iter().position(|it| *it == step.mark));
        OtherSteps { ledger: self, user, ancestors, holders }
    }
}

fn is_inside(step: &OtherStep, holder: &OtherStep) -> bool {
    let by_id = || step.id.strip_prefix(&holder.id).is_some_and(|rest| rest.starts_with('.'));
    step.record.ancestors.contains(&holder.mark) || holder.record.mark.is_none() && by_id()
}

impl<'a> OtherSteps<'a> {
    /// The waiters that we may not pass. Inside a holder those are only the ones inside it too:
    /// any other may be waiting for it, or behind one that is, while it waits for us.
    pub fn ahead<'w>(
        &self,
        waiters: impl IntoIterator<Item = &'w OtherStep>,
    ) -> Vec<&'w OtherStep> {
        let is_ahead = |waiter: &&OtherStep| {
            waiter.condition != Condition::Stopped
                && self.ancestors.last().is_none_or(|holder| is_inside(waiter, holder))
        };
        waiters.into_iter().filter(is_ahead).collect()
    }

    /// The GPUs that the steps around this one hold.
    pub fn held_around(&self) -> Vec<NodeIndex> {
        total(self.ancestors.iter().map(|holder| &holder.claim)).gpus
    }

    pub fn held(&self, waiters: &[&OtherStep]) -> Held {
        let others = self.holders.iter().filter(|holder| holder.record.uid != self.user);
        // An unknown claim must not leave a step that holds nothing without a CPU to run on.
        let (unknown, known): (Vec<&OtherStep>, _) = others.partition(|it| it.is_claim_unknown);
        let mut by_other_users = total(known.iter().map(|holder| &holder.claim));
        if let Some(holder) = unknown.first() {
            let ours = self.held_around();
            by_other_users.gpus =
                holder.claim.gpus.iter().filter(|it| !ours.contains(it)).copied().collect();
        }
        let mut all = total(self.holders.iter().map(|holder| &holder.claim));
        // Where a step around us has a part, the GPU's other parts are beside that, and not in our way.
        let around = self.ancestors.iter().rfind(|holder| !holder.claim.parts.is_empty());
        if let Some(around) = around {
            let inside = self.holders.iter().filter(|holder| is_inside(holder, around));
            let inside = total(inside.map(|holder| &holder.claim));
            let is_ours = |gpu: &NodeIndex| around.claim.parts.contains_key(gpu);
            for others in [&mut all, &mut by_other_users] {
                others.gpus.retain(|gpu| !is_ours(gpu));
                others.parts.retain(|gpu, _| !is_ours(gpu));
            }
            all = Resources { memory: all.memory, ..total([&all, &inside]) };
        }
        let awaited = total(once_per_launch(waiters.iter().copied()).map(|waiter| &waiter.claim));
        Held {
            all: Resources { memory: self.memory_gone(&self.holders), ..all },
            by_other_users,
            awaited,
            ..Held::default()
        }
    }

    /// How much of our allocation's memory these steps take. A step inside one that holds its
    /// whole limit takes from that, and any other from the job.
    fn memory_gone(&self, steps: &[&OtherStep]) -> Bytes {
        let Ledger { allocation, node, scope, lineage, .. } = self.ledger;
        let holds_its_limit = |step: &&&OtherStep| {
            !step.is_claim_unknown && step.claim.memory >= step.record.uses.memory.max(Bytes(1))
        };
        let pools: Vec<&OtherStep> =
            self.ancestors.iter().chain(steps).filter(holds_its_limit).copied().collect();
        let our_pool = self.ancestors.iter().rfind(holds_its_limit).copied();
        let is_in_our_pool = |step: &OtherStep| {
            let is_within = |step: &OtherStep| our_pool.is_none_or(|pool| is_inside(step, pool));
            step.is_claim_unknown
                || is_within(step)
                    && !pools.iter().any(|pool| is_within(pool) && is_inside(step, pool))
        };
        let sum = |is_counted: &dyn Fn(&OtherStep) -> bool| {
            let once = once_per_launch(steps.iter().copied().filter(|step| is_counted(step)));
            once.fold(0, |sum: u64, step| sum.saturating_add(step.claim.memory.0))
        };
        let size =
            our_pool.map(|pool| pool.claim.memory).or(lineage.job_memory).unwrap_or_default();
        let beyond_ours =
            size.0.saturating_sub(allocation.memory.or(node.memory).unwrap_or(size).0);
        let is_sibling = |step: &OtherStep| {
            scope.parent.is_some()
                && step.name().is_some_and(|it| it.parent() == scope.parent.as_deref())
        };
        Bytes(sum(&is_in_our_pool).saturating_sub(beyond_ours).max(sum(&is_sibling)))
    }

    /// A holder that we would wait for for ever, if there is one: it waits, through a step inside
    /// it, for a holder that we are inside, and no other step's end could help either of us.
    pub fn deadlock(&self, wanted: &Resources, waiters: &[OtherStep]) -> Option<&'a OtherStep> {
        let all = || self.ancestors.iter().chain(&self.holders).copied();
        let blocks = |holder: &OtherStep, waiter: &OtherStep| {
            touch(&holder.claim, &waiter.claim) && !is_inside(waiter, holder)
        };
        // Holders that may be stuck. Each round takes out those that might yet end.
        let mut stuck: Vec<&OtherStep> = all().collect();
        loop {
            let is_stuck = |holder: &OtherStep| stuck.iter().any(|it| it.mark == holder.mark);
            let waits_for_ever = |waiter: &&OtherStep| {
                let mut blockers = all().filter(|holder| blocks(holder, waiter)).peekable();
                blockers.peek().is_some() && blockers.all(is_stuck)
            };
            let hopeless: Vec<&OtherStep> = waiters.iter().filter(waits_for_ever).collect();
            let ours: Vec<_> = self.holders.iter().filter(|it| touch(&it.claim, wanted)).collect();
            if !ours.iter().all(|holder| is_stuck(holder)) {
                return None;
            }
            let still = self
                .holders
                .iter()
                .filter(|it| is_stuck(it) && hopeless.iter().any(|waiter| is_inside(waiter, it)));
            let still: Vec<&OtherStep> = self.ancestors.iter().chain(still).copied().collect();
            if still.len() == stuck.len() {
                let waits_for_us =
                    |waiter: &&OtherStep| self.ancestors.iter().any(|it| blocks(it, waiter));
                return ours
                    .first()
                    .filter(|_| hopeless.iter().any(waits_for_us))
                    .map(|holder| **holder);
            }
            stuck = still;
        }
    }

    /// Whether `holder`, from a later listing, was in this one.
    pub fn includes(&self, holder: &OtherStep) -> bool {
        self.ancestors.iter().chain(&self.holders).any(|known| known.mark == holder.mark)
    }

    pub fn is_inside_a_holder(&self) -> bool {
        !self.ancestors.is_empty()
    }
}
