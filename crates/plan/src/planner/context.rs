//! Defines the inputs that every stage of planning a step reads ([`Context`]), and what the stages
//! collect ([`Findings`]): notices for the user, and resources that the step must wait for.

use std::ops::Deref;

use super::size_classes::size_classes;
use super::topology::{NearCpus, Topology};
use crate::message::{Notice, Refusal};
use crate::node::NodeIndex;
use crate::policy::{CpuUnit, locked};
use crate::request::asked;
use crate::units::CpuSet;
use crate::{Held, Inputs, Resources};

/// The planner's inputs, and facts derived from them that several stages need. It dereferences to
/// [`Inputs`], so `context.node` and `context.request` work.
pub struct Context<'a> {
    inputs: Inputs<'a>,
    pub held: &'a Held,
    pub topology: Topology<'a>,
    /// The most hardware threads that the step uses in each core. `usize::MAX` means every thread.
    pub threads_per_core: usize,
    /// The CPUs near each GPU, indexed by the GPU's node index.
    near_cpus: Vec<NearCpus>,
    /// Each GPU's class of memory size (see [`size_classes`]), indexed by the GPU's node index.
    size_classes: Vec<usize>,
    /// The CPUs that `cpu.reserve_per_gpu` sets aside for each GPU, indexed by the GPU's node
    /// index. The list is empty if nothing is reserved.
    pub reserves: Vec<CpuSet>,
    /// How many running steps are pinned to each CPU, indexed by CPU number.
    pins: Vec<usize>,
}

/// What the planner's stages have found so far apart from the plan itself: notices for the user,
/// and the resources that the step must wait for.
#[derive(Clone, Default)]
pub struct Findings {
    pub notices: Vec<Notice>,
    /// The resources that other steps hold and that this step has to wait for.
    pub shortage: Resources,
}

impl Findings {
    pub fn add(&mut self, notice: Notice) {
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
            near_cpus: inputs.node.gpus.iter().map(|gpu| topology.near_cpus(&gpu.cpus)).collect(),
            size_classes: size_classes(inputs.node),
            reserves: Vec::new(),
            pins: count_pins(&held.pinned),
            topology,
        })
    }

    pub fn near_cpus(&self, gpu: NodeIndex) -> &NearCpus {
        &self.near_cpus[gpu.0]
    }

    pub fn size_class(&self, gpu: NodeIndex) -> usize {
        self.size_classes[gpu.0]
    }

    /// Whether `gpu` has the type that a flag names, where `None` means any type. If the resource
    /// manager uses that name for some GPUs, only those GPUs match. Otherwise the name is compared
    /// with steprun's own name for the GPU's type.
    pub fn is_of_type(&self, gpu: NodeIndex, kind: Option<&str>) -> bool {
        let Some(kind) = kind else { return true };
        let managers_types = &self.allocation.gpu_types;
        let is_managers_name = managers_types.values().any(|name| name.eq_ignore_ascii_case(kind));
        let name =
            if is_managers_name { managers_types.get(&gpu) } else { self.node[gpu].kind.as_ref() };
        name.is_some_and(|name| name.eq_ignore_ascii_case(kind))
    }

    /// Returns the CPUs that are near any of `gpus`.
    pub fn near_cpus_of_all(&self, gpus: &[NodeIndex]) -> NearCpus {
        gpus.iter().map(|&gpu| self.near_cpus(gpu)).collect()
    }

    /// Returns the CPUs that `cpu.reserve_per_gpu` sets aside for `gpus`.
    pub fn reserved_for(&self, gpus: &[NodeIndex]) -> CpuSet {
        gpus.iter().filter_map(|gpu| self.reserves.get(gpu.0)).collect()
    }

    /// Returns all the CPUs of the sockets that `gpus` are attached to.
    pub fn sockets_of(&self, gpus: &[NodeIndex]) -> CpuSet {
        gpus.iter().map(|&gpu| self.topology.sockets_in(self.near_cpus(gpu))).collect()
    }

    /// Returns the CPUs that `--gres-flags=enforce-binding` allows a task with these GPUs. Returns
    /// `None` if that flag is not given, or if the GPUs' sockets are unknown.
    pub fn enforced_sockets(&self, gpus: &[NodeIndex]) -> Option<CpuSet> {
        self.request.enforced_binding()?;
        let cpus = self.sockets_of(gpus);
        if cpus.is_empty() { None } else { Some(cpus) }
    }

    /// Returns how much other steps use a CPU. 0 means idle, 1 means an idle thread of a core that
    /// is in use, and each step that is pinned to the CPU itself adds 2.
    pub fn load(&self, cpu: usize) -> usize {
        let core = self.topology.cores.get(self.topology.core_of(cpu));
        let is_core_used = self.policy.cpu.unit == CpuUnit::Core
            && core.is_some_and(|core| core.threads.iter().any(|&thread| self.pins_on(thread) > 0));
        2 * self.pins_on(cpu) + usize::from(is_core_used)
    }

    fn pins_on(&self, cpu: usize) -> usize {
        self.pins.get(cpu).copied().unwrap_or(0)
    }

    /// Returns the resources that other users' steps have reserved, which a step avoids even if it
    /// reserves nothing itself. Returns `None` under a resource manager, where the whole allocation
    /// belongs to the job.
    pub fn other_users(&self) -> Option<&Resources> {
        match self.allocation.manager {
            Some(_) => None,
            None => Some(&self.held.by_other_users),
        }
    }

    /// Returns the CPUs that other steps have reserved or are waiting for, and that this step
    /// therefore may not reserve.
    pub fn taken_cpus(&self) -> CpuSet {
        &self.held.all.cpus | &self.held.awaited.cpus
    }

    /// Returns how many CPUs the job's steps may use at once, or `usize::MAX` if there is no limit.
    pub fn cpu_budget(&self) -> usize {
        self.allocation.cpu_count.unwrap_or(usize::MAX)
    }

    /// Whether a task of another step started this step.
    pub fn is_nested(&self) -> bool {
        self.allocation.parent_step.is_some()
    }

    /// Returns what messages call the step's allocation, such as "the job" or "the machine".
    pub fn owner(&self) -> &'static str {
        self.allocation.owner(self.node)
    }
}

/// Given the CPUs of each running step, returns how many steps each CPU has, by CPU number.
fn count_pins(steps: &[CpuSet]) -> Vec<usize> {
    let mut pins = vec![0; steps.iter().map(|cpus| cpus.words().len() * 64).max().unwrap_or(0)];
    for cpu in steps.iter().flat_map(CpuSet::iter) {
        pins[cpu] += 1;
    }
    pins
}

/// Returns the most hardware threads that the step uses in each core, from the request or else the
/// site's config. Refuses a flag that changes a locked setting or that no core can meet.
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
    match &request.threads_per_core {
        Some(threads) if policy.locked_by(KEY).is_none() => Ok(threads.value),
        _ => Ok(configured),
    }
}
