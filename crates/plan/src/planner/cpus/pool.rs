//! The CPUs that a step may be placed on, and why they are fewer than the job's.

use super::near;
use super::slots::{self, Size};
use crate::message::{Notice, Refusal, counted, named};
use crate::node::NodeIndex;
use crate::planner::context::{Context, Findings};
use crate::planner::shape::Shape;
use crate::planner::topology::Core;
use crate::policy::CpuUnit;
use crate::request::value;
use crate::units::CpuSet;

pub struct Pool {
    /// What the step may run on, were the job idle.
    pub allowed: CpuSet,
    /// The threads of `allowed` that tasks are given unless a list names others.
    pub usable: CpuSet,
    /// How many were left out because other users hold them.
    pub of_other_users: usize,
    /// What was left out, for a refusal.
    reasons: Vec<String>,
}

impl Pool {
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

        let entitled = if shape.holds_cpus && !shape.holds_gpus { &[] } else { gpus };
        let reserved =
            &context.reserved_for(&context.allocation.gpus) - &context.reserved_for(entitled);
        pool.leave_out(&reserved, "kept for steps that ask for their GPUs, by cpu.reserve_per_gpu");

        if let Some(theirs) = context.other_users().filter(|_| !shape.holds_cpus)
            && let Some(cpus) = pool.leave_out(&theirs.cpus, "held by other users")
        {
            pool.of_other_users = (job & &theirs.cpus).len();
            findings.say(Notice::note(format!("leaving out {cpus}, held by other users")));
        }
        if let Some(sockets) = context.enforced_sockets(gpus) {
            pool.leave_out(&(job - &sockets), "off the GPUs' sockets, under enforce-binding");
        }
        pool.usable = pool.usable_threads(context, shape);
        if let Some(count) = context.allocation.cpu_count {
            pool.reasons.push(format!(
                "{} may use {} at once",
                context.owner(),
                counted(count, "CPU")
            ));
        }
        pool
    }

    /// Names those of `cpus` that were in the pool, if any.
    fn leave_out(&mut self, cpus: &CpuSet, reason: &str) -> Option<String> {
        let names =
            self.allowed.intersects(cpus).then(|| named("CPU", (&self.allowed & cpus).iter()))?;
        self.reasons.push(format!("{names}: {reason}"));
        self.allowed -= cpus;
        Some(names)
    }

    fn usable_threads(&mut self, context: &Context, shape: &Shape) -> CpuSet {
        let (request, topology) = (context.request, &context.topology);
        let each = value(&shape.cpus_per_task).copied().unwrap_or(1);
        let for_tasks =
            value(&request.tasks_per_core).filter(|&&most| most > 1).map(|most| most * each);
        let limit = context.threads_per_core.min(for_tasks.unwrap_or(usize::MAX));
        let mut usable = topology.first_threads(&self.allowed, limit);
        if usable.len() < self.allowed.len() {
            self.reasons.push(format!("the step uses {} of each core", counted(limit, "thread")));
        }
        if request.one_core_per_socket {
            let first_of =
                |cores: &[Core]| cores.iter().find_map(|core| core.among(&usable).next());
            usable = topology.cores_by_socket().filter_map(first_of).collect();
            self.reasons.push("memory_bound uses one core of each socket".into());
        }
        usable
    }

    /// What a step on `cpus` keeps others off: whole cores, unless threads are handed out singly.
    pub fn footprint(&self, context: &Context, cpus: &CpuSet) -> CpuSet {
        let shares_cores =
            context.policy.cpu.unit == CpuUnit::Thread && self.usable == self.allowed;
        if shares_cores || context.allocation.cpu_count.is_some() {
            return cpus.clone();
        }
        &context.topology.whole_cores(cpus) & &self.allowed
    }

    /// The part of `allowed` that the step can have now.
    pub fn free(&self, context: &Context, shape: &Shape) -> CpuSet {
        if !shape.holds_cpus {
            return self.allowed.clone();
        }
        &self.allowed - &self.footprint(context, &(&context.taken_cpus() & &self.allowed))
    }

    pub fn explain(&self, refusal: Refusal) -> Refusal {
        self.reasons.iter().fold(refusal, Refusal::detail)
    }
}

/// The CPUs set aside for each GPU, by node index; or nothing.
pub fn reserves(context: &Context, findings: &mut Findings) -> Vec<CpuSet> {
    let (job, gpus) = (&context.allocation.cpus, &context.allocation.gpus);
    let each = context.policy.cpu.reserve_per_gpu.min(job.len());
    // The parent's own placement has already respected the reserves.
    if each == 0 || gpus.is_empty() || context.is_nested() {
        return Vec::new();
    }
    let size = match context.policy.cpu.unit {
        CpuUnit::Core => Size::CoresFor(each),
        CpuUnit::Thread => Size::Threads(each),
    };
    let lots: Vec<_> = gpus.iter().map(|&gpu| vec![gpu]).collect();
    let placed = slots::cut(&context.topology, job, size, gpus.len())
        .map(|slots| near::place(context, &slots, &lots, gpus.len(), |_| None));
    let total = context.allocation.cpu_count.unwrap_or(job.len());
    let Some(placed) = placed.filter(|sets| sets.iter().map(CpuSet::len).sum::<usize>() < total)
    else {
        findings.say(Notice::note(
            "cpu.reserve_per_gpu lapses: the reserves would leave the job no other CPU",
        ));
        return Vec::new();
    };
    let mut reserves = vec![CpuSet::new(); context.node.gpus.len()];
    gpus.iter().zip(placed).for_each(|(gpu, cpus)| reserves[gpu.0] = cpus);
    reserves
}
