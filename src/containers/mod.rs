//! Containers: a task's GPUs, CPUs and memory for those that it starts, and their end with the step.
//!
//! Every task gets the [`variables`] that runtimes read. When the step's command itself starts a
//! container, its options are rewritten too, and a [`guard`] ends the container with the step.

pub mod command_line;
pub mod engine;
mod gpus;
pub mod guard;
mod limits;
pub mod other_hosts;
pub mod runtimes;
pub mod variables;
mod wrappers;

use std::ffi::OsString;

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::unistd::getpid;
use steprun_discover::processes::container_tag;
use steprun_plan::message::{Notice, Refusal};
use steprun_plan::node::Node;
use steprun_plan::units::Bytes;
use steprun_plan::{Plan, Task};

use self::command_line::{CommandLine, Flag};
use self::engine::{Client, Engine};
use self::gpus::GpuRequest;
use self::guard::{Guard, Labelled};
use self::limits::Limits;

/// What a step has to give to its tasks' containers.
#[derive(Clone, Copy)]
pub struct StepResources<'a> {
    pub node: &'a Node,
    pub plan: &'a Plan,
    /// Containers cannot share one memory limit, so each gets an equal part of the step's.
    pub memory_of_each: Option<Bytes>,
    /// The id of the manager's job, if there is one.
    pub job: Option<&'a str>,
    /// Whether a task of another step started this one.
    pub is_nested: bool,
    /// `confine.required`.
    pub must_confine: bool,
}

/// The containers of a step whose command starts one for each task.
pub struct Containers {
    /// What each task runs, in the order of the local ranks.
    pub commands: Vec<Vec<OsString>>,
    pub warning: Option<Notice>,
    /// The containers run outside the step's cgroup and process tree, where nothing counts their
    /// CPU time and memory for the step.
    pub are_outside: bool,
    /// `None` if the containers are ordinary processes of the tasks.
    pub guard: Option<Guard>,
}

impl Containers {
    /// Call it in the launcher, once the launcher has the step's mark and before it has any cgroup.
    /// If this is the user's first call of podman, its pause process then starts outside the step.
    pub fn prepare(
        line: &CommandLine,
        step: StepResources<'_>,
        step_id: &str,
        client: Client,
    ) -> Result<Self> {
        if !line.syntax.is_engine {
            return Ok(Self {
                commands: commands(line, step)?,
                warning: None,
                are_outside: false,
                guard: None,
            });
        }
        let engine = Engine::ask(&client).map_err(|error| {
            Refusal::cannot_start(format!("{} cannot start a container now", line.program()))
                .detail(format!("{error:#}"))
                .remedy("see that its daemon runs, and that you may use it")
        })?;
        other_hosts::check_answer(line, &client, &engine)?;
        let launcher = getpid();
        let label =
            format!("steprun.launch={launcher}-{}", std::time::UNIX_EPOCH.elapsed()?.as_nanos());
        let mut ties = vec![
            Flag::new("--label", format!("steprun.step={step_id}")),
            Flag::new("--label", &label),
            Flag::new("--ulimit", format!("rttime={}:-1", container_tag(launcher.as_raw() as u32))),
        ];
        ties.extend(step.job.map(|job| Flag::new("--label", format!("steprun.job={job}"))));
        // The ledger knows a step's processes by this limit, which a daemon's child does not inherit.
        let (mark, hard_limit) = getrlimit(Resource::RLIMIT_LOCKS)?;
        if mark != RLIM_INFINITY && hard_limit == RLIM_INFINITY {
            ties.push(Flag::new("--ulimit", format!("locks={mark}:-1")));
        }
        let commands = engine_commands(line, step, &engine, &ties)?;
        let shortfall = step.limits(&step.plan.tasks[0]).shortfall(&engine, &step.node.cpus());
        let warning = shortfall.map(|it| limits::judge(it, step.must_confine)).transpose()?;
        // Local podman moves a container to a cgroup of its own wherever it can limit its memory.
        let are_outside = engine.is_daemon || engine.limits_memory;
        let are_removed = line.has_switch(&["--rm", "--rmi"]);
        let guard = Guard::start(Labelled { client, label, are_removed, launcher })?;
        Ok(Self { commands, warning, are_outside, guard: Some(guard) })
    }

    /// Returns when no container of the step runs, or says why that is not known.
    pub fn end(&self) -> Result<(), Notice> {
        let Some(guard) = &self.guard else { return Ok(()) };
        guard.end_containers().map_err(|error| {
            Notice::warning(format!(
                "cannot end the step's container: {error:#}; the step keeps its hold for as long \
                 as the container may run"
            ))
        })
    }
}

impl StepResources<'_> {
    fn limits<'t>(&self, task: &'t Task) -> Limits<'t> {
        Limits { task, memory: self.memory_of_each }
    }
}

/// For a command that is not rewritten: warns if it seems to start a container through another program,
/// such as `sudo`. That is no refusal, since the program may as well be `ssh` or `echo`.
pub fn warning_of_hidden_container(words: &[OsString]) -> Option<Notice> {
    for (place, word) in words.iter().enumerate() {
        if wrappers::is_named(word, "steprun") {
            return None;
        }
        if let Some(line) = CommandLine::parse(&words[place..]) {
            let program = line.program();
            let first = words[0].display();
            return Some(Notice::warning(format!(
                "{program} is not rewritten behind {first}, so its container may use every GPU \
                 and outlive the step; write `steprun` directly before {program}"
            )));
        }
    }
    None
}

/// What each task would run, but for the labels and limits that tie a container to a running step.
/// No daemon is asked.
pub fn commands(
    line: &CommandLine,
    step: StepResources<'_>,
) -> Result<Vec<Vec<OsString>>, Refusal> {
    if line.syntax.is_engine {
        return engine_commands(line, step, &Engine::assumed(&line.program()), &[]);
    }
    let mut commands = Vec::new();
    for task in &step.plan.tasks {
        let mut gpus = GpuRequest::new(step.node, task, false);
        let users = without_gpu_flags(line, &mut gpus)?;
        let ours = [gpus.variable_flags(true)?, part_flags(step)].concat();
        commands.push(line.with_flags(&[ours, users].concat()));
    }
    Ok(commands)
}

fn engine_commands(
    line: &CommandLine,
    step: StepResources<'_>,
    engine: &Engine,
    ties: &[Flag],
) -> Result<Vec<Vec<OsString>>, Refusal> {
    ensure_ends_with_task(line, step.plan)?;
    let mut commands = Vec::new();
    for task in &step.plan.tasks {
        let mut gpus = GpuRequest::new(step.node, task, engine.is_podman);
        let users = without_gpu_flags(line, &mut gpus)?;
        let limits = step.limits(task).flags(&users, engine)?;
        // Ours come last, to win over the task's own values that podman's `-e 'CUDA*'` passes on.
        let flags = [users, gpus.flags()?, limits, part_flags(step), ties.to_vec()];
        commands.push(line.with_flags(&flags.concat()));
    }
    Ok(commands)
}

fn without_gpu_flags(line: &CommandLine, gpus: &mut GpuRequest<'_>) -> Result<Vec<Flag>, Refusal> {
    let mut kept = Vec::new();
    for flag in &line.flags {
        if !gpus.take(flag)? {
            kept.push(flag.clone());
        }
    }
    Ok(kept)
}

/// `--env NAME` passes the task's value on, if the task has one.
fn part_flags(step: StepResources<'_>) -> Vec<Flag> {
    let mut flags = Vec::new();
    for name in variables::PART_VARIABLES {
        // A step inside one that has a part holds no part itself, and inherits the variables.
        let is_inherited = step.is_nested && std::env::var_os(name).is_some();
        if is_inherited || !step.plan.hold.parts.is_empty() {
            flags.push(Flag::new("--env", name));
        }
    }
    flags
}

pub fn ensure_ends_with_task(line: &CommandLine, plan: &Plan) -> Result<(), Refusal> {
    for flag in &line.flags {
        let (effect, remedy) = match flag.name.as_str() {
            "-d" | "--detach" if flag.is_on() => (
                "ends the step at once, and the container with it",
                "leave it out; `steprun --async` runs the step in the background",
            ),
            "--restart" if flag.text() != "no" => {
                ("could start the container again after the step has ended", "leave it out")
            }
            "--sig-proxy" if !flag.is_on() => {
                ("keeps the step's signals from the container", "leave it out")
            }
            "--name" | "--cidfile" if plan.tasks.len() > 1 => {
                ("would be the same for every task's container", "leave it out")
            }
            _ => continue,
        };
        return Err(
            Refusal::bad_flag(format!("{}'s {flag} {effect}", line.program())).remedy(remedy)
        );
    }
    Ok(())
}
