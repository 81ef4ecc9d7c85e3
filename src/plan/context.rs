//! What every stage of the planner reads, and what the stages find on the way.

use super::topology::{Reach, Topology};
use super::{Enforceable, Held, Inputs, Resources};
use crate::allocation::Allocation;
use crate::config::Config;
use crate::message::{Notice, Refusal, ranges};
use crate::node::{Node, NodeIndex};
use crate::request::{Request, asked};
use crate::units::CpuSet;

pub struct Context<'a> {
    pub node: &'a Node,
    pub allocation: &'a Allocation,
    pub config: &'a Config,
    pub request: &'a Request,
    pub enforceable: &'a Enforceable,
    pub held: &'a Held,
    pub topology: Topology<'a>,
    /// `usize::MAX` is every thread.
    pub threads_per_core: usize,
    /// By node index.
    reaches: Vec<Reach>,
    /// By node index: the CPUs that are set aside for each GPU.
    reserves: Vec<CpuSet>,
}

#[derive(Default)]
pub struct Findings {
    pub notices: Vec<Notice>,
    /// What the step has to wait for.
    pub short: Resources,
}

impl Findings {
    pub fn say(&mut self, notice: Notice) {
        self.notices.push(notice);
    }
}

impl<'a> Context<'a> {
    pub fn new(
        inputs: Inputs<'a>,
        held: &'a Held,
        findings: &mut Findings,
    ) -> Result<Self, Refusal> {
        let Inputs { node, allocation, config, request, enforceable } = inputs;
        let topology = Topology::of(node);
        let mut context = Self {
            node,
            allocation,
            config,
            request,
            enforceable,
            held,
            threads_per_core: threads_per_core(inputs)?,
            reaches: node.gpus.iter().map(|gpu| topology.reach(&gpu.cpus)).collect(),
            reserves: Vec::new(),
            topology,
        };
        context.reserves = super::cpus::reserves(&context, findings);
        Ok(context)
    }

    pub fn reach(&self, gpu: NodeIndex) -> &Reach {
        &self.reaches[gpu.0]
    }

    pub fn reach_of_all(&self, gpus: &[NodeIndex]) -> Reach {
        gpus.iter().map(|&gpu| self.reach(gpu)).collect()
    }

    pub fn reserved_for(&self, gpus: &[NodeIndex]) -> CpuSet {
        gpus.iter().filter_map(|gpu| self.reserves.get(gpu.0)).collect()
    }

    /// What a step stays off even when it holds nothing. Under a manager, all of the job is its.
    pub fn other_users(&self) -> Option<&Resources> {
        self.allocation.manager.is_none().then_some(&self.held.by_other_users)
    }

    /// The CPUs that a step may not come to hold now.
    pub fn taken_cpus(&self) -> CpuSet {
        &self.held.all.cpus | &self.held.awaited.cpus
    }

    pub fn is_nested(&self) -> bool {
        self.allocation.parent_step.is_some()
    }

    /// Whose resources the step is cut from, for messages.
    pub fn owner(&self) -> &'static str {
        if self.is_nested() { "the parent task" } else { "the job" }
    }
}

fn threads_per_core(inputs: Inputs) -> Result<usize, Refusal> {
    const KEY: &str = "cpu.threads_per_core";
    let Inputs { node, config, request, .. } = inputs;
    let configured = config.cpu.threads_per_core.unwrap_or(usize::MAX);
    let widest = node.cores.iter().map(CpuSet::len).max().unwrap_or(1);
    if let Some(flag) = asked(&request.threads_per_core) {
        if let Some(file) = config.locked_by(KEY)
            && flag.value.min(widest) != configured.min(widest)
        {
            let cause = format!("{flag} would change {KEY}, which is locked by {}", file.display());
            return Err(Refusal::new(cause).remedy("drop the flag, or ask the site's admin"));
        }
        if flag.value > widest && flag.value != usize::MAX {
            let cause = format!("{flag}: no core of this node has that many threads");
            return Err(Refusal::new(cause).remedy(format!("use at most {widest}")));
        }
    }
    let given = request.threads_per_core.as_ref().filter(|_| config.locked_by(KEY).is_none());
    Ok(given.map_or(configured, |given| given.value))
}

/// `GPU 2`, `GPUs 0-3`, `no GPU`.
pub fn named(noun: &str, numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers: Vec<usize> = numbers.into_iter().collect();
    match numbers.len() {
        0 => format!("no {noun}"),
        1 => format!("{noun} {}", numbers[0]),
        _ => format!("{noun}s {}", ranges(numbers)),
    }
}

pub fn named_gpus(gpus: &[NodeIndex]) -> String {
    named("GPU", gpus.iter().map(|gpu| gpu.0))
}
