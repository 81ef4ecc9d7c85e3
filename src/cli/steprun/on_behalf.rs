//! When a resource manager runs steprun for a user, merges the user's flags, which are in the
//! allocation file's `user.args`, with the manager's own flags. The user may narrow what the
//! manager has set, and may never loosen it.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use steprun_plan::message::Refusal;

use super::spelling;
use crate::spec::StepSpec;

/// A group of steprun's flags, by their long names. In such a list, the constant `COMMAND` stands
/// for the step's command, and `TORCH` for `--mpi=torch`.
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
/// The flags that give an amount of GPUs or CPUs for each task. A user who adds tasks would
/// multiply the amount that the resource manager has set.
const PER_TASK: Flags = &["gpus-per-task", "cpus-per-task", "tres-per-task"];
/// The flags that give an amount for each GPU or CPU. A user who adds GPUs or CPUs would multiply
/// the amount that the resource manager has set.
const PER_DEVICE: Flags = &["ntasks-per-gpu", "cpus-per-gpu", "mem-per-cpu", "mem-per-gpu"];

/// Each row has flags that a user may add to a resource manager's call of steprun, and the groups
/// of the manager's flags that the user's flags could loosen. A user's flag is refused if the
/// manager gave the same flag or one in those groups, or if the flag is in no row.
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
    // A user's `--mpi=torch` implies a number of tasks and a value of `--gpu-visible`, so it could
    // loosen the resource manager's flags on amounts, binding and confinement.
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

/// Parses `words`, the command line with which a resource manager has run steprun, together with
/// `args`, which the user adds. `command` is the tasks' command in `words`, which may be empty.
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

/// Refuses the flags that a user adds to a resource manager's call of steprun, if any is for the
/// manager alone to set, or could loosen a limit that the manager's flags set.
fn check(manager: &ArgMatches, user: &ArgMatches) -> Result<()> {
    let mut managers_flags = given(manager);
    if std::env::var_os(INHERIT_VARIABLE).is_some_and(|value| !value.is_empty()) {
        managers_flags.push("gres-inherit".into());
    }
    let is_grace_longer = grace(user)? > grace(manager)?;
    for flag in given(user) {
        let is_for_users = USERS_FLAGS.iter().any(|(flags, _)| flags.contains(&flag.as_str()));
        if !is_for_users || managers_flags.contains(&flag) {
            bail!(refusal(format!("{} is the manager's to set", spell(&flag))));
        }
        // A user may shorten the resource manager's `--grace`, which only ends the step sooner.
        if flag == "grace" && !is_grace_longer {
            continue;
        }
        if let Some(other) = loosened_by(&flag, &managers_flags) {
            bail!(refusal(format!("{} could loosen the manager's {}", spell(&flag), spell(other))));
        }
    }
    Ok(())
}

/// Returns the first of the resource manager's flags whose limit the user could loosen by adding
/// `flag` to the manager's call of steprun.
fn loosened_by(flag: &str, managers_flags: &[String]) -> Option<&'static str> {
    let has_task_count = managers_flags.iter().any(|given| given == "ntasks");
    for (users_flags, groups) in USERS_FLAGS {
        if !users_flags.contains(&flag) {
            continue;
        }
        for &group in *groups {
            // If the resource manager has fixed the number of tasks, a user cannot add tasks to
            // multiply its `--gpus-per-task` and the like.
            if group == PER_TASK && has_task_count {
                continue;
            }
            if let Some(other) =
                group.iter().find(|other| managers_flags.iter().any(|given| given == *other))
            {
                return Some(other);
            }
        }
    }
    None
}

fn grace(matches: &ArgMatches) -> Result<Duration> {
    Ok(StepSpec::from_arg_matches(matches)?.ending.policy().grace)
}

fn refusal(cause: String) -> Refusal {
    Refusal::bad_flag(format!("user.args: {cause}")).remedy("leave it out")
}

/// Returns the long names of the flags that were typed on a command line.
fn given(matches: &ArgMatches) -> Vec<String> {
    let mut names = Vec::new();
    for flag in spelling::command().get_arguments() {
        if matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) {
            names.push(flag.get_long().unwrap_or(COMMAND).to_owned());
        }
    }
    if matches.get_raw("mpi").into_iter().flatten().any(|word| word.eq_ignore_ascii_case("torch")) {
        names.push(TORCH.to_owned());
    }
    names
}

fn spell(flag: &str) -> String {
    if flag == COMMAND { flag.into() } else { format!("--{flag}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A misspelt name in the table `USERS_FLAGS` would let a user loosen a limit that the resource
    /// manager has set with the rightly spelt flag.
    #[test]
    fn the_table_names_only_flags() {
        let command = spelling::command();
        let rows = USERS_FLAGS.iter().flat_map(|(flags, groups)| groups.iter().chain([flags]));
        for name in rows.copied().flatten().filter(|name| ![COMMAND, TORCH].contains(name)) {
            assert!(command.get_arguments().any(|flag| flag.get_long() == Some(name)), "{name}");
        }
    }
}
