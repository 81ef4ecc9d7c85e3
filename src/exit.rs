//! The exit statuses that steprun gives of its own accord, as opposed to passing on a task's status.

use std::fmt;
use std::path::PathBuf;

use nix::errno::Errno;
use steprun_plan::message::{Refusal, RefusalKind, printable};
use steprun_sys::process::End;

pub const OUT_OF_TIME: u8 = 124;
pub const REFUSED: u8 = 125;
pub const CANNOT_RUN: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Returns the status that a shell gives to a process killed by `signal`.
pub fn for_signal(signal: i32) -> u8 {
    128 + signal as u8
}

pub fn for_end(end: End) -> u8 {
    match end {
        End::Exited(status) => status,
        End::Killed(signal) => for_signal(signal),
    }
}

pub fn for_error(error: &anyhow::Error) -> u8 {
    match error.downcast_ref::<NotRunnable>() {
        Some(NotRunnable::NotFound(_)) => NOT_FOUND,
        Some(NotRunnable::Rejected(..)) => CANNOT_RUN,
        None => REFUSED,
    }
}

/// Returns the category of `error`, as `--status-fd` and steprun's Slurm plugin report it.
pub fn kind_of(error: &anyhow::Error) -> RefusalKind {
    if let Some(refusal) = error.downcast_ref::<Refusal>() {
        refusal.kind
    } else if error.is::<clap::Error>() {
        RefusalKind::BadFlag
    } else {
        RefusalKind::CannotStart
    }
}

/// A task's program cannot be run. As in a shell this exits with 126 or 127, where every other
/// refusal exits with 125.
#[derive(Debug)]
pub enum NotRunnable {
    NotFound(PathBuf),
    Rejected(PathBuf, Errno),
}

impl fmt::Display for NotRunnable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::NotFound(path) | Self::Rejected(path, _)) = self;
        let name = printable(&path.to_string_lossy());
        write!(f, "cannot run {name}: ")?;
        f.write_str(match self {
            Self::NotFound(_) => return f.write_str(&explain_missing_program(&name)),
            Self::Rejected(_, Errno::EACCES) => {
                "permission denied\n\
                 make the file executable with chmod +x, or put its interpreter, such as python, first"
            }
            Self::Rejected(_, Errno::EISDIR) => "it is a directory",
            Self::Rejected(_, Errno::ENOEXEC) => {
                "it is not a program\nstart a script with #!/bin/sh"
            }
            Self::Rejected(_, Errno::ENOENT) => {
                "its interpreter is missing\ncheck its #! line, and that it has Unix line endings"
            }
            Self::Rejected(_, errno) => errno.desc(),
        })
    }
}

impl std::error::Error for NotRunnable {}

/// Says why no program was found for the command's first word `name`, with a remedy that fits the
/// likely mistake. steprun runs the command itself, where many users expect a shell to run it.
fn explain_missing_program(name: &str) -> String {
    if let Some(variable) = assigned_variable(name) {
        return format!(
            "that sets a variable, and is not a program\n{}",
            assignment_remedy(name, variable)
        );
    }
    let cause = if name.contains('/') { "there is no such file" } else { "it is not in PATH" };
    let remedy = if name.contains(['|', '&', ';', '<', '>', '$', '`', '*']) {
        format!("steprun does not start a shell; for one, write: sh -c {}", single_quoted(name))
    } else if name.contains(' ') {
        format!("if that is a program and its arguments, leave out the quotes: {name}")
    } else if name.starts_with(|first: char| first.is_ascii_digit()) && name.parse::<f64>().is_ok()
    {
        "if that number is a flag's value, leave out the space, as in -I30 or --param lr=0.1,0.01"
            .into()
    } else if name.contains('/') {
        return cause.into();
    } else if name == "cd" {
        "cd is part of the shell; run it before steprun, or give steprun -D DIRECTORY".into()
    } else if ["source", ".", "export", "module"].contains(&name) {
        format!(
            "{name} is part of the shell; run it before steprun, which passes on the environment"
        )
    } else if name.ends_with(".py") {
        format!("for a Python script, write: python {name}")
    } else {
        "check the spelling, and that the program's environment is activated\n\
         for a program in this directory, put ./ first"
            .into()
    };
    format!("{cause}\n{remedy}")
}

/// Returns the variable's name if `word` has the form of a shell's assignment, such as `FOO=1`.
fn assigned_variable(word: &str) -> Option<&str> {
    let (variable, _value) = word.split_once('=')?;
    let is_name = variable.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && variable.chars().all(|sign| sign.is_ascii_alphanumeric() || sign == '_');
    if is_name { Some(variable) } else { None }
}

fn assignment_remedy(word: &str, variable: &str) -> String {
    if variable.ends_with("_VISIBLE_DEVICES") {
        // If the user set a variable such as `CUDA_VISIBLE_DEVICES` inside the step, it would move
        // the tasks off the GPUs that the step holds.
        format!("steprun sets {variable} for each task; to choose the GPUs, use --gpu-list")
    } else if word.contains(' ') {
        let line = single_quoted(word);
        format!(
            "put the assignment before steprun, or for a whole command line write: sh -c {line}"
        )
    } else if variable.contains(|letter: char| letter.is_ascii_lowercase()) {
        format!(
            "put the assignment before steprun: {word} steprun ...\n\
             for a grid, give each parameter one --param with all its values: --param {variable}=1,2,3"
        )
    } else {
        format!("put the assignment before steprun: {word} steprun ...")
    }
}

fn single_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
