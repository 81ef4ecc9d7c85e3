//! How the tasks of a parallel program find each other: `--mpi`.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::Options;
use crate::config::{Config, Visible};
use crate::environment::{self, World};
use crate::launch::export::Environment;
use crate::launch::files::OpenMode;
use crate::launch::targets::Targets;
use crate::message::{Notice, Refusal};
use crate::node::visibility::Variable;
use crate::outer::{Master, Meeting, OUTER_VARIABLE, Outer, PMI_VARIABLES, Spread};
use crate::plan::{Plan, Task};
use crate::pmi;

#[derive(Debug, Default, clap::Args)]
#[command(next_help_heading = "Parallel programs")]
pub struct ParallelFlags {
    /// Let the tasks find each other: pmi2 for MPICH and its kin, torch as torchrun does, or none
    #[arg(long, value_name = "TYPE", default_value = "none", hide_default_value = true)]
    #[arg(value_parser = Mpi::parse)]
    pub mpi: Mpi,
    /// Under mpirun or srun: bind the one rank that this wraps, and become its program
    #[arg(long)]
    pub per_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Mpi {
    #[default]
    None,
    Pmi2,
    Torch,
}

impl Mpi {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Self::from_str(text, true).map_err(|_| {
            if text.starts_with("pmix") || text == "cray_shasta" {
                "steprun does not serve that\nlet the MPI's own launcher do it: \
                 `mpirun steprun --per-rank ...` or `srun --mpi=TYPE steprun --per-rank ...`"
            } else {
                "the types are none, pmi2 and torch"
            }
        })
    }
}

/// What ties this process's tasks to the rest of their program.
pub struct Peers {
    outer: Option<Outer>,
    master: Option<Master>,
    /// Open until the tasks are released.
    meeting: RefCell<Option<Meeting>>,
    /// The launcher's PMI socket is used up, or is one rank's where we have several.
    hides_pmi: bool,
}

impl Peers {
    /// `copies` counts the stepruns of this step, and `tasks` those that this one starts.
    pub fn gather(
        mpi: Mpi,
        outer: Option<Outer>,
        copies: usize,
        tasks: usize,
        mut meeting: Option<Meeting>,
    ) -> Result<Self> {
        let among = outer.as_ref().filter(|_| copies > 1);
        if mpi == Mpi::Torch && among.is_some() && meeting.is_none() && !Master::is_given() {
            meeting = Meeting::join().map_err(|error| {
                Refusal::new(format!("{error:#}"))
                    .remedy("it serves one step; for another, export MASTER_ADDR and MASTER_PORT")
            })?;
        }
        let master = match (mpi, among, &mut meeting) {
            (Mpi::Torch, None, _) => Some(Master::on_this_node()?),
            (Mpi::Torch, Some(outer), Some(meeting)) => Some(Master::agreed(outer, meeting)?),
            (Mpi::Torch, Some(outer), None) => Some(Master::derived(outer)?),
            // The long wait, for other steps' holds, is best done while signals can end it.
            (_, _, Some(meeting)) => meeting.agree(None).map(|_| None)?,
            (_, _, None) => None,
        };
        let hides_pmi = meeting.is_some() || mpi == Mpi::Pmi2 || (outer.is_some() && tasks > 1);
        Ok(Self { outer, master, meeting: meeting.into(), hides_pmi })
    }

    /// Each copy of a PyTorch step takes the other nodes to be like its own. Those that meet check.
    pub fn ensure_one_world(&self, world: &World) -> Result<()> {
        let mut meeting = self.meeting.borrow_mut();
        let Some(meeting) = meeting.as_mut().filter(|_| self.master.is_some()) else {
            return Ok(());
        };
        let ours = format!("{}/{}", world.tasks, world.nodes);
        let is_first = self.outer.is_some_and(|outer| outer.rank == 0);
        ensure!(
            meeting.agree(is_first.then_some(&ours))?.is_some_and(|first| first == ours),
            Refusal::new("this node and the first have different numbers of tasks")
                .remedy("give every node the same number, or start the step with srun")
        );
        Ok(())
    }

    /// Copies that never meet cannot know when the others have emptied a file that they share.
    pub fn ensure_outputs_safe(
        &self,
        options: &Options,
        targets: &Targets,
        nodes: usize,
    ) -> Result<()> {
        let is_safe = nodes == 1
            || self.meets_others()
            || options.task.open_mode == Some(OpenMode::Append)
            || !targets.shares_a_file_between_nodes();
        ensure!(
            is_safe,
            Refusal::new("each node would empty the output file that the others are writing")
                .remedy("put %n or %t in its name, or add --open-mode=append")
        );
        Ok(())
    }

    pub fn meets_others(&self) -> bool {
        self.meeting.borrow().is_some()
    }

    /// Runs `commit` once every node is ready to, and returns once every node has.
    pub fn together(&self, commit: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(mut meeting) = self.meeting.take() else { return commit() };
        meeting.agree(None)?;
        commit()?;
        meeting.agree(None)?;
        meeting.close()
    }

    /// After a fork, in the process that does not start the tasks.
    pub fn leave_to_keeper(&self) {
        std::mem::forget(self.meeting.take());
    }

    /// On top of those that every task gets. `inherited` is what the task starts from.
    pub fn variables(
        &self,
        step: &environment::Step<'_>,
        rank: usize,
        inherited: &Environment,
    ) -> Vec<Variable> {
        let mut variables = Vec::new();
        if let Some(outer) = &self.outer {
            variables.push((OUTER_VARIABLE, Some(outer.launcher.name.into())));
            variables.push((Spread::VARIABLE, None));
        }
        if self.hides_pmi {
            variables.extend(PMI_VARIABLES.map(|name| (name, None)));
        }
        if let Some(master) = &self.master {
            variables.extend(step.torch_variables(rank, &master.address, master.port));
            let defaults = step.torch_defaults(rank);
            variables.extend(defaults.filter(|(name, _)| inherited.get(name).is_none()));
        }
        variables
    }
}

/// PyTorch programs open device `LOCAL_RANK`, which may not be one of a task's several GPUs.
pub fn devices_astray(options: &Options, config: &Config, plan: &Plan) -> Option<Notice> {
    if options.parallel.mpi != Mpi::Torch || config.gres.visible != Visible::Step {
        return None;
    }
    let seen = plan.gpus_in_task_order();
    let is_astray = |(rank, task): &(usize, &Task)| {
        let is_own = seen.get(*rank).is_some_and(|gpu| task.gpus.contains(gpu));
        !task.gpus.is_empty() && task.device.is_none() && !is_own
    };
    let (rank, _) = plan.tasks.iter().enumerate().find(is_astray)?;
    Some(Notice::warning(match seen.get(rank) {
        Some(gpu) => format!(
            "for local rank {rank}, device LOCAL_RANK is GPU {gpu}, which is not that task's; \
             give each task one GPU, or add --gpu-visible=task and open devices from 0"
        ),
        None => format!(
            "for local rank {rank}, there is no device LOCAL_RANK; \
             share the GPUs with --ntasks-per-gpu, or take none with --gres=none"
        ),
    }))
}

/// The server for `--mpi=pmi2`.
pub fn server(options: &Options, tasks: usize) -> Result<Option<pmi::Server>> {
    if options.parallel.mpi != Mpi::Pmi2 {
        return Ok(None);
    }
    // A process id alone repeats between containers that share /dev/shm.
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    let name = format!("steprun-{}-{}", std::process::id(), now.subsec_nanos());
    pmi::Server::new(&name, tasks).map(Some)
}
