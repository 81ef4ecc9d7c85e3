//! A user's own flags, which a manager's call has in the allocation's `user.args`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use steprun_plan::message::Refusal;

use super::spelling;
use crate::spec::StepSpec;

/// Long names. `COMMAND` and `TORCH` stand for a command and for `--mpi=torch`.
type Flags = &'static [&'static str];

const COMMAND: &str = "the command";
const TORCH: &str = "mpi=torch";
const INHERIT_VARIABLE: &str = "STEPRUN_GRES_INHERIT";

const TASKS: Flags = &[
    "ntasks",
    "nodes",
    "ntasks-per-node",
    "ntasks-per-socket",
    "ntasks-per-core",
    "ntasks-per-gpu",
];
const GPUS: Flags = &[
    "gres",
    "gpus",
    "gpu-memory",
    "gpu-list",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "tres-per-task",
    "ntasks-per-gpu",
];
const CPUS: Flags =
    &["cpus-per-task", "cpus-per-gpu", "tres-per-task", "threads-per-core", "hint", "cpu-unit"];
const MEMORY: Flags = &["mem", "mem-per-cpu", "mem-per-gpu"];
const GPU_BINDING: Flags =
    &["gpu-bind", "tres-bind", "gres-flags", "gpu-visible", "bad-binding", "accel-bind"];
const CPU_BINDING: Flags = &["cpu-bind", "distribution", "overcommit"];
const EXACT: Flags = &["exact", "exclusive"];
/// Amounts that grow with the step. Any count of tasks, GPUs or CPUs can imply a larger step.
const PER_TASK: Flags = &["gpus-per-task", "cpus-per-task", "tres-per-task"];
const PER_DEVICE: Flags = &["ntasks-per-gpu", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"];

/// The flags that a user may give, and the manager's flags that they could loosen. No flag may be
/// given by both, and one that is in no row is the manager's alone.
const USERS_FLAGS: &[(Flags, &[Flags])] = &[
    (TASKS, &[TASKS, PER_TASK, PER_DEVICE]),
    (GPUS, &[GPUS, PER_TASK, PER_DEVICE]),
    (CPUS, &[CPUS, PER_TASK, PER_DEVICE]),
    (MEMORY, &[MEMORY]),
    (EXACT, &[PER_DEVICE]),
    (&["overlap"], &[GPUS, CPUS, MEMORY, EXACT]),
    (GPU_BINDING, &[GPU_BINDING, &["gpus-per-task", "tres-per-task", "ntasks-per-gpu"]]),
    (CPU_BINDING, &[CPU_BINDING, CPUS, &["mem-per-cpu"]]),
    (&["gpu-visible"], &[&["confine-devices"]]),
    // It sets a count of tasks and `--gpu-visible`.
    (&[TORCH], &[PER_TASK, PER_DEVICE, GPU_BINDING, &["confine-devices"]]),
    (&["kill-on-bad-exit"], &[&[TORCH]]),
    (&["grace"], &[&["time", "wait", "kill-on-bad-exit", TORCH]]),
    (&["multi-prog", "dry-run"], &[&[COMMAND]]),
    (&["verbose", "quiet"], &[&["verbose", "quiet"]]),
    (&["time", "wait", "signal", "immediate", "gres-inherit", "gpu-ids", "mem-bind", "omp"], &[]),
    (&["label", "output", "error", "input", "open-mode", "unbuffered", "pty"], &[]),
    (&["export", "chdir", "task-prolog", "task-epilog", "mpi", COMMAND], &[]),
    (&["json", "report", "job-name", "nic-bind"], &[]),
];

/// The manager's command line with the user's flags added.
pub fn merge(words: &[OsString], command: &[OsString], args: &[String]) -> Result<StepSpec> {
    let args: Vec<OsString> = args.iter().map(Into::into).collect();
    let users = spelling::parse(&[&words[..1], &args].concat()).context("user.args")?;
    check(&spelling::parse(words)?, &users)?;
    let flags = &words[..words.len() - command.len()];
    let flags = flags.strip_suffix(&["--".into()]).unwrap_or(flags);
    let mut merged = StepSpec::from_arg_matches(&spelling::parse(&[flags, &args].concat())?)?;
    if !command.is_empty() {
        merged.command = command.to_vec();
    }
    Ok(merged)
}

fn check(manager: &ArgMatches, user: &ArgMatches) -> Result<()> {
    let mut managers = given(manager);
    if std::env::var_os(INHERIT_VARIABLE).is_some_and(|value| !value.is_empty()) {
        managers.push("gres-inherit".into());
    }
    let has = |flag: &str| managers.iter().any(|given| given == flag);
    let grace = |matches| StepSpec::from_arg_matches(matches).map(|it| it.ending.policy().grace);
    let is_grace_longer = grace(user)? > grace(manager)?;
    let refuse =
        |cause| bail!(Refusal::bad_flag(format!("user.args: {cause}")).remedy("leave it out"));
    for flag in given(user) {
        let rows = USERS_FLAGS.iter().filter(|(flags, _)| flags.contains(&flag.as_str()));
        if has(&flag) || rows.clone().next().is_none() {
            return refuse(format!("{} is the manager's to set", spell(&flag)));
        }
        let loosened = rows
            .flat_map(|(_, groups)| groups.iter())
            // The manager's count of tasks makes its amounts for each task totals.
            .filter(|group| !(**group == PER_TASK && has("ntasks")))
            .flat_map(|group| group.iter())
            .find(|other| has(other) && (flag != "grace" || is_grace_longer));
        if let Some(other) = loosened {
            return refuse(format!("{} could loosen the manager's {}", spell(&flag), spell(other)));
        }
    }
    Ok(())
}

fn given(matches: &ArgMatches) -> Vec<String> {
    let command = spelling::command();
    let typed = command.get_arguments().filter(|flag| {
        matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
    });
    let is_torch = matches
        .get_raw("mpi")
        .is_some_and(|mut words| words.any(|it| it.eq_ignore_ascii_case("torch")));
    let names = typed.map(|flag| flag.get_long().unwrap_or(COMMAND));
    names.chain(is_torch.then_some(TORCH)).map(str::to_owned).collect()
}

fn spell(flag: &str) -> String {
    if flag == COMMAND { flag.into() } else { format!("--{flag}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A misspelt name would guard nothing.
    #[test]
    fn the_table_names_only_flags() {
        let command = spelling::command();
        let rows = USERS_FLAGS.iter().flat_map(|(flags, groups)| groups.iter().chain([flags]));
        for name in rows.copied().flatten().filter(|name| ![COMMAND, TORCH].contains(name)) {
            assert!(command.get_arguments().any(|flag| flag.get_long() == Some(name)), "{name}");
        }
    }
}
