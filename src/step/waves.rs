//! Forking one process for each task: the tasks themselves, or their prologs or epilogs.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::Step;
use super::processes::Post;
use crate::config::DeviceScope;
use crate::confine::Entrance;
use crate::input::FileKind;
use crate::launch::child::{Child, Heritage, Image};
use crate::launch::export::Environment;
use crate::launch::gate::Gate;
use crate::launch::program::Program;
use crate::launch::prolog;
use crate::launch::released::Released;
use crate::launch::streams::{Stdio, Streams, copy_of, null};
use crate::{environment, pmi};

/// What all the waves of a step start from.
pub struct Waves<'a> {
    pub step: &'a Step<'a>,
    pub post: Post<'a>,
    pub heritage: &'a Heritage,
    pub environment: &'a Environment,
}

impl<'a> Waves<'a> {
    /// Returns them running, with the files that their standard output goes to.
    pub fn start_prologs(&self, program: &Program) -> Result<(Released, Vec<Rc<File>>)> {
        let outputs = self
            .step
            .plan
            .tasks
            .iter()
            .map(|_| Ok(Rc::new(memfd_create("prolog", MFdFlags::MFD_CLOEXEC)?.into())));
        let outputs = outputs.collect::<Result<Vec<Rc<File>>>>()?;
        Ok((self.start_hooks(program, &outputs)?, outputs))
    }

    /// Their output joins our errors, and not the tasks' results.
    pub fn start_epilogs(&self, program: &Program) -> Result<Released> {
        let errors = Rc::new(copy_of(io::stderr())?);
        self.start_hooks(program, &vec![errors; self.step.plan.tasks.len()])
    }

    fn start_hooks(&self, program: &Program, outputs: &[Rc<File>]) -> Result<Released> {
        let (mut gate, input) = (Gate::new(self.heritage)?, Rc::new(null()?));
        for (rank, output) in outputs.iter().enumerate() {
            let child = self.child(rank, [Some(input.clone()), Some(output.clone()), None]);
            gate.fork(&child, &Image::new(program, self.environment.with(&self.variables(rank)?)))?;
        }
        gate.gather()?;
        gate.open()
    }

    /// What a task's process needs, and the variables that it gets on top of the environment.
    pub fn prepare(
        &self,
        rank: usize,
        streams: &mut Streams<'_>,
        pmi: Option<&mut pmi::Server>,
    ) -> Result<(Child<'a>, Environment)> {
        let global_rank = self.step.world.first_rank + rank;
        let mut child = self.child(rank, streams.for_task(global_rank)?);
        child.on_terminal = self.post.terminal.is_some() && global_rank == 0;
        let mut variables = self.variables(rank)?;
        if let Some(server) = pmi {
            let socket = child.passed.insert(server.connect(rank)?);
            for (name, value) in server.variables(rank, socket) {
                variables.set(name.as_ref(), Some(value.as_ref()))?;
            }
        }
        Ok((child, variables))
    }

    pub fn entrance(&self, rank: usize) -> Option<&'a Entrance> {
        // A keeper that has become the user is in the step's cgroups already. Before Linux 5.16
        // it could not enter them again.
        let is_inside = self.step.allocation.user.is_some()
            && self.step.plan.confinement.devices != DeviceScope::Task;
        self.post.cgroups.filter(|_| !is_inside).map(|cgroups| cgroups.task_entrance(rank))
    }

    fn child(&self, rank: usize, stdio: Stdio) -> Child<'a> {
        let (task, entrance) = (&self.step.plan.tasks[rank], self.entrance(rank));
        Child { task, entrance, stdio, on_terminal: false, passed: None }
    }

    fn variables(&self, rank: usize) -> Result<Environment> {
        let Step { node, allocation, plan, world, ticket, peers, .. } = self.step;
        let step = environment::Step { node, allocation, plan, world, step_id: &ticket.step_id };
        Environment::from_pairs(step.variables(rank).into_iter().chain(peers.variables(
            &step,
            rank,
            self.environment,
        )))
    }
}

/// Returns what the prolog prints.
pub fn obey_prolog(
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
    prolog::obey(&text, variables, &child.task.env)
}
