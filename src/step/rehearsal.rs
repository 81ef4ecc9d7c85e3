//! A step that is about to wait first looks for the mistakes that would stop it hours later.

use std::path::Path;

use anyhow::Result;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::fchdir;

use super::commands::{Commands, enter_surroundings};
use super::{Options, processes};
use crate::environment::World;
use crate::launch::targets::Targets;
use crate::plan::Plan;

/// Makes and changes nothing. It looks at what the user named, so it is not for root on their behalf.
pub fn rehearse(options: &Options, targets: &Targets, plan: &Plan, world: &World) -> Result<()> {
    targets.ensure_ranks_exist(world.tasks)?;
    processes::terminal(options)?;
    let time_limit = options.ending().policy().time_limit;
    options.ending.signal.map(|signal| signal.schedule(time_limit)).transpose()?;

    let Ok(here) = open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) else {
        return Ok(());
    };
    let found = match can_be_read_twice(options) {
        true => Commands::find(options, None, plan, world).map(drop),
        false => enter_surroundings(options, None).map(drop),
    };
    let found = found.and_then(|()| targets.ensure_directories_exist());
    fchdir(here)?;
    found
}

/// A `--multi-prog` file may be a pipe.
fn can_be_read_twice(options: &Options) -> bool {
    let Some(table) = options.command.first().filter(|_| options.task.multi_prog) else {
        return true;
    };
    let path = options.task.chdir.as_deref().unwrap_or(Path::new("")).join(table);
    table != "-" && (path.is_file() || !path.exists())
}
