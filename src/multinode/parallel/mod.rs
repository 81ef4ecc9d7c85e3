//! How the tasks of a parallel program find each other: `--mpi`.

pub mod hosts;
pub mod nodes;
pub mod task_counts;

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use steprun_plan::message::Refusal;
use steprun_plan::node::visibility::Variable;

use crate::multinode::World;
use crate::multinode::outer::{
    Master, NodeBarrier, OUTER_VARIABLE, Outer, SrunHandoff, pmi_variables, variable,
};
use crate::pmi;
use crate::spec::OpenMode;
use crate::spec::targets::Targets;
use crate::spec::{Mpi, StepSpec};

/// What ties this process's tasks to the rest of their program.
pub struct Peers {
    outer: Option<Outer>,
    master: Option<Master>,
    /// Open until the tasks are released.
    barrier: RefCell<Option<NodeBarrier>>,
    /// The launcher's PMI socket is used up, or is one rank's where we have several.
    hides_pmi: bool,
    /// The kind of PMI that the tasks get from us.
    serves: Option<Mpi>,
    /// Takes the place of the launcher's PMI socket, for a rank that has used that to meet the others.
    relay: RefCell<Option<pmi::Relay>>,
    /// The launcher's PMI socket, once the tasks are released, if we serve them no PMI.
    launcher: RefCell<Option<pmi::Client>>,
}

impl Peers {
    /// `copies` counts the stepruns of this step, and `tasks` those that this one starts.
    pub fn gather(
        mpi: Mpi,
        outer: Option<Outer>,
        copies: usize,
        tasks: usize,
        mut barrier: Option<NodeBarrier>,
    ) -> Result<Self> {
        let among = outer.as_ref().filter(|_| copies > 1);
        if mpi == Mpi::Torch && among.is_some() && barrier.is_none() && !Master::is_given() {
            barrier = NodeBarrier::join().map_err(|error| {
                Refusal::bad_launcher(format!("{error:#}"))
                    .remedy("it serves one step; for another, export MASTER_ADDR and MASTER_PORT")
            })?;
        }
        let master = match (mpi, among, &mut barrier) {
            (Mpi::Torch, None, _) => Some(Master::on_this_node()?),
            (Mpi::Torch, Some(outer), Some(barrier)) => Some(Master::agreed(outer, barrier)?),
            (Mpi::Torch, Some(outer), None) => Some(Master::derived(outer)?),
            // The long wait, for other steps' holds, is best done while signals can end it.
            (_, _, Some(barrier)) => barrier.agree(None).map(|_| None)?,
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
            serves: serves.then_some(mpi),
            relay: None.into(),
            launcher: None.into(),
        })
    }

    /// For `--per-rank`, where this process becomes one of `ranks` tasks. The launcher's PMI stays
    /// the program's, even if we have used it.
    pub fn gather_as_rank(mpi: Mpi, outer: Outer, ranks: usize) -> Result<Self> {
        let peers = Self::gather(mpi, Some(outer), ranks, 1, None)?;
        if !peers.meets_others() {
            return Ok(peers);
        }
        let relay = Some(pmi::Relay::new(outer.launcher.needs_finalize())?).into();
        Ok(Self { hides_pmi: false, serves: None, relay, ..peers })
    }

    /// Whether each task gets a socket for PMI, and not a port.
    pub fn passes_sockets(&self) -> bool {
        self.serves == Some(Mpi::Pmi2)
    }

    /// `tasks` are those of each node.
    pub fn server(&self, tasks: &[usize], node: usize) -> Result<Option<pmi::Server>> {
        // A process id alone repeats between containers that share /dev/shm.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos();
        let of_launch = self.outer.filter(|_| tasks.len() > 1).and_then(|outer| outer.identity());
        let id = of_launch.map_or(format!("{}-{now}", std::process::id()), |parts| parts.join("-"));
        let ranks = pmi::Ranks { name: format!("steprun-{id}"), by_node: tasks.into(), node };
        self.serves.map(|_| pmi::Server::new(ranks, self.passes_sockets())).transpose()
    }

    /// Each copy of a PyTorch step takes the other nodes to be like its own. Those that meet check.
    pub fn ensure_one_world(&self, world: &World) -> Result<()> {
        let mut barrier = self.barrier.borrow_mut();
        let Some(barrier) = barrier.as_mut().filter(|_| self.master.is_some()) else {
            return Ok(());
        };
        let ours = format!("{}/{}", world.tasks, world.nodes);
        let is_first = self.outer.is_some_and(|outer| outer.rank == 0);
        ensure!(
            barrier.agree(is_first.then_some(&ours))?.is_some_and(|first| first == ours),
            Refusal::bad_launcher("this node and the first have different numbers of tasks")
                .remedy("give every node the same number, or start the step with srun")
        );
        Ok(())
    }

    /// Copies that never meet cannot know when the others have emptied a file that they share.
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

    pub fn meets_others(&self) -> bool {
        self.barrier.borrow().is_some()
    }

    /// Runs `commit` once every node is ready to, and returns once every node has.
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

    /// The connection that [`Self::together`] had no server to give to.
    pub fn take_launcher(&self) -> Option<pmi::Client> {
        self.launcher.take()
    }

    pub fn is_under_srun(&self) -> bool {
        self.outer.is_some_and(|outer| outer.launcher.name == crate::multinode::outer::SRUN)
    }

    /// After a fork, in the process that does not start the tasks.
    pub fn leave_to_keeper(&self) {
        std::mem::forget(self.barrier.take());
    }

    /// With `--mpi=torch`, returns the address and port on which rank 0 will listen.
    pub fn torch_master(&self) -> Option<&Master> {
        self.master.as_ref()
    }

    /// Returns the variables to set or unset so that a task talks to the right launcher.
    /// `is_inherited` says whether the task's environment has a variable already.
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
