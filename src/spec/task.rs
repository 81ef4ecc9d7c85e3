//! The flags that say what the tasks run, and where their input and output go.

use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Tasks' input, output and environment")]
pub struct TaskFlags {
    /// Put the task's rank before each line of output
    #[arg(short, long)]
    pub label: bool,
    /// Where standard output goes: all, none, a rank, or a file name with %t, %j, %s, ...
    #[arg(short, long, value_name = "WHERE")]
    pub output: Option<OsString>,
    /// Where standard error goes [default: with --output]
    #[arg(short, long, value_name = "WHERE")]
    pub error: Option<OsString>,
    /// Who gets standard input: all, none or a rank; or a file name to read instead
    #[arg(short, long, value_name = "WHERE")]
    pub input: Option<OsString>,
    /// What to do with an output file that exists
    #[arg(long, value_name = "MODE")]
    pub open_mode: Option<OpenMode>,
    /// Give tasks a pseudo-terminal to write to, so that they do not buffer their output
    #[arg(short, long)]
    pub unbuffered: bool,
    /// Run task 0 interactively, on a terminal of its own; the others get /dev/null
    #[arg(long, conflicts_with_all = ["label", "output", "error", "input"])]
    pub pty: bool,
    /// Which of the environment tasks get: ALL, NONE, or [ALL,]NAME[=VALUE],...
    #[arg(long, value_name = "LIST")]
    pub export: Option<OsString>,
    /// Run the tasks in this directory
    #[arg(short = 'D', long, value_name = "DIR")]
    pub chdir: Option<PathBuf>,
    /// Take the command for a file that gives each rank its own program
    #[arg(long)]
    pub multi_prog: bool,
    /// Run this for each task, on its CPUs and GPUs, before any task starts
    #[arg(long, value_name = "PROGRAM")]
    pub task_prolog: Option<OsString>,
    /// Run this for each task, on its CPUs and GPUs, after all tasks have ended
    #[arg(long, value_name = "PROGRAM")]
    pub task_epilog: Option<OsString>,
}

/// What to do with an output file that exists already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum OpenMode {
    #[value(alias = "a")]
    Append,
    #[default]
    #[value(alias = "t")]
    Truncate,
    /// Move the file's old contents to `NAME.try1`. This is for a sweep's item that has run before.
    #[value(skip)]
    KeepBeside,
}
