//! What every stage of the planner reads, and what the stages find on the way.

use std::ops::Deref;

use super::size_classes::size_classes;
use super::topology::{Reach, Topology};
use crate::message::{Notice, Refusal};
use crate::node::NodeIndex;
use crate::policy::{CpuUnit, locked};
use crate::request::asked;
use crate::units::CpuSet;
use crate::{Held, Inputs, Resources};

/// The [`Inputs`], whose fields it lends, and what follows from them.
pub struct Context<'a> {
    inputs: Inputs<'a>,
    pub held: &'a Held,
    pub topology: Topology<'a>,
    /// `usize::MAX` is every thread.
    pub threads_per_core: usize,
    /// By node index.
    reaches: Vec<Reach>,
    /// By node index. See [`size_classes`].
    size_classes: Vec<usize>,
    /// By node index: the CPUs that are set aside for each GPU.
    pub reserves: Vec<CpuSet>,
    /// By CPU number: how many running steps are pinned to it.
    pins: Vec<usize>,
}

#[derive(Clone, Default)]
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

impl<'a> Deref for Context<'a> {
    type Target = Inputs<'a>;

    fn deref(&self) -> &Inputs<'a> {
        &self.inputs
    }
}

impl<'a> Context<'a> {
    pub fn new(inputs: Inputs<'a>, held: &'a Held) -> Result<Self, Refusal> {
        let topology = Topology::of(inputs.node, &inputs.policy.cpu);
        Ok(Self {
            inputs,
            held,
            threads_per_core: threads_per_core(inputs)?,
            reaches: inputs.node.gpus.iter().map(|gpu| topology.reach(&gpu.cpus)).collect(),
            size_classes: size_classes(inputs.node),
            reserves: Vec::new(),
            pins: count_pins(&held.pinned),
            topology,
        })
    }

    pub fn reach(&self, gpu: NodeIndex) -> &Reach {
        &self.reaches[gpu.0]
    }

    pub fn size_class(&self, gpu: NodeIndex) -> usize {
        self.size_classes[gpu.0]
    }

    /// Whether `gpu` is of the type that a count names, by our name for it or by the manager's.
    /// `None` is any type. A name that the manager gives to some GPUs means those alone.
    pub fn is_of_type(&self, gpu: NodeIndex, kind: Option<&str>) -> bool {
        let Some(kind) = kind else { return true };
        let managers_types = &self.allocation.gpu_types;
        let is_managers_name = managers_types.values().any(|name| name.eq_ignore_ascii_case(kind));
        let name =
            if is_managers_name { managers_types.get(&gpu) } else { self.node[gpu].kind.as_ref() };
        name.is_some_and(|name| name.eq_ignore_ascii_case(kind))
    }

    pub fn reach_of_all(&self, gpus: &[NodeIndex]) -> Reach {
        gpus.iter().map(|&gpu| self.reach(gpu)).collect()
    }

    pub fn reserved_for(&self, gpus: &[NodeIndex]) -> CpuSet {
        gpus.iter().filter_map(|gpu| self.reserves.get(gpu.0)).collect()
    }

    pub fn sockets_of(&self, gpus: &[NodeIndex]) -> CpuSet {
        gpus.iter().map(|&gpu| self.topology.sockets_in(self.reach(gpu))).collect()
    }

    /// The sockets that `enforce-binding` keeps the users of `gpus` on, if it applies.
    pub fn enforced_sockets(&self, gpus: &[NodeIndex]) -> Option<CpuSet> {
        self.request.enforced_binding()?;
        Some(self.sockets_of(gpus)).filter(|cpus| !cpus.is_empty())
    }

    /// Orders CPUs by how much other steps use them: 0 is idle, 1 an idle thread of a core in use.
    pub fn load(&self, cpu: usize) -> usize {
        let pins = |cpu: usize| self.pins.get(cpu).copied().unwrap_or(0);
        let core = self.topology.cores.get(self.topology.core_of(cpu));
        let is_core_used = self.policy.cpu.unit == CpuUnit::Core
            && core.is_some_and(|core| core.threads.iter().any(|&thread| pins(thread) > 0));
        2 * pins(cpu) + usize::from(is_core_used)
    }

    /// What a step stays off even when it holds nothing. Under a manager, all of the job is its.
    pub fn other_users(&self) -> Option<&Resources> {
        self.allocation.manager.is_none().then_some(&self.held.by_other_users)
    }

    /// The CPUs that a step may not come to hold now.
    pub fn taken_cpus(&self) -> CpuSet {
        &self.held.all.cpus | &self.held.awaited.cpus
    }

    /// How many CPUs the job's steps may use at once.
    pub fn cpu_budget(&self) -> usize {
        self.allocation.cpu_count.unwrap_or(usize::MAX)
    }

    pub fn is_nested(&self) -> bool {
        self.allocation.parent_step.is_some()
    }

    /// Whose resources the step is cut from, for messages.
    pub fn owner(&self) -> &'static str {
        self.allocation.owner(self.node)
    }
}

fn count_pins(steps: &[CpuSet]) -> Vec<usize> {
    let mut pins = vec![0; steps.iter().map(|cpus| cpus.words().len() * 64).max().unwrap_or(0)];
    steps.iter().flat_map(CpuSet::iter).for_each(|cpu| pins[cpu] += 1);
    pins
}

fn threads_per_core(inputs: Inputs) -> Result<usize, Refusal> {
    const KEY: &str = "cpu.threads_per_core";
    let Inputs { node, policy, request, .. } = inputs;
    let configured = policy.cpu.threads_per_core.unwrap_or(usize::MAX);
    let widest = node.cores.iter().map(CpuSet::len).max().unwrap_or(1);
    if let Some(flag) = asked(&request.threads_per_core) {
        if let Some(file) = policy.locked_by(KEY)
            && flag.value.min(widest) != configured.min(widest)
        {
            return Err(locked(flag, KEY, file));
        }
        if flag.value > widest && flag.value != usize::MAX {
            let cause = format!("{flag}: no core of this node has that many threads");
            return Err(Refusal::no_fit(cause).remedy(format!("use at most {widest}")));
        }
    }
    let given = request.threads_per_core.as_ref().filter(|_| policy.locked_by(KEY).is_none());
    Ok(given.map_or(configured, |given| given.value))
}
