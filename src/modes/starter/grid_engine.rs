//! Grid Engine leaves more to its starter than the others do: the job's shell, and its GPUs.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use steprun_discover::job::{GRID_ENGINE_GPUS, Job};

use crate::multinode::outer::{number, variable};

/// The exit status that keeps a job in the queue, in the state `Eqw`.
pub const ERROR_STATE: u8 = 100;

const SHELL: &str = "SGE_STARTER_SHELL_PATH";
const START_MODE: &str = "SGE_STARTER_SHELL_START_MODE";
const IS_LOGIN: &str = "SGE_STARTER_USE_LOGIN_SHELL";

/// `qsub -V` and its like can copy the variables into another manager's job.
pub fn is_starting() -> bool {
    variable("SGE_JOB_SPOOL_DIR").is_some_and(|directory| Path::new(&directory).is_dir())
}

/// What Grid Engine would have run without us, if it has called us.
pub fn command(words: &[OsString]) -> Option<Command> {
    if !is_starting() || words.is_empty() {
        return None;
    }
    let Some(shell) = std::env::var_os(SHELL).map(PathBuf::from) else {
        // As `QRSH_WRAPPER`, we stand in for the user's shell.
        let mut command = Command::new(variable("QRSH_PORT").and(std::env::var_os("SHELL"))?);
        command.arg("-c").arg(words.join(&OsString::from(" ")));
        return Some(command);
    };
    let settings = std::fs::read(Path::new(&variable("SGE_JOB_SPOOL_DIR")?).join("config"));
    let settings = settings.unwrap_or_default();
    let is_on = |line: &str| settings.split(|&byte| byte == b'\n').any(|it| it == line.as_bytes());
    let is_binary = is_on("handle_as_binary=1");
    let through_shell = |arguments: &[OsString]| {
        let dash = if variable(IS_LOGIN).is_some_and(|it| it == "true") { "-" } else { "" };
        let name = [dash.as_ref(), shell.file_name().unwrap_or_default()].join(&OsString::new());
        let mut command = Command::new(&shell);
        command.arg0(name).args(arguments);
        command
    };
    let mut command = match variable(START_MODE).unwrap_or_default().as_str() {
        _ if is_binary && !is_on("no_shell=1") => {
            through_shell(&["-c".into(), words.join(&OsString::from(" "))])
        }
        "posix_compliant" if !is_binary => through_shell(words),
        "script_from_stdin" => through_shell(words),
        _ => super::plain(words)?,
    };
    command.env_remove(SHELL).env_remove(START_MODE).env_remove(IS_LOGIN);
    Some(command)
}

/// With a resource map it names them. A plain consumable has its amount there, as `2.000000`.
pub fn only_counts_gpus() -> bool {
    let mut granted =
        GRID_ENGINE_GPUS.iter().filter_map(|name| variable(&format!("SGE_HGR_{name}")));
    is_starting() && granted.all(|it| it.contains('.') && it.parse::<f64>().is_ok())
}

/// How many GPUs the job has on this host.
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
    // The columns are the name, its short form, type, relation, requestable and consumable.
    let is_for_each_slot = |line: &str| {
        let words: Vec<&str> = line.split_whitespace().collect();
        matches!(words[..], [own, _, _, _, _, "YES", ..] if own == name)
    };
    let times =
        if slots > 1 && ask("qconf", &["-sc"])?.lines().any(is_for_each_slot) { slots } else { 1 };
    // Sites ask for 0.25 to have one GPU for four slots, and 1/3 as 0.33 or 0.34.
    Ok((amount * times as f64 - 0.05).ceil() as usize)
}

fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let installed = variable("SGE_BINARY_PATH").map(|it| Path::new(&it).join(program));
    let mut command = Command::new(installed.filter(|it| it.exists()).unwrap_or(program.into()));
    let output =
        command.args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} does not say how many GPUs the job has: {}\nmake this host a submit host",
        String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ")
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
