//! What `steprun-starter` does only for Grid Engine: it runs the job's shell as Grid Engine would have,
//! and asks `qstat` how many GPUs the job has.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use steprun_discover::job::{GRID_ENGINE_GPUS, Job};
use steprun_plan::message::Refusal;

use crate::multinode::outer::{number, variable};

/// The exit status that makes Grid Engine keep a job in its queue, in the error state `Eqw`.
pub const ERROR_STATE: u8 = 100;

const SHELL: &str = "SGE_STARTER_SHELL_PATH";
const START_MODE: &str = "SGE_STARTER_SHELL_START_MODE";
const IS_LOGIN: &str = "SGE_STARTER_USE_LOGIN_SHELL";

/// Whether Grid Engine is starting this job. The spool directory must exist, because `qsub -V` and its
/// like can copy Grid Engine's variables into another manager's job.
pub fn is_starting() -> bool {
    variable("SGE_JOB_SPOOL_DIR").is_some_and(|directory| Path::new(&directory).is_dir())
}

/// Returns the command that Grid Engine would have run for the job without `steprun-starter`, or
/// `None` under another resource manager.
pub fn command(words: &[OsString]) -> Option<Command> {
    if !is_starting() || words.is_empty() {
        return None;
    }
    let Some(shell) = std::env::var_os(SHELL).map(PathBuf::from) else {
        // Started as `QRSH_WRAPPER`, steprun-starter takes the place of the user's shell.
        let mut command = Command::new(variable("QRSH_PORT").and(std::env::var_os("SHELL"))?);
        command.arg("-c").arg(words.join(&OsString::from(" ")));
        return Some(command);
    };
    let settings = std::fs::read(Path::new(&variable("SGE_JOB_SPOOL_DIR")?).join("config"));
    let settings = settings.unwrap_or_default();
    let is_binary = has_line(&settings, "handle_as_binary=1");
    let mut command = match variable(START_MODE).unwrap_or_default().as_str() {
        _ if is_binary && !has_line(&settings, "no_shell=1") => {
            through_shell(&shell, &["-c".into(), words.join(&OsString::from(" "))])
        }
        "posix_compliant" if !is_binary => through_shell(&shell, words),
        "script_from_stdin" => through_shell(&shell, words),
        _ => super::plain(words)?,
    };
    command.env_remove(SHELL).env_remove(START_MODE).env_remove(IS_LOGIN);
    Some(command)
}

fn has_line(text: &[u8], line: &str) -> bool {
    text.split(|&byte| byte == b'\n').any(|other| other == line.as_bytes())
}

/// Returns the command that runs `shell`, as a login shell if Grid Engine asks for one.
fn through_shell(shell: &Path, arguments: &[OsString]) -> Command {
    let mut name = OsString::new();
    if variable(IS_LOGIN).is_some_and(|value| value == "true") {
        name.push("-");
    }
    name.push(shell.file_name().unwrap_or_default());
    let mut command = Command::new(shell);
    command.arg0(name).args(arguments);
    command
}

/// Whether Grid Engine only counts the job's GPUs and does not name them. With a resource map,
/// `SGE_HGR_gpu` names the GPUs. With a plain consumable it is unset, or an amount such as `2.000000`.
pub fn only_counts_gpus() -> bool {
    let mut granted =
        GRID_ENGINE_GPUS.iter().filter_map(|name| variable(&format!("SGE_HGR_{name}")));
    is_starting() && granted.all(|it| it.contains('.') && it.parse::<f64>().is_ok())
}

/// Asks `qstat` and `qconf` how many GPUs the job has on this host.
pub fn gpu_count(job: &Job) -> Result<usize> {
    let shown = ask("qstat", &["-j", &variable("JOB_ID").context("JOB_ID is not set")?])?;
    let lists =
        shown.lines().filter(|line| line.contains("hard") && line.contains("resource_list"));
    let requests =
        lists.filter_map(|line| line.split_whitespace().last()).flat_map(|it| it.split(','));
    let mut amounts = requests.filter_map(|request| request.split_once('='));
    let Some((name, amount)) = amounts.find(|(name, _)| GRID_ENGINE_GPUS.contains(name)) else {
        return Ok(0);
    };
    let amount: f64 = amount.parse().with_context(|| format!("{name}={amount} is not a number"))?;
    let slots = job.cpu_count.unwrap_or(number(&["NSLOTS"])?.unwrap_or(1) / job.nodes.max(1));
    let times = if slots > 1 && is_counted_per_slot(name)? { slots } else { 1 };
    // Users ask for 0.25 GPUs a slot to get one GPU for four slots, and write a third as 0.33 or 0.34.
    // So the total is rounded up, but not for a few hundredths.
    Ok((amount * times as f64 - 0.05).ceil() as usize)
}

/// Whether a job consumes the resource `name` once for each of its slots, and not once in all.
fn is_counted_per_slot(name: &str) -> Result<bool> {
    for line in ask("qconf", &["-sc"])?.lines() {
        // The columns of `qconf -sc` are name, shortcut, type, relation, requestable and consumable.
        let columns: Vec<&str> = line.split_whitespace().collect();
        if matches!(columns[..], [first, _, _, _, _, "YES", ..] if first == name) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Runs one of Grid Engine's programs, and returns its standard output.
fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let installed = variable("SGE_BINARY_PATH").map(|it| Path::new(&it).join(program));
    let mut command = Command::new(installed.filter(|it| it.exists()).unwrap_or(program.into()));
    let output =
        command.args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        Refusal::bad_job(format!(
            "{program} does not say how many GPUs the job has: {}",
            String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")
        ))
        .remedy("make this host a submit host")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
