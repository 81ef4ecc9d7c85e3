//! The mistakes that a step looks for before it waits, so that they do not stop it hours later.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::fchdir;
use steprun_plan::message::{Notice, Refusal, ranges};
use steprun_plan::request::{MemNodes, Request};
use steprun_plan::{MemoryPolicy, Plan};
use steprun_sys::placement;

use crate::exec::commands::{Commands, enter_surroundings};
use crate::exec::environment::World;
use crate::exec::launch::targets::Targets;
use crate::exec::relay::terminal::RawMode;
use crate::spec::StepSpec;
use crate::step::user::User;

/// Makes and changes nothing.
pub fn preflight(
    spec: &StepSpec,
    user: Option<&User>,
    targets: &Targets,
    plan: &Plan,
    world: &World,
) -> Result<()> {
    targets.ensure_ranks_exist(world.tasks)?;
    terminal(spec)?;
    let time_limit = spec.ending().policy().time_limit;
    spec.ending.signal.map(|signal| signal.schedule(time_limit)).transpose()?;

    // A refusal before the start ends the whole sweep, and this item should only fail.
    if spec.item.as_ref().is_some_and(|item| item.has_own_paths) {
        return Ok(());
    }
    let Ok(here) = open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) else {
        return Ok(());
    };
    let found = match can_be_read_twice(spec, user) {
        true => Commands::find(spec, user, plan, world).map(drop),
        false => enter_surroundings(spec, user).map(drop),
    };
    let found = found.and_then(|()| targets.ensure_directories_can_exist());
    fchdir(here)?;
    found
}

/// A `--multi-prog` file may be a pipe.
fn can_be_read_twice(spec: &StepSpec, user: Option<&User>) -> bool {
    let Some(table) = spec.command.first().filter(|_| spec.task.multi_prog) else {
        return true;
    };
    let directories = user.and_then(|it| it.cwd.as_ref()).into_iter().chain(&spec.task.chdir);
    let path = PathBuf::from_iter(directories).join(table);
    table != "-" && (path.is_file() || !path.exists())
}

/// Nodes that the user named must all be usable. Of those beside a task's CPUs, some will do.
pub fn check_memory_nodes(request: &Request, plan: &Plan) -> Result<Option<Notice>, Refusal> {
    let Some(binding) = &request.mem_bind else { return Ok(None) };
    // If we may not ask, a task may not bind either, and says so.
    let Ok(allowed) = placement::allowed_memory_nodes() else { return Ok(None) };
    let (mut lost, mut must_refuse) = (BTreeSet::new(), false);
    for policy in plan.tasks.iter().filter_map(|task| task.memory_policy.as_ref()) {
        let nodes = match policy {
            MemoryPolicy::Bind(nodes) => nodes,
            MemoryPolicy::Prefer(node) => std::slice::from_ref(node),
        };
        lost.extend(nodes.iter().filter(|node| !allowed.contains(node)));
        must_refuse |= !nodes.iter().any(|node| allowed.contains(node));
    }
    if lost.is_empty() {
        return Ok(None);
    }
    let cause = format!(
        "{binding}: the job can take no memory from NUMA node {}, only from {}",
        ranges(lost),
        ranges(allowed)
    );
    if must_refuse || matches!(binding.value.nodes, MemNodes::List(_)) {
        return Err(Refusal::bad_cpu_binding(cause).remedy("name only those, or drop --mem-bind"));
    }
    Ok(Some(Notice::warning(cause)))
}

pub fn terminal(spec: &StepSpec) -> Result<Option<RawMode>, Refusal> {
    spec.task.pty.then(RawMode::prepare).transpose().map_err(|_| {
        Refusal::bad_flag("--pty needs a terminal on standard input")
            .remedy("for unbuffered output alone, use -u")
    })
}
