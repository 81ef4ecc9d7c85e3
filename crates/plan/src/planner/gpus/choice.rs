//! The first choice: picks some GPUs out of more, near free CPUs, linked to each other, and then the lowest.

use std::cmp::Reverse;

use super::is_of_kind;
use crate::node::NodeIndex;
use crate::planner::context::Context;
use crate::planner::shape::Shape;
use crate::planner::topology::{Distance, NEAREST, Rings};
use crate::policy::CpuUnit;
use crate::request::GpuCounts;
use crate::units::CpuSet;

/// One GPU to be picked.
#[derive(Clone, Copy, PartialEq)]
pub struct Want<'a> {
    kind: Option<&'a str>,
    socket: Option<&'a CpuSet>,
}

impl<'a> Want<'a> {
    /// `counts`, `times` over, each time on the next of `sockets` if there are any.
    pub fn each_of(counts: &'a GpuCounts, times: usize, sockets: &'a [CpuSet]) -> Vec<Self> {
        let once = |time: usize| {
            counts.0.iter().flat_map(move |of_type| {
                let want = Want { kind: of_type.kind.as_deref(), socket: sockets.get(time) };
                std::iter::repeat_n(want, of_type.count)
            })
        };
        (0..times).flat_map(once).collect()
    }

    pub fn is_met_by(&self, context: &Context, gpu: NodeIndex) -> bool {
        let reach = context.reach(gpu);
        let is_on = |socket: &CpuSet| !reach.is_known() || reach.nearest().intersects(socket);
        is_of_kind(&context.node[gpu], self.kind) && self.socket.is_none_or(is_on)
    }
}

/// One of the ascending `candidates` for each want. Each `together` wants serve the same CPUs: the
/// first is picked for the free CPUs near it, and the others for being near the first.
pub fn choose(
    context: &Context,
    shape: &Shape,
    fixed_cpus: Option<&CpuSet>,
    candidates: &[NodeIndex],
    wants: &[Want],
    together: usize,
) -> Option<Vec<NodeIndex>> {
    let (free, needed) =
        fixed_cpus.map_or_else(|| cpu_need(context, shape), |cpus| (cpus.clone(), cpus.len()));
    let groups = wants.len().div_ceil(together.max(1));
    let need = (needed / groups.max(1)).max(1);
    let mut options: Vec<Candidate> =
        candidates.iter().map(|&gpu| Candidate::new(context, gpu, candidates, &free)).collect();
    if shape.cpus_per_task.is_some() && together > 1 {
        for option in &mut options {
            let nearest = context.reach(option.gpu).nearest();
            let beside = candidates.iter().filter(|&&gpu| context.reach(gpu).nearest() == nearest);
            option.neighbours = beside.take(together).count();
        }
    }
    let mut unclaimed: Rings<CpuSet> = std::array::from_fn(|_| free.clone());
    let mut chosen: Vec<NodeIndex> = Vec::with_capacity(wants.len());
    for (place, want) in wants.iter().enumerate() {
        let first = chosen.get(place - place % together).copied();
        if first.is_none() {
            options.iter_mut().for_each(|option| option.links_to_mates = 0);
        }
        let merit = |option: &Candidate| {
            let (room, to_first) = match first {
                None => (option.room.map(|room| room.min(need)), NEAREST),
                // With all the job's CPUs, a step is as near to one GPU as to another.
                Some(_) if shape.cpus_per_task.is_none() && together == wants.len() => {
                    (NO_ROOM, NEAREST)
                }
                Some(first) => {
                    (NO_ROOM, context.reach(option.gpu).distance_to(context.reach(first).nearest()))
                }
            };
            let can_link = option.links.min(wants.len() - 1);
            let ties = (option.links_to_mates, Reverse(to_first), option.links_to_chosen, can_link);
            let take_last = Reverse(context.held.take_last.get(&option.gpu));
            (
                take_last,
                room,
                Reverse(option.distance),
                ties,
                option.neighbours,
                Reverse(option.gpu),
            )
        };
        let suitable = (0..options.len()).filter(|&at| want.is_met_by(context, options[at].gpu));
        let gpu = options.remove(suitable.max_by_key(|&at| merit(&options[at]))?).gpu;
        if first.is_none() {
            claim(context, gpu, need, &mut unclaimed, &mut options);
        }
        for to in &context.node[gpu].links {
            if let Ok(at) = options.binary_search_by_key(to, |option| option.gpu) {
                options[at].links_to_mates += 1;
                options[at].links_to_chosen += 1;
            }
        }
        chosen.push(gpu);
    }
    Some(chosen)
}

/// Takes `need` CPUs from each ring around `gpu`: tasks too large for their GPUs' nearest CPUs
/// still compete for a NUMA node or a socket.
fn claim(
    context: &Context,
    gpu: NodeIndex,
    need: usize,
    unclaimed: &mut Rings<CpuSet>,
    options: &mut [Candidate],
) {
    for (ring, unclaimed) in unclaimed.iter_mut().enumerate() {
        let around = |gpu| &context.reach(gpu).rings()[ring];
        let claimed: CpuSet = (around(gpu) & &*unclaimed).iter().take(need).collect();
        *unclaimed -= &claimed;
        for option in options.iter_mut() {
            option.room[ring] -= (around(option.gpu) & &claimed).len();
        }
    }
}

const NO_ROOM: Rings<usize> = [0; 4];

struct Candidate {
    gpu: NodeIndex,
    /// From the nearest free CPU.
    distance: Distance,
    /// How many CPUs around it no GPU picked so far has claimed.
    room: Rings<usize>,
    /// To other candidates; to those picked; and to those picked for the same CPUs.
    links: usize,
    links_to_chosen: usize,
    links_to_mates: usize,
    /// The candidates beside the same CPUs, as far as one task could use them.
    neighbours: usize,
}

impl Candidate {
    fn new(context: &Context, gpu: NodeIndex, candidates: &[NodeIndex], free: &CpuSet) -> Self {
        let reach = context.reach(gpu);
        Self {
            gpu,
            distance: reach.distance_to(free),
            room: reach.rings().each_ref().map(|ring| (ring & free).len()),
            links: context.node[gpu]
                .links
                .iter()
                .filter(|to| candidates.binary_search(to).is_ok())
                .count(),
            links_to_chosen: 0,
            links_to_mates: 0,
            neighbours: 0,
        }
    }
}

/// One CPU to stand for each free core or thread, and how many of those the step needs. Those
/// that other steps are pinned to count only if the idle ones are too few.
fn cpu_need(context: &Context, shape: &Shape) -> (CpuSet, usize) {
    let mut free = context.allocation.cpus.clone();
    if shape.holds_cpus {
        free -= &context.taken_cpus();
    }
    let threads = context.topology.first_threads(&free, context.threads_per_core);
    let units = match context.policy.cpu.unit {
        CpuUnit::Core => context.topology.first_threads(&free, 1),
        CpuUnit::Thread => threads.clone(),
    };
    let width = threads.len().div_ceil(units.len().max(1)).max(1);
    let total = match &shape.cpus_per_task {
        Some(each) => each.value.div_ceil(width) * shape.tasks,
        None if shape.asks_cpus => shape.tasks,
        None => units.len(),
    };
    let idle: CpuSet = units.iter().filter(|&cpu| context.load(cpu) == 0).collect();
    (if idle.len() >= total { idle } else { units }, total)
}
