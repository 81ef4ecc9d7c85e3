//! Forks one process for each task: the tasks themselves, or their prologs or epilogs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::rc::Rc;

use anyhow::{Result, bail};
use nix::sys::memfd::{MFdFlags, memfd_create};
use steprun_discover::input::FileKind;
use steprun_plan::message::Refusal;
use steprun_pmi as pmi;

use super::KeeperContext;
use crate::containers;
use crate::exec::AdmittedStep;
use crate::exec::environment;
use crate::exec::launch::child::{Child, ChildDefaults, Image};
use crate::exec::launch::export::{self, Environment};
use crate::exec::launch::gate::{Gate, Released};
use crate::exec::launch::program::Program;
use crate::exec::launch::streams::{Stdio, Streams, copy_of, null};
use crate::step::facts::Facts;

/// Forks a step's prologs, tasks and epilogs, each on its task's CPUs and GPUs.
pub struct Spawner<'a> {
    pub admitted: &'a AdmittedStep<'a>,
    pub context: KeeperContext<'a>,
    pub defaults: &'a ChildDefaults,
    pub environment: &'a Environment,
}

impl<'a> Spawner<'a> {
    /// Starts each task's prolog. Also returns, for each, the file that collects its standard output.
    pub fn start_prologs(&self, program: &Program) -> Result<(Released, Vec<Rc<File>>)> {
        let mut outputs = Vec::new();
        for _ in &self.admitted.plan.tasks {
            outputs.push(Rc::new(memfd_create("prolog", MFdFlags::MFD_CLOEXEC)?.into()));
        }
        Ok((self.start_hooks(program, &outputs)?, outputs))
    }

    /// Starts each task's epilog. The epilogs write to steprun's standard error, not to the tasks' output.
    pub fn start_epilogs(&self, program: &Program) -> Result<Released> {
        let errors = Rc::new(copy_of(io::stderr())?);
        self.start_hooks(program, &vec![errors; self.admitted.plan.tasks.len()])
    }

    /// Starts `program` once for each task, with that task's entry of `outputs` as its standard output.
    fn start_hooks(&self, program: &Program, outputs: &[Rc<File>]) -> Result<Released> {
        let mut gate = Gate::new(self.defaults)?;
        let input = Rc::new(null()?);
        for (rank, output) in outputs.iter().enumerate() {
            let child = self.child(rank, [Some(input.clone()), Some(output.clone()), None]);
            let image = Image::new(program, self.environment.with(self.variables(rank)?));
            self.context.cgroups.move_keeper(Some(rank))?;
            gate.fork(&child, &image)?;
        }
        self.gather(&mut gate)?;
        gate.open()
    }

    /// Opens the streams of the task of this local rank. Returns what the task's process needs
    /// after the fork, and the variables that it gets on top of the common environment.
    pub fn prepare(
        &self,
        rank: usize,
        streams: &mut Streams<'_>,
        pmi: Option<&mut pmi::Server>,
    ) -> Result<(Child<'a>, Environment)> {
        let global_rank = self.admitted.world.first_rank + rank;
        let mut child = self.child(rank, streams.for_task(global_rank)?);
        child.on_terminal = self.context.terminal.is_some() && global_rank == 0;
        let mut variables = self.variables(rank)?;
        if let Some(server) = pmi {
            if self.admitted.peers.passes_sockets() {
                child.passed = Some(server.connect(rank)?);
            }
            for (name, value) in server.variables(rank, child.passed.as_ref()) {
                variables.set(name.as_ref(), value.as_ref().map(AsRef::as_ref))?;
            }
        }
        Ok((child, variables))
    }

    /// Forks the task of this local rank inside its cgroups. The process waits at `gate`, before its
    /// `exec`, until all the tasks are set up.
    pub fn fork_task(
        &self,
        gate: &mut Gate<'_>,
        rank: usize,
        child: &Child<'_>,
        image: &Rc<Image<'_>>,
    ) -> Result<()> {
        self.context.cgroups.move_keeper(Some(rank))?;
        if self.admitted.plan.tasks.len() == 1 {
            gate.fork_only_task(child, image)
        } else {
            gate.fork(child, image)
        }
    }

    /// Called after the last fork. Returns when every forked process is set up and waits at `gate`.
    pub fn gather(&self, gate: &mut Gate<'_>) -> Result<()> {
        self.context.cgroups.move_keeper(None)?;
        gate.gather()
    }

    fn child(&self, rank: usize, stdio: Stdio) -> Child<'a> {
        let task = &self.admitted.plan.tasks[rank];
        let cgroup_fds = self.context.cgroups.task_fds(rank);
        Child { task, cgroup_fds, stdio, on_terminal: false, passed: None }
    }

    fn variables(&self, rank: usize) -> Result<Environment> {
        let AdmittedStep { step, plan, world, ticket, peers, .. } = self.admitted;
        let Facts { node, allocation, .. } = step.facts;
        let step_id = &ticket.step_id;
        let lineage = &ticket.lineage();
        let of_step =
            environment::StepVariables { node, allocation, plan, world, step_id, lineage };
        let mut variables =
            Environment::from_pairs(of_step.with_peers(rank, peers, self.environment))?;
        let task = &plan.tasks[rank];
        let command = &self.admitted.step.spec.command;
        let with_copies = containers::variables::needs_copies(
            command,
            node,
            &allocation.openable_gpus,
            plan,
            task,
        );
        variables.extend(containers::variables::of_task(node, task, with_copies))?;
        Ok(variables)
    }
}

/// Applies the `export` and `unset` lines of a task prolog's `output` to the task's `variables`.
/// Returns the text of its `print` lines.
pub fn apply_prolog_output(
    mut output: &File,
    child: &Child<'_>,
    variables: &mut Environment,
) -> Result<Vec<u8>> {
    if let Err(cause) = FileKind::PROLOG_OUTPUT.check_size(output.metadata()?.len()) {
        bail!(
            Refusal::cannot_start(format!("the task prolog wrote too much: {cause}"))
                .remedy("send its other output elsewhere")
        );
    }
    let mut text = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut text)?;
    export::apply_prolog_lines(&text, variables, &child.task.env)
}

/// Fails if `exec` failed in any of the `released` processes. `program_of` gives a local rank's program.
pub fn ensure_ran<'p>(
    released: &Released,
    program_of: impl Fn(usize) -> &'p Program,
) -> Result<()> {
    match released.failure() {
        Some(failure) => Err(program_of(failure.rank).rejected(failure.errno).into()),
        None => Ok(()),
    }
}
