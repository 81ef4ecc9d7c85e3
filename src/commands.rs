//! What a step's processes run, in which directory and with what environment.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use steprun_discover::input::{FileKind, read_text};
use steprun_plan::Plan;

use crate::environment::World;
use crate::launch::export::Environment;
use crate::launch::multi_prog::MultiProg;
use crate::launch::program::Program;
use crate::launch::streams::null;
use crate::options::Options;
use crate::user::User;

pub struct Commands {
    pub environment: Environment,
    /// One for all tasks, or one for each.
    programs: Vec<Program>,
    pub prolog: Option<Program>,
    pub epilog: Option<Program>,
}

impl Commands {
    /// Leaves this process in the tasks' directory.
    pub fn find(
        options: &Options,
        user: Option<&User>,
        plan: &Plan,
        world: &World,
    ) -> Result<Self> {
        let mut environment = enter_surroundings(options, user)?;
        let find = |words: &[OsString]| Program::find(words, environment.get("PATH"));
        let programs = match options.command.split_first().filter(|_| options.task.multi_prog) {
            None => vec![find(&options.command)?],
            Some((file, extra)) => {
                let text = read_text(file.as_ref(), FileKind::MULTI_PROG)?;
                let table = MultiProg::parse(&file.to_string_lossy(), &text, world.tasks)?;
                let ranks = (world.first_rank..).take(plan.tasks.len());
                let commands = ranks.map(|rank| [&table.command(rank), extra].concat());
                commands.map(|command| find(&command)).collect::<Result<_>>()?
            }
        };
        let find_hook = |name| find(std::slice::from_ref(name));
        let prolog = options.task.task_prolog.as_ref().map(find_hook).transpose()?;
        let epilog = options.task.task_epilog.as_ref().map(find_hook).transpose()?;
        if let Some(list) = &options.task.export {
            environment.export(list, &plan.tasks[0].env)?;
        }
        Ok(Self { environment, programs, prolog, epilog })
    }

    pub fn of(&self, rank: usize) -> &Program {
        self.programs.get(rank).unwrap_or(&self.programs[0])
    }
}

/// Changes to the tasks' directory, and returns the environment that they start from.
pub fn enter_surroundings(options: &Options, user: Option<&User>) -> Result<Environment> {
    let mut environment = match user {
        Some(user) => {
            Environment::from_pairs(user.env.iter().map(|(name, value)| (name, Some(value))))?
        }
        None => {
            Environment::from_pairs(std::env::vars_os().map(|(name, value)| (name, Some(value))))?
        }
    };
    if options.inputs.allocation.as_deref() == Some(Path::new("-")) {
        nix::unistd::dup2_stdin(null()?)?;
    }
    if user.is_some() {
        std::env::set_current_dir("/")?;
    }
    for directory in user.and_then(|user| user.cwd.as_ref()).into_iter().chain(&options.task.chdir)
    {
        std::env::set_current_dir(directory)
            .with_context(|| format!("cannot work in {}", directory.display()))?;
        environment.set("PWD".as_ref(), Some(std::env::current_dir()?.as_os_str()))?;
    }
    Ok(environment)
}
