//! Finds the programs that a step's tasks, prologs and epilogs run, and builds their directory and
//! common environment.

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
use crate::spec::export_list::assignments;
use crate::spec::{Placeholder, Placeholders, StepSpec};
use crate::step::Step;
use crate::step::user::User;

/// The programs of a step on this node, and the environment that all its tasks start from.
pub struct Commands {
    pub environment: Environment,
    /// Either one program for all tasks, or one for each local rank.
    programs: Vec<Program>,
    pub prolog: Option<Program>,
    pub epilog: Option<Program>,
}

impl Commands {
    /// Finds every program of the step. This also changes this process to the tasks' working
    /// directory.
    pub fn find(step: Step<'_>, plan: &Plan, world: &World) -> Result<Self> {
        let spec = step.spec;
        let mut environment = enter_surroundings(spec, step.facts.user.as_ref())?;
        let search_path = environment.get("PATH");
        let mut programs = Vec::new();
        if spec.task.multi_prog
            && let Some((file, extra)) = spec.command.split_first()
        {
            let table = read_multi_prog(file, step, world)?;
            for rank in (world.first_rank..).take(plan.tasks.len()) {
                let command = [&table.command(rank), extra].concat();
                ensure_starts_no_container(&command, file)?;
                programs.push(Program::find(&command, search_path)?);
            }
        } else {
            programs.push(Program::find(&spec.command, search_path)?);
        }
        let prolog = find_hook(spec.task.task_prolog.as_ref(), search_path)?;
        let epilog = find_hook(spec.task.task_epilog.as_ref(), search_path)?;
        export(&mut environment, step, plan)?;
        Ok(Self { environment, programs, prolog, epilog })
    }

    /// If the step holds a part of a GPU, sets the variables that keep JAX, TensorFlow and PyTorch
    /// within that part. By default they take as much of a GPU's memory as they like. The user's
    /// own values are kept.
    pub fn keep_within_parts(&mut self, node: &Node, plan: &Plan) -> Result<()> {
        let parts = plan.hold.parts.iter();
        let shares = parts.filter_map(|(&gpu, &part)| share_of_each_task(node, plan, gpu, part));
        let Some(share) = shares.reduce(f64::min) else { return Ok(()) };
        let fraction = format!("{:.4}", share.max(0.0001));
        let mut defaults = vec![("TF_FORCE_GPU_ALLOW_GROWTH", "true".to_owned())];
        // PyTorch before 2.10 fails on the memory limit `per_process_memory_fraction` if that is in
        // PYTORCH_CUDA_ALLOC_CONF, but ignores it in PYTORCH_ALLOC_CONF. PyTorch reads only one of
        // its three `PYTORCH_*ALLOC_CONF` variables, so the limit cannot be added beside the user's
        // own settings.
        let settings = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"];
        if settings.iter().all(|name| self.environment.get(name).is_none()) {
            defaults
                .push(("PYTORCH_ALLOC_CONF", format!("per_process_memory_fraction:{fraction}")));
        }
        // JAX fails if both the old and the new name of its variable for a GPU memory limit are
        // set. Releases that know only the old name get no limit, but without preallocation they at
        // least take only what they need.
        let limits = ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"];
        if limits.iter().all(|name| self.environment.get(name).is_none()) {
            defaults.push(("XLA_CLIENT_MEM_FRACTION", fraction));
            defaults.push(("XLA_PYTHON_CLIENT_PREALLOCATE", "false".into()));
        }
        defaults.retain(|(name, _)| self.environment.get(name).is_none());
        for (name, value) in defaults {
            for name in prefixed_names(name).chain([name.to_owned()]) {
                self.environment.set(name.as_ref(), Some(value.as_ref()))?;
            }
        }
        Ok(())
    }

    /// Replaces each task's command line, and keeps the program file that was found. `commands` has
    /// a whole command line for each local rank.
    pub fn replace_arguments(&mut self, commands: &[Vec<OsString>]) -> Result<()> {
        let programs =
            commands.iter().enumerate().map(|(rank, words)| self.of(rank).with_words(words));
        self.programs = programs.collect::<Result<_>>()?;
        Ok(())
    }

    /// Returns the program of the task with this local rank.
    pub fn of(&self, rank: usize) -> &Program {
        self.programs.get(rank).unwrap_or(&self.programs[0])
    }
}

/// Returns the fraction of a GPU's memory that a framework may use in each task on that GPU, when
/// the
/// step holds `part` of it. Returns `None` if the GPU's size is unknown.
fn share_of_each_task(node: &Node, plan: &Plan, gpu: NodeIndex, part: Bytes) -> Option<f64> {
    /// The GPU memory that CUDA itself takes for each process, outside the framework's pool.
    const CONTEXT: Bytes = Bytes::mebibytes(768);
    let tasks = plan.tasks.iter().filter(|task| task.gpus.contains(&gpu)).count();
    let of_each = part.0 / tasks.max(1) as u64;
    let usable = of_each.saturating_sub(CONTEXT.0).max(of_each / 2);
    Some(usable as f64 / node[gpu].memory?.0 as f64)
}

/// Finds the program of `--task-prolog` or `--task-epilog`, if that flag was given.
fn find_hook(name: Option<&OsString>, search_path: Option<&OsStr>) -> Result<Option<Program>> {
    let Some(name) = name else { return Ok(None) };
    Ok(Some(Program::find(std::slice::from_ref(name), search_path)?))
}

fn read_multi_prog(file: &OsStr, step: Step<'_>, world: &World) -> Result<MultiProg> {
    let text = read_text(file.as_ref(), FileKind::MULTI_PROG)?;
    let table = MultiProg::parse(&file.to_string_lossy(), &text, world.tasks)?;
    if let Some(item) = step.item {
        ensure_no_placeholder(&table, world.tasks, file, &item.files.placeholders)?;
    }
    Ok(table)
}

/// Refuses a sweep's placeholder, such as `{}`, in a `--multi-prog` file. A sweep checks that its
/// placeholders are safe before any item starts, and cannot do that for a file that is read later.
fn ensure_no_placeholder(
    table: &MultiProg,
    tasks: usize,
    file: &OsStr,
    placeholders: &Placeholders,
) -> Result<(), Refusal> {
    for word in (0..tasks).flat_map(|rank| table.command(rank)) {
        let Some(&found) = placeholders.found_in(&word).first() else { continue };
        let Placeholder { mark, variable, .. } = found;
        let file = file.display();
        return Err(Refusal::bad_flag(format!("{file} has {mark}, which is not replaced there"))
            .detail(format!("words after the file's name go to every program, and may have {mark}"))
            .remedy(format!("put it there, read ${variable}, or pick a mark with --placeholder")));
    }
    Ok(())
}

/// Refuses a `--multi-prog` line that starts a container. Such a line is not rewritten, so its
/// container would get every GPU and outlive the step.
fn ensure_starts_no_container(command: &[OsString], file: &OsStr) -> Result<(), Refusal> {
    let Some(line) = CommandLine::parse(command) else { return Ok(()) };
    let program = line.program();
    Err(Refusal::bad_flag(format!(
        "a line of {} starts a container with {program}",
        file.display()
    ))
    .remedy(format!("write `steprun` before {program} there, to give it the task's GPUs")))
}

/// Applies `--export` to the environment, and adds the variables of a sweep's item.
fn export(environment: &mut Environment, step: Step<'_>, plan: &Plan) -> Result<()> {
    if let Some(list) = &step.spec.task.export {
        environment.export(list, &plan.tasks[0].env)?;
        // The list of `--export` is split before placeholders such as `{}` are filled, so that
        // commas and quotes in a sweep's item stay inside the variable's value.
        if let Some(item) = step.item {
            for (name, value) in assignments(list) {
                environment.set(&name, Some(&item.files.placeholders.fill(value)))?;
            }
        }
    }
    for (name, value) in step.item.iter().flat_map(|item| item.item.variables()) {
        environment.set(name.as_ref(), Some(&value))?;
    }
    Ok(())
}

/// Returns the environment that all tasks start from. Unlike [`Commands::find`], this does not
/// change the working directory.
pub fn task_environment(step: Step<'_>, plan: &Plan) -> Result<Environment> {
    let mut environment = inherited_environment(step.facts.user.as_ref())?;
    export(&mut environment, step, plan)?;
    Ok(environment)
}

/// Returns steprun's own environment or, when root starts the step for `user`, the environment
/// given for that user.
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
    // With `--allocation -`, standard input was the allocation, and is not for the tasks.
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
