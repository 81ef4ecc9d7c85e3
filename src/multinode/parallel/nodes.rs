//! Decides which nodes a step runs on, and how many of its tasks run on this node.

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

/// How a step's tasks are divided among its nodes, as seen from this node.
pub struct NodeLayout {
    /// The step's request, narrowed to the tasks that run on this node.
    pub request: Request,
    pub outer: Option<Outer>,
    pub nodes: usize,
    node_rank: usize,
    /// The number of tasks on each node. If this is empty, every node has as many as this node's
    /// plan.
    tasks: Vec<usize>,
    /// An abstract socket whose name only one process on this node can bind. A second steprun that
    /// the same `mpirun` or `srun` starts here fails to bind it, and so can tell that it is not
    /// alone.
    _claim: Option<OwnedFd>,
    /// How the step is divided among nodes, if `srun` must or may start it on other nodes than this
    /// one.
    pub spread: Option<Spread>,
}

/// A step of a Slurm job that may run on other nodes than this one.
pub struct Spread {
    /// The number of tasks on each node.
    pub tasks: Vec<usize>,
    /// The step's request for resources, narrowed to the node that has the most tasks.
    pub request: Request,
    /// The plan that this node would make for `request`, if no other step were running.
    pub fullest: Plan,
    /// The flags that keep `srun` to the nodes of `-w` and `-x`.
    pub host_flags: Vec<String>,
    /// Whether Slurm may be asked for only the CPUs and GPUs that the step holds, and so may choose
    /// the step's nodes.
    pub may_be_sized: bool,
    /// Whether the step needs only one node, and may run on this node.
    pub may_stay: bool,
}

impl Spread {
    /// Whether every node has the same number of tasks.
    pub fn is_even(&self) -> bool {
        self.tasks.iter().all(|&tasks| tasks == self.tasks[0])
    }
}

/// The error for a step of a Slurm job whose `--distribution` only `srun` can carry out. The
/// command line is then passed to `srun` unchanged.
#[derive(Debug)]
pub struct RanksOverNodes;

impl std::fmt::Display for RanksOverNodes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("steprun numbers tasks node by node; give -m block")
    }
}

impl NodeLayout {
    /// Decides the step's layout. `handoff` is set in a steprun that `srun` started for another
    /// steprun, which has decided the layout already.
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

    /// Returns the layout of a step that has all its tasks on this node, and was not started by
    /// `mpirun` or the like.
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

    /// Returns this node's position among all the step's nodes and tasks.
    pub fn world(&self, plan: &Plan) -> World {
        let Self { nodes, node_rank, .. } = *self;
        let tasks = self.tasks_by_node(plan);
        let first_rank = tasks.iter().take(node_rank).sum();
        World { nodes, node_rank, first_rank, tasks: tasks.iter().sum() }
    }

    /// Returns a warning if a launcher such as `mpirun` started several stepruns on this node that
    /// may get the same CPUs or GPUs. With `-N1` each is a step of its own, kept apart only by what
    /// it holds.
    pub fn sharing(&self, plan: &Plan) -> Option<Notice> {
        let outer = self.outer?;
        let holds_all_it_uses = !plan.hold.cpus.is_empty() && plan.hold.gpus == plan.gpus;
        if outer.copies_here() <= 1 || self.request.overlap || holds_all_it_uses {
            return None;
        }
        Some(Notice::warning(format!(
            "{} started {} copies on this node, which may all get the same CPUs or GPUs; \
             ask for this step's own with -c and --gres, or add --overlap",
            outer.launcher.name,
            outer.copies_here()
        )))
    }

    /// Takes this node's share of the layout that the steprun which called `srun` has decided.
    fn join(&mut self, handoff: &SrunHandoff) -> Result<()> {
        let nodes = handoff.tasks.len();
        let Some(outer) = self.outer.filter(|outer| outer.size == Some(nodes)) else {
            let cause =
                format!("{} is set, but srun did not start this copy", SrunHandoff::VARIABLE);
            bail!(Refusal::bad_launcher(cause).remedy("unset it"));
        };
        self.nodes = nodes;
        self.node_rank = outer.rank;
        self.share(handoff.tasks.clone())
    }

    /// Works out the layout when the user's own launcher, such as `mpirun`, has started one steprun
    /// on each node.
    fn join_outer_launch(&mut self, outer: Outer, facts: &Facts, logger: Logger) -> Result<()> {
        let name = outer.launcher.name;
        let asked_nodes = self.request.nodes();
        ensure!(
            outer.copies_here() == 1,
            too_many_copies(&outer, &format!("{} copies", outer.copies_here()))
        );
        if outer.local_rank.is_none() {
            let claim = outer::claim(&format!("{:?} node {}", outer.identity(), outer.rank));
            self._claim = Some(claim.map_err(|_| too_many_copies(&outer, "more than one copy"))?);
            let of_job = if facts.allocation.sources.nodes.is_some() {
                Some(facts.allocation.nodes)
            } else {
                None
            };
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
        // `mpirun` or the like has narrowed this process's CPU affinity only if that launcher's
        // daemon has a different affinity. Some managers bind the whole job by affinity, the daemon
        // included.
        if (outer.launcher.cpu_source)() == CpuSource::Cpuset
            && cpus != cpuset()?
            && outer.launcher.daemon().and_then(|daemon| daemon.affinity()) != Some(cpus)
        {
            logger.say(&Notice::note(format!(
                "{name} pinned steprun to CPUs {}; for all the available CPUs, use {}",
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

    /// Deals the step's tasks to its nodes, and checks that this node's share would fit on this
    /// node.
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
        // It is no error if the tasks of the step's busiest node do not fit on this node, since
        // another node may have more of the job's CPUs and GPUs.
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

    /// Records the number of tasks on each node, and narrows the request to this node's tasks.
    fn share(&mut self, tasks: Vec<usize>) -> Result<()> {
        self.request.narrow_to_node(tasks[self.node_rank], self.nodes)?;
        self.tasks = tasks;
        Ok(())
    }
}

/// Whether Slurm may be asked for only the CPUs and GPUs that the step needs, and so may choose the
/// step's nodes. The step must say `--exact`, as it would to `srun`, and must need nothing that
/// only this node has.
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

/// Returns how many nodes the step wants. As with `srun`, that is `-N`, or else as many of the
/// job's nodes as there are tasks for.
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

/// Returns the refusal for a launcher, such as `mpirun`, that started several stepruns on one node.
fn too_many_copies(outer: &Outer, copies: &str) -> Refusal {
    let name = outer.launcher.name;
    Refusal::bad_launcher(format!("{name} started {copies} of steprun on this node"))
        .detail("each would plan the whole node, and they would use the same CPUs and GPUs")
        .detail("to bind each of them as one rank, add --per-rank")
        .detail("to run each as a step of its own, add -N1")
        .remedy(format!("for one copy on each node, use {}", outer.launcher.once_per_node))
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

/// Returns the step's `--distribution`, if that numbers the ranks in another order than node by
/// node.
fn order_over_nodes(request: &Request, nodes: usize) -> Option<&Given<Distribution>> {
    let order = request.distribution.as_ref()?;
    let is_by_node = order.value.over_nodes == OverNodes::Block && !order.value.pack;
    if nodes > 1 && !is_by_node { Some(order) } else { None }
}

/// Refuses the flags that work only for a step on this node alone.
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
