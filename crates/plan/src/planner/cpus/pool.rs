//! Works out which of the job's CPUs a step may be placed on, and remembers why the others are left
//! out.

use super::near;
use super::slots::{self, TaskSize};
use crate::message::{Notice, Refusal, counted, named};
use crate::node::NodeIndex;
use crate::planner::context::{Context, Findings};
use crate::planner::shape::Shape;
use crate::policy::CpuUnit;
use crate::request::value;
use crate::units::CpuSet;

/// The CPUs that a step may be placed on.
pub struct CpuPool {
    /// The CPUs that the step could run on if no other step of the job held any.
    pub allowed: CpuSet,
    /// The CPUs that the planner may hand to tasks: those that the step may run on (`allowed`),
    /// less the hardware threads beyond `--threads-per-core`. A CPU map or mask may still name any
    /// CPU of `allowed`.
    pub usable: CpuSet,
    /// How many of the job's CPUs this step may not use because other users' steps hold them.
    pub of_other_users: usize,
    /// A line for each reason why the step may not use some of the job's CPUs, to be added to a
    /// refusal.
    reasons: Vec<String>,
}

impl CpuPool {
    /// Returns the CPUs that a step with these GPUs may be placed on.
    pub fn of(
        context: &Context,
        shape: &Shape,
        gpus: &[NodeIndex],
        findings: &mut Findings,
    ) -> Self {
        let job = &context.allocation.cpus;
        let mut pool = Self {
            allowed: job.clone(),
            usable: CpuSet::new(),
            of_other_users: 0,
            reasons: Vec::new(),
        };

        // A step may run on the CPUs that `cpu.reserve_per_gpu` sets aside for its GPUs. But it may
        // keep other steps off those CPUs only if it also keeps them off the GPUs.
        let entitled = if shape.holds_cpus && !shape.holds_gpus { &[] } else { gpus };
        let reserved =
            &context.reserved_for(&context.allocation.gpus) - &context.reserved_for(entitled);
        pool.leave_out(&reserved, "kept for steps that ask for their GPUs, by cpu.reserve_per_gpu");

        if !shape.holds_cpus
            && let Some(other_users) = context.other_users()
            && pool.allowed.intersects(&other_users.cpus)
        {
            let cpus = named("CPU", (&pool.allowed & &other_users.cpus).iter());
            findings.add(Notice::note(format!("leaving out {cpus}, held by other users")));
            pool.leave_out(&other_users.cpus, "held by other users");
            pool.of_other_users = (job & &other_users.cpus).len();
        }
        if let Some(sockets) = context.enforced_sockets(gpus) {
            pool.leave_out(&(job - &sockets), "off the GPUs' sockets, under enforce-binding");
        }
        pool.choose_usable_threads(context, shape);
        if let Some(count) = context.allocation.cpu_count {
            pool.reasons.push(format!(
                "{} may use {} at once",
                context.owner(),
                counted(count, "CPU")
            ));
        }
        pool
    }

    /// Removes `cpus` from the set that the step may be placed on, and records the reason if any of
    /// them were in it.
    fn leave_out(&mut self, cpus: &CpuSet, reason: &str) {
        let removed = &self.allowed & cpus;
        if !removed.is_empty() {
            self.reasons.push(format!("{}: {reason}", named("CPU", removed.iter())));
            self.allowed -= cpus;
        }
    }

    /// Sets `usable` to the allowed CPUs that `--threads-per-core`, `--ntasks-per-core` and
    /// `--hint` leave to the tasks.
    fn choose_usable_threads(&mut self, context: &Context, shape: &Shape) {
        let request = context.request;
        let topology = &context.topology;
        let mut limit = context.threads_per_core;
        if let Some(&tasks) = value(&request.tasks_per_core)
            && tasks > 1
        {
            let each = value(&shape.cpus_per_task).copied().unwrap_or(1);
            limit = limit.min(tasks * each);
        }
        self.usable = topology.first_threads(&self.allowed, limit);
        if self.usable.len() < self.allowed.len() {
            self.reasons.push(format!("the step uses {} of each core", counted(limit, "thread")));
        }
        if request.one_core_per_socket {
            let mut first_of_each_socket = CpuSet::new();
            for cores in topology.cores_by_socket() {
                let threads = cores.iter().flat_map(|core| core.threads_in(&self.usable));
                first_of_each_socket.extend(threads.take(1));
            }
            self.usable = first_of_each_socket;
            self.reasons.push("memory_bound uses one core of each socket".into());
        }
    }

    /// Returns the CPUs that a step running on `cpus` must reserve to keep other steps off them.
    /// These are whole cores, unless hardware threads are handed out singly.
    pub fn footprint(&self, context: &Context, cpus: &CpuSet) -> CpuSet {
        let shares_cores =
            context.policy.cpu.unit == CpuUnit::Thread && self.usable == self.allowed;
        if shares_cores || context.allocation.cpu_count.is_some() {
            return cpus.clone();
        }
        &context.topology.whole_cores(cpus) & &self.allowed
    }

    /// Returns the allowed CPUs that the step can have now, given what other steps hold and wait
    /// for.
    pub fn free(&self, context: &Context, shape: &Shape) -> CpuSet {
        if !shape.holds_cpus {
            return self.allowed.clone();
        }
        &self.allowed - &self.footprint(context, &(&context.taken_cpus() & &self.allowed))
    }

    /// Adds to a refusal the reasons why the step cannot use all of the job's CPUs.
    pub fn explain(&self, refusal: Refusal) -> Refusal {
        self.reasons.iter().fold(refusal, Refusal::detail)
    }
}

/// Returns the CPUs that `cpu.reserve_per_gpu` sets aside for each GPU, indexed by the GPU's node
/// index. The list is empty if nothing is reserved.
pub fn reserves(context: &Context, findings: &mut Findings) -> Vec<CpuSet> {
    let job = &context.allocation.cpus;
    let gpus = &context.allocation.gpus;
    let each = context.policy.cpu.reserve_per_gpu.min(job.len());
    // A step that a task of another step started has only that task's CPUs, to which
    // `cpu.reserve_per_gpu` was already applied.
    if each == 0 || gpus.is_empty() || context.is_nested() {
        return Vec::new();
    }
    let size = match context.policy.cpu.unit {
        CpuUnit::Core => TaskSize::CoresFor(each),
        CpuUnit::Thread => TaskSize::Threads(each),
    };
    // The CPUs to set aside for each GPU are chosen as they would be for a task that has only that
    // GPU.
    let task_gpus: Vec<_> = gpus.iter().map(|&gpu| vec![gpu]).collect();
    if let Some(slots) = slots::cut(&context.topology, job, size, gpus.len()) {
        let placed = near::place(context, &slots, &task_gpus, gpus.len(), |_| None);
        let reserved: usize = placed.iter().map(CpuSet::len).sum();
        if reserved < context.allocation.cpu_count.unwrap_or(job.len()) {
            let mut reserves = vec![CpuSet::new(); context.node.gpus.len()];
            for (gpu, cpus) in gpus.iter().zip(placed) {
                reserves[gpu.0] = cpus;
            }
            return reserves;
        }
    }
    findings.add(Notice::note(format!(
        "cpu.reserve_per_gpu lapses: the reserves would leave {} no other CPU",
        context.owner()
    )));
    Vec::new()
}
