//! `steprun-starter`: a manager's job starter. It confines its own process, and becomes the job.

mod grid_engine;
mod htcondor;

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use nix::errno::Errno;
use steprun_discover::job::{CpuSource, Job};
use steprun_discover::machine::{Machine, driver};
use steprun_ledger::{HoldRequest, stable_hash};
use steprun_plan::message::{Level, Notice, Refusal, RefusalKind};
use steprun_plan::node::visibility::SELECTORS;
use steprun_plan::policy::{Confine, Cpu, CpuUnit, DeviceScope, Gres, Inherit, Policy};
use steprun_plan::{Allocation, Plan};

use crate::config::Config;
use crate::exec::launch::child;
use crate::exit::{self, NotRunnable};
use crate::modes::per_rank;
use crate::multinode::outer::{number, variable};
use crate::render::logger::Logger;
use crate::spec::StepSpec;
use crate::step::admit;
use crate::step::admit::CheckedPlanner;
use crate::step::confine::Confiner;
use crate::step::facts::Facts;

const LOGGER: Logger = Logger { program: "steprun-starter", level: Level::Warning };

/// The hook for PBS sets these, since PBS tells a job too little of its counts.
const CPU_COUNT: &str = "STEPRUN_STARTER_CPUS";
const GPU_COUNT: &str = "STEPRUN_STARTER_GPUS";

/// How long a job waits for GPUs that the manager has counted as free.
const PATIENCE_SECONDS: u32 = 60;
/// And for CPUs: long enough for the hold of a job that has just ended to go.
const HANDOVER_SECONDS: u32 = 2;

/// Returns only if the job has not started.
pub fn main() -> u8 {
    let Err(error) = start(std::env::args_os().skip(1).collect());
    LOGGER.error(&error);
    // That is the job's own failure, and to start it again would not help.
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

fn start(words: Vec<OsString>) -> Result<Infallible> {
    let mut command = grid_engine::command(&words).or_else(|| plain(&words)).context(
        "there is no command to run\nhave the manager put steprun-starter before each job's",
    )?;
    let config = job_config(Config::load_for_site()?);
    let node = Machine::discover(config.gpus.as_deref())?;
    let hooks_count = number(&[GPU_COUNT])?.filter(|_| variable("PBS_JOBID").is_some());
    let is_grid_engines = grid_engine::only_counts_gpus() && !node.gpus.is_empty();
    let lsf_gave_none = variable("LSB_EFFECTIVE_RSRCREQ")
        .is_some_and(|request| variable("LSB_JOBID").is_some() && !request.contains("ngpus"));
    if is_grid_engines || hooks_count.is_some() || lsf_gave_none {
        forget_named_gpus();
    }
    let job = Job::find(&node, None, CpuSource::Process)?;
    let (Some(manager), Some(id)) = (job.manager, job.job.clone()) else {
        let refusal = Refusal::bad_job("this process is in no resource manager's job");
        return Err(refusal.remedy("to start a program yourself, use steprun").into());
    };
    let gpu_count = match is_grid_engines {
        true => Some(grid_engine::gpu_count(&job)?),
        false => hooks_count,
    };
    // PBS's own variables may count too few.
    let cpu_count = if manager == "pbs" { number(&[CPU_COUNT])? } else { job.cpu_count };
    let cpu_count = cpu_count.filter(|&count| (1..job.cpus.len()).contains(&count));

    // With no id, it is in the ledger of the whole node, where other jobs' starters hold too.
    let gpus = if gpu_count.is_some() { &job.openable_gpus } else { &job.gpus }.clone();
    let allocation =
        Allocation { job: None, cpu_count: None, memory: None, gpus, ..job.allocation.clone() };
    let allocation = Allocation { names_gpus: gpu_count.is_none(), ..allocation };
    let job = Job { allocation, ..Job::default() };
    let confiner = Confiner::for_this_process(&config, &node);
    LOGGER.say_all(&confiner.warning);
    let wants_filter = !node.gpus.is_empty() && config.confine.devices != DeviceScope::None;
    if let (Err(cause), true) = (confiner.enforceable().devices, wants_filter) {
        LOGGER.say(&Notice::warning(format!("this job can open every GPU: {cause}")));
    }
    // The keeper of the hold must not share the connection.
    confiner.disconnect();
    let take = |cpus, patience| {
        let spec = options(&id, cpus, gpu_count, patience);
        let facts = Facts::new(&spec, config.clone(), node.clone(), job.clone())?;
        hold(&spec, &facts, &confiner, &format!("{manager} {id}")).map(|plan| (facts, plan))
    };
    let has_no_cpus = |error: &anyhow::Error| {
        cpu_count.is_some()
            && matches!(exit::kind_of(error), RefusalKind::Busy | RefusalKind::NoFit)
    };
    let (facts, plan) = match take(
        cpu_count,
        if cpu_count.is_some() { HANDOVER_SECONDS } else { PATIENCE_SECONDS },
    ) {
        // A site may give out more slots than it has CPUs, and its jobs then share them.
        Err(error) if has_no_cpus(&error) => take(None, PATIENCE_SECONDS),
        outcome => outcome,
    }?;

    let cgroups = confiner.create(&facts.node, &plan)?;
    cgroups.move_keeper(None)?;
    // The helper removes them once the job's last process has ended.
    cgroups.leave_to_launcher();
    let task = &plan.tasks[0];
    child::place(task).map_err(|(stage, errno)| anyhow!("cannot {}: {errno}", stage.action()))?;
    let mut variables = crate::containers::variables::of_task(&facts.node, task, false);
    variables.extend(task.env.iter().map(|(name, value)| (name.to_string(), value.clone())));
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let error = command.env_remove(CPU_COUNT).env_remove(GPU_COUNT).exec();
    Err(match Errno::from_raw(error.raw_os_error().unwrap_or(libc::EINVAL)) {
        Errno::ENOENT => NotRunnable::NotFound(command.get_program().into()).into(),
        errno => NotRunnable::Rejected(command.get_program().into(), errno).into(),
    })
}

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

/// PBS runs a script in the user's login shell, which it marks by a `-` before the program's name.
/// With the hook, that mark is on the starter's name.
fn was_started_as_login_shell() -> bool {
    let name = std::env::args_os().next().unwrap_or_default();
    variable("PBS_JOBID").is_some() && name.as_encoded_bytes().starts_with(b"-")
}

/// The site's rules for steps are not for whole jobs, which have what the manager gave them.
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

/// Where the manager names no GPUs, a list of GPUs has come with the job from where it was submitted.
#[expect(unsafe_code)]
fn forget_named_gpus() {
    for name in SELECTORS.into_iter().chain(["SGE_GPU", "CUDA_VISIBLE_DEVICES_ORIG"]) {
        // SAFETY: this process has one thread.
        unsafe { std::env::remove_var(name) };
    }
}

fn options(job: &str, cpus: Option<usize>, gpus: Option<usize>, patience: u32) -> StepSpec {
    let counts = [cpus.map(|it| format!("-c{it}")), gpus.map(|it| format!("--gres=gpu:{it}"))];
    let fixed =
        ["steprun".into(), format!("--job-name=job {job}"), format!("--immediate={patience}")];
    StepSpec::parse_from(fixed.into_iter().chain(counts.into_iter().flatten()))
}

/// All the starts of one job on a node share one hold, which lasts while any of their processes do.
fn hold(spec: &StepSpec, facts: &Facts, confiner: &Confiner, job: &str) -> Result<Plan> {
    let enforceable = &confiner.enforceable();
    let planner = CheckedPlanner::new(facts, facts.inputs(&facts.request, enforceable))?;
    if planner.idle().hold.is_empty() {
        driver::release();
        return Ok(planner.idle().clone());
    }
    let launch = Some(format!("{:016x}", stable_hash(job)));
    let request = HoldRequest { launch, ..admit::hold_request(spec) };
    let (ticket, plan) = planner.hold(&request, LOGGER, &|_| Ok(()))?;
    per_rank::keeper::start(ticket)?;
    Ok(plan)
}
