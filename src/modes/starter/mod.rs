//! `steprun-starter`, which a resource manager runs in front of each job. It confines its own
//! process to the job's CPUs and GPUs, and execs the job.

mod grid_engine;
mod htcondor;

use std::convert::Infallible;
use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail};
use nix::errno::Errno;
use steprun_discover::job::{CpuSource, Job};
use steprun_discover::machine::Machine;
use steprun_ledger::stable_hash;
use steprun_plan::message::{Level, Notice, Refusal, RefusalKind};
use steprun_plan::node::visibility::SELECTORS;
use steprun_plan::policy::{Confine, Cpu, CpuUnit, DeviceScope, Gres, Inherit, Policy};
use steprun_plan::request::Request;
use steprun_plan::{Allocation, Plan};

use crate::config::Config;
use crate::containers;
use crate::exec::in_place;
use crate::exit::{self, NotRunnable};
use crate::multinode::outer::{number, variable};
use crate::render::logger::Logger;
use crate::spec::targets::Targets;
use crate::spec::{StepFlags, StepSpec};
use crate::step::Step;
use crate::step::admit::Admission;
use crate::step::confine::Confiner;
use crate::step::facts::Facts;
use crate::step::observer::Unobserved;

const LOGGER: Logger = Logger { program: "steprun-starter", level: Level::Warning };

/// The variables in which `examples/pbs_hook.py` passes the job's CPU and GPU counts on this node.
/// PBS's own variables may count too few.
const CPU_COUNT: &str = "STEPRUN_STARTER_CPUS";
const GPU_COUNT: &str = "STEPRUN_STARTER_GPUS";

/// How long a job waits for GPUs that the resource manager has counted as free, but that are still
/// in use.
const GPU_PATIENCE_SECONDS: u32 = 60;
/// How long a job waits for CPUs of its own: enough for a job that has just ended to give its CPUs back.
const CPU_PATIENCE_SECONDS: u32 = 2;

/// What the resource manager has given the job on this node.
struct Grant {
    manager: &'static str,
    job_id: String,
    /// The CPUs and GPUs that the job may choose from.
    allocation: Job,
    /// How many CPUs the job is to hold. `None` if the job has all those of `allocation`.
    cpu_count: Option<usize>,
    /// How many GPUs the job is to hold. `None` if the manager has named the job's GPUs itself.
    gpu_count: Option<usize>,
}

/// The `main` of `steprun-starter`. It returns only if the job has not started.
pub fn main() -> u8 {
    let Err(error) = start(std::env::args_os().skip(1).collect());
    LOGGER.error(&error);
    // A program that cannot be run is the job's own fault, so the manager must not requeue the job.
    if error.is::<NotRunnable>() {
        return exit::for_error(&error);
    }
    let text = format!("steprun-starter: {error:#}").replace('\n', "; ");
    if let Some(file) = std::env::var_os("_CONDOR_WRAPPER_ERROR_FILE") {
        let _ = htcondor::report(file.as_ref(), &text);
    } else if grid_engine::is_starting() {
        return grid_engine::ERROR_STATE;
    }
    exit::REFUSED
}

/// Holds the job's CPUs and GPUs, confines this process to them, and execs the job's command.
fn start(words: Vec<OsString>) -> Result<Infallible> {
    let Some(command) = grid_engine::command(&words).or_else(|| plain(&words)) else {
        bail!(
            Refusal::bad_flag("there is no command to run")
                .remedy("have the manager put steprun-starter before each job's")
        );
    };
    let config = job_config(Config::load_for_site()?);
    let node = Machine::discover(config.gpus.as_deref())?;
    let grant = Grant::find(&node)?;

    let confiner = Confiner::for_this_process(&config, &node);
    LOGGER.say_all(&confiner.warning);
    let wants_filter = !node.gpus.is_empty() && config.confine.devices != DeviceScope::None;
    if wants_filter && let Err(cause) = confiner.enforceable().devices {
        LOGGER.say(&Notice::warning(format!("this job can open every GPU: {cause}")));
    }
    // Reserving the job's resources forks a process, which must not inherit the connection to
    // `steprun-helper`, root's service that makes cgroups.
    confiner.disconnect();

    let mut admitted = admit(&grant, grant.cpu_count, &config, &node, &confiner);
    // A site may give out more slots than it has CPUs. A job that finds no CPU free shares all of
    // them.
    if let Err(error) = &admitted
        && grant.cpu_count.is_some()
        && matches!(exit::kind_of(error), RefusalKind::Busy | RefusalKind::NoFit)
    {
        admitted = admit(&grant, None, &config, &node, &confiner);
    }
    let (facts, plan) = admitted?;

    let cgroups = confiner.create(&facts.node, &plan)?;
    cgroups.move_keeper(None)?;
    // Root's helper process removes the job's cgroups once the job's last process has ended.
    cgroups.leave_to_launcher();
    in_place::pin(&plan.tasks[0])?;
    exec(command, &facts, &plan)
}

impl Grant {
    /// Reads from this process's environment which CPUs and GPUs the resource manager has given the
    /// job.
    fn find(node: &Machine) -> Result<Self> {
        let count_from_pbs_hook =
            if variable("PBS_JOBID").is_some() { number(&[GPU_COUNT])? } else { None };
        let is_counted_by_grid_engine = grid_engine::only_counts_gpus() && !node.gpus.is_empty();
        let lsf_gave_none = variable("LSB_JOBID").is_some()
            && variable("LSB_EFFECTIVE_RSRCREQ").is_some_and(|request| !request.contains("ngpus"));
        if is_counted_by_grid_engine || count_from_pbs_hook.is_some() || lsf_gave_none {
            forget_named_gpus();
        }

        let job = Job::find(node, None, CpuSource::Process)?;
        let (Some(manager), Some(job_id)) = (job.manager, job.job.clone()) else {
            bail!(
                Refusal::bad_job("this process is in no resource manager's job")
                    .remedy("to start a program yourself, use steprun")
            );
        };
        let gpu_count = if is_counted_by_grid_engine {
            Some(grid_engine::gpu_count(&job)?)
        } else {
            count_from_pbs_hook
        };
        let cpu_count = if manager == "pbs" { number(&[CPU_COUNT])? } else { job.cpu_count };
        let cpu_count = cpu_count.filter(|&count| (1..job.cpus.len()).contains(&count));

        let allocation = Allocation {
            // The job's id is left out on purpose: the job's CPUs and GPUs are then recorded among
            // the whole node's reservations, where other jobs see them.
            job: None,
            cpu_count: None,
            memory: None,
            gpus: if gpu_count.is_some() { job.openable_gpus.clone() } else { job.gpus.clone() },
            names_gpus: gpu_count.is_none(),
            ..job.allocation.clone()
        };
        let allocation = Job { allocation, ..Job::default() };
        Ok(Self { manager, job_id, allocation, cpu_count, gpu_count })
    }
}

/// Reserves the job's resources as for a step of one task, with `cpu_count` CPUs of its own. If the
/// job is started several times on this node, all share one reservation, which lasts while any of
/// their processes do.
fn admit(
    grant: &Grant,
    cpu_count: Option<usize>,
    config: &Config,
    node: &Machine,
    confiner: &Confiner,
) -> Result<(Facts, Plan)> {
    let patience = if cpu_count.is_some() { CPU_PATIENCE_SECONDS } else { GPU_PATIENCE_SECONDS };
    let spec = StepSpec {
        step: StepFlags {
            job_name: Some(format!("job {}", grant.job_id)),
            immediate: Some(patience),
            ..StepFlags::default()
        },
        ..StepSpec::default()
    };
    let targets = Targets::parse(&spec.task)?;
    let request = Request::one_task(cpu_count.and_then(NonZeroUsize::new), grant.gpu_count);
    let facts =
        Facts::for_starter(&spec, request, config.clone(), node.clone(), grant.allocation.clone())?;
    let step = Step { logger: LOGGER, ..Step::new(&spec, &targets, &facts, &Unobserved) };

    let launch_name = stable_hash(&format!("{} {}", grant.manager, grant.job_id));
    let admitted = Admission::new(step, &facts.request, &confiner.enforceable())?
        .admit_in_place(format!("{launch_name:016x}"))?;
    if let Some(ticket) = admitted.ticket {
        in_place::leave_hold_with_keeper(ticket)?;
    }
    Ok((facts, admitted.plan))
}

/// Replaces this process with the job's command, which gets the variables that name its GPUs.
fn exec(mut command: Command, facts: &Facts, plan: &Plan) -> Result<Infallible> {
    let task = &plan.tasks[0];
    let mut variables = containers::variables::of_task(&facts.node, task, false);
    variables.extend(task.env.iter().map(|(name, value)| (name.to_string(), value.clone())));
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.env_remove(CPU_COUNT).env_remove(GPU_COUNT).exec();
    let program = command.get_program().into();
    match Errno::from_raw(error.raw_os_error().unwrap_or(libc::EINVAL)) {
        Errno::ENOENT => bail!(NotRunnable::NotFound(program)),
        errno => bail!(NotRunnable::Rejected(program, errno)),
    }
}

/// Returns the command that `words` spell, or `None` if there are no words.
fn plain(words: &[OsString]) -> Option<Command> {
    let (program, arguments) = words.split_first()?;
    let mut command = Command::new(program);
    command.args(arguments);
    if was_started_as_login_shell() {
        let mut name = OsString::from("-");
        name.push(Path::new(program).file_name().unwrap_or(program));
        command.arg0(name);
    }
    Some(command)
}

/// PBS runs a job's script in a login shell, by putting a `-` before the shell's `argv[0]`. When the
/// PBS hook has put steprun-starter in the shell's place, the `-` is on steprun-starter's `argv[0]`.
fn was_started_as_login_shell() -> bool {
    let name = std::env::args_os().next().unwrap_or_default();
    variable("PBS_JOBID").is_some() && name.as_encoded_bytes().starts_with(b"-")
}

/// Returns the site's config without its rules for steps, for use on a whole job. A job is to have
/// all that its resource manager gave it, whatever those rules say.
fn job_config(site: Config) -> Config {
    let is_filtered = site.confine.devices != DeviceScope::None;
    let devices = if is_filtered { DeviceScope::Step } else { DeviceScope::None };
    let policy = Policy {
        gres: Gres { inherit: Inherit::All, ..site.gres.clone() },
        cpu: Cpu { unit: CpuUnit::Thread, ..Cpu::default() },
        confine: Confine { devices, memory: false, ..site.confine.clone() },
        origins: site.origins.clone(),
        ..Policy::default()
    };
    Config { policy, ..site }
}

/// Unsets `CUDA_VISIBLE_DEVICES` and its like. If the manager names no GPUs, such a variable was copied
/// from the shell that submitted the job, and is about another machine's GPUs.
#[expect(unsafe_code)]
fn forget_named_gpus() {
    for name in SELECTORS.into_iter().chain(["SGE_GPU", "CUDA_VISIBLE_DEVICES_ORIG"]) {
        // SAFETY: this process has one thread.
        unsafe { std::env::remove_var(name) };
    }
}
