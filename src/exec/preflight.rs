//! Looks for mistakes, such as a missing program, before a step waits for resources, so that they
//! do not stop the step hours later.

use std::path::PathBuf;

use anyhow::Result;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::fchdir;
use steprun_plan::Plan;
use steprun_plan::message::Refusal;

use super::commands::{Commands, enter_surroundings};
use super::container_tasks;
use super::relay::terminal::RawMode;
use crate::multinode::World;
use crate::multinode::parallel::nodes::NodeLayout;
use crate::spec::StepSpec;
use crate::step::Step;
use crate::step::admit::notices::check_memory_nodes;

/// Fails if the step could not start with `plan`, as when its program is missing. Creates nothing
/// and changes nothing.
pub fn check(step: Step<'_>, layout: &NodeLayout, plan: &Plan) -> Result<()> {
    let Step { spec, targets, .. } = step;
    let world = layout.world(plan);
    check_memory_nodes(&layout.request, plan)?;
    container_tasks::check(spec, plan)?;
    targets.ensure_ranks_exist(world.tasks)?;
    terminal(spec)?;
    if let Some(signal) = spec.ending.signal {
        signal.schedule(step.end_policy(plan).time_limit)?;
    }

    // A refusal here would end the whole sweep. If the sweep's item has file paths of its own, a
    // bad path should make only this item fail, so its paths are not checked until the item has
    // started.
    if step.item.is_some_and(|item| item.has_own_paths) {
        return Ok(());
    }
    // Looking for the tasks' files enters their directory, so this process must be able to go back.
    let Ok(here) = open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) else {
        return Ok(());
    };
    let outcome = check_files(step, plan, &world);
    fchdir(here)?;
    outcome
}

/// Looks for the tasks' directory, their programs, and the directories of their output files.
fn check_files(step: Step<'_>, plan: &Plan, world: &World) -> Result<()> {
    if is_multi_prog_file_a_stream(step) {
        enter_surroundings(step.spec, step.facts.user.as_ref())?;
    } else {
        Commands::find(step, plan, world)?;
    }
    step.targets.ensure_directories_can_exist()
}

/// Whether the `--multi-prog` file is a pipe or the like, which can be read only once.
fn is_multi_prog_file_a_stream(step: Step<'_>) -> bool {
    let spec = step.spec;
    if !spec.task.multi_prog {
        return false;
    }
    let Some(file) = spec.command.first() else { return false };
    let mut path = PathBuf::new();
    path.extend(step.facts.user.as_ref().and_then(|user| user.cwd.as_ref()));
    path.extend(&spec.task.chdir);
    path.push(file);
    file == "-" || (path.exists() && !path.is_file())
}

/// With `--pty`, returns the user's terminal, ready to be put in raw mode.
pub fn terminal(spec: &StepSpec) -> Result<Option<RawMode>, Refusal> {
    if !spec.task.pty {
        return Ok(None);
    }
    match RawMode::prepare() {
        Ok(terminal) => Ok(Some(terminal)),
        Err(_) => Err(Refusal::bad_flag("--pty needs a terminal on standard input")
            .remedy("for unbuffered output alone, use -u")),
    }
}
