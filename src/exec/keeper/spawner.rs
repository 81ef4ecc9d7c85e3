//! Forking one process for each task: the tasks themselves, or their prologs or epilogs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use nix::sys::memfd::{MFdFlags, memfd_create};
use steprun_discover::input::FileKind;

use super::KeeperContext;
use crate::containers;
use crate::exec::AdmittedStep;
use crate::exec::environment;
use crate::exec::launch::child::{Child, ChildDefaults, Image};
use crate::exec::launch::export::{self, Environment};
use crate::exec::launch::gate::{Gate, Released};
use crate::exec::launch::program::Program;
use crate::exec::launch::streams::{Stdio, Streams, copy_of, null};
use crate::pmi;
use crate::step::facts::Facts;

/// What a step's prologs, tasks and epilogs all start from.
pub struct Spawner<'a> {
    pub admitted: &'a AdmittedStep<'a>,
    pub context: KeeperContext<'a>,
    pub defaults: &'a ChildDefaults,
    pub environment: &'a Environment,
}

impl<'a> Spawner<'a> {
    /// Returns them running, with the files that their standard output goes to.
    pub fn start_prologs(&self, program: &Program) -> Result<(Released, Vec<Rc<File>>)> {
        let mut outputs = Vec::new();
        for _ in &self.admitted.plan.tasks {
            outputs.push(Rc::new(memfd_create("prolog", MFdFlags::MFD_CLOEXEC)?.into()));
        }
        Ok((self.start_hooks(program, &outputs)?, outputs))
    }

    /// Their output joins our errors, and not the tasks' results.
    pub fn start_epilogs(&self, program: &Program) -> Result<Released> {
        let errors = Rc::new(copy_of(io::stderr())?);
        self.start_hooks(program, &vec![errors; self.admitted.plan.tasks.len()])
    }

    fn start_hooks(&self, program: &Program, outputs: &[Rc<File>]) -> Result<Released> {
        let (mut gate, input) = (Gate::new(self.defaults)?, Rc::new(null()?));
        for (rank, output) in outputs.iter().enumerate() {
            let child = self.child(rank, [Some(input.clone()), Some(output.clone()), None]);
            self.fork(
                &mut gate,
                rank,
                &child,
                &Image::new(program, self.environment.with(&self.variables(rank)?)),
            )?;
        }
        self.gather(&mut gate)?;
        gate.open()
    }

    /// What a task's process needs, and the variables that it gets on top of the environment.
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
            child.passed =
                self.admitted.peers.passes_sockets().then(|| server.connect(rank)).transpose()?;
            for (name, value) in server.variables(rank, child.passed.as_ref()) {
                variables.set(name.as_ref(), value.as_ref().map(AsRef::as_ref))?;
            }
        }
        Ok((child, variables))
    }

    /// Forks the process of this local rank, in its cgroups.
    pub fn fork(
        &self,
        gate: &mut Gate<'_>,
        rank: usize,
        child: &Child<'_>,
        image: &Image<'_>,
    ) -> Result<()> {
        self.context.cgroups.move_keeper(Some(rank))?;
        gate.fork(child, image)
    }

    /// After the last fork: returns when every process is set up.
    pub fn gather(&self, gate: &mut Gate<'_>) -> Result<()> {
        self.context.cgroups.move_keeper(None)?;
        gate.gather()
    }

    fn child(&self, rank: usize, stdio: Stdio) -> Child<'a> {
        let (task, cgroup_fds) =
            (&self.admitted.plan.tasks[rank], self.context.cgroups.task_fds(rank));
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

/// Returns what the prolog prints.
pub fn apply_prolog_output(
    mut output: &File,
    child: &Child<'_>,
    variables: &mut Environment,
) -> Result<Vec<u8>> {
    let size = FileKind::PROLOG_OUTPUT.check_size(output.metadata()?.len());
    size.map_err(|cause| {
        anyhow!("the task prolog wrote too much: {cause}\nsend its other output elsewhere")
    })?;
    let mut text = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut text)?;
    export::obey_prolog(&text, variables, &child.task.env)
}
