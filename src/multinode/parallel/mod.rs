//! How the tasks of a parallel program find each other (`--mpi`): which PMI server they get, and
//! where PyTorch's rank 0 listens. The submodules decide which nodes a step runs on.

pub mod hosts;
pub mod nodes;
pub mod task_counts;

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use steprun_discover::refusal::OrRefuse;
use steprun_plan::message::{Refusal, RefusalKind};
use steprun_plan::node::visibility::Variable;
use steprun_pmi as pmi;

use crate::multinode::World;
use crate::multinode::outer::{
    Master, NodeBarrier, OUTER_VARIABLE, Outer, SrunHandoff, pmi_variables, variable,
};
use crate::spec::OpenMode;
use crate::spec::targets::Targets;
use crate::spec::{Mpi, StepSpec};

/// The connections between this steprun's tasks and the other tasks of their parallel program.
pub struct Peers {
    outer: Option<Outer>,
    master: Option<Master>,
    /// The barrier with the step's other nodes. It exists until the tasks are released to run.
    barrier: RefCell<Option<NodeBarrier>>,
    /// Whether the PMI variables of the launcher that started steprun, such as `mpirun`, are
    /// removed from the tasks' environment. That is so if steprun has used the launcher's socket
    /// itself, or if several tasks would share one rank's socket.
    hides_pmi: bool,
    /// The kind of PMI server that steprun runs for its tasks, if any.
    serves: Option<Mpi>,
    /// Under `--per-rank`, a relay that gives the program a fresh PMI socket after steprun has used
    /// the socket from `mpirun` or `srun` to meet the other ranks.
    relay: RefCell<Option<pmi::Relay>>,
    /// The connection to the PMI server of the `srun` or `mpirun` that started steprun, kept after
    /// the tasks are released if steprun runs no PMI server that would take the connection over.
    launcher: RefCell<Option<pmi::Client>>,
}

impl Peers {
    /// Sets up the connections of a step, and waits for its other nodes if it has a barrier. The
    /// step consists of `copies` stepruns, and this steprun starts `tasks` tasks.
    pub fn gather(
        mpi: Mpi,
        outer: Option<Outer>,
        copies: usize,
        tasks: usize,
        mut barrier: Option<NodeBarrier>,
    ) -> Result<Self> {
        let among = if copies > 1 { outer.as_ref() } else { None };
        if mpi == Mpi::Torch && among.is_some() && barrier.is_none() && !Master::is_given() {
            barrier =
                NodeBarrier::join().or_refuse(RefusalKind::BadLauncher).map_err(|refusal| {
                    refusal.remedy(
                        "it serves one step; for another, export MASTER_ADDR and MASTER_PORT",
                    )
                })?;
        }
        let master = match (mpi, among, &mut barrier) {
            (Mpi::Torch, None, _) => Some(Master::on_this_node()?),
            (Mpi::Torch, Some(outer), Some(barrier)) => Some(Master::agreed(outer, barrier)?),
            (Mpi::Torch, Some(outer), None) => Some(Master::derived(outer)?),
            // The step's other nodes may wait long for their resources. This node waits for those
            // nodes here, where a signal can still interrupt the wait.
            (_, _, Some(barrier)) => {
                barrier.agree(None)?;
                None
            }
            (_, _, None) => None,
        };
        let is_ours_to_serve = tasks > 1 || barrier.is_some() && copies > 1;
        let serves = matches!(mpi, Mpi::Pmi2 | Mpi::Pmix) || mpi != Mpi::None && is_ours_to_serve;
        let is_in_a_world = variable("PMIX_NAMESPACE").is_some_and(|it| it.starts_with("steprun-"));
        let hides_pmi =
            serves || barrier.is_some() || is_ours_to_serve || mpi == Mpi::None && is_in_a_world;
        Ok(Self {
            outer,
            master,
            barrier: barrier.into(),
            hides_pmi,
            serves: if serves { Some(mpi) } else { None },
            relay: None.into(),
            launcher: None.into(),
        })
    }

    /// Sets up the connections for `--per-rank`, where this process becomes one of `ranks` tasks.
    /// The program keeps the PMI connection of `mpirun` or the like, through a relay if steprun has
    /// used that socket.
    pub fn gather_as_rank(mpi: Mpi, outer: Outer, ranks: usize) -> Result<Self> {
        let peers = Self::gather(mpi, Some(outer), ranks, 1, None)?;
        if !peers.meets_others() {
            return Ok(peers);
        }
        let relay = Some(pmi::Relay::new(outer.launcher.needs_finalize())?).into();
        Ok(Self { hides_pmi: false, serves: None, relay, ..peers })
    }

    /// Whether each task inherits a connected PMI socket, instead of being given a port to connect
    /// to.
    pub fn passes_sockets(&self) -> bool {
        self.serves == Some(Mpi::Pmi2)
    }

    /// Starts the PMI server for this node's tasks, if they get one. `tasks` has the number of
    /// tasks on each of the step's nodes, and `node` is this node's position among them.
    pub fn server(&self, tasks: &[usize], node: usize) -> Result<Option<pmi::Server>> {
        if self.serves.is_none() {
            return Ok(None);
        }
        // The PMI server's name includes the time, because containers that share /dev/shm can have
        // the same process ids.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let of_launch =
            if tasks.len() > 1 { self.outer.and_then(|outer| outer.identity()) } else { None };
        let id = of_launch.map_or(format!("{}-{now}", std::process::id()), |parts| parts.join("-"));
        let ranks = pmi::Ranks { name: format!("steprun-{id}"), by_node: tasks.into(), node };
        Ok(Some(pmi::Server::new(ranks, self.passes_sockets())?))
    }

    /// Checks that all the nodes of a PyTorch step agree on its numbers of tasks and nodes. Each
    /// node works those out by assuming that the others are like itself. Nodes with no barrier
    /// cannot check.
    pub fn ensure_one_world(&self, world: &World) -> Result<()> {
        let mut barrier = self.barrier.borrow_mut();
        let Some(barrier) = barrier.as_mut() else { return Ok(()) };
        if self.master.is_none() {
            return Ok(());
        }
        let ours = format!("{}/{}", world.tasks, world.nodes);
        let is_first = self.outer.is_some_and(|outer| outer.rank == 0);
        let of_first_node = barrier.agree(if is_first { Some(&ours) } else { None })?;
        ensure!(
            of_first_node == Some(ours),
            Refusal::bad_launcher("this node and the first have different numbers of tasks")
                .remedy("give every node the same number, or start the step with srun")
        );
        Ok(())
    }

    /// Refuses an output file that several nodes would truncate and write, unless the nodes have a
    /// barrier. Without one, a node could truncate the file after another has begun to write.
    pub fn ensure_outputs_safe(
        &self,
        spec: &StepSpec,
        targets: &Targets,
        nodes: usize,
    ) -> Result<()> {
        let is_safe = nodes == 1
            || self.meets_others()
            || spec.task.open_mode == Some(OpenMode::Append)
            || !targets.shares_a_file_between_nodes();
        ensure!(
            is_safe,
            Refusal::bad_launcher(
                "each node would empty the output file that the others are writing"
            )
            .remedy("put %n or %t in its name, or add --open-mode=append")
        );
        Ok(())
    }

    /// Whether this steprun has a barrier with the step's other nodes.
    pub fn meets_others(&self) -> bool {
        self.barrier.borrow().is_some()
    }

    /// Runs `commit` once every node of the step is ready, and returns once every node has run its
    /// own. The PMI connection to `srun` or `mpirun` then goes to `server`, if there is a server.
    pub fn together(
        &self,
        server: Option<&mut pmi::Server>,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(mut barrier) = self.barrier.take() else { return commit() };
        barrier.agree(None)?;
        commit()?;
        barrier.agree(None)?;
        match (server, self.relay.take()) {
            (Some(server), _) => server.launcher = barrier.into_client(),
            (None, Some(relay)) => relay.start(barrier.into_client().context("no launcher")?)?,
            (None, None) => *self.launcher.borrow_mut() = barrier.into_client(),
        }
        Ok(())
    }

    /// Returns the connection to the PMI server of the `srun` or `mpirun` that started steprun, if
    /// [`Self::together`] had no server to give it to.
    pub fn take_launcher(&self) -> Option<pmi::Client> {
        self.launcher.take()
    }

    pub fn is_under_srun(&self) -> bool {
        self.outer.is_some_and(|outer| outer.launcher.name == crate::multinode::outer::SRUN)
    }

    /// Forgets the barrier with the step's other nodes. Dropping it would tell them that this node
    /// has refused the step. After steprun forks, the process that does not start the tasks calls
    /// this.
    pub fn leave_to_keeper(&self) {
        std::mem::forget(self.barrier.take());
    }

    /// With `--mpi=torch`, returns the address and port on which rank 0 will listen.
    pub fn torch_master(&self) -> Option<&Master> {
        self.master.as_ref()
    }

    /// Returns the variables to set or unset so that a task talks to the right PMI server,
    /// steprun's or that of `mpirun` or the like. `is_inherited` says whether the task's
    /// environment has a variable already.
    pub fn variables(&self, is_inherited: impl Fn(&str) -> bool) -> Vec<Variable> {
        let mut variables = Vec::new();
        if let Some(outer) = &self.outer {
            variables.push((OUTER_VARIABLE, Some(outer.launcher.name.into())));
            variables.push((SrunHandoff::VARIABLE, None));
        }
        if self.hides_pmi {
            let stale = pmi_variables().filter(|name| is_inherited(name));
            variables.extend(stale.map(|name| (name, None)));
        }
        if let Some(relay) = &*self.relay.borrow() {
            variables.push(("PMI_FD", Some(relay.descriptor().to_string())));
        }
        variables
    }
}
