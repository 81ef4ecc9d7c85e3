//! The rules of the queue, as pure functions: which waiting step goes first, and which may overtake
//! another.
//!
//! Every waiting step applies these rules by itself to the same records, so all steps agree on the
//! order without a server. All times are durations since 1970.
//!
//! - **Turns.** The user who holds the fewest GPUs goes first, and one user's steps keep their order.
//! - **Overtaking.** A waiting step keeps the resources that it waits for free. A later step may
//!   use them only if its time limit is short enough not to delay the waiting step.
//! - **Outsiders.** A step keeps nothing free while a program outside steprun is in its way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use steprun_plan::Resources;
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::resources::WHOLE_GPU;

/// The longest time limit with which a step may overtake a waiting step whose start time is
/// unknown.
pub const SHORT_STEP: Duration = Duration::from_secs(30 * 60);

/// For each period of this length that a user waits without a turn, one GPU that the user holds
/// stops counting against the user's place in the queue. So a long-lived step, such as a notebook,
/// cannot keep its user's other steps waiting for ever.
pub const AGING_PERIOD: Duration = Duration::from_secs(60 * 60);

/// Steps that arrive within this many nanoseconds of each other may start in either order, as the
/// steps of a shell loop do. The step that starts first has not overtaken the other.
const SAME_INSTANT_NANOSECONDS: u64 = 1_000_000_000;

/// A running step that holds resources.
#[derive(Clone, Debug, Default)]
pub struct Holder {
    pub user: u32,
    /// When the step arrived, in nanoseconds on the clock that [`Waiter::arrival`] uses.
    pub arrival: u64,
    pub started: Duration,
    /// When the step's time limit runs out. `None` if the step has no time limit.
    pub ends: Option<Duration>,
    pub holds: Resources,
    /// How many GPUs count against the step's user when the queue is ordered, in units of
    /// [`WHOLE_GPU`].
    pub gpu_share: u64,
}

/// A step that waits for resources, or that has just arrived.
#[derive(Clone, Debug, Default)]
pub struct Waiter {
    pub user: u32,
    /// When the step arrived, in nanoseconds on a monotonic clock. A user's steps keep this order.
    pub arrival: u64,
    /// When the step was queued, or when an earlier step of the same user last ended if that is later.
    pub queued: Duration,
    pub time_limit: Option<Duration>,
    /// All the resources that the step could use, of each kind that the step is short of.
    pub wanted: Resources,
    /// What the step would hold in an idle job, which says how much of each kind the step needs.
    pub needed: Resources,
    /// How many GPUs the step needs, in units of [`WHOLE_GPU`].
    pub gpu_share: u64,
    /// The GPUs among `wanted` that programs outside steprun occupy.
    pub occupied_gpus: Vec<NodeIndex>,
    /// Whether programs outside steprun would keep the step from starting even if every running
    /// step ended.
    pub is_behind_outsider: bool,
    /// Whether root has moved the step ahead of all users' steps.
    pub is_urgent: bool,
    /// Whether an older release of steprun launches the step. That release queues strictly in order
    /// of arrival.
    pub knows_only_arrival_order: bool,
}

/// The earliest time at which a waiting step could start, going by the time limits of running steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EarliestStart {
    At(Duration),
    /// The waiting step needs resources from a step that has no time limit.
    Unknown,
}

impl EarliestStart {
    /// Returns the longest time limit with which another step may overtake a waiting step that has
    /// this start time.
    pub fn passing_limit(self, now: Duration) -> Duration {
        match self {
            Self::At(time) => time.saturating_sub(now),
            Self::Unknown => SHORT_STEP,
        }
    }

    fn lets_pass(self, now: Duration, later: &Waiter) -> bool {
        later.time_limit.is_some_and(|limit| !limit.is_zero() && limit <= self.passing_limit(now))
    }
}

/// Resources that a step must leave alone, because a step ahead in the queue waits for them.
#[derive(Debug, PartialEq)]
pub struct Reservation {
    /// The index of the step that is ahead in the queue, in the list of waiting steps.
    pub waiter: usize,
    pub resources: Resources,
    /// The longest time limit with which a step may use resources that a step ahead of it in the
    /// queue waits for.
    pub passing_limit: Duration,
}

/// Whether a step that arrived at `arrival` is a predecessor of a waiting step of the same user
/// that arrived at `waiter_arrival`. Only the GPUs of predecessors count against a waiting step's
/// place in the queue. Otherwise a stream of short steps that overtake the waiting step could keep
/// it at the back of the queue for ever.
pub fn is_predecessor(arrival: u64, waiter_arrival: u64) -> bool {
    arrival < waiter_arrival.saturating_add(SAME_INSTANT_NANOSECONDS)
}

/// What has been counted so far while going through one user's waiting steps in order of arrival.
#[derive(Default)]
struct UserTally {
    /// The GPUs that the user's earlier waiting steps need, in units of [`WHOLE_GPU`].
    awaited_share: u64,
    /// When one of the user's steps last started or ended, or else when the user began to wait.
    last_turn: Duration,
}

/// Returns the indices of `waiters`, beginning with the step whose turn is next.
///
/// A step is ranked by the GPUs that its user holds, plus the GPUs that the user's earlier waiting steps
/// will take. Between equal ranks, the user who has waited longest for a turn goes first.
pub fn order(now: Duration, holders: &[Holder], waiters: &[Waiter]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..waiters.len()).collect();
    indices.sort_by_key(|&index| waiters[index].arrival);
    // If some steps ordered the queue by users' turns and others by time of arrival, two steps
    // could each yield to the other. So all go by arrival if any step is from an older release.
    if waiters.iter().any(|waiter| waiter.knows_only_arrival_order) {
        return indices;
    }
    let (urgent, ordinary): (Vec<usize>, Vec<usize>) =
        indices.into_iter().partition(|&index| waiters[index].is_urgent);

    let mut tallies: BTreeMap<u32, UserTally> = BTreeMap::new();
    let mut ranked = Vec::new();
    for index in ordinary {
        let waiter = &waiters[index];
        let tally = tallies.entry(waiter.user).or_default();
        tally.last_turn = tally.last_turn.max(waiter.queued);
        let mut held_share: u64 = 0;
        for holder in holders {
            if holder.user == waiter.user && is_predecessor(holder.arrival, waiter.arrival) {
                held_share += holder.gpu_share;
                tally.last_turn = tally.last_turn.max(holder.started);
            }
        }
        let periods_waited = now.saturating_sub(tally.last_turn).as_secs() / AGING_PERIOD.as_secs();
        let rank = held_share.saturating_sub(periods_waited * WHOLE_GPU) + tally.awaited_share;
        ranked.push((rank, tally.last_turn, waiter.arrival, index));
        tally.awaited_share += waiter.gpu_share;
    }
    ranked.sort_unstable();
    urgent.into_iter().chain(ranked.into_iter().map(|(.., index)| index)).collect()
}

/// Returns what the step `waiters[step]` must leave to the steps ahead of it, in the order of the queue.
pub fn reservations(
    now: Duration,
    holders: &[Holder],
    waiters: &[Waiter],
    step: usize,
) -> Vec<Reservation> {
    let mut ahead = order(now, holders, waiters);
    ahead.truncate(ahead.iter().position(|&index| index == step).unwrap_or(0));
    let later = &waiters[step];
    let mut reservations = Vec::new();
    for (index, start) in ahead.iter().copied().zip(starts(now, holders, waiters, &ahead)) {
        let earlier = &waiters[index];
        if earlier.is_behind_outsider {
            // The step that is earlier in the queue is blocked by processes outside steprun. It
            // reserves only the GPUs that those processes occupy, and only against steps that could
            // not use these GPUs either. Such steps then sleep behind the earlier step, which alone
            // asks the GPU driver whether the GPUs are free.
            if memory_per_gpu(later) >= memory_per_gpu(earlier) {
                let gpus = earlier.occupied_gpus.clone();
                let resources = Resources { gpus, ..Resources::default() };
                reservations.push(Reservation {
                    waiter: index,
                    resources,
                    passing_limit: Duration::MAX,
                });
            }
        } else if !start.lets_pass(now, later) {
            let resources = earlier.wanted.clone();
            let passing_limit = start.passing_limit(now);
            reservations.push(Reservation { waiter: index, resources, passing_limit });
        }
    }
    reservations
}

/// Returns how much memory the step needs on each GPU. A whole GPU is more than any part of a GPU.
fn memory_per_gpu(waiter: &Waiter) -> Bytes {
    waiter.needed.parts.values().max().copied().unwrap_or(Bytes(u64::MAX))
}

/// One resource that steps can hold or wait for, such as a GPU.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Resource {
    Gpu(NodeIndex),
    Cpu(usize),
    /// The job's memory, which is treated as a single resource.
    Memory,
}

fn gpus_of(resources: &Resources) -> impl Iterator<Item = Resource> {
    resources.gpus.iter().copied().map(Resource::Gpu)
}

fn cpus_of(resources: &Resources) -> impl Iterator<Item = Resource> {
    resources.cpus.iter().map(Resource::Cpu)
}

fn memory_of(resources: &Resources) -> Option<Resource> {
    if resources.memory.0 > 0 { Some(Resource::Memory) } else { None }
}

fn each_of(resources: &Resources) -> impl Iterator<Item = Resource> {
    gpus_of(resources).chain(cpus_of(resources)).chain(memory_of(resources))
}

/// When each resource becomes available, as far as time limits tell.
struct Forecast {
    now: Duration,
    /// For each resource, the times at which the steps that hold it end.
    holder_ends: BTreeMap<Resource, BTreeSet<EarliestStart>>,
    /// For each resource, the estimated start times of the steps, earlier in the queue, for which
    /// the resource is kept free.
    waiter_starts: BTreeMap<Resource, BTreeSet<EarliestStart>>,
}

impl Forecast {
    fn available_to(&self, waiter: &Waiter, resource: Resource) -> EarliestStart {
        let needs_only_some = match resource {
            Resource::Gpu(gpu) if waiter.occupied_gpus.contains(&gpu) => {
                return EarliestStart::Unknown;
            }
            Resource::Gpu(_) => !waiter.needed.parts.is_empty(),
            Resource::Cpu(_) => false,
            Resource::Memory => true,
        };
        let mut available = EarliestStart::At(self.now);
        if let Some(ends) = self.holder_ends.get(&resource) {
            // A step that needs only an amount of a resource, such as memory, may fit as soon as
            // the first of the steps that hold the resource ends.
            let end = if needs_only_some { ends.first() } else { ends.last() };
            available = available.max(end.copied().unwrap_or(available));
        }
        for &start in self.waiter_starts.get(&resource).into_iter().flatten() {
            if !start.lets_pass(self.now, waiter) {
                available = available.max(start);
            }
        }
        available
    }

    /// Returns when `count` of the `candidates` are available to the waiting step.
    fn when_enough(
        &self,
        waiter: &Waiter,
        candidates: impl IntoIterator<Item = Resource>,
        count: usize,
    ) -> EarliestStart {
        let mut times: Vec<EarliestStart> =
            candidates.into_iter().map(|resource| self.available_to(waiter, resource)).collect();
        times.sort_unstable();
        times.truncate(count.max(1));
        times.pop().unwrap_or(EarliestStart::At(self.now))
    }
}

/// Estimates when each waiting step could start. `queue` has indices into `waiters`, in the order
/// of the queue. A step that overtakes another ends before that step's estimated start, so
/// overtaking never makes an estimate later, and a large step cannot be starved.
pub fn starts(
    now: Duration,
    holders: &[Holder],
    waiters: &[Waiter],
    queue: &[usize],
) -> Vec<EarliestStart> {
    let mut forecast =
        Forecast { now, holder_ends: BTreeMap::new(), waiter_starts: BTreeMap::new() };
    for holder in holders {
        let end = holder.ends.map_or(EarliestStart::Unknown, EarliestStart::At);
        for resource in each_of(&holder.holds) {
            forecast.holder_ends.entry(resource).or_default().insert(end);
        }
    }
    let mut starts = Vec::new();
    for &index in queue {
        let waiter = &waiters[index];
        if waiter.is_behind_outsider {
            starts.push(EarliestStart::Unknown);
            continue;
        }
        let Waiter { wanted, needed, .. } = waiter;
        let for_gpus = forecast.when_enough(waiter, gpus_of(wanted), needed.gpus.len());
        let for_cpus = forecast.when_enough(waiter, cpus_of(wanted), needed.cpus.len());
        let for_memory = forecast.when_enough(waiter, memory_of(wanted), 1);
        let start = for_gpus.max(for_cpus).max(for_memory);
        for resource in each_of(wanted) {
            forecast.waiter_starts.entry(resource).or_default().insert(start);
        }
        starts.push(start);
    }
    starts
}
