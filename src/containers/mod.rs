//! Gives a container the GPUs, CPUs and memory of the task that starts it, and ends the container
//! with the step.
//!
//! Every task gets the [`variables`] that container runtimes read. When the step's command is
//! itself `docker run` or the like, its options are rewritten too, and a [`guard`] process ends the
//! container.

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
use self::guard::{Guard, LabelledContainers};
use self::limits::Limits;

/// What a step has to give to its tasks' containers.
#[derive(Clone, Copy)]
pub struct StepResources<'a> {
    pub node: &'a Node,
    pub plan: &'a Plan,
    /// The memory limit of each task's container. Containers cannot share one limit, so each gets
    /// an equal part of the step's.
    pub memory_of_each: Option<Bytes>,
    /// The id of the manager's job, if there is one.
    pub job: Option<&'a str>,
    /// Whether this step was started by a task of another step.
    pub is_nested: bool,
    /// Whether the config's `confine.required` makes a limit that cannot be enforced a refusal.
    pub must_confine: bool,
}

/// The containers of a step whose command starts one for each task.
pub struct Containers {
    /// The rewritten command of each task, in the order of the local ranks.
    pub commands: Vec<Vec<OsString>>,
    /// A warning that the daemon cannot keep the containers to the tasks' CPUs or memory.
    pub warning: Option<Notice>,
    /// Whether the containers run outside the step's cgroup and process tree. Their CPU time and
    /// memory are then not counted for the step.
    pub are_outside: bool,
    /// The process that ends the containers. `None` if they are ordinary child processes of the
    /// tasks.
    pub guard: Option<Guard>,
}

impl Containers {
    /// Rewrites each task's command and, for Docker or podman, starts the guard process that will
    /// end the containers.
    ///
    /// Call this in the steprun that the user started, after it has set the `RLIMIT_LOCKS` value
    /// that identifies the step's processes, and before it joins any cgroup of the step. A user's
    /// first call of podman starts a long-lived pause process, which must stay outside the step.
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
        other_hosts::check_reported_host(line, &client, &engine)?;
        let launcher = getpid();
        let label =
            format!("steprun.launch={launcher}-{}", std::time::UNIX_EPOCH.elapsed()?.as_nanos());
        // These options let steprun find the container, and its processes, from outside.
        let mut step_flags = vec![
            Flag::new("--label", format!("steprun.step={step_id}")),
            Flag::new("--label", &label),
            Flag::new("--ulimit", format!("rttime={}:-1", container_tag(launcher.as_raw() as u32))),
        ];
        if let Some(job) = step.job {
            step_flags.push(Flag::new("--label", format!("steprun.job={job}")));
        }
        // steprun recognises a step's processes by their soft `RLIMIT_LOCKS`. A container that a
        // daemon starts does not inherit that limit, so pass it on.
        let (mark, hard_limit) = getrlimit(Resource::RLIMIT_LOCKS)?;
        if mark != RLIM_INFINITY && hard_limit == RLIM_INFINITY {
            step_flags.push(Flag::new("--ulimit", format!("locks={mark}:-1")));
        }
        let commands = engine_commands(line, step, &engine, &step_flags)?;
        let shortfall = step.limits(&step.plan.tasks[0]).shortfall(&engine, &step.node.cpus());
        let warning = match shortfall {
            Some(shortfall) => Some(limits::warn_or_refuse(shortfall, step.must_confine)?),
            None => None,
        };
        // Podman without a daemon also moves a container to a cgroup of its own, wherever it has
        // the memory controller.
        let are_outside = engine.is_daemon || engine.limits_memory;
        let are_removed = line.has_switch(&["--rm", "--rmi"]);
        let guard = Guard::start(LabelledContainers { client, label, are_removed, launcher })?;
        Ok(Self { commands, warning, are_outside, guard: Some(guard) })
    }

    /// Ends the step's containers and waits for that. The error is a warning that a container may
    /// still be running.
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

/// Returns a warning if a command that steprun does not rewrite seems to start a container through
/// another program, such as `sudo`. This is not a refusal, because the other program could as well
/// be `ssh` or `echo`.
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

/// Returns the container command that each task would run, without asking a container daemon. The
/// labels and limits that tie a container to a running step are left out.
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
        let user_flags = without_gpu_flags(line, &mut gpus)?;
        let flags = [gpus.variable_flags(true)?, gpu_part_flags(step), user_flags];
        commands.push(line.with_flags(&flags.concat()));
    }
    Ok(commands)
}

/// Returns each task's `docker run` or `podman run` command, with `step_flags` added to it.
fn engine_commands(
    line: &CommandLine,
    step: StepResources<'_>,
    engine: &Engine,
    step_flags: &[Flag],
) -> Result<Vec<Vec<OsString>>, Refusal> {
    ensure_ends_with_task(line, step.plan)?;
    let mut commands = Vec::new();
    for task in &step.plan.tasks {
        let mut gpus = GpuRequest::new(step.node, task, engine.is_podman);
        let user_flags = without_gpu_flags(line, &mut gpus)?;
        let limits = step.limits(task).flags(&user_flags, engine)?;
        // steprun's container options come last, so that they override the task's own values that
        // podman's `-e 'CUDA*'` would pass on.
        let flags = [user_flags, gpus.flags()?, limits, gpu_part_flags(step), step_flags.to_vec()];
        commands.push(line.with_flags(&flags.concat()));
    }
    Ok(commands)
}

/// Hands the user's options about GPUs to `gpus`, and returns the other options.
fn without_gpu_flags(line: &CommandLine, gpus: &mut GpuRequest<'_>) -> Result<Vec<Flag>, Refusal> {
    let mut kept = Vec::new();
    for flag in &line.flags {
        if !gpus.take(flag)? {
            kept.push(flag.clone());
        }
    }
    Ok(kept)
}

/// Returns the container options that pass on the variables that keep JAX, TensorFlow and PyTorch
/// within a part of a GPU. `--env NAME` copies the task's value, if the task has one.
fn gpu_part_flags(step: StepResources<'_>) -> Vec<Flag> {
    let mut flags = Vec::new();
    for name in variables::PART_VARIABLES {
        // A step nested in a step that holds a part of a GPU holds no part itself, but inherits the
        // variables that keep frameworks within that part.
        let is_inherited = step.is_nested && std::env::var_os(name).is_some();
        if is_inherited || !step.plan.hold.parts.is_empty() {
            flags.push(Flag::new("--env", name));
        }
    }
    flags
}

/// Refuses the options of `docker run` that would detach the container from its task, or that
/// cannot be the same for several tasks.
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
