//! The first choice: picks some GPUs out of more, one at a time, each time the one of most merit.

use std::cmp::Reverse;

use super::ranking::{Drawbacks, links_come_before_cpus};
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
        context.is_of_type(gpu, self.kind) && self.socket.is_none_or(is_on)
    }
}

/// What speaks for a GPU as the next pick, the weightiest first. The greatest is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Merit {
    drawbacks: Reverse<Drawbacks>,
    /// Left at its default unless links come before CPUs.
    links_before_cpus: Links,
    /// How many of the CPUs that its task needs are free in each ring around it.
    room: Rings<usize>,
    distance_to_free_cpus: Reverse<Distance>,
    links_to_mates: usize,
    distance_to_first_mate: Reverse<Distance>,
    links: Links,
    neighbours: usize,
    index: Reverse<NodeIndex>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Links {
    to_mates: usize,
    to_chosen: usize,
    /// To other candidates that could be picked later.
    onward: usize,
}

/// One of the ascending `candidates` for each want. Each `together` wants serve the same CPUs, and
/// their GPUs are "mates": the first is picked for the free CPUs near it, and the others for being
/// near the first.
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
    // If every candidate will be picked, all that is left to decide is which of them are mates.
    let leaves_some = wants.len() < candidates.len();
    let links_first = leaves_some && links_come_before_cpus(context, shape);
    // A GPU map or mask must name the same GPUs however many CPUs the tasks have, as under srun.
    let minds_room = !shape.has_gpu_list();
    // With all the job's CPUs, a step is as near to one GPU as to another.
    let has_all_cpus = shape.cpus_per_task.is_none() && together == wants.len();

    let mut options: Vec<Candidate> =
        candidates.iter().map(|&gpu| Candidate::new(context, gpu, &free)).collect();
    for option in &mut options {
        if leaves_some {
            option.drawbacks = Drawbacks::of(context, option.gpu);
        }
        if minds_room && shape.cpus_per_task.is_some() && together > 1 {
            let nearest = context.reach(option.gpu).nearest();
            let beside = candidates.iter().filter(|&&gpu| context.reach(gpu).nearest() == nearest);
            option.neighbours = beside.take(together).count();
        }
    }
    let mut unclaimed: Rings<CpuSet> = std::array::from_fn(|_| free.clone());
    let mut chosen: Vec<NodeIndex> = Vec::with_capacity(wants.len());
    for (place, want) in wants.iter().enumerate() {
        let first_mate = chosen.get(place - place % together).copied();
        if first_mate.is_none() {
            options.iter_mut().for_each(|option| option.links_to_mates = 0);
        }
        let merit = |option: &Candidate| {
            let later_picks = wants.len() - place - 1;
            let links = Links {
                to_mates: option.links_to_mates,
                to_chosen: option.links_to_chosen,
                onward: onward_links(context, option, &options).take(later_picks).count(),
            };
            let mut room = NO_ROOM;
            let mut distance_to_first_mate = NEAREST;
            match first_mate {
                None if minds_room => room = option.room.map(|room| room.min(need)),
                Some(mate) if minds_room && !has_all_cpus => {
                    let mates_cpus = context.reach(mate).nearest();
                    distance_to_first_mate = context.reach(option.gpu).distance_to(mates_cpus);
                }
                _ => {}
            }
            Merit {
                drawbacks: Reverse(option.drawbacks),
                links_before_cpus: if links_first { links } else { Links::default() },
                room,
                distance_to_free_cpus: Reverse(option.distance),
                links_to_mates: links.to_mates,
                distance_to_first_mate: Reverse(distance_to_first_mate),
                links,
                neighbours: option.neighbours,
                index: Reverse(option.gpu),
            }
        };
        let suitable = (0..options.len()).filter(|&at| want.is_met_by(context, options[at].gpu));
        let gpu = options.remove(suitable.max_by_key(|&at| merit(&options[at]))?).gpu;
        if first_mate.is_none() {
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

/// Returns the candidates that `option` is linked to and that would be as good a pick as it is. In
/// a mesh, counting these leads to GPUs that are all linked to each other, and not to a mere ring.
fn onward_links<'a>(
    context: &'a Context,
    option: &'a Candidate,
    options: &'a [Candidate],
) -> impl Iterator<Item = &'a Candidate> {
    let peers = context.node[option.gpu].links.iter();
    let places = peers.filter_map(|peer| options.binary_search_by_key(peer, |it| it.gpu).ok());
    places.map(|at| &options[at]).filter(|peer| {
        peer.drawbacks <= option.drawbacks && peer.links_to_chosen >= option.links_to_chosen
    })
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
    drawbacks: Drawbacks,
    /// From the nearest free CPU.
    distance: Distance,
    /// How many CPUs around it no GPU picked so far has claimed.
    room: Rings<usize>,
    /// Its links to the GPUs picked so far, and to those of them picked for the same CPUs.
    links_to_chosen: usize,
    links_to_mates: usize,
    /// The candidates beside the same CPUs, as far as one task could use them.
    neighbours: usize,
}

impl Candidate {
    fn new(context: &Context, gpu: NodeIndex, free: &CpuSet) -> Self {
        let reach = context.reach(gpu);
        Self {
            gpu,
            drawbacks: Drawbacks::default(),
            distance: reach.distance_to(free),
            room: reach.rings().each_ref().map(|ring| (ring & free).len()),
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
