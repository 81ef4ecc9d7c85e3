//! What claims come to together, and the words for what a step waits for.

use std::collections::BTreeSet;

use steprun_plan::Resources;
use steprun_plan::message::{counted, printable, ranges};
use steprun_plan::node::NodeIndex;
use steprun_plan::units::Bytes;

use crate::survey::{Condition, OtherStep};

const MAX_NAMED: usize = 8;

/// Something that is not in the ledger, and keeps steps off a GPU or a part of it.
pub struct GpuObstacle {
    pub gpu: NodeIndex,
    /// `None` if it takes the whole GPU.
    pub memory: Option<Bytes>,
    pub kind: ObstacleKind,
    /// A whole clause: `GPU 0 is used outside steprun by ada's python, process 4242`.
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ObstacleKind {
    /// A program that holds nothing in this ledger uses the GPU.
    Outsider,
    /// The outsider is a process that started this step, and is probably waiting for it.
    Ancestor,
    /// The GPU runs one process at a time, and has a holder.
    ExclusiveMode,
    /// The driver did not answer for the GPU.
    Unchecked,
    /// The driver says that the GPU cannot be used.
    Fault,
}

impl GpuObstacle {
    pub(crate) fn claim(&self) -> Resources {
        let parts = self.memory.map(|memory| (self.gpu, memory)).into_iter().collect();
        Resources { gpus: vec![self.gpu], parts, ..Resources::default() }
    }
}

pub fn total<'r>(claims: impl IntoIterator<Item = &'r Resources>) -> Resources {
    let (mut total, mut whole) = (Resources::default(), Vec::new());
    for claim in claims {
        whole.extend(claim.gpus.iter().filter(|gpu| !claim.parts.contains_key(gpu)));
        for (gpu, part) in &claim.parts {
            let sum = total.parts.entry(*gpu).or_default();
            sum.0 = sum.0.saturating_add(part.0);
        }
        total.cpus |= &claim.cpus;
        total.gpus.extend(&claim.gpus);
        total.memory = Bytes(total.memory.0.saturating_add(claim.memory.0));
    }
    total.gpus.sort_unstable();
    total.gpus.dedup();
    total.parts.retain(|gpu, _| !whole.contains(gpu));
    total
}

/// Leaves out all but the first rank of each launch, since they have one hold between them.
pub fn once_per_launch<'s>(
    steps: impl Iterator<Item = &'s OtherStep>,
) -> impl Iterator<Item = &'s OtherStep> {
    let mut launches = BTreeSet::new();
    steps.filter(move |step| step.launch().is_none_or(|launch| launches.insert(launch)))
}

/// Whether they have a CPU or a GPU in common.
pub fn overlap(one: &Resources, other: &Resources) -> bool {
    one.cpus.intersects(&other.cpus) || one.gpus.iter().any(|gpu| other.gpus.contains(gpu))
}

/// Whether one could be in the other's way.
pub fn touch(one: &Resources, other: &Resources) -> bool {
    overlap(one, other) || one.memory.0 > 0 && other.memory.0 > 0
}

/// `GPUs 0-1, CPU 4, 2G of memory`, or `20G on GPU 0`.
pub fn describe(resources: &Resources) -> String {
    describe_wait(resources, resources)
}

/// `1 of GPUs 0-7, CPU 4`: as many of `wanted` as `needed` has.
pub fn describe_wait(wanted: &Resources, needed: &Resources) -> String {
    parts(wanted, needed).map(|(words, _)| words).collect::<Vec<_>>().join(", ")
}

/// Each kind of resource in `wanted`, in words and by itself.
fn parts(wanted: &Resources, needed: &Resources) -> impl Iterator<Item = (String, Resources)> {
    let Resources { cpus, gpus, memory, .. } = wanted.clone();
    let part = needed.parts.values().max().map(|part| format!("{} on ", part.rounded()));
    let some_of = |noun, needed: usize, count: usize, list: String| match count {
        1 => format!("{noun} {list}"),
        _ if (1..count).contains(&needed) => format!("{needed} of {noun}s {list}"),
        _ => format!("{noun}s {list}"),
    };
    let (none, indices) = (Resources::default, ranges(gpus.iter().map(|gpu| gpu.0)));
    let parts = [
        (
            part.unwrap_or_default() + &some_of("GPU", needed.gpus.len(), gpus.len(), indices),
            Resources { gpus, ..none() },
        ),
        (
            some_of("CPU", needed.cpus.len(), cpus.len(), cpus.to_string()),
            Resources { cpus, ..none() },
        ),
        (format!("{} of memory", memory.rounded()), Resources { memory, ..none() }),
    ];
    parts.into_iter().filter(|(_, part)| !part.is_empty())
}

/// `1 of GPUs 0-1 (held by steps 0, 1; 3 steps waiting ahead) and 2G of memory (held by step 2)`.
pub fn explain<'s>(
    wanted: &Resources,
    needed: &Resources,
    holders: &[&'s OtherStep],
    waiters: &[&'s OtherStep],
    gpu_obstacles: &[GpuObstacle],
) -> String {
    let explained = parts(wanted, needed).map(|(words, part)| {
        let in_the_way = |steps: &[&'s OtherStep]| {
            once_per_launch(steps.iter().copied().filter(|it| touch(&it.claim, &part)))
                .collect::<Vec<_>>()
        };
        let ids: Vec<&str> = in_the_way(holders).iter().map(|holder| holder.id.as_str()).collect();
        let held = match ids.len() {
            0 => None,
            1 => Some(format!("held by step {}", ids[0])),
            2..=MAX_NAMED => Some(format!("held by steps {}", ids.join(", "))),
            count => Some(format!("held by {count} steps")),
        };
        let ahead = in_the_way(waiters).len();
        let queued = (ahead > 0).then(|| format!("{} waiting ahead", counted(ahead, "step")));
        let on_gpus = gpu_obstacles.iter().filter(|it| part.gpus.contains(&it.gpu));
        let outside = on_gpus.take(MAX_NAMED).map(|obstacle| obstacle.text.clone());
        let reasons: Vec<String> = held.into_iter().chain(outside).chain(queued).collect();
        let reasons =
            if reasons.is_empty() { "held by other steps".into() } else { reasons.join("; ") };
        format!("{words} ({reasons})")
    });
    explained.collect::<Vec<_>>().join(" and ")
}

/// What is amiss with a holder that will not end as others do, and what to do about it.
pub fn trouble(holder: &OtherStep) -> Option<String> {
    let (id, path) = (&holder.id, holder.path().unwrap_or_default());
    let path = printable(&path.to_string_lossy());
    let pids = holder.processes.iter().take(MAX_NAMED).map(|process| process.pid.to_string());
    let pids = pids.collect::<Vec<_>>().join(", ");
    let extent =
        if holder.is_claim_unknown { "everything counts as held" } else { "its hold stands" };
    match holder.condition {
        Condition::Orphaned if pids.is_empty() => Some(format!(
            "step {id} was killed, and {extent} because its processes cannot be seen from here; \
             run `stepctl steps` where they can, or once they have ended remove {path}"
        )),
        Condition::Orphaned => {
            Some(format!("step {id} was killed, and {extent} until these processes of it end: {pids}"))
        }
        _ => holder.is_claim_unknown.then(|| {
            format!("the record of step {id}, {path}, is garbled or of a later version, so {extent} until that step ends")
        }),
    }
}
