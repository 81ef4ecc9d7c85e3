//! What a step's processes run, in which directory and with what environment.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result};
use steprun_discover::input::{FileKind, read_text};
use steprun_plan::Plan;
use steprun_plan::message::Refusal;
use steprun_plan::node::{Node, NodeIndex};
use steprun_plan::units::Bytes;

use crate::containers::command_line::CommandLine;
use crate::containers::variables::prefixed_names;
use crate::exec::launch::export::Environment;
use crate::exec::launch::multi_prog::MultiProg;
use crate::exec::launch::program::Program;
use crate::exec::launch::streams::null;
use crate::multinode::World;
use crate::spec::StepSpec;
use crate::spec::export_list::assignments;
use crate::spec::placeholder::Placeholder;
use crate::step::Step;
use crate::step::user::User;

pub struct Commands {
    pub environment: Environment,
    /// One for all tasks, or one for each.
    programs: Vec<Program>,
    pub prolog: Option<Program>,
    pub epilog: Option<Program>,
}

impl Commands {
    /// Leaves this process in the tasks' directory.
    pub fn find(step: Step<'_>, plan: &Plan, world: &World) -> Result<Self> {
        let spec = step.spec;
        let mut environment = enter_surroundings(spec, step.facts.user.as_ref())?;
        let find = |words: &[OsString]| Program::find(words, environment.get("PATH"));
        let programs = match spec.command.split_first().filter(|_| spec.task.multi_prog) {
            None => vec![find(&spec.command)?],
            Some((file, extra)) => {
                let text = read_text(file.as_ref(), FileKind::MULTI_PROG)?;
                let table = MultiProg::parse(&file.to_string_lossy(), &text, world.tasks)?;
                if let Some(item) = step.item {
                    ensure_no_placeholder(&table, world.tasks, file, &item.files.placeholder)?;
                }
                let ranks = (world.first_rank..).take(plan.tasks.len());
                let commands = ranks.map(|rank| [&table.command(rank), extra].concat());
                let mut programs = Vec::new();
                for command in commands {
                    ensure_starts_no_container(&command, file)?;
                    programs.push(find(&command)?);
                }
                programs
            }
        };
        let find_hook = |name| find(std::slice::from_ref(name));
        let prolog = spec.task.task_prolog.as_ref().map(find_hook).transpose()?;
        let epilog = spec.task.task_epilog.as_ref().map(find_hook).transpose()?;
        export(&mut environment, step, plan)?;
        Ok(Self { environment, programs, prolog, epilog })
    }

    /// JAX and TensorFlow take most of a GPU's memory as they start, unless they are told not to.
    pub fn keep_within_parts(&mut self, node: &Node, plan: &Plan) -> Result<()> {
        /// What CUDA takes for a process, outside the framework's pool.
        const CONTEXT: Bytes = Bytes::mebibytes(768);
        let share = |(gpu, part): (&NodeIndex, &Bytes)| {
            let each =
                part.0 / plan.tasks.iter().filter(|it| it.gpus.contains(gpu)).count().max(1) as u64;
            Some(each.saturating_sub(CONTEXT.0).max(each / 2) as f64 / node[*gpu].memory?.0 as f64)
        };
        let Some(share) = plan.hold.parts.iter().filter_map(share).reduce(f64::min) else {
            return Ok(());
        };
        let has = |name| self.environment.get(name).is_some();
        let mut defaults = vec![("TF_FORCE_GPU_ALLOW_GROWTH", "true".to_owned())];
        // JAX fails if its old name is set too. Releases that know only that one at least grow on demand.
        if !has("XLA_PYTHON_CLIENT_MEM_FRACTION") && !has("XLA_CLIENT_MEM_FRACTION") {
            defaults.push(("XLA_CLIENT_MEM_FRACTION", format!("{:.4}", share.max(0.0001))));
            defaults.push(("XLA_PYTHON_CLIENT_PREALLOCATE", "false".into()));
        }
        defaults.retain(|(name, _)| !has(name));
        for (name, value) in defaults {
            for name in prefixed_names(name).chain([name.to_owned()]) {
                self.environment.set(name.as_ref(), Some(value.as_ref()))?;
            }
        }
        Ok(())
    }

    /// Gives each task's program other arguments. `commands` has those of each task, with its name.
    pub fn replace_arguments(&mut self, commands: &[Vec<OsString>]) -> Result<()> {
        let programs = commands.iter().enumerate().map(|(rank, it)| self.of(rank).with_words(it));
        self.programs = programs.collect::<Result<_>>()?;
        Ok(())
    }

    pub fn of(&self, rank: usize) -> &Program {
        self.programs.get(rank).unwrap_or(&self.programs[0])
    }
}

/// A sweep checks its placeholders before any item starts, and cannot check those in a file.
fn ensure_no_placeholder(
    table: &MultiProg,
    tasks: usize,
    file: &OsStr,
    placeholder: &Placeholder,
) -> Result<(), Refusal> {
    let mut words = (0..tasks).flat_map(|rank| table.command(rank));
    if !words.any(|word| placeholder.is_in(word)) {
        return Ok(());
    }
    let mark = placeholder.as_str();
    let cause = format!("{} has {mark}, which does not stand for the item there", file.display());
    Err(Refusal::bad_flag(cause)
        .detail(format!("words after the file's name go to every program, and may have {mark}"))
        .remedy("put it there, read $STEPRUN_ITEM, or pick another mark with --placeholder"))
}

/// A container that `--multi-prog` started would get every GPU, and would outlive the step.
fn ensure_starts_no_container(command: &[OsString], file: &OsStr) -> Result<(), Refusal> {
    let Some(line) = CommandLine::parse(command) else { return Ok(()) };
    let program = line.program();
    Err(Refusal::bad_flag(format!(
        "a line of {} starts a container with {program}",
        file.display()
    ))
    .remedy(format!("write `steprun` before {program} there, to give it the task's GPUs")))
}

/// Applies `--export`, and adds an item's variables.
fn export(environment: &mut Environment, step: Step<'_>, plan: &Plan) -> Result<()> {
    if let Some(list) = &step.spec.task.export {
        environment.export(list, &plan.tasks[0].env)?;
        // The list is split first, so that an item's commas and quotes stay in the value.
        if let Some(item) = step.item {
            for (name, value) in assignments(list) {
                environment
                    .set(&name, Some(&item.files.placeholder.fill(value, &item.files.text)))?;
            }
        }
    }
    for (name, value) in step.item.iter().flat_map(|item| item.item.variables()) {
        environment.set(name.as_ref(), Some(&value))?;
    }
    Ok(())
}

/// What the tasks' environment has in common. Unlike [`Commands::find`], it changes no directory.
pub fn task_environment(step: Step<'_>, plan: &Plan) -> Result<Environment> {
    let mut environment = inherited_environment(step.facts.user.as_ref())?;
    export(&mut environment, step, plan)?;
    Ok(environment)
}

pub fn inherited_environment(user: Option<&User>) -> Result<Environment> {
    match user {
        Some(user) => {
            Environment::from_pairs(user.env.iter().map(|(name, value)| (name, Some(value))))
        }
        None => {
            Environment::from_pairs(std::env::vars_os().map(|(name, value)| (name, Some(value))))
        }
    }
}

/// Changes to the tasks' directory, and returns the environment that they start from.
pub fn enter_surroundings(spec: &StepSpec, user: Option<&User>) -> Result<Environment> {
    let mut environment = inherited_environment(user)?;
    if spec.inputs.allocation.as_deref() == Some(Path::new("-")) {
        nix::unistd::dup2_stdin(null()?)?;
    }
    if user.is_some() {
        std::env::set_current_dir("/")?;
    }
    for directory in user.and_then(|user| user.cwd.as_ref()).into_iter().chain(&spec.task.chdir) {
        std::env::set_current_dir(directory)
            .with_context(|| format!("cannot work in {}", directory.display()))?;
        environment.set("PWD".as_ref(), Some(std::env::current_dir()?.as_os_str()))?;
    }
    Ok(environment)
}
