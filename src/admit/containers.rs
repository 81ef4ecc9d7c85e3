//! A step whose command starts a container: its check before a wait, its dry run and its start.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Result;
use steprun_plan::Plan;

use crate::commands::{inherited_environment, task_environment};
use crate::containers::command_line::CommandLine;
use crate::containers::engine::Client;
use crate::containers::{self, Containers, StepResources};
use crate::facts::Facts;
use crate::launch::program::Program;
use crate::options::Options;

/// Finds the mistakes in a container's options that need not wait for the step's turn. `plan` is
/// for an idle job, so it says nothing of which GPUs and CPUs a step that waits will get.
pub fn check(options: &Options, plan: &Plan) -> Result<()> {
    match command_line(options) {
        Some(line) if line.syntax.is_engine => Ok(containers::ensure_ends_with_task(&line, plan)?),
        _ => Ok(()),
    }
}

/// What each task would run, or `None` if the command is run as it was given. Asks no daemon.
pub fn planned_commands(
    options: &Options,
    facts: &Facts,
    plan: &Plan,
) -> Result<Option<Vec<Vec<OsString>>>> {
    let Some(line) = command_line(options) else { return Ok(None) };
    Ok(Some(containers::commands(&line, resources(facts, plan))?))
}

/// See [`Containers::prepare`]. Returns `None` if the command is run as it was given.
pub fn prepare(
    options: &Options,
    facts: &Facts,
    plan: &Plan,
    step_id: &str,
) -> Result<Option<Containers>> {
    let Some(line) = command_line(options) else { return Ok(None) };
    let user = facts.user.as_ref();
    let environment = task_environment(options, user, plan)?;
    let mut directory = PathBuf::from(if user.is_some() { "/" } else { "." });
    directory.extend(user.and_then(|user| user.cwd.as_ref()));
    directory.extend(&options.task.chdir);
    // A runtime that is not installed gets the usual message and status, when the tasks look for it.
    if !directory.is_dir() {
        return Ok(None);
    }
    let mut words = line.client();
    // The tasks look for their program before `--export` has changed or removed `PATH`.
    match Program::find(&words[..1], inherited_environment(user)?.get("PATH")) {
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
    let containers = Containers::prepare(&line, resources(facts, plan), step_id, client)?;
    options.logger().say_all(&containers.warning);
    Ok(Some(containers))
}

fn command_line(options: &Options) -> Option<CommandLine> {
    if options.task.multi_prog { None } else { CommandLine::parse(&options.command) }
}

fn resources<'a>(facts: &'a Facts, plan: &'a Plan) -> StepResources<'a> {
    StepResources {
        node: &facts.node,
        plan,
        memory: plan.memory.or(facts.allocation.memory),
        job: facts.allocation.job.as_deref(),
        is_nested: facts.allocation.parent_step.is_some(),
        must_confine: facts.config.confine.required,
    }
}
