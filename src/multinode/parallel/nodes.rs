//! Which nodes a step runs on, and which of its tasks are this node's.

use std::os::fd::OwnedFd;

use anyhow::{Result, bail, ensure};
use steprun_discover::job::{CpuSource, Job, affinity, cpuset};
use steprun_plan::Plan;
use steprun_plan::message::{Notice, Refusal, counted};
use steprun_plan::request::{Distribution, Given, OverNodes, Request, asked};

use super::hosts::Hosts;
use super::task_counts::{count_tasks, idle_plan};
use crate::multinode::World;
use crate::multinode::outer::{self, Outer, SrunHandoff};
use crate::render::logger::Logger;
use crate::spec::StepSpec;
use crate::step::Step;
use crate::step::facts::Facts;

pub struct NodeLayout {
    /// This node's part.
    pub request: Request,
    pub outer: Option<Outer>,
    pub nodes: usize,
    node_rank: usize,
    /// Each node's tasks. Empty if all have as many as this one's plan comes to.
    tasks: Vec<usize>,
    /// Shows a second copy on this node that it is not the first.
    _claim: Option<OwnedFd>,
    /// Set if `srun` is to take the step to other nodes, or may.
    pub spread: Option<Spread>,
}

/// A step of a Slurm job that is not bound to this node alone.
pub struct Spread {
    /// The number of tasks on each node.
    pub tasks: Vec<usize>,
    /// The request of the node that has the most tasks.
    pub request: Request,
    /// The plan that this node makes for that request in an idle job.
    pub fullest: Plan,
    /// The flags that keep `srun` to the nodes of `-w` and `-x`.
    pub host_flags: Vec<String>,
    /// Slurm may be asked for only what the step holds, and so choose its nodes.
    pub may_be_sized: bool,
    /// The step has one node, which may be this one.
    pub may_stay: bool,
}

impl Spread {
    /// Whether every node has the same number of tasks.
    pub fn is_even(&self) -> bool {
        self.tasks.iter().all(|&tasks| tasks == self.tasks[0])
    }
}

/// The error for a step of a Slurm job whose ranks only `srun` can deal to the nodes.
#[derive(Debug)]
pub struct RanksOverNodes;

impl std::fmt::Display for RanksOverNodes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("steprun numbers tasks node by node\ngive -m block")
    }
}

impl NodeLayout {
    pub fn settle(step: Step<'_>, handoff: Option<&SrunHandoff>) -> Result<Self> {
        let Step { spec, facts, .. } = step;
        let is_described = spec.inputs.topology.is_some();
        let may_have_outer = !is_described && facts.user.is_none();
        let outer = if may_have_outer { Outer::find(&facts.allocation)? } else { None };
        let mut layout = Self { outer, ..Self::this_node(facts) };
        if let Some(handoff) = handoff {
            layout.join(handoff)?;
        } else {
            let hosts = Hosts::chosen(spec, facts)?;
            match layout.outer {
                Some(outer) if !hosts.has_ours => {
                    let name = outer.launcher.name;
                    let cause =
                        format!("{name} started steprun on a node that -w or -x leaves out");
                    bail!(
                        Refusal::bad_launcher(cause)
                            .remedy(format!("have {name} choose the nodes"))
                    );
                }
                Some(_) if layout.request.nodes() == Some(1) => {}
                Some(outer) => layout.join_outer_launch(outer, facts, spec.logger())?,
                None => layout.choose_nodes(step, &hosts)?,
            }
        }
        if layout.nodes > 1 {
            ensure_fit_for_nodes(spec, &layout.request, layout.nodes)?;
        }
        Ok(layout)
    }

    /// A step that has all its tasks on this node, and no launcher around it.
    pub fn this_node(facts: &Facts) -> Self {
        Self {
            request: facts.request.clone(),
            outer: None,
            nodes: 1,
            node_rank: 0,
            tasks: Vec::new(),
            _claim: None,
            spread: None,
        }
    }

    fn choose_nodes(&mut self, step: Step<'_>, hosts: &Hosts) -> Result<()> {
        let Step { spec, facts, .. } = step;
        self.nodes = wanted_nodes(facts, hosts, spec.inputs.topology.is_some())?;
        let may_go_anywhere = hosts.count > 1 && may_size(step);
        if self.nodes > 1 || !hosts.has_ours || may_go_anywhere {
            self.spread_over_nodes(step, hosts)?;
        }
        Ok(())
    }

    pub fn tasks_by_node(&self, plan: &Plan) -> Vec<usize> {
        if self.tasks.is_empty() { vec![plan.tasks.len(); self.nodes] } else { self.tasks.clone() }
    }

    pub fn world(&self, plan: &Plan) -> World {
        let Self { nodes, node_rank, .. } = *self;
        let before = |node: usize| match self.tasks.get(..node) {
            Some(earlier) if !self.tasks.is_empty() => earlier.iter().sum(),
            _ => node * plan.tasks.len(),
        };
        World { nodes, node_rank, first_rank: before(node_rank), tasks: before(nodes) }
    }

    /// Copies that say `-N1` are steps of their own, which only holds keep apart.
    pub fn sharing(&self, plan: &Plan) -> Option<Notice> {
        let outer = self.outer.filter(|outer| outer.copies_here() > 1 && !self.request.overlap)?;
        let is_apart = !plan.hold.cpus.is_empty() && plan.hold.gpus == plan.gpus;
        (!is_apart).then(|| {
            Notice::warning(format!(
                "{} started {} copies on this node, which may all get the same CPUs or GPUs; \
                 ask for this step's own with -c and --gres, or add --overlap",
                outer.launcher.name,
                outer.copies_here()
            ))
        })
    }

    /// We are one of the copies that a steprun had `srun` start.
    fn join(&mut self, handoff: &SrunHandoff) -> Result<()> {
        let nodes = handoff.tasks.len();
        let Some(outer) = self.outer.filter(|outer| outer.size == Some(nodes)) else {
            let cause =
                format!("{} is set, but srun did not start this copy", SrunHandoff::VARIABLE);
            bail!(Refusal::bad_launcher(cause).remedy("unset it"));
        };
        (self.nodes, self.node_rank) = (nodes, outer.rank);
        self.share(handoff.tasks.clone())
    }

    /// The user's own launcher started us, once on each node.
    fn join_outer_launch(&mut self, outer: Outer, facts: &Facts, logger: Logger) -> Result<()> {
        let (name, asked_nodes) = (outer.launcher.name, self.request.nodes());
        let crowded = |copies: String| {
            Refusal::bad_launcher(format!("{name} started {copies} of steprun on this node"))
                .detail("each would plan the whole node, and they would use the same CPUs and GPUs")
                .detail("to bind each of them as one rank, add --per-rank")
                .detail("to run each as a step of its own, add -N1")
                .remedy(format!("for one copy on each node, use {}", outer.launcher.once_per_node))
        };
        ensure!(outer.copies_here() == 1, crowded(format!("{} copies", outer.copies_here())));
        if outer.local_rank.is_none() {
            let claim = outer::claim(&format!("{:?} node {}", outer.identity(), outer.rank));
            self._claim = Some(claim.map_err(|_| crowded("more than one copy".into()))?);
            let of_job = facts.allocation.sources.nodes.as_ref().map(|_| facts.allocation.nodes);
            self.nodes = asked_nodes.or(outer.size).or(of_job).unwrap_or(0);
        } else {
            self.nodes = outer.size.or(asked_nodes).unwrap_or(0);
        }
        ensure!(
            outer.rank < self.nodes,
            Refusal::bad_launcher(format!(
                "{name} does not say how many nodes it started steprun on"
            ))
            .remedy("give their number with -N, and each one's tasks with --ntasks-per-node")
        );
        if let Some(wanted) = asked_nodes.filter(|&wanted| wanted != self.nodes) {
            let cause = format!(
                "--nodes={wanted}, but {name} started steprun on {}",
                counted(self.nodes, "node")
            );
            bail!(
                Refusal::bad_launcher(cause)
                    .remedy(format!("drop -N, or have {name} start {wanted} copies"))
            );
        }
        self.node_rank = outer.rank;
        let cpus = affinity()?;
        // A manager may bind the whole job by affinity, the launcher's daemon included.
        if (outer.launcher.cpu_source)() == CpuSource::Cpuset
            && cpus != cpuset()?
            && outer.launcher.daemon().and_then(|daemon| daemon.affinity()) != Some(cpus)
        {
            logger.say(&Notice::note(format!(
                "{name} pinned steprun to CPUs {}; for all of the job's, use {}",
                facts.allocation.cpus, outer.launcher.once_per_node
            )));
        }
        if self.nodes > 1 {
            self.request.count_tasks_by_flags();
        }
        if asked_nodes.is_some() {
            let tasks = count_tasks(facts, &self.request, self.nodes, false)?;
            self.share(tasks)?;
        }
        let tasks = self.request.tasks.as_ref().or(self.request.tasks_per_node.as_ref());
        Ok(outer.ensure_daemon_is_not_confined(&self.request, tasks.map_or(1, |it| it.value))?)
    }

    /// Deals the step's tasks to its nodes, and checks this node's part.
    fn spread_over_nodes(&mut self, step: Step<'_>, hosts: &Hosts) -> Result<()> {
        let Step { spec, facts, .. } = step;
        let allocation = &facts.allocation;
        let is_described = spec.inputs.topology.is_some();
        let is_slurm = allocation.manager == Some("slurm") && facts.user.is_none();
        if !is_slurm && !is_described {
            let manager = allocation.manager.unwrap_or_default();
            let cause = format!(
                "this job has {} nodes, and steprun starts tasks only on this one",
                allocation.nodes
            );
            bail!(Refusal::bad_launcher(cause).detail("for a step on this node, add -N1").remedy(
                format!(
                    "for every node, use {} steprun -n TASKS_PER_NODE ...",
                    outer::once_per_node(manager)
                )
            ));
        }
        let tasks = count_tasks(facts, &facts.request, self.nodes, is_slurm)?;
        let here = if is_slurm { outer::number(&["SLURM_NODEID"])? } else { None };
        self.node_rank = here.filter(|&node| node < self.nodes).unwrap_or(0);
        self.share(tasks)?;
        if is_slurm && order_over_nodes(&self.request, self.nodes).is_some() {
            bail!(RanksOverNodes);
        }
        if self.nodes > 1 || !hosts.has_ours {
            ensure_fit_for_nodes(spec, &self.request, self.nodes)?;
        }
        let here = idle_plan(facts, &self.request)?;
        let may_stay = self.nodes == 1 && hosts.has_ours;
        if !may_stay {
            let shares: Vec<String> = self.tasks.iter().map(ToString::to_string).collect();
            let text = format!("tasks on each node: {}", shares.join(","));
            spec.logger().say(&Notice::detail(text));
        }
        if !is_slurm {
            return Ok(());
        }
        let mut request = facts.request.clone();
        request.narrow_to_node(self.tasks.iter().copied().max().unwrap_or(1), self.nodes)?;
        // A node with more tasks than this one may also have more of the job's CPUs and GPUs.
        let (fullest, is_known) = match idle_plan(facts, &request) {
            Ok(plan) => (plan, true),
            Err(_) => (here, false),
        };
        self.spread = Some(Spread {
            tasks: self.tasks.clone(),
            request,
            fullest,
            host_flags: hosts.for_srun.clone(),
            may_be_sized: is_known && may_size(step),
            may_stay,
        });
        Ok(())
    }

    fn share(&mut self, tasks: Vec<usize>) -> Result<()> {
        self.request.narrow_to_node(tasks[self.node_rank], self.nodes)?;
        self.tasks = tasks;
        Ok(())
    }
}

/// Whether Slurm may be asked for only what the step holds, and so choose its nodes. The step must
/// say `--exact`, as it would to `srun`, and need nothing that only this node has.
fn may_size(step: Step<'_>) -> bool {
    let spec = step.spec;
    let Facts { request, allocation, user, .. } = step.facts;
    let names_its_own =
        request.names_cpus() || request.gpu_list.is_some() || request.gpu_part.is_some();
    let is_attached = spec.task.pty || spec.inputs.status_fd.is_some();
    let is_listened_to = step.item.is_some() || spec.sweep.detach;
    let is_slurms = allocation.manager == Some("slurm") && user.is_none();
    is_slurms
        && request.exact
        && !(request.overlap || names_its_own || is_attached || is_listened_to)
}

/// As for `srun`: `-N`, or else as many of the job's nodes as there are tasks for.
fn wanted_nodes(facts: &Facts, hosts: &Hosts, is_described: bool) -> Result<usize, Refusal> {
    let Facts { request, allocation, .. } = facts;
    let had = allocation.nodes.max(1);
    match request.nodes() {
        Some(wanted) if wanted > had && !is_described => Err(too_many_nodes(wanted, allocation)),
        Some(wanted) if wanted > hosts.count && !is_described => {
            let cause =
                format!("--nodes={wanted}, but -w and -x leave {}", counted(hosts.count, "node"));
            Err(Refusal::bad_launcher(cause).remedy("drop -N, or name other nodes"))
        }
        Some(wanted) => Ok(wanted),
        None => Ok(asked(&request.tasks).map_or(hosts.count, |tasks| hosts.count.min(tasks.value))),
    }
}

fn too_many_nodes(wanted: usize, allocation: &Job) -> Refusal {
    let has = match (&allocation.parent_step, &allocation.job) {
        (Some(_), _) => "a step inside a task has only that task's node".into(),
        (None, Some(job)) => format!("job {job} has {}", counted(allocation.nodes.max(1), "node")),
        (None, None) => "outside a job there is only this node".into(),
    };
    Refusal::bad_launcher(format!("--nodes={wanted}, but {has}"))
        .remedy("lower -N, or run this in a job of that many nodes")
}

/// The step's `--distribution`, if that numbers its ranks in another way than node by node.
fn order_over_nodes(request: &Request, nodes: usize) -> Option<&Given<Distribution>> {
    let order = request.distribution.as_ref()?;
    let is_by_node = order.value.over_nodes == OverNodes::Block && !order.value.pack;
    (nodes > 1 && !is_by_node).then_some(order)
}

fn ensure_fit_for_nodes(spec: &StepSpec, request: &Request, nodes: usize) -> Result<(), Refusal> {
    let (cause, remedy) = if let Some(order) = order_over_nodes(request, nodes) {
        (
            format!("steprun numbers tasks node by node, and cannot obey {order}"),
            "`srun -m ... steprun --per-rank`",
        )
    } else if spec.task.pty {
        ("--pty needs a step on this node alone".into(), "`srun --pty`")
    } else if spec.inputs.status_fd.is_some() {
        ("--status-fd needs a step on this node alone".into(), "the exit status")
    } else {
        return Ok(());
    };
    Err(Refusal::bad_launcher(cause)
        .remedy(format!("give -N1 and no -w, or for other nodes use {remedy}")))
}
