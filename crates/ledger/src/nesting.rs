//! Works out which of the job's other steps are in the way of a nested step.
//!
//! A step that a task starts queues with all the job's steps. But the nested step divides up the
//! resources that the steps around it hold, so those holds do not count against it.

use std::fmt;

use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::Bytes;
use steprun_plan::{Allocation, Held, Resources};

use crate::Ledger;
use crate::mark::Mark;
use crate::resources::{compete, total};
use crate::survey::{Condition, OtherStep, once_per_launch};

/// What a step passes on to the steps that its tasks start, as words in `STEPRUN_CONTEXT`.
#[derive(Clone, Default)]
pub struct Lineage {
    /// The numbers that identify the resource-holding steps that the task runs inside, outermost
    /// first.
    pub holders: Vec<Mark>,
    /// Whether any of the steps that the task runs inside holds a GPU.
    pub holds_gpus: bool,
    /// The memory of the whole job. A nested step's own allocation shows only its parent's memory.
    job_memory: Option<Bytes>,
}

impl Lineage {
    /// Reads from `STEPRUN_CONTEXT` which running steps the calling process is inside.
    pub fn of(node: &Node, allocation: &Allocation) -> Self {
        let mut lineage = Self { job_memory: allocation.memory.or(node.memory), ..Self::default() };
        if allocation.parent_step.is_none() {
            return lineage;
        }
        for word in std::env::var("STEPRUN_CONTEXT").unwrap_or_default().split(' ') {
            let Some((key, value)) = word.split_once('=') else { continue };
            match (key, value.parse()) {
                ("holder", Ok(number)) => lineage.holders.push(Mark(number)),
                ("holds-gpus", _) => lineage.holds_gpus = true,
                ("memory", Ok(number)) => lineage.job_memory = Some(Bytes(number)),
                _ => {}
            }
        }
        lineage
    }

    /// Describes the steps that a process runs inside, from those steps' records. The records do
    /// not say how much memory the job has, so that is left unknown.
    pub fn of_holders(holders: Vec<Mark>, holds_gpus: bool) -> Self {
        Self { holders, holds_gpus, job_memory: None }
    }
}

impl fmt::Display for Lineage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for mark in &self.holders {
            write!(f, " holder={}", mark.0)?;
        }
        if self.holds_gpus {
            f.write_str(" holds-gpus=1")?;
        }
        if let Some(memory) = self.job_memory {
            write!(f, " memory={}", memory.0)?;
        }
        Ok(())
    }
}

/// The job's resource-holding steps, divided by whether the calling step runs inside them.
pub struct OtherSteps<'a> {
    ledger: &'a Ledger<'a>,
    /// The uid of the calling step's user.
    user: u32,
    /// The resource-holding steps that the calling step runs inside, outermost first.
    ancestors: Vec<&'a OtherStep>,
    /// The resource-holding steps that the calling step competes with.
    pub holders: Vec<&'a OtherStep>,
}

/// Whether `step` was started, directly or not, by a task of `holder`.
fn is_inside(step: &OtherStep, holder: &OtherStep) -> bool {
    step.record.ancestors.contains(&holder.mark)
}

/// Whether the step holds all the memory that it may use. Steps inside such a step take their memory
/// from that step's hold, and not from the job.
fn is_memory_pool(step: &OtherStep) -> bool {
    !step.is_claim_unknown && step.claim.memory >= step.record.uses.memory.max(Bytes(1))
}

fn total_memory<'s>(steps: impl IntoIterator<Item = &'s OtherStep>) -> u64 {
    total(once_per_launch(steps).into_iter().map(|step| &step.claim)).memory.0
}

/// Whether `waiter` needs resources that `holder` holds, and does not run inside `holder`.
fn blocks(holder: &OtherStep, waiter: &OtherStep) -> bool {
    compete(&holder.claim, &waiter.claim) && !is_inside(waiter, holder)
}

fn includes(steps: &[&OtherStep], step: &OtherStep) -> bool {
    steps.iter().any(|listed| listed.mark == step.mark)
}

impl<'a> OtherSteps<'a> {
    pub fn new(
        ledger: &'a Ledger<'a>,
        all_holders: impl IntoIterator<Item = &'a OtherStep>,
        user: u32,
    ) -> Self {
        let marks_around = &ledger.lineage.holders;
        let (mut ancestors, mut holders): (Vec<&OtherStep>, Vec<&OtherStep>) =
            all_holders.into_iter().partition(|step| marks_around.contains(&step.mark));
        // If an enclosing step is one rank of a `--per-rank` launch, the other ranks hold the same
        // resources, and count as enclosing steps too.
        let launches: Vec<_> = ancestors.iter().filter_map(|step| step.launch()).collect();
        ancestors.extend(
            holders.extract_if(.., |step| step.launch().is_some_and(|it| launches.contains(&it))),
        );
        ancestors.sort_by_key(|step| marks_around.iter().position(|mark| *mark == step.mark));
        Self { ledger, user, ancestors, holders }
    }

    /// Whether the calling step has to respect the place of `waiter` in the queue. A stopped step
    /// is always overtaken. A nested step also goes ahead of steps that are queued outside its
    /// parent: those steps may be waiting for the parent to end, and the parent is waiting for the
    /// nested step.
    pub fn queues_with(&self, waiter: &OtherStep) -> bool {
        waiter.condition != Condition::Stopped
            && self.ancestors.last().is_none_or(|parent| is_inside(waiter, parent))
    }

    /// Returns the GPUs that are held by the steps which the calling step runs inside.
    pub fn held_around(&self) -> Vec<NodeIndex> {
        total(self.ancestors.iter().map(|holder| &holder.claim)).gpus
    }

    /// Sums up the resources that the other steps hold, for the planner. Waiting steps and pinned
    /// CPUs are not included.
    pub fn held(&self) -> Held {
        let mut all = total(self.holders.iter().map(|holder| &holder.claim));
        let mut by_other_users = self.held_by_other_users();
        // If an enclosing step holds some of a GPU's memory, the calling step takes its share from
        // that amount. Other steps' shares of the same GPU are then not in the way, unless those
        // steps are inside the enclosing step too.
        if let Some(outer) = self.ancestors.iter().rfind(|holder| !holder.claim.parts.is_empty()) {
            for resources in [&mut all, &mut by_other_users] {
                resources.gpus.retain(|gpu| !outer.claim.parts.contains_key(gpu));
                resources.parts.retain(|gpu, _| !outer.claim.parts.contains_key(gpu));
            }
            let siblings = self.holders.iter().filter(|holder| is_inside(holder, outer));
            let held_by_siblings = total(siblings.map(|holder| &holder.claim));
            all = total([&all, &held_by_siblings]);
        }
        all.memory = self.memory_taken();
        Held { all, by_other_users, ..Held::default() }
    }

    fn held_by_other_users(&self) -> Resources {
        let of_other_users = self.holders.iter().filter(|holder| holder.record.uid != self.user);
        let (unknown, known): (Vec<&OtherStep>, Vec<&OtherStep>) =
            of_other_users.partition(|holder| holder.is_claim_unknown);
        let mut held = total(known.iter().map(|holder| &holder.claim));
        // A step with an unreadable record is taken to hold every GPU, but no CPUs. Otherwise a
        // step that asks for nothing would have no CPU to run on.
        if let Some(holder) = unknown.first() {
            let held_around = self.held_around();
            held.gpus = holder.claim.gpus.clone();
            held.gpus.retain(|gpu| !held_around.contains(gpu));
        }
        held
    }

    /// Returns how much of the calling step's allocation of memory the other steps have taken.
    fn memory_taken(&self) -> Bytes {
        let Ledger { allocation, node, scope, lineage, .. } = self.ledger;
        let own_pool = self.ancestors.iter().copied().rfind(|step| is_memory_pool(step));
        let in_pool = self.holders.iter().copied().filter(|step| self.draws_on(own_pool, step));
        let taken_from_pool = total_memory(in_pool);

        // Memory is taken from a pool: what an enclosing step holds, or else the job's memory. The
        // calling step's allocation may be smaller than the pool. What other steps take from the
        // pool is counted first against the memory outside that allocation.
        let pool_size = match own_pool {
            Some(pool) => pool.claim.memory,
            None => lineage.job_memory.unwrap_or_default(),
        };
        let allocated = allocation.memory.or(node.memory).unwrap_or(pool_size);
        let outside_allocation = pool_size.0.saturating_sub(allocated.0);
        let taken = taken_from_pool.saturating_sub(outside_allocation);

        // The calling step shares its allocation of memory with the other steps nested in its
        // parent.
        let Some(parent) = scope.parent.as_deref() else { return Bytes(taken) };
        let holders = self.holders.iter().copied();
        let siblings =
            holders.filter(|step| step.name().and_then(|it| it.parent()) == Some(parent));
        Bytes(taken.max(total_memory(siblings)))
    }

    /// Whether `step` takes its memory directly from the memory that the step `pool` holds, or
    /// directly from the job if `pool` is `None`.
    fn draws_on(&self, pool: Option<&OtherStep>, step: &OtherStep) -> bool {
        if step.is_claim_unknown {
            return true;
        }
        let has_nearer_pool = self.all_holders().any(|nearer| {
            is_memory_pool(nearer)
                && is_inside(step, nearer)
                && pool.is_none_or(|pool| is_inside(nearer, pool))
        });
        pool.is_none_or(|pool| is_inside(step, pool)) && !has_nearer_pool
    }

    fn all_holders(&self) -> impl Iterator<Item = &'a OtherStep> {
        self.ancestors.iter().chain(&self.holders).copied()
    }

    /// Detects a deadlock between nested steps, and returns a step that holds some of `wanted` and will
    /// never end. Such a step contains a waiting step, which waits for a step around the calling step.
    pub fn deadlock(&self, wanted: &Resources, waiters: &[OtherStep]) -> Option<&'a OtherStep> {
        let mut in_our_way = self.holders.clone();
        in_our_way.retain(|holder| compete(&holder.claim, wanted));
        // At first every step that holds resources is assumed to be deadlocked. Each round of the
        // loop rules out the steps that can still end.
        let mut stuck: Vec<&OtherStep> = self.all_holders().collect();
        loop {
            if !in_our_way.iter().all(|holder| includes(&stuck, holder)) {
                return None;
            }
            let hopeless: Vec<&OtherStep> =
                waiters.iter().filter(|waiter| self.is_blocked_only_by(&stuck, waiter)).collect();
            let mut still_stuck = self.ancestors.clone();
            for &holder in &self.holders {
                if includes(&stuck, holder) && hopeless.iter().any(|it| is_inside(it, holder)) {
                    still_stuck.push(holder);
                }
            }
            if still_stuck.len() == stuck.len() {
                let waits_for_us = hopeless
                    .iter()
                    .any(|waiter| self.ancestors.iter().any(|outer| blocks(outer, waiter)));
                return if waits_for_us { in_our_way.first().copied() } else { None };
            }
            stuck = still_stuck;
        }
    }

    /// Whether at least one step holds resources that `waiter` needs, and every such step is among
    /// `stuck`.
    fn is_blocked_only_by(&self, stuck: &[&OtherStep], waiter: &OtherStep) -> bool {
        let mut blockers = self.all_holders().filter(|holder| blocks(holder, waiter)).peekable();
        blockers.peek().is_some() && blockers.all(|holder| includes(stuck, holder))
    }

    /// Whether `holder`, which comes from a later reading of the ledger, is among the
    /// resource-holding steps that were found in the earlier reading, from which `self` was made.
    pub fn includes(&self, holder: &OtherStep) -> bool {
        includes(&self.ancestors, holder) || includes(&self.holders, holder)
    }

    pub fn is_inside_a_holder(&self) -> bool {
        !self.ancestors.is_empty()
    }
}
