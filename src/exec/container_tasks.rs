//! Checks and rewrites a step's command if that is `docker run` or the like. This module calls
//! `crate::containers` before the step waits for resources, in a dry run, and when the step starts.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Result;
use steprun_plan::Plan;
use steprun_plan::units::Bytes;

use crate::containers::command_line::CommandLine;
use crate::containers::engine::Client;
use crate::containers::{self, Containers, StepResources, other_hosts};
use crate::exec::commands::{inherited_environment, task_environment};
use crate::exec::environment::tasks_sharing_memory;
use crate::exec::launch::export::Environment;
use crate::exec::launch::program::Program;
use crate::spec::StepSpec;
use crate::step::Step;
use crate::step::facts::Facts;

/// Refuses container options that are wrong whichever GPUs and CPUs the step gets. `plan` is the plan
/// for an idle node, and a step that waits may get another.
pub fn check(spec: &StepSpec, plan: &Plan) -> Result<()> {
    match command_line(spec) {
        Some(line) if line.syntax.is_engine => Ok(containers::ensure_ends_with_task(&line, plan)?),
        _ => Ok(()),
    }
}

/// Returns the rewritten container command of each task, or `None` if the step's command starts no
/// container. No container daemon is contacted.
pub fn planned_commands(step: Step<'_>, plan: &Plan) -> Result<Option<Vec<Vec<OsString>>>> {
    let Some(line) = command_line_or_warn(step) else { return Ok(None) };
    client_environment(&line, step, plan)?;
    Ok(Some(containers::commands(&line, resources(step.facts, plan))?))
}

/// Rewrites the container command for each task, and starts the process that will stop the containers.
/// Returns `None` if the step's command starts no container.
pub fn prepare(step: Step<'_>, plan: &Plan, step_id: &str) -> Result<Option<Containers>> {
    let Some(line) = command_line_or_warn(step) else { return Ok(None) };
    let Step { spec, facts, .. } = step;
    let user = facts.user.as_ref();
    let environment = client_environment(&line, step, plan)?;
    let mut directory = PathBuf::from(if user.is_some() { "/" } else { "." });
    directory.extend(user.and_then(|user| user.cwd.as_ref()));
    directory.extend(&spec.task.chdir);
    // A missing working directory or container runtime is not reported here. steprun reports it
    // when it starts the tasks, as for any command.
    if !directory.is_dir() {
        return Ok(None);
    }
    let mut words = line.client();
    // steprun finds a task's program in the inherited `PATH`. A wrapper such as `env` runs later, and
    // finds the runtime in the `PATH` that `--export` has left.
    let inherited = inherited_environment(user)?;
    let searched = if line.wrappers.is_empty() { &inherited } else { &environment };
    match Program::find(&words[..1], searched.get("PATH")) {
        Ok(program) => words[0] = OsString::from_vec(program.path.into_bytes()),
        Err(_) if directory.join(&words[0]).is_file() => {}
        Err(_) => return Ok(None),
    }
    let client = Client {
        words,
        variables: environment.pairs(),
        directory,
        patience: facts.config.container_timeout.0,
    };
    let containers = Containers::prepare(&line, resources(step.facts, plan), step_id, client)?;
    step.logger.say_all(&containers.warning);
    Ok(Some(containers))
}

/// Whether the step's command is `docker run` or the like.
pub fn starts_container(step: Step<'_>) -> bool {
    command_line_or_warn(step).is_some()
}

fn command_line(spec: &StepSpec) -> Option<CommandLine> {
    if spec.task.multi_prog { None } else { CommandLine::parse(&spec.command) }
}

fn command_line_or_warn(step: Step<'_>) -> Option<CommandLine> {
    let spec = step.spec;
    let line = command_line(spec);
    // Of a sweep's items, only the first warns that the command seems to start a container through
    // another program.
    if line.is_none() && !step.is_later_item() {
        step.logger.say_all(&containers::warning_of_hidden_container(&spec.command));
    }
    line
}

/// Returns the environment that the `docker` or `podman` command will have. Fails if that environment
/// points at a daemon on another host.
fn client_environment(line: &CommandLine, step: Step<'_>, plan: &Plan) -> Result<Environment> {
    let mut environment = task_environment(step, plan)?;
    for (name, value) in &line.variables {
        environment.set(name, Some(value))?;
    }
    if line.syntax.is_engine {
        other_hosts::check_address(line, &environment.pairs())?;
    }
    Ok(environment)
}

fn resources<'a>(facts: &'a Facts, plan: &'a Plan) -> StepResources<'a> {
    let memory = plan.memory.or(facts.allocation.memory);
    let tasks = tasks_sharing_memory(&facts.allocation, plan);
    StepResources {
        node: &facts.node,
        plan,
        memory_of_each: memory.map(|all| Bytes(all.0 / tasks)),
        job: facts.allocation.job.as_deref(),
        is_nested: facts.allocation.parent_step.is_some(),
        must_confine: facts.config.confine.required,
    }
}
