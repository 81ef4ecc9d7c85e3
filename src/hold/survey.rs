//! Reading the other steps' records, and what they come to.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io;

use super::directory::Directory;
use super::name::{Kind, Name, Scope};
use super::record::{Live, Share};
use crate::message::{counted, ranges};
use crate::node::{Node, NodeIndex};
use crate::plan::{Held, Resources};
use crate::units::Bytes;

/// Another step, and what it holds or waits for.
pub struct Rival {
    pub name: Name,
    pub uid: u32,
    pub claim: Resources,
}

/// Turns the GPU names in records into this process's node indices.
pub struct GpuNames<'a> {
    node: &'a Node,
    indices: OnceCell<BTreeMap<String, NodeIndex>>,
}

impl<'a> GpuNames<'a> {
    pub fn new(node: &'a Node) -> Self {
        Self { node, indices: OnceCell::new() }
    }

    /// Leaves out a GPU that is not on the node as we see it.
    pub fn resolve(&self, share: Share) -> Resources {
        let all =
            || self.node.gpu_indices().map(|gpu| (self.node.gpu_identity(gpu), gpu)).collect();
        let index = |name| self.indices.get_or_init(all).get(name).copied();
        let mut gpus: Vec<NodeIndex> = share.gpus.iter().filter_map(index).collect();
        gpus.sort_unstable();
        gpus.dedup();
        Resources { cpus: share.cpus, gpus, memory: share.memory }
    }
}

pub struct Survey<'a> {
    pub directory: &'a Directory,
    pub scope: &'a Scope,
    pub gpus: GpuNames<'a>,
    pub user: u32,
}

impl Survey<'_> {
    /// The live steps of our scope among `names`, in order of arrival.
    pub fn rivals<'n>(&self, names: impl Iterator<Item = &'n Name>) -> io::Result<Vec<Rival>> {
        let mut rivals = Vec::new();
        for name in names.filter(|name| self.scope.contains(name)) {
            let Some(live) = Live::open(self.directory, name)? else { continue };
            if self.scope.counts_owner(live.owner, self.user)
                && let Some(record) = live.read(name)?
            {
                let claim = self.gpus.resolve(record.claim);
                rivals.push(Rival { name: name.clone(), uid: record.uid, claim });
            }
        }
        rivals.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(rivals)
    }

    /// What a step that arrived now would find.
    pub fn everything(&self) -> io::Result<Held> {
        let names = list(self.directory)?;
        let holders = self.rivals(of_kind(&names, Kind::Holds))?;
        Ok(self.held(&holders, &self.rivals(of_kind(&names, Kind::Waits))?))
    }

    pub fn held(&self, holders: &[Rival], waiters: &[Rival]) -> Held {
        Held {
            all: total(holders.iter()),
            by_other_users: total(holders.iter().filter(|holder| holder.uid != self.user)),
            awaited: total(waiters.iter()),
            pinned: Vec::new(),
        }
    }
}

pub fn list(directory: &Directory) -> io::Result<Vec<Name>> {
    Ok(directory.names()?.iter().filter_map(|name| Name::parse(name)).collect())
}

pub fn of_kind(names: &[Name], kind: Kind) -> impl Iterator<Item = &Name> {
    names.iter().filter(move |name| name.kind == kind)
}

/// Removes what killed steps have left, in any job. Opening a dead record does that.
pub fn sweep<'n>(directory: &Directory, names: impl Iterator<Item = &'n Name>) {
    for name in names.filter(|name| name.kind != Kind::Bell) {
        let _ = Live::open(directory, name);
    }
}

fn total<'r>(rivals: impl Iterator<Item = &'r Rival>) -> Resources {
    let mut total = Resources::default();
    for Rival { claim, .. } in rivals {
        total.cpus |= &claim.cpus;
        total.gpus.extend(&claim.gpus);
        total.memory = Bytes(total.memory.0.saturating_add(claim.memory.0));
    }
    total.gpus.sort_unstable();
    total.gpus.dedup();
    total
}

/// All that either waits for.
pub fn either(one: &Resources, other: &Resources) -> Resources {
    let mut gpus = [&one.gpus[..], &other.gpus].concat();
    gpus.sort_unstable();
    gpus.dedup();
    Resources { cpus: &one.cpus | &other.cpus, gpus, memory: one.memory.max(other.memory) }
}

impl Rival {
    pub fn touches(&self, wanted: &Resources) -> bool {
        self.claim.cpus.intersects(&wanted.cpus)
            || wanted.gpus.iter().any(|gpu| self.has(gpu))
            || self.competes_for_memory(wanted)
    }

    /// Whether it claims the whole of some kind of resource in `wanted`.
    pub fn covers(&self, wanted: &Resources) -> bool {
        (!wanted.cpus.is_empty() && wanted.cpus.is_subset(&self.claim.cpus))
            || (!wanted.gpus.is_empty() && wanted.gpus.iter().all(|gpu| self.has(gpu)))
            || self.competes_for_memory(wanted)
    }

    fn has(&self, gpu: &NodeIndex) -> bool {
        self.claim.gpus.binary_search(gpu).is_ok()
    }

    fn competes_for_memory(&self, wanted: &Resources) -> bool {
        self.claim.memory.0 > 0 && wanted.memory.0 > 0
    }
}

/// `GPUs 0-1, CPU 4, 2G of memory`.
pub fn describe(resources: &Resources) -> String {
    let Resources { cpus, gpus, memory } = resources;
    let plural = |count: usize| if count == 1 { "" } else { "s" };
    let indices = ranges(gpus.iter().map(|gpu| gpu.0));
    let parts = [
        (!gpus.is_empty()).then(|| format!("GPU{} {indices}", plural(gpus.len()))),
        (!cpus.is_empty()).then(|| format!("CPU{} {cpus}", plural(cpus.len()))),
        (memory.0 > 0).then(|| format!("{} of memory", memory.rounded())),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// `held by steps 0, 1; 3 steps waiting ahead`.
pub fn describe_obstacles(wanted: &Resources, holders: &[Rival], waiters: &[Rival]) -> String {
    const MAX_NAMED: usize = 8;
    let holding = holders.iter().filter(|holder| holder.touches(wanted));
    let ids: Vec<&str> = holding.map(|holder| holder.name.step.as_str()).collect();
    let ahead = waiters.iter().filter(|waiter| waiter.touches(wanted)).count();
    let held = match ids.len() {
        0 => None,
        1 => Some(format!("held by step {}", ids[0])),
        2..=MAX_NAMED => Some(format!("held by steps {}", ids.join(", "))),
        count => Some(format!("held by {count} steps")),
    };
    let queued = (ahead > 0).then(|| format!("{} waiting ahead", counted(ahead, "step")));
    let parts: Vec<String> = held.into_iter().chain(queued).collect();
    if parts.is_empty() { "held by other steps".into() } else { parts.join("; ") }
}
