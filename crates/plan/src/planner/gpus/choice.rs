//! Makes the planner's first choice of GPUs, greedily: it picks one GPU at a time, each time the
//! candidate with the greatest [`Merit`].
//!
//! GPUs are picked in groups. The GPUs of one group will be used from the same CPUs, usually by one
//! task. A group's first GPU is picked for the free CPUs near it, and the others for being near the
//! first or linked to it.

use std::cmp::Reverse;

use super::ranking::{Drawbacks, links_come_before_cpus};
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::shape::Shape;
use crate::planner::topology::{Distance, NEAREST, Rings};
use crate::policy::CpuUnit;
use crate::request::GpuCounts;
use crate::units::CpuSet;

/// The requirements on one GPU that has yet to be picked.
#[derive(Clone, Copy, PartialEq)]
pub struct WantedGpu<'a> {
    /// The type that the GPU must have. `None` means any type.
    kind: Option<&'a str>,
    /// For `--gpus-per-socket`, the CPUs of the socket that the GPU must be on.
    socket: Option<&'a CpuSet>,
}

impl<'a> WantedGpu<'a> {
    /// Returns an entry for each GPU in `counts`, repeated `times` times. If `sockets` is not
    /// empty, the GPUs of the first repetition must be on the first socket, those of the second on
    /// the second, and so on.
    pub fn list(counts: &'a GpuCounts, times: usize, sockets: &'a [CpuSet]) -> Vec<Self> {
        let mut wanted = Vec::new();
        for repetition in 0..times {
            for of_type in &counts.0 {
                let gpu = Self { kind: of_type.kind.as_deref(), socket: sockets.get(repetition) };
                wanted.extend(std::iter::repeat_n(gpu, of_type.count));
            }
        }
        wanted
    }

    /// Whether `gpu` has the required type and socket. A GPU whose location is unknown counts as
    /// being on any socket.
    pub fn is_met_by(&self, context: &Context, gpu: NodeIndex) -> bool {
        let near = context.near_cpus(gpu);
        context.is_of_type(gpu, self.kind)
            && self.socket.is_none_or(|cpus| !near.is_known() || near.nearest().intersects(cpus))
    }
}

/// How good a candidate GPU would be as the next GPU to pick for a step. Fields are compared in
/// order, and the greatest merit wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    drawbacks: Reverse<Drawbacks>,
    /// The counts of the GPU's direct links (such as NVLinks) to other GPUs, if links matter more
    /// to this step than nearby CPUs do. Otherwise the counts are zero.
    links_before_cpus: Links,
    /// How many free CPUs the task that gets this GPU would find, up to the number that it needs:
    /// among the GPU's nearest CPUs, and in the GPU's L3 cache, NUMA node and socket.
    room: Rings<usize>,
    distance_to_free_cpus: Reverse<Distance>,
    links_to_group: usize,
    distance_to_first_of_group: Reverse<Distance>,
    links: Links,
    neighbours: usize,
    index: Reverse<NodeIndex>,
}

/// How many direct links, such as NVLinks, a candidate GPU has to other GPUs.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Links {
    /// How many direct links (such as NVLinks) this GPU has to GPUs that were already picked for
    /// the same task.
    to_group: usize,
    /// How many direct links (such as NVLinks) this GPU has to GPUs that were already picked for
    /// the step.
    to_chosen: usize,
    /// How many direct links (such as NVLinks) this GPU has to other candidate GPUs that could be
    /// picked later.
    onward: usize,
}

/// A GPU that has not been picked yet, and what is known in its favour.
struct Candidate {
    gpu: NodeIndex,
    drawbacks: Drawbacks,
    /// The distance from the GPU to the nearest free CPU.
    distance: Distance,
    /// How many free CPUs there are among the GPU's nearest CPUs, and in its L3 cache, NUMA node
    /// and socket, less those already set aside for GPUs that were picked earlier.
    room: Rings<usize>,
    /// How many direct links (such as NVLinks) this candidate GPU has to the GPUs that were already
    /// picked for the step.
    links_to_chosen: usize,
    /// How many direct links (such as NVLinks) this candidate GPU has to the GPUs that were already
    /// picked for the current task.
    links_to_group: usize,
    /// How many candidate GPUs are beside the same CPUs as this GPU, up to the number of GPUs that
    /// one task uses.
    neighbours: usize,
}

impl Candidate {
    fn new(context: &Context, gpu: NodeIndex, free_cpus: &CpuSet) -> Self {
        let near = context.near_cpus(gpu);
        Self {
            gpu,
            drawbacks: Drawbacks::default(),
            distance: near.distance_to(free_cpus),
            room: near.rings().each_ref().map(|ring| (ring & free_cpus).len()),
            links_to_chosen: 0,
            links_to_group: 0,
            neighbours: 0,
        }
    }
}

/// The state of a greedy choice of GPUs, between one pick and the next.
struct Picker<'a> {
    context: &'a Context<'a>,
    /// The GPUs that have not been picked yet, in ascending order.
    candidates: Vec<Candidate>,
    /// The free CPUs that are not yet set aside for the tasks of the GPUs picked so far. There is a
    /// set for each degree of nearness to a GPU: nearest CPUs, L3 cache, NUMA node and socket.
    unclaimed: Rings<CpuSet>,
    /// How many cores or threads are needed beside each task's GPUs.
    cpus_per_group: usize,
    /// Whether links between GPUs matter more than the CPUs beside them.
    links_first: bool,
    /// Whether the choice of a task's first GPU favours GPUs that have more free CPUs around them.
    minds_room: bool,
    /// Whether the choice of a task's second and later GPUs favours GPUs near the task's first GPU.
    keeps_group_together: bool,
}

/// Picks one of `candidates`, which must ascend, for each entry of `wanted`. Each run of
/// `group_size` entries is for GPUs that will be used from the same CPUs, usually by one task.
/// `dictated_cpus` has the step's CPUs, if flags have already fixed them. Returns `None` if some
/// entry cannot be met.
pub fn choose(
    context: &Context,
    shape: &Shape,
    dictated_cpus: Option<&CpuSet>,
    candidates: &[NodeIndex],
    wanted: &[WantedGpu],
    group_size: usize,
) -> Option<Vec<NodeIndex>> {
    let mut picker =
        Picker::new(context, shape, dictated_cpus, candidates, wanted.len(), group_size);
    let mut chosen: Vec<NodeIndex> = Vec::with_capacity(wanted.len());
    for (position, requirements) in wanted.iter().enumerate() {
        let first_of_group = chosen.get(position - position % group_size).copied();
        let later_picks = wanted.len() - position - 1;
        chosen.push(picker.pick(requirements, first_of_group, later_picks)?);
    }
    Some(chosen)
}

impl<'a> Picker<'a> {
    fn new(
        context: &'a Context<'a>,
        shape: &Shape,
        dictated_cpus: Option<&CpuSet>,
        gpus: &[NodeIndex],
        count: usize,
        group_size: usize,
    ) -> Self {
        let (free_cpus, cpus_needed) = match dictated_cpus {
            Some(cpus) => (cpus.clone(), cpus.len()),
            None => free_and_needed_cpus(context, shape),
        };
        let groups = count.div_ceil(group_size.max(1));
        // If every candidate GPU will be picked, all that is left to decide is which GPUs go
        // together to one task.
        let leaves_some = count < gpus.len();
        // Under a GPU map or mask, the free CPUs around a GPU do not affect which GPUs the step
        // gets. As under srun, the map or mask must name the same GPUs however many CPUs the tasks
        // have.
        let minds_room = !shape.has_gpu_list();
        // A step that has all the job's CPUs is as near to one GPU as to another.
        let has_all_cpus = shape.cpus_per_task.is_none() && group_size == count;

        let mut candidates = Vec::with_capacity(gpus.len());
        for &gpu in gpus {
            let mut candidate = Candidate::new(context, gpu, &free_cpus);
            if leaves_some {
                candidate.drawbacks = Drawbacks::of(context, gpu);
            }
            if minds_room && shape.cpus_per_task.is_some() && group_size > 1 {
                let nearest = context.near_cpus(gpu).nearest();
                let beside =
                    gpus.iter().filter(|&&gpu| context.near_cpus(gpu).nearest() == nearest);
                candidate.neighbours = beside.take(group_size).count();
            }
            candidates.push(candidate);
        }
        Self {
            context,
            candidates,
            unclaimed: std::array::from_fn(|_| free_cpus.clone()),
            cpus_per_group: (cpus_needed / groups.max(1)).max(1),
            links_first: leaves_some && links_come_before_cpus(context, shape),
            minds_room,
            keeps_group_together: minds_room && !has_all_cpus,
        }
    }

    /// Removes and returns the best candidate GPU that meets `requirements`. `first_of_group` is
    /// the first GPU that was picked for the same task, or `None` if this pick starts a new task.
    fn pick(
        &mut self,
        requirements: &WantedGpu,
        first_of_group: Option<NodeIndex>,
        later_picks: usize,
    ) -> Option<NodeIndex> {
        if first_of_group.is_none() {
            for candidate in &mut self.candidates {
                candidate.links_to_group = 0;
            }
        }
        let (best, _) = (self.candidates.iter().enumerate())
            .filter(|(_, candidate)| requirements.is_met_by(self.context, candidate.gpu))
            .max_by_key(|(_, candidate)| self.merit(candidate, first_of_group, later_picks))?;
        let gpu = self.candidates.remove(best).gpu;
        if first_of_group.is_none() {
            self.claim_cpus_around(gpu);
        }
        for &peer in &self.context.node[gpu].links {
            if let Some(index) = self.index_of(peer) {
                self.candidates[index].links_to_group += 1;
                self.candidates[index].links_to_chosen += 1;
            }
        }
        Some(gpu)
    }

    fn merit(
        &self,
        candidate: &Candidate,
        first_of_group: Option<NodeIndex>,
        later_picks: usize,
    ) -> Merit {
        let links = Links {
            to_group: candidate.links_to_group,
            to_chosen: candidate.links_to_chosen,
            onward: self.count_onward_links(candidate, later_picks),
        };
        let mut room = Rings::default();
        let mut distance_to_first = NEAREST;
        match first_of_group {
            None if self.minds_room => {
                room = candidate.room.map(|cpus| cpus.min(self.cpus_per_group));
            }
            Some(first) if self.keeps_group_together => {
                let beside_first = self.context.near_cpus(first).nearest();
                distance_to_first = self.context.near_cpus(candidate.gpu).distance_to(beside_first);
            }
            _ => {}
        }
        Merit {
            drawbacks: Reverse(candidate.drawbacks),
            links_before_cpus: if self.links_first { links } else { Links::default() },
            room,
            distance_to_free_cpus: Reverse(candidate.distance),
            links_to_group: links.to_group,
            distance_to_first_of_group: Reverse(distance_to_first),
            links,
            neighbours: candidate.neighbours,
            index: Reverse(candidate.gpu),
        }
    }

    /// Counts, up to `limit`, the other candidate GPUs that `candidate` is linked to and that would
    /// be as good a pick. In a mesh, this count leads to GPUs that are all linked to each other,
    /// and not to GPUs that are each linked only to two neighbours.
    fn count_onward_links(&self, candidate: &Candidate, limit: usize) -> usize {
        let links = self.context.node[candidate.gpu].links.iter();
        let peers = links.filter_map(|&gpu| Some(&self.candidates[self.index_of(gpu)?]));
        let good_peers = peers.filter(|peer| {
            peer.drawbacks <= candidate.drawbacks
                && peer.links_to_chosen >= candidate.links_to_chosen
        });
        good_peers.take(limit).count()
    }

    /// Sets aside one task's worth of CPUs among `gpu`'s nearest CPUs, and in its L3 cache, NUMA
    /// node and socket, so that later picks of GPUs do not count them as free. The wider sets
    /// matter because tasks too large for their GPUs' nearest CPUs still compete for a NUMA node or
    /// a socket.
    fn claim_cpus_around(&mut self, gpu: NodeIndex) {
        for (ring, unclaimed) in self.unclaimed.iter_mut().enumerate() {
            let around = &self.context.near_cpus(gpu).rings()[ring];
            let claimed: CpuSet = (around & &*unclaimed).iter().take(self.cpus_per_group).collect();
            *unclaimed -= &claimed;
            for candidate in &mut self.candidates {
                let around_candidate = &self.context.near_cpus(candidate.gpu).rings()[ring];
                candidate.room[ring] -= (around_candidate & &claimed).len();
            }
        }
    }

    fn index_of(&self, gpu: NodeIndex) -> Option<usize> {
        self.candidates.binary_search_by_key(&gpu, |candidate| candidate.gpu).ok()
    }
}

/// Returns a set with one CPU for each free core (or each free thread, under `cpu.unit =
/// "thread"`), and how many of these the step needs. CPUs that other steps are pinned to are
/// included only if the idle CPUs are too few.
fn free_and_needed_cpus(context: &Context, shape: &Shape) -> (CpuSet, usize) {
    let mut free = context.allocation.cpus.clone();
    if shape.holds_cpus {
        free -= &context.taken_cpus();
    }
    let threads = context.topology.first_threads(&free, context.threads_per_core);
    let units = match context.policy.cpu.unit {
        CpuUnit::Core => context.topology.first_threads(&free, 1),
        CpuUnit::Thread => threads.clone(),
    };
    let threads_per_unit = threads.len().div_ceil(units.len().max(1)).max(1);
    let needed = match &shape.cpus_per_task {
        Some(each) => each.value.div_ceil(threads_per_unit) * shape.tasks,
        None if shape.asks_cpus => shape.tasks,
        None => units.len(),
    };
    let idle: CpuSet = units.iter().filter(|&cpu| context.load(cpu) == 0).collect();
    if idle.len() >= needed { (idle, needed) } else { (units, needed) }
}
